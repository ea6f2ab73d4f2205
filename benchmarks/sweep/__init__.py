"""Every public feature, through each interface, on inputs that nothing was tuned to."""

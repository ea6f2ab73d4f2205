"""The public model functions: from input, through the engine, to a result."""

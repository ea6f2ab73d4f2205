"""Choosing terms: stepwise search, best subsets and screening."""

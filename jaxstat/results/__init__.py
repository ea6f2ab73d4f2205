"""Immutable results and their tables."""

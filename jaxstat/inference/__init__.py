"""Tests, limits and their distributions, on arrays."""

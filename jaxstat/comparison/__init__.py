"""Tests between nested models."""

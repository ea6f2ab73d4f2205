"""Log-likelihoods and links, one row at a time."""

from jaxstat.families.family import GLMFamily, get_family

__all__ = ["GLMFamily", "get_family"]

"""Log-likelihoods and links, one row at a time."""

from jaxstat.families.base import RowFamily
from jaxstat.families.custom import CustomFamily, Family
from jaxstat.families.family import GLMFamily, get_family

__all__ = ["CustomFamily", "Family", "GLMFamily", "RowFamily", "get_family"]

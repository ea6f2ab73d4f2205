"""Figures of results, in Matplotlib (the `plot` extra). Each function takes `ax=` and returns what it drew on."""

from jaxstat.plot.estimates import bootstrap, coefficients, region
from jaxstat.plot.regression import diagnostics, response_curve
from jaxstat.plot.selection import subsets

__all__ = ["bootstrap", "coefficients", "diagnostics", "region", "response_curve", "subsets"]

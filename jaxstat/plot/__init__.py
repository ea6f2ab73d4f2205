"""Figures of results, in Matplotlib (the `plot` extra). Each function takes `ax=` and returns what it drew on."""

from jaxstat.plot.estimates import bootstrap, coefficients, region
from jaxstat.plot.multivariate import biplot, decision_regions, dendrogram, scree
from jaxstat.plot.regression import diagnostics, response_curve
from jaxstat.plot.selection import subsets

__all__ = [
    "biplot",
    "bootstrap",
    "coefficients",
    "decision_regions",
    "dendrogram",
    "diagnostics",
    "region",
    "response_curve",
    "scree",
    "subsets",
]

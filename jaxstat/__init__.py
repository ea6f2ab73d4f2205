"""Differentiable statistics on JAX."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxstat import datasets
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status
from jaxstat.models.regression import glm, lm
from jaxstat.resampling.bootstrap import bootstrap
from jaxstat.resampling.result import Bootstrap
from jaxstat.results.fit import Fit
from jaxstat.results.generalized import GLMFit
from jaxstat.results.linear import LinearFit

__version__ = "0.1.0"

__all__ = [
    "Bootstrap",
    "ConvergenceError",
    "DataError",
    "Fit",
    "FitWarning",
    "GLMFit",
    "LinearFit",
    "Status",
    "bootstrap",
    "datasets",
    "glm",
    "lm",
]

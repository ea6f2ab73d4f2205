"""Differentiable statistics on JAX."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxstat import datasets
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status
from jaxstat.families import Family
from jaxstat.inference.estimate import Test
from jaxstat.inference.multiple import adjust
from jaxstat.models.general import mle
from jaxstat.models.regression import glm, lm
from jaxstat.resampling.bootstrap import bootstrap
from jaxstat.resampling.result import Bootstrap
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.generalized import GLMFit
from jaxstat.results.inference import Estimates
from jaxstat.results.linear import LinearFit

__version__ = "0.1.0"

__all__ = [
    "Bootstrap",
    "ConvergenceError",
    "DataError",
    "Estimates",
    "Family",
    "Fit",
    "FitWarning",
    "GLMFit",
    "LinearFit",
    "MLEFit",
    "Status",
    "Test",
    "adjust",
    "bootstrap",
    "datasets",
    "glm",
    "lm",
    "mle",
]

"""Differentiable statistics on JAX."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxstat import datasets, plot
from jaxstat.cache import enable_cache
from jaxstat.comparison.anova import anova
from jaxstat.comparison.compare import Manova, compare
from jaxstat.engine.memory import set_memory_budget
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status
from jaxstat.families import Family
from jaxstat.inference.estimate import Test
from jaxstat.inference.multiple import adjust
from jaxstat.models.general import mle
from jaxstat.models.multiple import mlm
from jaxstat.models.predictor import LinearPredictor, linear_predictor
from jaxstat.models.regression import glm, lm, quantreg
from jaxstat.multivariate.bootstrap import ComponentBootstrap
from jaxstat.multivariate.components import PCA
from jaxstat.multivariate.discriminant import lda, qda
from jaxstat.multivariate.hclust import Tree, hclust
from jaxstat.multivariate.kmeans import KMeans, kmeans
from jaxstat.multivariate.known import bayes_rule, classifier, optimum_error_rate
from jaxstat.multivariate.normal import LDA, QDA
from jaxstat.multivariate.pca import equicorrelation_test, pca, pca_from_cov
from jaxstat.multivariate.rules import Rule
from jaxstat.resampling.bootstrap import bootstrap
from jaxstat.resampling.result import Bootstrap
from jaxstat.resampling.validation import CrossValidation, cross_validate
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.generalized import GLMFit
from jaxstat.results.inference import Estimates
from jaxstat.results.linear import LinearFit
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.quantile import QuantileFit
from jaxstat.results.region import Region
from jaxstat.selection.bootstrap import SelectionBootstrap
from jaxstat.selection.screen import Screen, screen
from jaxstat.selection.stepwise import Stepwise, stepwise
from jaxstat.selection.subsets import Subsets, best_subsets
from jaxstat.simulation.result import Simulation
from jaxstat.simulation.simulate import simulate
from jaxstat.storage import load, save
from jaxstat.storage.hooks import install_hooks

install_hooks()

__version__ = "0.4.0"

__all__ = [
    "LDA",
    "PCA",
    "QDA",
    "Bootstrap",
    "ComponentBootstrap",
    "ConvergenceError",
    "CrossValidation",
    "DataError",
    "Estimates",
    "Family",
    "Fit",
    "FitWarning",
    "GLMFit",
    "KMeans",
    "LinearFit",
    "LinearPredictor",
    "MLEFit",
    "Manova",
    "MultivariateFit",
    "QuantileFit",
    "Region",
    "Rule",
    "Screen",
    "SelectionBootstrap",
    "Simulation",
    "Status",
    "Stepwise",
    "Subsets",
    "Test",
    "Tree",
    "adjust",
    "anova",
    "bayes_rule",
    "best_subsets",
    "bootstrap",
    "classifier",
    "compare",
    "cross_validate",
    "datasets",
    "enable_cache",
    "equicorrelation_test",
    "glm",
    "hclust",
    "kmeans",
    "lda",
    "linear_predictor",
    "lm",
    "load",
    "mle",
    "mlm",
    "optimum_error_rate",
    "pca",
    "pca_from_cov",
    "plot",
    "qda",
    "quantreg",
    "save",
    "screen",
    "set_memory_budget",
    "simulate",
    "stepwise",
]

"""Links: from a row's linear predictor `eta` to its mean, and to the logarithms that likelihoods need."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, special
from jaxstat.families.special import capped_exp, log1mexp, log_normal_cdfs, log_sigmoids, sigmoids


@dataclass(frozen=True, eq=False)
class Link:
    name: str
    mean: Callable[[Array], Array]
    """Of NumPy or JAX arrays."""
    logs: Callable[[Array], tuple[Array, Array]]
    """`log(mean)` and `log(1 - mean)`. What a likelihood does not use is never computed."""
    predictor: Callable[[Array], Array]
    """The link function itself, on NumPy or JAX arrays."""
    means: tuple[float, float]
    """The means that the link can produce."""
    has_units: bool = False
    """Whether `eta` changes scale with the response's units."""


def _log(x: Array) -> Array:
    return namespace(x).log(x)


def _logistic(eta: Array) -> Array:
    return 1 / (1 + np.exp(-eta)) if namespace(eta) is np else sigmoids(eta)[0]


def _cloglog_mean(eta: Array) -> Array:
    return -np.expm1(-np.exp(eta)) if namespace(eta) is np else -jnp.expm1(-capped_exp(eta))


def _cloglog_logs(eta: Array) -> tuple[Array, Array]:
    hazard = capped_exp(eta)
    low = hazard < 0.1
    t = jnp.where(low, hazard, 0)
    series = eta - t / 2 + t**2 * (1 / 24 - t**2 * (1 / 2880 - t**2 * (1 / 181440 - t**2 / 9676800)))
    return jnp.where(low, series, log1mexp(-jnp.where(low, 1, jnp.minimum(hazard, 800)))), -hazard


_UNIT, _POSITIVE, _REAL = (0.0, 1.0), (0.0, math.inf), (-math.inf, math.inf)

LINKS = {
    link.name: link
    for link in (
        Link("logit", _logistic, log_sigmoids, lambda mean: _log(mean / (1 - mean)), _UNIT),
        Link(
            "probit",
            lambda eta: special(namespace(eta)).erfc(-eta / math.sqrt(2)) / 2,
            log_normal_cdfs,
            lambda mean: special(namespace(mean)).ndtri(mean),
            _UNIT,
        ),
        Link(
            "cloglog",
            _cloglog_mean,
            _cloglog_logs,
            lambda mean: _log(-namespace(mean).log1p(-mean)),
            _UNIT,
        ),
        Link("log", lambda eta: namespace(eta).exp(eta), lambda eta: (eta, log1mexp(eta)), _log, _POSITIVE),
        Link("identity", lambda eta: eta, lambda eta: (jnp.log(eta), jnp.log1p(-eta)), lambda mean: mean, _REAL, True),
        Link(
            "inverse",
            lambda eta: 1 / eta,
            lambda eta: (-jnp.log(eta), jnp.log1p(-1 / eta)),
            lambda mean: 1 / mean,
            _REAL,
            True,
        ),
        Link(
            "sqrt",
            lambda eta: eta * eta,
            lambda eta: (2 * jnp.log(eta), jnp.log1p(-eta * eta)),
            lambda mean: namespace(mean).sqrt(mean),
            _POSITIVE,
            True,
        ),
    )
}

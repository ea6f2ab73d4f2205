"""The built-in families: a distribution and a link, and all that follows from the pair."""

import math
from functools import cache

import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, rowwise
from jaxstat.errors import check_choice
from jaxstat.families.base import RowFamily
from jaxstat.families.distributions import Binomial, Distribution, Gamma, Gaussian, Mean, NegativeBinomial, Poisson
from jaxstat.families.links import LINKS

_DISTRIBUTIONS: dict[str, Distribution] = {
    "gaussian": Gaussian(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "negative_binomial": NegativeBinomial(),
    "quasibinomial": Binomial(),
    "quasipoisson": Poisson(),
}


POISSON_LOG_THETA = 40.0
"""Stands for an infinite theta: the negative binomial is then the Poisson, to rounding."""


class GLMFamily(RowFamily):
    """Made by `get_family`, once for each pair, so that equal settings share their compiled code."""

    def __init__(self, name: str, link: str, estimate_theta: bool) -> None:
        super().__init__()
        self.name = name
        self.extra = ("log_theta",) * estimate_theta
        self.distribution = _DISTRIBUTIONS[name]
        self.link = LINKS[link]
        self.has_units = self.link.has_units
        self.requirement = self.distribution.requirement
        self.harmless_eta = 2.0 if link == "inverse" else 0.5 if self.has_units else -0.5
        self.is_quasi = name.startswith("quasi")
        self.is_binomial = isinstance(self.distribution, Binomial)
        self.has_dispersion = name not in ("binomial", "poisson", "negative_binomial")
        self.is_canonical = link == self.distribution.canonical_link and name != "negative_binomial"
        self.is_concave = link in self.distribution.concave_links
        self.is_least_squares = (name, link) == ("gaussian", "identity")
        self.allows_firth = (name, link) in (("binomial", "logit"), ("poisson", "log"))
        lows, highs = zip(self.distribution.means, self.link.means, strict=True)
        self.means = (max(lows), min(highs))
        if self.means[0] == 0 and (name, link) != ("gaussian", "sqrt"):
            means = np.array(self.means)
            with np.errstate(divide="ignore"):
                ends = self.link.predictor(means)
            self.ends = (float(ends[0]), float(ends[1]))
            self.can_separate = bool((np.isinf(ends) & np.isfinite(means) & self.distribution.admits(means)).any())
        self.is_bounded = any(map(math.isfinite, self.ends))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join((self.link.name, *self.extra))})"

    @property
    def needs_value(self) -> bool:
        return not self.is_concave

    @property
    def first(self) -> RowFamily:
        return get_family("poisson", self.link.name) if self.extra else self

    def loglik(self, eta: Array, y: Array, *parameters: Array) -> Array:
        return self.distribution.loglik(self.link, eta, y, *parameters)

    def mean_function(self, eta: Array, *parameters: Array) -> Array:
        return self.link.mean(eta)

    def mean(self, eta: Array) -> Mean:
        mean = Mean(eta) if self.is_least_squares else Mean(*rowwise(_mean, self.unbound, eta))
        return mean._replace(parameters=self.parameters)

    def mean_value(self, eta: Array) -> Array:
        if namespace(eta) is jnp:
            return self.mean(eta).value
        with np.errstate(all="ignore"):
            return self.link.mean(eta)

    def expected_curvature(self, eta: Array) -> Array:
        # The curvature is linear in the response, so its expectation is its value at the mean.
        return self.derivatives(eta, self.mean_value(eta))[1]

    def pearson_residual(self, eta: Array, y: Array) -> Array:
        return self.distribution.pearson_residual(self.mean(eta), y)

    def deviance(self, eta: Array, y: Array) -> Array:
        return self.distribution.deviance(self.mean(eta), y)

    def log_density(self, eta: Array, y: Array, weight: Array, trials: Array, dispersion: Array) -> Array:
        return self.distribution.log_density(self.mean(eta), y, weight, trials, dispersion)

    def admits(self, y: Array) -> Array:
        return self.distribution.admits(y)

    def runaway_signs(self, y: Array) -> Array:
        xp = namespace(y)
        low, high = (math.copysign(math.isinf(end), end) for end in self.ends)
        return (xp.where(y <= self.means[0], low, 0) + xp.where(y >= self.means[1], high, 0)).astype(y.dtype)

    def at_edge(self, y: Array) -> Array:
        """The rows whose likelihood keeps rising up to a finite end of `eta`'s range."""
        low, high = map(math.isfinite, self.ends)
        return ((y <= self.means[0]) & low) | ((y >= self.means[1]) & high)

    def initial_mean(self, y: Array, average: Array) -> Array:
        """A guess at each row's mean that the link can produce."""
        xp = namespace(y, average)
        mean = self.distribution.initial_mean(y, average)
        small = xp.where(average == 0, 0.1, xp.abs(average) / 10)
        if self.means[1] == 1:
            mean = xp.where(mean < 1, mean, 0.9)
            small = xp.minimum(small, 0.1)
        return xp.where((mean > self.means[0]) & (mean != 0), mean, small)


def _mean(family: GLMFamily, eta: Array) -> tuple[Array, ...]:
    # Logarithms are taken just short of the limit, so that zero times one of them is zero.
    far = math.sqrt(jnp.finfo(eta.dtype).max) / 4
    near = jnp.clip(eta, -far, far)
    mean = jnp.where(jnp.isinf(eta), jnp.where(eta == family.ends[0], *family.means), family.link.mean(near))
    logs = family.link.logs(near)[: family.distribution.logs_used]
    return (mean, *(jnp.maximum(log, -far * far) for log in logs))


def get_family(name: str, link: str | None = None, estimate_theta: bool = False) -> GLMFamily:
    check_choice("family", name, _DISTRIBUTIONS)
    link = _DISTRIBUTIONS[name].canonical_link if link is None else link
    check_choice("link", link, LINKS)
    return _interned(name, link, estimate_theta)


@cache
def _interned(name: str, link: str, estimate_theta: bool) -> GLMFamily:
    return GLMFamily(name, link, estimate_theta)

"""A GLM family: a distribution and a link, and all that follows from the pair."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, rowwise
from jaxstat.errors import check_choice
from jaxstat.families.distributions import Binomial, Distribution, Gamma, Gaussian, Mean, Poisson
from jaxstat.families.links import LINKS

_DISTRIBUTIONS: dict[str, Distribution] = {
    "gaussian": Gaussian(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "quasibinomial": Binomial(),
    "quasipoisson": Poisson(),
}


class GLMFamily:
    """Made by `get_family`, once for each pair, so that equal settings share their compiled code."""

    def __init__(self, name: str, link: str) -> None:
        self.name = name
        self.distribution = _DISTRIBUTIONS[name]
        self.link = LINKS[link]
        self.is_quasi = name.startswith("quasi")
        self.is_binomial = isinstance(self.distribution, Binomial)
        self.has_dispersion = name not in ("binomial", "poisson")
        self.is_canonical = link == self.distribution.canonical_link
        self.is_concave = link in self.distribution.concave_links
        self.is_least_squares = (name, link) == ("gaussian", "identity")
        self.allows_firth = (name, link) in (("binomial", "logit"), ("poisson", "log"))
        lows, highs = zip(self.distribution.means, self.link.means, strict=True)
        self.means = (max(lows), min(highs))
        self.ends = (-math.inf, math.inf)
        """`eta` at the lowest and at the highest mean."""
        self.can_separate = False
        if self.means[0] == 0 and (name, link) != ("gaussian", "sqrt"):
            means = np.array(self.means)
            with np.errstate(divide="ignore"):
                ends = self.link.predictor(means)
            self.ends = (float(ends[0]), float(ends[1]))
            self.can_separate = bool((np.isinf(ends) & np.isfinite(means) & self.distribution.admits(means)).any())
        self.is_bounded = any(map(math.isfinite, self.ends))

    def __reduce__(self) -> tuple[Any, tuple[str, str]]:
        return get_family, (self.name, self.link.name)

    def loglik(self, eta: Array, y: Array) -> Array:
        return self.distribution.loglik(self.link, eta, y)

    def derivatives(self, eta: Array, y: Array, order: int = 2) -> tuple[Array, ...]:
        """Each row's score in `eta`, then minus each higher derivative of its log-likelihood, up to `order`."""
        return rowwise(_derivatives, (self, order, False), eta, y)

    def value_and_derivatives(self, eta: Array, y: Array) -> tuple[Array, ...]:
        """The log-likelihood, minus infinity outside the link's domain, and then `derivatives`."""
        return rowwise(_derivatives, (self, 2, True), eta, y)

    def expected_curvature(self, eta: Array) -> Array:
        # The curvature is linear in the response, so its expectation is its value at the mean.
        return self.derivatives(eta, self.mean(eta).value)[1]

    def mean(self, eta: Array) -> Mean:
        """The mean at `eta`, or its limit where `eta` is infinite."""
        return Mean(eta) if self.is_least_squares else Mean(*rowwise(_mean, self, eta))

    def contains(self, eta: Array) -> Array:
        return (eta > min(self.ends)) & (eta < max(self.ends))

    def room(self, eta: Array) -> Array:
        """The distance to the nearer end of `eta`'s range; negative outside it."""
        return namespace(eta).minimum(eta - min(self.ends), max(self.ends) - eta)

    def runaway_signs(self, y: Array) -> Array:
        """+1 or -1 for a row whose likelihood keeps rising as `eta` goes that way to infinity, else 0."""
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

    @property
    def harmless_eta(self) -> float:
        """A predictor that is valid under every distribution, to stand in for rows that are left out."""
        return 2.0 if self.link.name == "inverse" else 0.5 if self.link.has_units else -0.5


def _derivatives(request: tuple[GLMFamily, int, bool], eta: Array, y: Array) -> tuple[Array, ...]:
    family, order, with_value = request

    def up_to(order: int, eta: Array) -> tuple[Array, ...]:
        if order == 0:
            return (family.loglik(eta, y),)
        lower, higher = jax.jvp(lambda eta: up_to(order - 1, eta), (eta,), (jnp.ones_like(eta),))
        return (*lower, higher[-1])

    value, score, *higher = up_to(order, eta)
    derivatives = (score, *(-term for term in higher))
    return (jnp.where(family.contains(eta), value, -jnp.inf), *derivatives) if with_value else derivatives


def _mean(family: GLMFamily, eta: Array) -> tuple[Array, ...]:
    # Logarithms are taken just short of the limit, so that zero times one of them is zero.
    far = math.sqrt(jnp.finfo(eta.dtype).max) / 4
    near = jnp.clip(eta, -far, far)
    mean = family.link.mean(near if family.link.means[1] == 1 else eta)
    logs = family.link.logs(near)[: family.distribution.logs_used]
    return (mean, *(jnp.maximum(log, -far * far) for log in logs))


def get_family(name: str, link: str | None = None) -> GLMFamily:
    check_choice("family", name, _DISTRIBUTIONS)
    link = _DISTRIBUTIONS[name].canonical_link if link is None else link
    check_choice("link", link, LINKS)
    return _interned(name, link)


_interned = cache(GLMFamily)

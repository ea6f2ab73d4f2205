"""Response distributions, one row at a time.

`loglik` is all that the solver differentiates. The other methods serve reports, starting values and simulation, and
take NumPy or JAX arrays. A binomial response is a proportion here.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, special
from jaxstat.errors import DataError
from jaxstat.families.links import Link
from jaxstat.families.special import half_poisson_deviance, log_rising_ratio, poisson_log_mass


class Mean(NamedTuple):
    """A fitted mean, with the logarithms that its distribution uses."""

    value: Array
    log: Array = None
    log_complement: Array = None
    parameters: tuple[Array, ...] = ()


class Distribution(ABC):
    means: tuple[float, float]
    logs_used: int
    requirement: str
    canonical_link: str
    concave_links: tuple[str, ...]
    """Links under which the log-likelihood is concave and defined for every `eta`."""

    @abstractmethod
    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        """The log-likelihood at unit weight and dispersion, less the terms that do not involve `eta`."""

    @abstractmethod
    def deviance(self, mean: Mean, y: Array) -> Array: ...

    @abstractmethod
    def pearson_residual(self, mean: Mean, y: Array) -> Array: ...

    @abstractmethod
    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        """The full log-density, with R's reading of prior weights."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        """`count` response vectors with variance `dispersion * V(mean) / weight`."""

    def admits(self, y: Array) -> Array:
        return (y >= self.means[0]) & (y <= self.means[1])

    def initial_mean(self, y: Array, average: Array) -> Array:
        """A guess at each row's mean from its own response and the average one."""
        return y


def _standardize(residual: Array, variance: Array) -> Array:
    # A row fitted exactly at the end of its range has neither residual nor variance.
    xp = namespace(residual, variance)
    return residual / xp.sqrt(xp.where((residual == 0) & (variance == 0), 1, variance))


class Gaussian(Distribution):
    means = (-math.inf, math.inf)
    logs_used = 0
    requirement = "finite"
    canonical_link = "identity"
    concave_links = ("identity",)

    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        return -((y - link.mean(eta)) ** 2) / 2

    def deviance(self, mean: Mean, y: Array) -> Array:
        return (y - mean.value) ** 2

    def pearson_residual(self, mean: Mean, y: Array) -> Array:
        return y - mean.value

    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        xp = namespace(mean.value, y, weight, dispersion)
        misfit = weight * self.deviance(mean, y) / xp.where(dispersion > 0, dispersion, 1)
        return -(misfit + xp.log(2 * math.pi * dispersion / weight)) / 2

    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        return mean.value + np.sqrt(dispersion / weight) * rng.standard_normal((count, len(weight)))


class Binomial(Distribution):
    means = (0.0, 1.0)
    logs_used = 2
    requirement = "between 0 and 1 (or between 0 and `trials`)"
    canonical_link = "logit"
    concave_links = ("logit", "probit", "cloglog")

    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        log_mean, log_complement = link.logs(eta)
        return y * log_mean + (1 - y) * log_complement

    def deviance(self, mean: Mean, y: Array) -> Array:
        return 2 * (half_poisson_deviance(y, mean.log) + half_poisson_deviance(1 - y, mean.log_complement))

    def pearson_residual(self, mean: Mean, y: Array) -> Array:
        complement = namespace(mean.value).exp(mean.log_complement)
        return _standardize(y * complement - (1 - y) * mean.value, mean.value * complement)

    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        # Without `trials`, R reads the prior weight as the number of trials.
        size, repeats = (weight, 1) if trials is None else (trials, weight)
        log_size = namespace(size).log(size)
        return repeats * (
            poisson_log_mass(size * y, log_size + mean.log)
            + poisson_log_mass(size * (1 - y), log_size + mean.log_complement)
            - poisson_log_mass(size, log_size)
        )

    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        if (weight != np.round(weight)).any():
            raise DataError("a binomial response can be simulated only where `weights` times `trials` is whole")
        if (weight == 1).all():
            return rng.random((count, len(weight))) < mean.value
        return rng.binomial(weight.astype(np.int64), mean.value, (count, len(weight))) / weight

    def initial_mean(self, y: Array, average: Array) -> Array:
        return (y + average) / 2


class Poisson(Distribution):
    means = (0.0, math.inf)
    logs_used = 1
    requirement = "zero or more"
    canonical_link = "log"
    concave_links = ("log",)

    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        return y * link.logs(eta)[0] - link.mean(eta)

    def deviance(self, mean: Mean, y: Array) -> Array:
        return 2 * half_poisson_deviance(y, mean.log)

    def pearson_residual(self, mean: Mean, y: Array) -> Array:
        return _standardize(y - mean.value, mean.value)

    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        return weight * poisson_log_mass(y, mean.log)

    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        return rng.poisson(mean.value * weight, (count, len(weight))) / weight

    def initial_mean(self, y: Array, average: Array) -> Array:
        # Toward the average by at most the count's own noise, which suits weak and strong effects alike.
        xp = namespace(y, average)
        noise = xp.sqrt(y)
        return y + xp.clip(0.8 * (average - y), -1.5 * noise, 1.5 * noise + 1)


class NegativeBinomial(Poisson):
    """Variance `mean + mean**2 / theta`. Its one parameter is `log(theta)`."""

    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        return _beyond_poisson(jnp.exp(parameters[0]), link.mean(eta), y) + y * link.logs(eta)[0]

    def deviance(self, mean: Mean, y: Array) -> Array:
        xp = namespace(mean.value, y, *mean.parameters)
        total = y + xp.exp(mean.parameters[0])
        change = (mean.value - y) / total
        return 2 * (half_poisson_deviance(y, mean.log) - total * (change - xp.log1p(change)))

    def pearson_residual(self, mean: Mean, y: Array) -> Array:
        spread = namespace(*mean.parameters).exp(-mean.parameters[0])
        return _standardize(y - mean.value, mean.value * (1 + spread * mean.value))

    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        xp = namespace(mean.value, y, *mean.parameters)
        beyond = _beyond_poisson(xp.exp(mean.parameters[0]), mean.value, y)
        return weight * (beyond + y * mean.log - special(xp).gammaln(y + 1))

    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        if (weight != 1).any():
            raise DataError("a negative binomial response with weights has no distribution to draw from")
        theta = np.exp(mean.parameters[0])
        return rng.poisson(rng.gamma(theta, mean.value / theta, (count, len(weight))))


def _beyond_poisson(theta: Array, mean: Array, y: Array) -> Array:
    """What stands in the negative binomial's log-probability where the Poisson's has `-mean`."""
    return log_rising_ratio(theta, y) - (y + theta) * namespace(theta, mean).log1p(mean / theta)


class Gamma(Distribution):
    means = (0.0, math.inf)
    logs_used = 1
    requirement = "positive"
    canonical_link = "inverse"
    concave_links = ("log",)

    def loglik(self, link: Link, eta: Array, y: Array, *parameters: Array) -> Array:
        log_mean = link.logs(eta)[0]
        return -y * jnp.exp(-log_mean) - log_mean

    def deviance(self, mean: Mean, y: Array) -> Array:
        xp = namespace(mean.value, y)
        gap = xp.log(y) - mean.log
        return 2 * (xp.expm1(gap) - gap)

    def pearson_residual(self, mean: Mean, y: Array) -> Array:
        return y / mean.value - 1

    def log_density(self, mean: Mean, y: Array, weight: Array, trials: Array | None, dispersion: Array) -> Array:
        xp = namespace(mean.value, y, weight, dispersion)
        shape = weight / dispersion
        density = poisson_log_mass(shape, xp.log(shape * y) - mean.log) + xp.log(shape / y)
        return xp.where(dispersion > 0, density, xp.inf)

    def sample(self, rng: np.random.Generator, mean: Mean, weight: Array, dispersion: float, count: int) -> Array:
        shape = weight / dispersion
        return rng.gamma(shape, mean.value / shape, (count, len(weight)))

    def admits(self, y: Array) -> Array:
        return y > 0

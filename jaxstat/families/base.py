"""What the engine asks of any family: a row's log-likelihood in its predictor, and autodiff for the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, rowwise
from jaxstat.families.distributions import Mean
from jaxstat.families.links import Link


class RowTerms(NamedTuple):
    """Each row's log-likelihood, its first derivatives, and minus its second, in `eta` and then each extra."""

    value: Array
    slopes: list[Array]
    bends: list[list[Array]]


class RowFamily(ABC):
    name: str
    link: Link
    initial_mean: Callable[[Array, Array], Array]
    """A guess at each row's mean. Only built-in families have this and a `link`."""
    extra: tuple[str, ...] = ()
    """The scalar parameters that are estimated beside the coefficients."""
    parameters: tuple[Array, ...] = ()
    """Values bound by `given`: the fixed parameters, then the extras."""
    ends = (-math.inf, math.inf)
    """`eta` at the lowest and at the highest mean."""
    harmless_eta = 0.5
    """A valid predictor, to stand in for rows that are left out."""
    requirement = "finite"

    is_least_squares = is_binomial = is_quasi = is_bounded = is_concave = is_canonical = is_custom = False
    has_dispersion = has_units = can_separate = allows_firth = False

    def __init__(self) -> None:
        self.unbound = self

    @property
    def needs_value(self) -> bool:
        """Whether the common path must watch the log-likelihood itself, which costs more than its derivatives."""
        return False

    @property
    def first(self) -> "RowFamily":
        """The family to fit first: itself, unless it has a simpler limit that may be the answer."""
        return self

    def given(self, fixed: Array, extra: Array) -> Self:
        """With its parameters bound. Each argument holds them along its last axis, or is None."""
        vectors = [values for values in (fixed, extra) if values is not None]
        parameters = tuple(values[..., i, None] for values in vectors for i in range(values.shape[-1]))
        return self._with(parameters) if parameters else self

    def moved(self, changes: Array) -> Self:
        """With a change in each extra, which may differ between rows."""
        fixed = len(self.parameters) - len(self.extra)
        extras = (value + change for value, change in zip(self.parameters[fixed:], changes, strict=True))
        return self._with((*self.parameters[:fixed], *extras))

    def _with(self, parameters: tuple[Array, ...]) -> Self:
        bound = object.__new__(type(self))
        bound.__dict__.update(self.__dict__, parameters=parameters)
        return bound

    @abstractmethod
    def loglik(self, eta: Array, y: Array, *parameters: Array) -> Array: ...

    @abstractmethod
    def mean(self, eta: Array) -> Mean:
        """The mean at `eta`, or its limit where `eta` is infinite."""

    def mean_value(self, eta: Array) -> Array:
        return self.mean(eta).value

    @abstractmethod
    def mean_function(self, eta: Array, *parameters: Array) -> Array: ...

    @abstractmethod
    def expected_curvature(self, eta: Array) -> Array: ...

    @abstractmethod
    def runaway_signs(self, y: Array) -> Array:
        """+1 or -1 for a row whose likelihood keeps rising as `eta` goes that way to infinity, else 0."""

    @abstractmethod
    def pearson_residual(self, eta: Array, y: Array) -> Array: ...

    @abstractmethod
    def deviance(self, eta: Array, y: Array) -> Array: ...

    @abstractmethod
    def log_density(self, eta: Array, y: Array, weight: Array, trials: Array, dispersion: Array) -> Array: ...

    def loss(self, eta: Array, y: Array) -> Array:
        """A row's deviance; or minus twice its log-likelihood, where fits have no saturated model in common."""
        if self.is_custom or self.extra:
            return -2 * self.log_density(eta, y, np.ones((), eta.dtype), None, 1)
        return self.deviance(eta, y)

    def admits(self, y: Array) -> Array:
        return y == y

    def contains(self, eta: Array) -> Array:
        return (eta > min(self.ends)) & (eta < max(self.ends))

    def clipped(self, eta: Array) -> Array:
        """Of a fit's own rows: a maximum on the edge of the range can be past it by rounding."""
        if not self.is_bounded:
            return eta
        xp = namespace(eta)
        return xp.where(eta < min(self.ends), min(self.ends), xp.where(eta > max(self.ends), max(self.ends), eta))

    def room(self, eta: Array) -> Array:
        """The distance to the nearer end of `eta`'s range; negative outside it."""
        return namespace(eta).minimum(eta - min(self.ends), max(self.ends) - eta)

    def derivatives(self, eta: Array, y: Array, order: int = 2) -> tuple[Array, ...]:
        """Each row's score in `eta`, then minus each higher derivative of its log-likelihood, up to `order`."""
        return rowwise(_derivatives, (self.unbound, order), eta, y, *self.parameters)

    def mean_derivatives(self, eta: Array) -> tuple[Array, ...]:
        """The mean and its first two derivatives in `eta`; then, for each extra, the first two's derivatives in it."""
        return rowwise(_mean_derivatives, self.unbound, eta, *self.parameters)

    def terms(self, eta: Array, y: Array, with_value: bool = True, with_bends: bool = True) -> RowTerms:
        """The value is minus infinity outside the link's domain."""
        size = 1 + len(self.extra)
        flat = iter(rowwise(_terms, (self.unbound, with_value, with_bends), eta, y, *self.parameters))
        value, slopes = next(flat) if with_value else None, [next(flat) for _ in range(size)]
        lower = [[next(flat) for _ in range(i + 1)] for i in range(size * with_bends)]
        return RowTerms(value, slopes, [[lower[max(i, j)][min(i, j)] for j in range(size)] for i in range(len(lower))])


def _partial(function: Callable[..., Array], position: int) -> Callable[..., Array]:
    """The elementwise derivative in one argument."""

    def derivative(*at: Array) -> Array:
        def along(value: Array) -> Array:
            return function(*at[:position], value, *at[position + 1 :])

        return jax.jvp(along, (at[position],), (jnp.ones_like(at[position]),))[1]

    return derivative


def _successive(function: Callable[..., Array], order: int, *at: Array) -> list[Array]:
    values = [function(*at)]
    for _ in range(order):
        function = _partial(function, 0)
        values.append(function(*at))
    return values


def _derivatives(request: tuple[RowFamily, int], *at: Array) -> tuple[Array, ...]:
    _, score, *higher = _successive(request[0].loglik, request[1], *at)
    return (score, *(-term for term in higher))


def _mean_derivatives(family: RowFamily, *at: Array) -> tuple[Array, ...]:
    in_extras = (_partial(family.mean_function, position) for position in range(len(at) - len(family.extra), len(at)))
    return (*_successive(family.mean_function, 2, *at), *(term for f in in_extras for term in _successive(f, 1, *at)))


def _terms(request: tuple[RowFamily, bool, bool], *at: Array) -> tuple[Array, ...]:
    family, with_value, with_bends = request
    positions = [0, *range(len(at) - len(family.extra), len(at))]
    slopes = [_partial(family.loglik, position) for position in positions]
    value = [jnp.where(family.contains(at[0]), family.loglik(*at), -jnp.inf)] if with_value else []
    pairs = [(slope, position) for i, slope in enumerate(slopes) for position in positions[: i + 1] if with_bends]
    return (*value, *(slope(*at) for slope in slopes), *(-_partial(slope, position)(*at) for slope, position in pairs))

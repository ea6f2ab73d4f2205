"""A user's own GLM family."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, namespace, rowwise
from jaxstat.errors import DataError
from jaxstat.families.base import RowFamily
from jaxstat.families.distributions import Mean
from jaxstat.families.staging import Staged, flatten_captured, stage, unflatten_captured

_FAR = 120.0
"""A predictor at which any link of the usual kind has reached its limit."""


@dataclass(frozen=True, eq=False)
class Family:
    """A GLM family from its log-likelihood, for `glm(family=...)`. Every function is for one row, in `jax.numpy`.

    Args:
        loglik: `loglik(eta, y, **extra)`, where `eta` is the row's linear predictor.
        extra: Further scalar parameters to estimate, each with its start value. They are not constrained.
        mean: `mean(eta, **extra)`, for fitted values, predictions and marginal effects.
        variance: `variance(eta, **extra)`, for Pearson residuals and the expected information.
        sample: `sample(key, eta, **extra)`, for the parametric bootstrap.
    """

    loglik: Callable[..., Array]
    extra: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    mean: Callable[..., Array] | None = field(default=None, kw_only=True)
    variance: Callable[..., Array] | None = field(default=None, kw_only=True)
    sample: Callable[..., Array] | None = field(default=None, kw_only=True)


class CustomFamily(RowFamily):
    """A `Family` as it stood at one call. Families that trace to the same programs share their compiled code."""

    name = "a custom family"
    is_custom = can_separate = True

    def __init__(self, programs: dict[str, Staged], starts: dict[str, float]) -> None:
        super().__init__()
        self.programs, self.extra, self.starts = programs, tuple(starts), tuple(starts.values())
        self._key = (tuple(programs.items()), tuple(starts.items()))
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomFamily) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._key)

    def require(self, function: str, purpose: str) -> None:
        if function not in self.programs:
            raise DataError(f"{purpose} needs the family's {function}: pass {function}= to js.Family")

    def call(self, function: str, rows: tuple[Array, ...], parameters: tuple[Array, ...]) -> Array:
        """One of the user's functions, over arrays. `parameters` holds what they all captured, then the extras."""
        fixed = len(parameters) - len(self.extra)

        def one(*scalars: Array) -> Array:
            values = scalars[len(rows) :]
            captured = dict(zip(self.programs, unflatten_captured(self.programs.values(), values[:fixed]), strict=True))
            return self.programs[function](captured[function], *scalars[: len(rows)], *values[fixed:])

        return jnp.vectorize(one)(*rows, *parameters).astype(rows[-1].dtype)

    def loglik(self, eta: Array, y: Array, *parameters: Array) -> Array:
        # The program for single precision leads up to the other, in large batches.
        name = "rough loglik" if eta.dtype == np.float32 and "rough loglik" in self.programs else "loglik"
        return self.call(name, (eta, y), parameters)

    def mean_function(self, eta: Array, *parameters: Array) -> Array:
        return self.call("mean", (eta,), parameters)

    def mean(self, eta: Array) -> Mean:
        self.require("mean", "a fitted value, a residual or a prediction")
        return Mean(self._at("mean", eta))

    def expected_curvature(self, eta: Array) -> Array:
        return self.mean_derivatives(eta)[1] ** 2 / self._at("variance", eta)

    def runaway_signs(self, y: Array) -> Array:
        """Found by trial: the likelihood levels off far out on that side, above its value at zero."""
        xp = namespace(y, *self.parameters)

        def at(eta: float) -> Array:
            return self.terms(eta + 0 * y, y).value

        def rises(side: int) -> Array:
            far = at(side * _FAR)
            return ((xp.abs(far - at(side * _FAR / 3)) < 1e-9) & (far > at(0) + 1e-9)).astype(y.dtype)

        return rises(1) - rises(-1)

    def pearson_residual(self, eta: Array, y: Array) -> Array:
        self.require("variance", "a Pearson residual")
        return (y - self.mean(eta).value) / namespace(eta).sqrt(self._at("variance", eta))

    def deviance(self, eta: Array, y: Array) -> Array:
        raise DataError("a js.Family has no deviance, which needs a saturated model; use loglik")

    def log_density(self, eta: Array, y: Array, weight: Array, trials: Array, dispersion: Array) -> Array:
        return weight * self.terms(_finite(eta), y).value

    def _at(self, function: str, eta: Array) -> Array:
        return rowwise(_call, (self.unbound, function), _finite(eta), *self.parameters)[0]


def _finite(eta: Array) -> Array:
    xp = namespace(eta)
    return xp.where(xp.isinf(eta), xp.sign(eta) * _FAR, eta)


def _call(request: tuple[CustomFamily, str], eta: Array, *parameters: Array) -> tuple[Array]:
    return (request[0].call(request[1], (eta,), parameters),)


def _with_extras(function: Callable[..., Array], names: tuple[str, ...], *values: Array) -> Array:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _from_seed(draw: Callable[..., Array], high: Array, low: Array, *rest: Array, **extra: Array) -> Array:
    return draw(jax.random.wrap_key_data(jnp.stack([high, low]), impl="threefry2x32"), *rest, **extra)


def stage_family(family: Family, dtype: np.dtype) -> tuple[CustomFamily, Array]:
    """The family for the engine, and the traced values that its functions close over, as a vector or None."""
    try:
        starts = {str(name): float(value) for name, value in family.extra.items()}
    except (TypeError, AttributeError) as error:
        raise DataError("extra must map each name to one start value") from error
    if not all(map(math.isfinite, starts.values())):
        raise DataError("the start values in extra must be finite")

    def staged(name: str, function: Any, *arguments: Any) -> tuple[Staged, list[Array]]:
        positional = partial(_with_extras, function, tuple(starts))
        return stage(name, positional, *arguments, *[arguments[-1]] * len(starts))

    number, single = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((), np.float32)
    parts = {"loglik": staged("loglik", family.loglik, number, number)}
    if dtype != np.float32:
        parts["rough loglik"] = staged("loglik", family.loglik, single, single)
    for name, function in (("mean", family.mean), ("variance", family.variance)):
        if function is not None:
            parts[name] = staged(name, function, number)
    if family.sample is not None:
        word = jax.ShapeDtypeStruct((), np.uint32)
        parts["sample"] = staged("sample", partial(_from_seed, family.sample), word, word, number)
    captured = flatten_captured([values for _, values in parts.values()], dtype)
    return CustomFamily({name: program for name, (program, _) in parts.items()}, starts), captured

"""The result of `mle`."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, allowing, call_jitted, join, namespace, take
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.general import UNIT, Maximum, RowSum, Sample, Specification, finite_rows, row_logliks, sound_rows
from jaxstat.engine.memory import block_elements
from jaxstat.engine.profile import profile_limit
from jaxstat.engine.withhold import withhold, without_derivative
from jaxstat.errors import DataError, Status
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import Estimate
from jaxstat.inference.sandwich import Meat, Scores, meat, tally, with_null_space_blind
from jaxstat.results.base import TRACED, computed, derived
from jaxstat.results.model import ModelFit


class Layout(NamedTuple):
    """How a flat vector becomes the user's pytree of parameters."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def unravel(self, values: Array) -> Any:
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        parts = zip(ends[:-1], ends[1:], self.shapes, strict=True)
        return self.structure.unflatten(
            values[..., a:b].reshape(values.shape[:-1] + shape)[()] for a, b, shape in parts
        )


class Likelihood(NamedTuple):
    """The part of an `mle` fit that is not an array."""

    spec: Specification
    layout: Layout
    names: tuple[str, ...]
    sandwich: str | None
    origin: Any = None


def _lacking(name: str) -> Any:
    def refuse(self: Any) -> Any:
        raise DataError(
            f"{name} needs a mean, and an mle fit has only a log-likelihood; use delta, or glm with a js.Family"
        )

    return property(refuse, doc="An error: it needs a mean, and this fit has only a log-likelihood.")


class MLEFit(ModelFit):
    """A fit of a user's likelihood. `coef`, `cov` and tests are on the constrained scale, in `ravel_pytree` order."""

    _static: Likelihood
    _arrays: tuple[Maximum, Sample]

    fitted, residuals, predict, marginal_effects = map(_lacking, ("fitted", "residuals", "predict", "marginal_effects"))
    interval, leverage, cooks_distance, vif = map(_lacking, ("interval", "leverage", "cooks_distance", "vif"))

    @property
    def names(self) -> list[str]:
        """Of the parameters, from their places in `init`."""
        return list(self._static.names)

    def unravel(self, values: Any) -> Any:
        """A vector in the order of `coef`, as a pytree like `init`."""
        return self._static.layout.unravel(namespace(values).asarray(values))

    @property
    def _layout(self) -> Layout:
        return self._static.layout

    @property
    def params(self) -> Any:
        """`coef`, as a pytree like `init`."""
        return self.unravel(self.coef)

    @property
    def params_se(self) -> Any:
        """`se`, as a pytree like `init`."""
        return self.unravel(self.se)

    @property
    def _rows_in_use(self) -> np.ndarray:
        return self._data.counts()[2] > 0

    def _take(self, index: Any) -> Self:
        return take(self, index)

    @derived
    def rank(self) -> Array:
        """The number of parameters, less the directions in which the likelihood is flat."""
        return len(self.names) - (self._solution.flat != 0).any(-1).sum(-1)

    @derived
    def loglik(self) -> Array:
        """The maximum of the weighted sum."""
        return withhold(self._solution.loglik, self._failed)

    @derived
    def _by_likelihood(self) -> Estimate:
        found, spec = self._solution, self._static.spec
        xp = namespace(found.point)
        value, stretch = spec.constrain(found.point)
        ends = xp.where(found.edge < 0, 0, np.where(np.array(spec.constraints) == UNIT, 1, np.inf)).astype(value.dtype)
        unknown = (found.status >= Status.NOT_CONVERGED)[..., None] | (found.flat != 0).any(-2)
        value = xp.where((found.edge != 0) & xp.isfinite(ends), ends, value)
        no_value, fill = unknown | ((found.edge != 0) & xp.isinf(ends)), xp.where(unknown, xp.nan, ends)
        return Estimate(value, found.root * stretch[..., None], None, no_value, fill, unknown | (found.edge != 0))

    def _combine(self, rows: Array) -> Estimate:
        """Parameters along a flat direction may still have combinations that the data determine."""
        found, whole = self._solution, self._by_likelihood
        xp = namespace(found.point, rows)
        flat = (found.flat * self._static.spec.constrain(found.point)[1][..., None, :]).mT
        tolerance = float(np.finfo(flat.dtype).eps) ** 0.35
        lost = (xp.abs(rows @ flat) > tolerance * (xp.abs(rows) @ xp.abs(flat))).any(-1)
        failed = (found.status >= Status.NOT_CONVERGED)[..., None]
        masks = {"no_value": failed | (whole.no_value & (found.edge != 0)), "no_error": failed | (found.edge != 0)}
        estimate = self._sandwiched(whole._replace(**masks)).combine(rows)
        return estimate.at(estimate.value, lost)._replace(span=self.rank)

    def _for_each(self, kernel: Any, *arguments: Any) -> Any:
        """`kernel(spec, sample, solution, *arguments)` for every member."""
        found, sample = self._solution, self._data
        function = partial(call_jitted, kernel, self._static.spec)
        for _ in found.status.shape:
            function = jax.vmap(function, (0, 0, *[None] * len(arguments)))
        if self._place == TRACED:
            return function(sample, found, *arguments)

        def evaluate(sample: Sample, found: Maximum) -> Any:
            with allowing(found.point.dtype):
                return jax.device_get(function(sample, found, *arguments))

        if found.status.ndim == 0:
            return evaluate(sample.padded(found.point.dtype), found)
        length = 16 * block_elements() // (sample.values[0][0].size * len(self.names))
        return join(run_blocks(lambda at: evaluate(*take((sample, found), at)), spans(len(self), length), "evaluating"))

    def _row_scores(self) -> tuple[Scores, Array]:
        """And which rows have them."""
        n = self._held_data.values[0].shape[self._solution.status.ndim]
        return jax.tree.map(lambda field: field[..., :n], self._for_each(_scores))

    @derived
    def _meat(self) -> Meat:
        sample, kind, scores = self._data, str(self._static.sandwich), self._row_scores()[0]
        found = meat(kind, tally(kind, scores, sample.cluster, sample.copies), self.rank)
        squares = (scores.whitened**2 * scores.freq[..., None, :]).sum((-2, -1))
        found = found._replace(noise=found.noise + float(np.finfo(squares.dtype).eps) * squares[..., None])
        return with_null_space_blind(found, self._solution.nobs, self.rank)

    @computed
    def influence(self) -> Array:
        """`(n, p)`: the derivative of `coef` in each row's frequency. NaN in a dropped row."""
        scores, sound = self._row_scores()
        estimate, found = self._by_likelihood, self._solution
        lost = estimate.no_value | (found.edge != 0)
        return withhold(scores.whitened.mT @ estimate.root.mT, ~sound[..., None] | lost[..., None, :])

    def _profile(self, level: float) -> Array:
        self._check_profile(level)
        limits = self._for_each(_profile_limits, f_critical(1 - level, 1, np.inf) ** 0.5)
        xp, lost = namespace(limits), self._estimate.no_error[..., None]
        return without_derivative(xp.where(lost, xp.nan, limits), self._solution.point[..., None])

    def _title(self) -> str:
        return "Maximum likelihood"

    def _explain_status(self) -> str:
        found = self._solution
        if self.status >= Status.NOT_CONVERGED:
            return super()._explain_status()
        edge = [f"{self._named(found.edge != 0)} lies on the edge of its constraint, and has no standard error"]
        flat = [
            f"the likelihood is flat along a combination of {self._named(found.flat.any(0))}, which are not estimated"
        ]
        return "; ".join(edge * bool(found.edge.any()) + flat * bool(found.flat.any()))


def _scores(spec: Specification, sample: Sample, found: Maximum) -> tuple[Scores, Array]:
    keep = finite_rows(spec, sample, found.point)
    _, weights, freq = sample.counts()
    gradients = jax.jacfwd(partial(row_logliks, spec, sound_rows(sample, keep)[0]))(found.point)
    return Scores((gradients @ found.root).T * jnp.where(keep, weights, 0), freq), keep


def _profile_limits(spec: Specification, sample: Sample, found: Maximum, critical: Array) -> Array:
    sample, found = jax.lax.stop_gradient((sample, found))
    _, weights, freq = sample.counts()
    p, dtype = len(found.point), found.point.dtype
    objective, one = RowSum(spec, *sound_rows(sample, weights * freq > 0)), jnp.ones(1, dtype)

    def limit(row: Array) -> Array:
        wanted = (found.status < Status.NOT_CONVERGED) & ((row != 0) & found.root.any(-1)).any()
        return profile_limit(
            objective,
            found.point[None],
            found.point[None],
            row[None],
            (critical * one).astype(dtype),
            one,
            wanted[None],
        )[0]

    lower, upper = jax.lax.map(limit, jnp.concatenate([-jnp.eye(p, dtype=dtype), jnp.eye(p, dtype=dtype)])).reshape(
        2, p
    )
    return spec.constrain(jnp.stack([-lower, upper]))[0].T

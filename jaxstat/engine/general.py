"""Maximum likelihood for any row log-likelihood, on the same Newton solver and implicit rule as the GLMs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array, call_jitted, namespace
from jaxstat.engine.blocks import padded_length, sum_tiles
from jaxstat.engine.devices import kernel_elements
from jaxstat.engine.implicit import point_tangent, reach, root_tangent
from jaxstat.engine.newton import Curvature, Evaluation, Policy, newton
from jaxstat.engine.optimizers import approach
from jaxstat.engine.spectra import absolute_root, balanced_eigen
from jaxstat.engine.waist import Waist
from jaxstat.errors import Status
from jaxstat.families.staging import Staged

FREE, POSITIVE, UNIT = range(3)
UNREAD = np.dtype(np.int8)
"""The type of the zeros that stand for a column that the likelihood does not read. Integers that it reads are wider."""


class Specification(NamedTuple):
    """What shapes the compiled code."""

    loglik: Staged
    """Of a flat vector of parameters and a tuple of one row's values."""
    constraints: tuple[int, ...]
    optimizer: Any
    tol: float
    max_iter: int

    def constrain(self, point: Array) -> tuple[Array, Array]:
        """The parameters at an unconstrained point, and their derivatives in it."""
        xp, kinds = namespace(point), np.array(self.constraints)
        if not kinds.any():
            return point, xp.ones_like(point)
        positive = xp.exp(xp.where(kinds == POSITIVE, point, 0))
        unit = 1 / (1 + xp.exp(-xp.where(kinds == UNIT, point, 0)))
        value = xp.where(kinds == FREE, point, xp.where(kinds == UNIT, unit, positive))
        return value, xp.where(kinds == UNIT, unit * (1 - unit), positive)

    def release(self, params: Array) -> Array:
        xp, kinds = namespace(params), np.array(self.constraints)
        return xp.where(kinds == FREE, params, xp.log(params / xp.where(kinds == UNIT, 1 - params, 1)))


class Sample(NamedTuple):
    """One member's data. Rows lie along the first axis of each of `values`."""

    values: tuple[Array, ...]
    captured: tuple[Array, ...]
    """The caller's traced values that the likelihood closes over."""
    weights: Array = None
    freq: Array = None
    cluster: Array = None
    copies: Array = None

    def rows(self, index: Array) -> "Sample":
        return jax.tree.map(lambda field: field[index], self._replace(captured=()))._replace(captured=self.captured)

    def padded(self, dtype: np.dtype) -> "Sample":
        """With missing rows added, so that nearby lengths share their compiled code. Only the host's arrays are."""
        if namespace(*jax.tree.leaves(self)) is not np:
            return self
        n = len(self.values[0])
        added = padded_length(max(n, 64), 4 if n < 1 << 14 else 16) - n

        def pad(field: np.ndarray, fill: float = 0) -> np.ndarray:
            return np.concatenate([field, np.full((added, *field.shape[1:]), fill, field.dtype)])

        freq = pad(np.ones(n, dtype) if self.freq is None else self.freq, np.nan)
        return jax.tree.map(pad, self._replace(freq=None, captured=()))._replace(freq=freq, captured=self.captured)

    def for_engine(self) -> "Sample":
        return self._replace(copies=None)

    def counts(self) -> tuple[Array, Array, Array]:
        """Which rows are complete; and each row's prior weight and frequency, which are zero if it is not."""
        xp = namespace(*jax.tree.leaves(self))
        fields = jax.tree.leaves(self._replace(captured=()))
        present = ~xp.stack([xp.isnan(field).reshape(len(field), -1).any(-1) for field in fields]).any(0)
        weights, freq = (
            xp.where(present, 1.0 if factor is None else factor, 0) for factor in (self.weights, self.freq)
        )
        return present, weights, xp.where(weights != 0, freq, 0)


class Maximum(NamedTuple):
    """Every number is a finite float."""

    point: Array
    """On the unconstrained scale, as are `root` and `flat`."""
    root: Array
    flat: Array
    """Its rows are the directions in which the likelihood does not change, or zero."""
    edge: Array
    """-1 or +1 for a parameter at the lower or the upper end of its constraint, else 0."""
    loglik: Array
    nobs: Array
    n_missing: Array
    status: Array
    n_iter: Array


def row_logliks(spec: Specification, sample: Sample, point: Array) -> Array:
    params = spec.constrain(point)[0]
    return jax.vmap(lambda *row: spec.loglik(sample.captured, params, row))(*sample.values).astype(point.dtype)


def sound_rows(sample: Sample, keep: Array) -> tuple[Sample, Array]:
    """`sample` with a copy of a kept row in place of each other row, and each row's total weight."""
    _, weights, freq = sample.counts()
    stand_in = jnp.argmax(jnp.where(keep, weights * freq, -1))

    def replace(field: Array) -> Array:
        return jnp.where(keep.reshape(-1, *[1] * (field.ndim - 1)), field, lax.stop_gradient(field[stand_in]))

    return sample._replace(values=tuple(map(replace, sample.values))), jnp.where(keep, weights * freq, 0)


def finite_rows(spec: Specification, sample: Sample, point: Array) -> Array:
    """The complete rows whose likelihood is finite, as those of weight zero need not be."""
    return sample.counts()[0] & jnp.isfinite(row_logliks(spec, *lax.stop_gradient((sample, point))))


class RowSum(NamedTuple):
    """The weighted log-likelihood of sound rows, as an objective for the solver."""

    spec: Specification
    sample: Sample
    weight: Array

    @property
    def has_value(self) -> bool:
        return True

    def value(self, point: Array) -> Array:
        return row_logliks(self.spec, self.sample, point) @ self.weight.astype(point.dtype)

    def expand(self, point: Array) -> tuple[Array, Array, Array, Array]:
        """The value, the gradient, minus the Hessian, and the total size of the rows' terms."""
        waist = Waist.of(self.spec.loglik.jaxpr)

        def bind(point: Array, row: tuple) -> list[Any]:
            return self.spec.loglik.bind(self.sample.captured, self.spec.constrain(point)[0], row)

        def of_rows(sample: Sample, weight: Array) -> tuple[Array, ...]:
            def gradient(point: Array) -> tuple[Array, tuple[Array, ...]]:
                terms, back = jax.vjp(partial(row_logliks, self.spec, sample), point)
                (slope,) = back(weight)
                return slope, (terms, slope)

            if waist.is_narrow:
                terms, slope, hessian = (
                    a.astype(point.dtype) for a in waist.expand(bind, point, sample.values, weight)
                )
            else:
                hessian, (terms, slope) = jax.jacfwd(gradient, has_aux=True)(point)
            return terms @ weight, slope, -(hessian + hessian.T) / 2, jnp.abs(terms) @ weight

        weight, n = self.weight.astype(point.dtype), len(self.weight)
        length = max(4 * kernel_elements() // len(point), 256)

        def part(cut: Callable[..., Array], fresh: Array) -> tuple[Array, ...]:
            values = tuple(cut(field, 0) for field in self.sample.values)
            return of_rows(self.sample._replace(values=values), cut(weight) * fresh)

        return sum_tiles(part, n, length)

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        (only,) = point
        value, gradient, information, size = (part[None] for part in self.expand(only))
        # Whether the Hessian is definite is judged once the search has ended.
        root = absolute_root(information, _flat_below(point))
        root = jnp.where(jnp.isfinite(information).all((-2, -1), keepdims=True), root, jnp.nan)
        return Evaluation(value, gradient, size, Curvature(root, jnp.ones(len(point), bool)))

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        # A long step in a logarithm could land on the plateau beside a constraint's edge.
        stretch = jnp.abs(jnp.where(np.array(self.spec.constraints) == FREE, 0, step)).max(-1)
        if any(self.spec.constraints):  # At an edge every row can be certain, with a log-likelihood of zero.
            reference = jnp.maximum(reference, 1e-6 * self.weight.sum().astype(point.dtype))
        return jnp.sqrt(slope / jnp.where(slope > 0, reference, 1)), jnp.minimum(1, 3 / stretch)


class _Polish(NamedTuple):
    count: Array
    point: Array
    step: Array
    value: Array
    information: Array
    earlier_diagonal: Array


def _flat_below(point: Array) -> float:
    return float(np.finfo(point.dtype).eps) ** 0.72


def _maximise(spec: Specification, sample: Sample, start: Array) -> Maximum:
    present, weights, freq = sample.counts()
    objective = RowSum(spec, *sound_rows(sample, weights * freq > 0))
    nobs = freq.sum()
    valid = (nobs > 0) & jnp.isfinite(weights @ freq)
    if sample.weights is not None or sample.freq is not None:
        valid = valid & (jnp.minimum(weights, freq) >= 0).all()
    near: Array = start
    steps: Array = 0
    budget: Array = spec.max_iter
    if spec.optimizer != "newton":
        near, steps, arrived = approach(objective, spec.optimizer, start, spec.max_iter)
        budget = jnp.where(arrived, 100, 0)
    end = newton(objective, near[None], Policy(spec.tol, jnp.where(valid, budget, 0), persistent=True))
    valid = valid & jnp.isfinite(objective.value(start))

    def polish(state: _Polish) -> _Polish:
        point = state.point + state.step
        value, gradient, information, size = objective.expand(point)
        root = absolute_root(information[None], _flat_below(point))[0]
        step = root @ (gradient @ root)
        step = step * objective.measure(point[None], step[None], size, size)[1]
        return _Polish(state.count + 1, point, step, value, information, jnp.diagonal(state.information))

    def unsettled(state: _Polish) -> Array:
        # A parameter that is running off gains next to nothing, but one more step still changes its curvature.
        still = jnp.abs(state.step) <= _flat_below(start) * jnp.abs(state.point)
        return (state.count == 0) | ((state.count == 1) & ~still.all())

    zero = jnp.zeros_like(start)
    first = _Polish(jnp.zeros((), jnp.int32), end.estimate[0], zero, zero[0], jnp.diag(zero), zero)
    count, point, step, value, information, before = lax.while_loop(unsettled, polish, first)
    running = (count == 2) & (jnp.diagonal(information) < 0.8 * before)
    edge = jnp.where(running & (np.array(spec.constraints) != FREE), jnp.sign(step), 0)
    inside = (edge == 0)[:, None] & (edge == 0)
    scale, sizes, vectors = (a[0] for a in balanced_eigen(jnp.where(inside, information, jnp.eye(len(point)))[None]))
    is_flat = sizes < _flat_below(point)
    root = jnp.where(
        is_flat | (edge != 0)[:, None], 0, vectors / scale[:, None] / jnp.sqrt(jnp.where(is_flat, 1, sizes))
    )
    flat = jnp.where(is_flat & (jnp.abs(vectors) > _flat_below(point) ** 0.5), vectors / scale[:, None], 0).T

    saddle = sizes[0] < -(_flat_below(point) ** 0.6)
    good = valid & end.converged[0] & ~saddle & ~(running & (edge == 0)).any() & jnp.isfinite(value + information.sum())
    status = jnp.where(edge.any(), Status.BOUNDARY, jnp.where(is_flat.any(), Status.RANK_DEFICIENT, Status.OK))
    status = jnp.where(valid, jnp.where(good, status, Status.NOT_CONVERGED), Status.INVALID)
    estimates = (jnp.where(good, field, 0) for field in (root, flat, edge, value))
    counts = (jnp.where(valid, nobs, 0), (~present).sum(), status, steps + end.n_iter[0])
    return Maximum(
        *(field.astype(start.dtype) for field in (jnp.where(good, point, jnp.nan_to_num(start)), *estimates, *counts))
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(spec: Specification, sample: Sample, start: Array) -> Maximum:
    with jax.default_matmul_precision("highest"):
        return _maximise(spec, sample, start)


@_differentiable.defjvp
def _differentiate(
    spec: Specification, primals: tuple[Sample, Array], tangents: tuple[Sample, Array]
) -> tuple[Maximum, Maximum]:
    (sample, start), change = primals, tangents[0]
    found = _differentiable(spec, sample, start)
    alive = found.status < Status.NOT_CONVERGED
    keep = finite_rows(spec, sample, found.point) & alive

    def value(sample: Sample, point: Array) -> Array:
        return RowSum(spec, *sound_rows(sample, keep)).value(point)

    def score(sample: Sample, point: Array) -> Array:
        return jax.grad(value, 1)(sample, point) @ found.root

    def information(sample: Sample, point: Array) -> Array:
        return -jax.jacfwd(score, 1)(sample, point) @ found.root

    with jax.default_matmul_precision("highest"):
        moved = found.root @ point_tangent(score, sample, change, found.point, found.root)
        motion, route = ((sample, found.point), (change, moved)), reach(alive, change)
        loglik, nobs = jax.jvp(lambda sample, point: (value(sample, point), sample.counts()[2].sum()), *motion)[1]
        root = root_tangent(information, motion, found.root)
    changes = {"point": moved + route, "root": root + route, "loglik": loglik + route, "nobs": nobs}
    return found, jax.tree.map(jnp.zeros_like, found)._replace(**{k: v.astype(start.dtype) for k, v in changes.items()})


def maximise(spec: Specification, sample: Sample, start: Array) -> Maximum:
    return call_jitted(_in_blocks_of, (spec, kernel_elements()), sample, start)


def _in_blocks_of(static: tuple[Specification, int], sample: Sample, start: Array) -> Maximum:
    """The block size is part of what is compiled."""
    return _differentiable(static[0], sample, start)

"""Quantities that need the data again, row by row: in blocks on the host, whole when traced."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, every, namespace
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import block_elements, floor_power, refuse_oversized
from jaxstat.engine.predictor import product
from jaxstat.engine.problem import Problem, Rows, Settings, Solution, clean_rows, design_row_sizes
from jaxstat.errors import Status
from jaxstat.families import GLMFamily, RowFamily
from jaxstat.families.distributions import Mean

TAKE_FEWER = "Take some members at a time: fit[a:b]"


class Block(NamedTuple):
    """Some rows of some members. `values` are the members' own numbers, each with an axis for the rows."""

    problem: Problem
    solution: Solution
    values: tuple[Array, ...]


class Fitted(NamedTuple):
    """Some rows at the estimate."""

    data: Problem
    """With zeros in `X` for what is not finite."""
    rows: Rows
    family: RowFamily
    """Given its parameters."""
    used: Array
    eta: Array
    """Infinite in separated rows, and harmless in rows that are not used."""


def take_members(problem: Problem, index: Array) -> Problem:
    """Like `Problem.members`, for a result's data, whose member axis may have length 1 and broadcast."""
    alike = slice(None) if isinstance(index, slice) or np.ndim(index) else 0
    fields = zip(problem, problem.batched, strict=True)
    return Problem(*(field[index if len(field) > 1 else alike] if own else field for field, own in fields))


def over_rows(
    function: Callable[[Block], Array],
    problem: Problem,
    solution: Solution,
    codes: np.ndarray | None,
    values: tuple[Array, ...] = (),
    *,
    total: bool = False,
) -> Array:
    """`function`'s value in every row, or each member's total. With `codes`, each row has its own member, or -1."""
    solution = solution._replace(root=None, expected_root=None, extra_root=None)
    dtype, (n, q) = solution.coef.dtype, problem.X.shape[-2:]

    def apply(problem: Problem, solution: Solution, values: tuple[Array, ...]) -> Array:
        xp = namespace(*problem, solution.coef)
        return function(
            Block(problem.within(xp, dtype), solution, tuple(xp.asarray(value)[..., None] for value in values))
        )

    def reduce(result: Array) -> Array:
        return result.sum(-1) if total else result

    if namespace(*problem, solution.coef, *values) is not np:
        return reduce(apply(problem, solution, values))
    budget = 2 * block_elements()
    width = q + 1 if solution.gaps is not None or problem.X.ndim > 2 or codes is not None else 1
    if codes is not None:

        def own_members(at: slice) -> Array:
            members = jax.tree.map(lambda field: field[codes[at]], (solution, values))
            return apply(problem.rows(np.arange(at.start, at.stop)[:, None]), *members)[:, 0]

        length = 8 * budget // (width * (1 if solution.gaps is None else width))
        result = np.concatenate([np.zeros(0, dtype), *run_blocks(own_members, spans(n, length), "evaluating")])
        if total:
            return np.bincount(codes + 1, result, len(solution.coef) + 1)[1:].astype(dtype)
        return np.where(codes < 0, np.nan, result)
    if solution.coef.ndim == 1:
        length = min(8 * budget // ((min(q, 16 + q // 4) + 8) * math.prod(problem.X.shape[:-2])), budget // 4)
        blocks = spans(n, floor_power(length)) or [slice(0)]
        parts = run_blocks(lambda at: reduce(apply(problem.rows(at), solution, values)), blocks, "evaluating")
        return np.sum(parts, axis=0) if total else np.concatenate(parts, axis=-1)

    if not total:
        refuse_oversized(
            len(solution.coef) * n * dtype.itemsize, f"{n:,} rows of {len(solution.coef):,} members", TAKE_FEWER
        )

    def some_members(at: slice) -> Array:
        return reduce(apply(take_members(problem, at), *jax.tree.map(lambda field: field[at], (solution, values))))

    return np.concatenate(
        run_blocks(some_members, spans(len(solution.coef), budget // max(n * width, 1)), "evaluating")
    )


def profiled_loss(family: RowFamily, deviance: Array, weights: Array, freq: Array) -> Array:
    """Minus twice the log-likelihood, less a constant, of a family whose dispersion is set to `deviance / nobs`."""
    assert isinstance(family, GLMFamily)
    nobs = freq.sum(-1, dtype=np.float64)
    if family.name == "gaussian":
        return nobs * np.log(deviance)
    if np.ptp(weights) == 0:
        weights, freq = weights[:1], nobs[..., None]
    one = np.ones(1)
    saturated = family.distribution.log_density(Mean(one, 0 * one), one, weights, None, (deviance / nobs)[..., None])
    return -2 * (freq * saturated).sum(-1)


def finite_part(X: Array) -> tuple[Array, Array]:
    """`X` with zeros for what is not finite, and `design_row_sizes`."""
    xp = namespace(X)
    sizes = design_row_sizes(X if xp is np else jax.lax.stop_gradient(X))
    return (X if xp is np and np.isfinite(sizes).all() else xp.where(xp.isfinite(X), X, 0)), sizes


@np.errstate(all="ignore")
def finite_predictor(X: Array, solution: Solution, intercept: bool) -> tuple[Array, Array, Array]:
    """`finite_part`, and the linear predictor without any offset."""
    # Most rows are finite, which their predictors show without another pass.
    if namespace(X, solution.coef) is np and every(solution.coef):
        eta = product(X, solution.coef, solution.shift, intercept)
        if every(np.isfinite(eta)):
            return X, np.zeros(X.shape[:-1], eta.dtype), eta
    X, sizes = finite_part(X)
    return X, sizes, product(X, solution.coef, solution.shift, intercept)


def at_estimate(problem: Problem, solution: Solution, settings: Settings, with_zero_freq: bool = False) -> Fitted:
    """`with_zero_freq` keeps rows of frequency zero where their terms are finite, for the derivative in it."""
    xp = namespace(*problem, solution.coef)
    problem = problem.within(xp, settings.dtype)
    X, sizes, eta = finite_predictor(problem.X, solution, settings.intercept)
    rows = clean_rows(problem, settings.family, sizes)[0]
    eta = eta if rows.offset is None else eta + rows.offset
    family, used = rows.family(settings.family, solution.extra), rows.used
    if with_zero_freq and problem.freq is not None and xp is not np:
        complete = clean_rows(problem._replace(freq=None), settings.family, sizes)[0].weight > 0
        finite = xp.isfinite(sum(term**2 for term in family.derivatives(jax.lax.stop_gradient(eta), rows.y)))
        used = used | (complete & (problem.freq == 0) & finite & family.contains(eta))
    used = used & (solution.status < Status.NOT_CONVERGED.value)[..., None]
    if solution.gaps is not None and settings.family.can_separate:
        movement = product(X, solution.gaps.direction, solution.shift, settings.intercept)
        eta = xp.where(movement > 0.5, xp.inf, xp.where(movement < -0.5, -xp.inf, eta))
    return Fitted(problem._replace(X=X), rows, family, used, xp.where(used, family.clipped(eta), family.harmless_eta))


def one_member_axis(data: Problem, lead: tuple[int, ...]) -> Problem:
    """The engine takes one member axis, of full length. A result may have several, and some of length 1."""
    xp = namespace(*data)

    def flatten(field: Array, axes: int) -> Array:
        return xp.broadcast_to(field, lead + field.shape[-axes:]).reshape(int(np.prod(lead)), *field.shape[-axes:])

    return Problem(*(flatten(a, 1 + (a is data.X)) if own else a for a, own in zip(data, data.batched, strict=True)))

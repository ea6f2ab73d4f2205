"""One fit on concrete arrays."""

import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, fetch, run_compiled, take
from jaxstat.engine.blocks import host_arithmetic, padded_length
from jaxstat.engine.careful import fit_careful
from jaxstat.engine.cone import settle_signs
from jaxstat.engine.designs import WIDE_FROM
from jaxstat.engine.memory import refuse_oversized
from jaxstat.engine.packing import pack, unpack
from jaxstat.engine.problem import Problem, Settings, Solution, unfitted
from jaxstat.engine.quantile import least_squares_of, quantile_single
from jaxstat.engine.quick import fit_stacked
from jaxstat.engine.sharded import fit_sharded, is_for_devices
from jaxstat.engine.tall import TALL_ELEMENTS, fit_tall
from jaxstat.errors import Status


def fit_single(settings: Settings, problem: Problem, repeated: bool) -> Solution:
    """A small fit whose shape may be `repeated` is compiled whole once it has been; any other is stepped."""
    if settings.quantile:
        small, problem = repeated and problem.X.size < 1 << 15, fetch(problem)
        plain = fit_single(least_squares_of(settings)._replace(single=False), problem, small)
        return quantile_single(settings, problem, plain, small)
    n, q = problem.X.shape
    solution = None
    if not settings.firth and is_for_devices(problem):
        solution = fit_sharded(settings, problem)
        if solution.status[0] != Status.NOT_CONVERGED.value:
            return take(solution, 0)
        solution, repeated = None, False
    problem = fetch(problem)
    if (
        repeated
        and (q < WIDE_FROM or n * q < 1 << 15)
        and n * (q + 4) <= (TALL_ELEMENTS // 32 if settings.firth else TALL_ELEMENTS)
    ):
        solution = _fit_small(settings, problem)
    if solution is not None and solution.status != Status.NOT_CONVERGED.value:
        return solution._replace(gaps=None) if settings.firth and not solution.status else solution
    with host_arithmetic():
        if solution is not None:
            solution = take(solution, None)
        elif settings.firth and n * q < 1 << 15:
            # On few rows the penalised likelihood may have several maxima. This finds the one that a batch does.
            solution = unfitted(settings, 1, q + settings.intercept, np)
        else:
            solution = fit_tall(settings, problem)
        if solution.status[0] == Status.NOT_CONVERGED:
            if n * q > TALL_ELEMENTS:
                cause = "aliased columns under Firth's penalty" if settings.firth else "separation, a boundary"
                cause += " or very uneven weights"
                refuse_oversized(40 * n * (q + 4), f"with {cause}, {n:,} rows are held in memory, and", "Fit a sample")
            problem = problem.astype(settings.dtype)
            solution = settle_signs(settings, problem, fit_careful(settings, problem, solution._replace(gaps=None)))
    return take(solution, 0)


def _fit_small(settings: Settings, problem: Problem) -> Solution | None:
    n, q = problem.X.shape
    vectors = problem.vectors
    table = np.zeros((q + len(vectors), padded_length(max(n, 64), 4)), settings.dtype)
    table[:q, :n] = problem.X.T
    for row, values in enumerate(vectors.values(), q):
        table[row, :n] = values
    table[q, n:] = np.nan
    others = [
        None if a is None else a.astype(settings.dtype) for a in (problem.start, problem.ridge, problem.parameters)
    ]
    static = settings, tuple(vectors)
    packed = run_compiled(_small_kernel, static, table, *others, dtype=settings.dtype, if_frequent=True)
    return None if packed is None else unpack(packed, settings, q + settings.intercept, table.shape[1] - n)


def _small_kernel(
    static: tuple[Settings, tuple[str, ...]], table: Array, start: Array, ridge: Array, parameters: Array
) -> Array:
    settings, given = static
    q = len(table) - len(given)
    vectors = dict(zip(given, table[q:], strict=True))
    problem = Problem(table[:q].T, start=start, ridge=ridge, parameters=parameters, **vectors)
    if settings.firth:
        return pack(fit_careful(settings, problem, unfitted(settings, 1, q + settings.intercept, jnp)))[0]
    return pack(fit_stacked(settings, problem, 1))[0]

"""The engine's one entry point."""

import numpy as np

from jaxstat.backend import fetch, is_traced
from jaxstat.engine.batch import fit_batch
from jaxstat.engine.groups import Groups, fit_groups
from jaxstat.engine.members import Members
from jaxstat.engine.narrow import about_origin
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.quantile import least_squares_of, quantile_traced
from jaxstat.engine.single import fit_single
from jaxstat.engine.traced import fit_traced


def solve(settings: Settings, problem: Problem, groups: Groups | None = None, *, repeated: bool = False) -> Solution:
    """Fit NumPy or traced arrays. `repeated` says that their shape is likely to come again."""
    problem = problem.for_engine()
    traced = is_traced(*problem)
    inner = settings.for_kernels() if traced else settings
    if inner.dtype == np.float32:
        problem, origin = about_origin(settings, problem)
        return origin.restore(_solve(inner, problem, groups, repeated, traced), settings.dtype)
    return _solve(settings, problem, groups, repeated, traced)


def _solve(settings: Settings, problem: Problem, groups: Groups | None, repeated: bool, traced: bool) -> Solution:
    if traced and settings.quantile:
        return quantile_traced(settings, problem, fit_traced(least_squares_of(settings), problem))
    if traced:
        return fit_traced(settings, problem)
    if groups is not None:
        return fit_groups(settings, fetch(problem), groups)
    size = problem.size
    if size is None:
        return fit_single(settings, problem, repeated)
    return fit_batch(settings, Members(size, problem.members, repeated, problem.largest_ridge))

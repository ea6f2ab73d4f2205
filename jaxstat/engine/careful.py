"""The second path, for members that the first could not certify: aliased, separated, ill-conditioned or bounded."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, choose, every, namespace, update_members, while_loop
from jaxstat.engine.basis import orthonormalise
from jaxstat.engine.boundary import feasible_start, maximise_bounded, soften
from jaxstat.engine.designs import Stacked, to_columns
from jaxstat.engine.firth import maximise_penalised
from jaxstat.engine.gaps import coefficient_limits
from jaxstat.engine.likelihood import Likelihood
from jaxstat.engine.newton import Policy, newton
from jaxstat.engine.overdispersion import Peak
from jaxstat.engine.problem import Census, Gaps, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import Estimates, complete, conclude, least_squares, leave_basis, member_rows
from jaxstat.engine.separation import Partition, remove_separated, suspect_rows
from jaxstat.engine.sources import InMemory
from jaxstat.engine.starts import best_of, default_start, levelled, total_value, with_extras
from jaxstat.errors import Status
from jaxstat.families import GLMFamily, RowFamily

_STEPS_BETWEEN_TESTS = 4
_MOST_FUTILE_BASES = 16


class _Search(NamedTuple):
    partition: Partition
    point: Array
    root: Array
    n_iter: Array
    budget: Array
    """The steps that each member may take before its next test; zero once it is finished."""
    converged: Array
    futile: Array
    """How many tests in a row have found the search stuck, and changed the basis without taking a row out."""


def prepare(settings: Settings, problem: Problem, count: int) -> tuple[Array, Rows, Census, Partition]:
    """Finite columns, clean rows, and a basis on all the rows in use."""
    xp = namespace(*problem)
    columns = to_columns(problem.X if problem.X.ndim == 3 else problem.X[None], settings.intercept)
    sizes = design_row_sizes(columns.mT) if xp is np else xp.abs(columns).sum(-2)
    rows, census = member_rows(problem, settings, sizes, count)
    columns = columns if xp is np and every(np.isfinite(sizes)) else xp.where(xp.isfinite(columns), columns, 0)
    used = (rows.weight > 0) & census.valid[:, None]
    if isinstance(settings.family, GLMFamily) and settings.family.is_bounded:
        # A row that no coefficient can move, and that sits on the edge it favours, has nothing to say.
        resting = settings.family.room(0 * rows.y + (0 if rows.offset is None else rows.offset)) == 0
        used = used & ~(resting & (columns == 0).all(-2) & settings.family.at_edge(rows.y))
    basis = orthonormalise(columns, used, settings.intercept, ridge=rows.ridge)
    return columns, rows, census, Partition(used, basis, xp.zeros_like(basis.shift))


def fit_careful(settings: Settings, problem: Problem, earlier: Solution) -> Solution:
    """Fit the members again. `earlier` holds the common path's last iterates, which are often a good start."""
    xp = namespace(earlier.coef)
    columns, rows, census, partition = prepare(settings, problem, len(earlier.coef))
    used, full, _ = partition
    likelihood = careful_likelihood(settings.family, rows, partition)
    given = None if problem.start is None else full.coordinates(xp.broadcast_to(problem.start, full.shift.shape), 0)
    if settings.family.is_least_squares:
        fit = least_squares(likelihood, settings)
    elif settings.firth:
        fit = _fit_firth(settings, likelihood, given)
    else:
        start, n_iter = _start(settings, rows, partition, earlier, given)
        fit, partition = _fit_glm(settings, columns, rows, partition, start, n_iter)

    basis = partition.basis
    status = xp.where(full.kept.all(-1), Status.OK, Status.RANK_DEFICIENT)
    status = xp.where((partition.active != used).any(-1), Status.SEPARATED, status)
    solution = conclude(leave_basis(fit, basis), basis.shift, census, status, settings)

    null = xp.where(full.kept[..., None], basis.null, recentre(full.null, (basis.shift - full.shift)[:, None]))
    slack = xp.where(full.kept, basis.slack, full.slack)
    gaps = Gaps(full.dropped, null, slack, partition.direction, None)
    gaps = gaps._replace(limits=coefficient_limits(gaps, basis.shift, settings.intercept))
    return solution._replace(gaps=choose(solution.status < Status.NOT_CONVERGED, gaps, Gaps.none(basis.shift)))


def careful_likelihood(family: RowFamily, rows: Rows, partition: Partition) -> Likelihood:
    basis = partition.basis
    xp = namespace(basis.shift)
    rows = rows._replace(weight=xp.where(partition.active, rows.weight, 0)).penalised(basis.transform)
    return Likelihood(InMemory(Stacked(basis.columns), rows, xp.ones_like(basis.shift), basis.dropped), family, True)


def _start(
    settings: Settings, rows: Rows, partition: Partition, earlier: Solution, given: Array
) -> tuple[Array, Array]:
    """The common path's last iterate if that was getting somewhere, else the default start; and the steps so far."""
    xp, family = namespace(earlier.coef), settings.family.first
    likelihood = careful_likelihood(family, rows, partition)
    # Only on a concave likelihood is any iterate as good as another: elsewhere it may be jammed, or on another hill.
    warm = (earlier.n_iter >= 4) & family.is_concave

    def default(_: Array, rows: Rows, partition: Partition) -> Array:
        likelihood = careful_likelihood(family, rows, partition)
        return feasible_start(likelihood) if family.is_bounded else default_start(likelihood, settings.intercept)

    last = with_extras(likelihood, partition.basis.coordinates(earlier.coef, earlier.shift))
    start = update_members(~warm, default, last, rows, partition)
    if rows.offset is not None and settings.intercept and not family.is_bounded:
        start = best_of(likelihood, start, *levelled(likelihood, default(start, rows, partition)))
    if given is not None and not family.is_concave:
        given = with_extras(likelihood, given)
        start = choose(xp.isfinite(total_value(likelihood, given)), given, start)
    return start, xp.where(warm, earlier.n_iter, 0).astype(xp.int32)


def _fit_firth(settings: Settings, likelihood: Likelihood, start: Array) -> Estimates:
    start = default_start(likelihood, settings.intercept) if start is None else start
    policy = Policy(settings.tol, settings.max_iter, persistent=True, divisible=True)
    return complete(likelihood, settings, maximise_penalised(likelihood, start, policy), policy)


def _fit_glm(
    settings: Settings, columns: Array, rows: Rows, partition: Partition, start: Array, n_iter: Array
) -> tuple[Estimates, Partition]:
    """Returns the fit of the rows that are not separated, and those rows."""
    xp = namespace(start)
    family = settings.family.first
    policy = Policy(settings.tol, settings.max_iter, persistent=True, divisible=True)
    on_edge = xp.zeros(len(start), bool)
    if family.can_separate:
        partition, start, root, n_iter, _, converged, _ = _separate(settings, columns, rows, partition, start, n_iter)
    likelihood = careful_likelihood(family, rows, partition)
    if family.is_bounded:
        end, converged, on_edge = maximise_bounded(likelihood, start, policy)
        start, root, n_iter = end.estimate, end.curvature.root, n_iter + end.n_iter
    elif not family.can_separate:
        end = newton(likelihood, start, policy._replace(max_iter=settings.max_iter - n_iter))
        start, root, n_iter, converged = end.estimate, end.curvature.root, n_iter + end.n_iter, end.converged
    fit = complete(likelihood._replace(family=settings.family), settings, Peak(start, root, n_iter, converged), policy)
    # Wald's theory fails on an edge of the mean's range, so such a member has estimates and no covariance.
    on_edge = on_edge & (fit.on_edge | (family is settings.family))
    roots = (fit.root, fit.expected_root)
    root, expected_root = choose(on_edge, jax.tree.map(xp.zeros_like, roots), roots)
    certified = fit.certified | (converged & on_edge)
    return fit._replace(
        root=root, expected_root=expected_root, certified=certified, on_edge=fit.on_edge | on_edge
    ), partition


def _separate(
    settings: Settings, columns: Array, rows: Rows, partition: Partition, start: Array, n_iter: Array
) -> _Search:
    """Take a few Newton steps, take out the rows proved to be separated, and repeat until the rest converge."""
    xp, family, p = namespace(start), settings.family.first, columns.shape[-2]
    signs = rows.family(family, start[:, p:]).runaway_signs(rows.y)

    def allowance(n_iter: Array, steps: Array) -> Array:
        return xp.clip(settings.max_iter - n_iter, 0, steps).astype(xp.int32)

    def advance(search: _Search, columns: Array, rows: Rows, signs: Array) -> _Search:
        old = search.partition
        likelihood = careful_likelihood(family, rows, old)
        if family.is_bounded:
            likelihood = soften(likelihood, 0.5)
        end = newton(likelihood, search.point, Policy(settings.tol, search.budget, persistent=True, divisible=True))
        suspects = suspect_rows(likelihood, end, signs) & (search.budget > 0)[:, None]
        test = partial(remove_separated, settings.intercept)
        new = update_members(suspects.any(-1), test, old, columns, suspects, signs, end, rows.ridge)
        shrunk = (new.active != old.active).any(-1)
        rebased = shrunk | (~end.curvature.proper & suspects.any(-1) & (end.n_iter > 0))
        point = choose(rebased, new.basis.coordinates(old.basis.coefficients(end.point), old.basis.shift), end.estimate)
        n_iter = search.n_iter + end.n_iter
        # With every row separated there is nothing left to fit.
        empty = ~new.active.any(-1)
        point = xp.where(empty[:, None] & (xp.arange(point.shape[-1]) < p), 0, point)
        converged = (end.converged & ~shrunk) | empty
        futile = xp.where(rebased & ~shrunk & (end.n_iter < search.budget), search.futile + 1, 0)
        finished = converged | (~rebased & (end.n_iter < search.budget)) | (futile >= _MOST_FUTILE_BASES)
        budget = xp.where(finished, 0, allowance(n_iter, _STEPS_BETWEEN_TESTS))
        root = choose(empty, xp.zeros_like(search.root), end.curvature.root)
        return _Search(new, point, root, n_iter, budget, converged, futile)

    # A warm start has had its first steps already.
    budget = allowance(n_iter, xp.where(n_iter > 0, 1, _STEPS_BETWEEN_TESTS))
    root = xp.zeros((*start.shape, start.shape[-1]), start.dtype)
    first = _Search(partition, start, root, n_iter, budget, xp.zeros(len(start), bool), xp.zeros_like(budget))
    return while_loop(
        lambda search: (search.budget > 0).any(),
        lambda search: update_members(search.budget > 0, advance, search, columns, rows, signs),
        first,
    )

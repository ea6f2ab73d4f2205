"""The second path, for members that the first could not certify: aliased, separated, ill-conditioned or bounded."""

from functools import partial
from typing import NamedTuple

from jaxstat.backend import Array, choose, namespace, update_members, while_loop
from jaxstat.engine.basis import orthonormalise
from jaxstat.engine.boundary import feasible_start, maximise_bounded, soften
from jaxstat.engine.designs import Stacked, to_columns
from jaxstat.engine.firth import Penalised
from jaxstat.engine.gaps import coefficient_limits
from jaxstat.engine.likelihood import Likelihood
from jaxstat.engine.newton import Policy, newton
from jaxstat.engine.problem import Gaps, Problem, Rows, Settings, Solution, recentre
from jaxstat.engine.quick import Estimates, complete, conclude, least_squares, leave_basis, member_rows
from jaxstat.engine.separation import Partition, remove_separated, suspect_rows
from jaxstat.engine.sources import InMemory
from jaxstat.errors import Status

_STEPS_BETWEEN_TESTS = 4


class _Search(NamedTuple):
    partition: Partition
    point: Array
    root: Array
    n_iter: Array
    budget: Array
    """The steps that each member may take before its next test; zero once it is finished."""
    converged: Array


def fit_careful(settings: Settings, problem: Problem, earlier: Solution) -> Solution:
    """Fit the members again. `earlier` holds the common path's last iterates, which are often a good start."""
    xp = namespace(earlier.coef)
    columns = to_columns(problem.X if problem.X.ndim == 3 else problem.X[None], settings.intercept)
    rows, census = member_rows(problem, settings, xp.abs(columns).sum(-2), len(earlier.coef))
    columns = xp.where(xp.isfinite(columns), columns, 0)
    used = (rows.weight > 0) & census.valid[:, None]
    full = orthonormalise(columns, used, settings.intercept)
    partition = Partition(used, full, xp.zeros_like(full.shift))
    likelihood = _likelihood(settings, rows, partition)

    on_edge = xp.zeros(len(used), bool)
    if settings.family.is_least_squares:
        fit = least_squares(likelihood, settings)
    elif settings.firth:
        fit = _fit_firth(settings, likelihood, None if problem.start is None else full.coordinates(problem.start, 0))
    else:
        start, n_iter = _start(settings, rows, partition, earlier)
        fit, partition, on_edge = _fit_glm(settings, columns, rows, partition, start, n_iter)

    basis = partition.basis
    separated = (partition.active != used).any(-1)
    status = xp.where(full.kept.all(-1), Status.OK, Status.RANK_DEFICIENT)
    status = xp.where(separated, Status.SEPARATED, xp.where(on_edge, Status.BOUNDARY, status))
    # Wald's theory fails on an edge, so such a member has estimates and no covariance.
    fit = fit._replace(root=choose(on_edge, xp.zeros_like(fit.root), fit.root))
    if fit.expected_root is not None:
        fit = fit._replace(expected_root=choose(on_edge, xp.zeros_like(fit.root), fit.expected_root))
    solution = conclude(leave_basis(fit, basis), basis.shift, census, status, settings)

    null = xp.where(full.kept[..., None], basis.null, recentre(full.null, (basis.shift - full.shift)[:, None]))
    slack = xp.where(full.kept, basis.slack, full.slack)
    gaps = Gaps(full.dropped, null, slack, partition.direction, None)
    gaps = gaps._replace(limits=coefficient_limits(gaps, basis.shift, settings.intercept))
    return solution._replace(gaps=choose(solution.status < Status.NOT_CONVERGED, gaps, Gaps.none(basis.shift)))


def _likelihood(settings: Settings, rows: Rows, partition: Partition) -> Likelihood:
    basis = partition.basis
    xp = namespace(basis.shift)
    rows = rows._replace(weight=xp.where(partition.active, rows.weight, 0))
    return Likelihood(
        InMemory(Stacked(basis.columns), rows, xp.ones_like(basis.shift), basis.dropped), settings.family, True
    )


def _start(settings: Settings, rows: Rows, partition: Partition, earlier: Solution) -> tuple[Array, Array]:
    """The common path's last iterate if that was getting somewhere, else the default start; and the steps so far."""
    xp = namespace(earlier.coef)
    bounded = settings.family.is_bounded
    # An iterate may be jammed against an edge, and the barrier needs room.
    warm = (earlier.n_iter >= 4) & (not bounded)

    def default(_: Array, rows: Rows, partition: Partition) -> Array:
        likelihood = _likelihood(settings, rows, partition)
        return feasible_start(likelihood) if bounded else likelihood.initial_coef()

    start = update_members(~warm, default, partition.basis.coordinates(earlier.coef, earlier.shift), rows, partition)
    return start, xp.where(warm, earlier.n_iter, 0).astype(xp.int32)


def _fit_firth(settings: Settings, likelihood: Likelihood, start: Array) -> Estimates:
    start = likelihood.initial_coef() if start is None else start
    end = newton(Penalised(likelihood), start, Policy(settings.tol, settings.max_iter, persistent=True))
    curvature = likelihood.evaluate(end.estimate, True).curvature
    assert curvature is not None
    return complete(likelihood, settings, end.estimate, curvature.root, end.n_iter, end.converged & curvature.proper)


def _fit_glm(
    settings: Settings, columns: Array, rows: Rows, partition: Partition, start: Array, n_iter: Array
) -> tuple[Estimates, Partition, Array]:
    """Returns the fit of the rows that are not separated, those rows, and whether the maximum is on an edge."""
    xp = namespace(start)
    family = settings.family
    policy = Policy(settings.tol, settings.max_iter, persistent=True)
    on_edge = xp.zeros(len(start), bool)
    if family.can_separate:
        partition, start, root, n_iter, _, converged = _separate(settings, columns, rows, partition, start, n_iter)
    likelihood = _likelihood(settings, rows, partition)
    if family.is_bounded:
        end, converged, on_edge = maximise_bounded(likelihood, start, policy)
        start, root, n_iter = end.estimate, end.curvature.root, n_iter + end.n_iter
    elif not family.can_separate:
        end = newton(likelihood, start, policy._replace(max_iter=settings.max_iter - n_iter))
        start, root, n_iter, converged = end.estimate, end.curvature.root, n_iter + end.n_iter, end.converged
    fit = complete(likelihood, settings, start, root, n_iter, converged)
    return fit._replace(certified=fit.certified | (converged & on_edge)), partition, on_edge


def _separate(
    settings: Settings, columns: Array, rows: Rows, partition: Partition, start: Array, n_iter: Array
) -> _Search:
    """Take a few Newton steps, take out the rows proved to be separated, and repeat until the rest converge."""
    xp = namespace(start)

    def allowance(n_iter: Array, steps: Array) -> Array:
        return xp.clip(settings.max_iter - n_iter, 0, steps).astype(xp.int32)

    def advance(search: _Search, columns: Array, rows: Rows) -> _Search:
        old = search.partition
        likelihood = _likelihood(settings, rows, old)
        if settings.family.is_bounded:
            likelihood = soften(likelihood, 0.5)
        end = newton(likelihood, search.point, Policy(settings.tol, search.budget, persistent=True))
        suspects = suspect_rows(likelihood, end) & (search.budget > 0)[:, None]
        signs = settings.family.runaway_signs(rows.y)
        test = partial(remove_separated, settings.intercept)
        new = update_members(suspects.any(-1), test, old, columns, suspects, signs, end.point, end.step)
        shrunk = (new.active != old.active).any(-1)
        point = choose(shrunk, new.basis.coordinates(old.basis.coefficients(end.point), old.basis.shift), end.estimate)
        n_iter = search.n_iter + end.n_iter
        # With every row separated there is nothing left to fit.
        empty = ~new.active.any(-1)
        converged = (end.converged & ~shrunk) | empty
        finished = converged | (~shrunk & (end.n_iter < search.budget))
        budget = xp.where(finished, 0, allowance(n_iter, _STEPS_BETWEEN_TESTS))
        root = choose(empty, xp.zeros_like(search.root), end.curvature.root)
        return _Search(new, point, root, n_iter, budget, converged)

    # A warm start has had its first steps already.
    budget = allowance(n_iter, xp.where(n_iter > 0, 1, _STEPS_BETWEEN_TESTS))
    root = xp.zeros_like(partition.basis.transform)
    first = _Search(partition, start, root, n_iter, budget, xp.zeros(len(start), bool))
    return while_loop(
        lambda search: (search.budget > 0).any(),
        lambda search: update_members(search.budget > 0, advance, search, columns, rows),
        first,
    )

"""The common path. It certifies the members that are well posed and marks the rest `NOT_CONVERGED` for `careful`."""

from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, choose, namespace
from jaxstat.engine.basis import Basis, orthonormalise
from jaxstat.engine.boundary import touches_edge
from jaxstat.engine.designs import Shared, Stacked, centre, to_columns
from jaxstat.engine.likelihood import Likelihood, predictor
from jaxstat.engine.newton import Curvature, Policy, newton
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, clean_rows, design_row_sizes, recentre
from jaxstat.engine.sources import InMemory, Source
from jaxstat.errors import Status

_MAX_ITER = 20


class Estimates(NamedTuple):
    """A fit in its source's coordinates."""

    coef: Array
    root: Array
    expected_root: Array
    pearson: Array
    n_iter: Array
    certified: Array
    level: Array = 0
    """Still to be added to the intercept."""


class SharedDesign(NamedTuple):
    """What a batch on one design works out once."""

    basis: Basis
    design: Shared
    row_sizes: Array


def share_design(common: Problem, settings: Settings) -> SharedDesign:
    """Orthonormalise `X` on the rows that the fields common to all members leave in use."""
    xp = namespace(*common)
    row_sizes = design_row_sizes(common.X)
    used = xp.isfinite(row_sizes)
    for values in (common.y, common.offset):
        used = used if values is None else used & xp.isfinite(values)
    for factor in (common.weights, common.freq, common.trials):
        used = used if factor is None else used & (factor > 0)
    basis = orthonormalise(to_columns(common.X, settings.intercept)[None], used[None], settings.intercept)
    return SharedDesign(basis._replace(columns=None), Shared.of(basis.columns[0]), row_sizes)


def fit_shared(settings: Settings, problem: Problem, shared: SharedDesign, count: int) -> Solution:
    """`count` members on one design. `problem.X` is not read."""
    basis = shared.basis
    rows, census = member_rows(problem, settings, shared.row_sizes, count)
    xp = namespace(rows.weight)
    p = basis.shift.shape[-1]
    start = None if problem.start is None else xp.broadcast_to(basis.coordinates(problem.start, 0), (count, p))
    source = InMemory(shared.design, rows, xp.ones_like(basis.shift), basis.dropped)
    fit = maximise(source, settings, start, reuse_curvature=p > 12)
    status = xp.where(basis.kept.all(), Status.OK, Status.RANK_DEFICIENT)
    return conclude(leave_basis(fit, basis), basis.shift, census, status, settings)


def fit_stacked(settings: Settings, problem: Problem, count: int) -> Solution:
    """`count` members, each with its own design."""
    xp = namespace(*problem)
    columns = to_columns(problem.X if problem.X.ndim == 3 else problem.X[None], settings.intercept)
    rows, census = member_rows(problem, settings, xp.abs(columns).sum(-2), count)
    used = rows.weight > 0
    centred, shift = centre(columns, used, settings.intercept)
    scale = column_scale((centred * centred).sum(-1) / used.sum(-1, keepdims=True).astype(shift.dtype), shift)
    start = None if problem.start is None else recentre(xp.broadcast_to(problem.start, shift.shape), shift)
    fit = maximise(InMemory(Stacked(centred), rows, scale), settings, start, reuse_curvature=shift.shape[-1] > 16)
    return conclude(fit, shift, census, Status.OK, settings)


def member_rows(problem: Problem, settings: Settings, row_sizes: Array, count: int) -> tuple[Rows, Census]:
    """`clean_rows`, with a member axis on everything and `count` members on the weights and the census."""
    rows, census = clean_rows(problem, settings.family, row_sizes)
    xp = namespace(rows.weight)
    rows = jax.tree.map(xp.atleast_2d, rows)
    weight = xp.broadcast_to(rows.weight, (count, rows.weight.shape[-1]))
    return rows._replace(weight=weight), Census(*(xp.broadcast_to(field, (count,)) for field in census))


def column_scale(mean_square: Array, shift: Array) -> Array:
    """NaN, which no member passes with, for a column that is nearly constant or whose squares are near underflow."""
    xp = namespace(mean_square)
    limits = np.finfo(mean_square.dtype)
    scale = xp.sqrt(mean_square)
    return xp.where((scale > limits.eps**0.75 * xp.abs(shift)) & (scale > limits.tiny**0.4), scale, xp.nan)


def maximise(
    source: Source, settings: Settings, start: Array, *, reuse_curvature: bool, curvature: Curvature | None = None
) -> Estimates:
    family = settings.family
    likelihood = Likelihood(source, family)
    if family.is_least_squares:
        return least_squares(likelihood, settings)
    policy = Policy(
        settings.tol,
        min(settings.max_iter, _MAX_ITER),
        reuse_curvature=reuse_curvature,
        final_curvature=settings.covariance,
    )
    end = newton(likelihood, likelihood.initial_coef() if start is None else start, policy, curvature)
    # A tiny Newton step on a well-conditioned Hessian also proves that no direction separates the rows.
    certified = end.converged
    if family.is_bounded:
        certified = certified & ~touches_edge(source, family, end.estimate)
    return complete(likelihood, settings, end.estimate, end.curvature.root, end.n_iter, certified)


def least_squares(likelihood: Likelihood, settings: Settings) -> Estimates:
    level, coef, curvature, rss = likelihood.least_squares(settings.intercept)
    xp = namespace(coef)
    return Estimates(coef, curvature.root, None, rss, xp.ones(len(coef), xp.int32), curvature.proper, level)


def complete(
    likelihood: Likelihood, settings: Settings, coef: Array, root: Array, n_iter: Array, certified: Array
) -> Estimates:
    """Add what the covariance needs beyond the observed information."""
    family = settings.family
    pearson = namespace(coef).zeros(len(coef), coef.dtype)
    if family.has_dispersion and settings.covariance:
        pearson = likelihood.pearson(coef)
    expected_root = None
    if settings.expected:
        expected_root, proper = likelihood.curvature(
            lambda design, rows: family.expected_curvature(predictor(design, rows, coef))
        )
        certified = certified & proper
    return Estimates(coef, root, expected_root, pearson, n_iter, certified)


def leave_basis(fit: Estimates, basis: Basis) -> Estimates:
    to_coef = basis.transform.mT
    expected_root = None if fit.expected_root is None else to_coef @ fit.expected_root
    return fit._replace(coef=basis.coefficients(fit.coef), root=to_coef @ fit.root, expected_root=expected_root)


def conclude(fit: Estimates, shift: Array, census: Census, status: Array, settings: Settings) -> Solution:
    """Give each member its status, and leave no NaN behind. One that failed keeps its last iterate."""
    xp = namespace(fit.coef)
    coef = fit.coef + xp.where(xp.arange(fit.coef.shape[-1]) == 0, fit.level, 0)
    shift = xp.broadcast_to(shift, coef.shape)
    finite = xp.isfinite((coef + shift).sum(-1))
    good = fit.certified & census.valid & finite & xp.isfinite(fit.pearson)
    status = xp.where(census.valid, xp.where(good, status, Status.NOT_CONVERGED), Status.INVALID)
    coef, shift = (xp.where(finite[:, None], values, 0) for values in (coef, shift))
    spread = (fit.root, fit.expected_root, fit.pearson) if settings.covariance else (None, None, None)
    root, expected_root, pearson = choose(good, spread, jax.tree.map(xp.zeros_like, spread))
    counts = (values.astype(coef.dtype) for values in (census.nobs, census.n_missing, status, fit.n_iter))
    return Solution._make((coef, shift, root, pearson, *counts, expected_root, None))

"""The common path. It certifies the members that are well posed and marks the rest `NOT_CONVERGED` for `careful`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, branch, choose, namespace
from jaxstat.engine.basis import Basis, orthonormalise, with_tail
from jaxstat.engine.boundary import touches_edge
from jaxstat.engine.designs import Design, Shared, Stacked, centre, to_columns
from jaxstat.engine.firth import Penalised, maximise_penalised
from jaxstat.engine.likelihood import Likelihood, predictor
from jaxstat.engine.narrow import is_resolved
from jaxstat.engine.newton import Curvature, Guess, Iterate, Policy, newton
from jaxstat.engine.overdispersion import Peak, add_theta
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, clean_rows, design_row_sizes, recentre
from jaxstat.engine.products import thin_product
from jaxstat.engine.sources import InMemory, Source, Tiled
from jaxstat.engine.starts import default_start, total_value, with_extras
from jaxstat.errors import Status
from jaxstat.families import GLMFamily

_MAX_ITER = 20


class Estimates(NamedTuple):
    """A fit in its source's coordinates. `coef` and `root` take in the extras as well."""

    coef: Array
    root: Array
    expected_root: Array
    pearson: Array
    n_iter: Array
    certified: Array
    level: Array = 0
    """Still to be added to the intercept."""
    on_edge: Array = False
    rounding: tuple[Array, Array] | None = None
    """`Likelihood.rounding`, in single precision."""

    def mapped(self, change: Callable[[Array], Array], like: Array) -> "Estimates":
        """In other coordinates. `change` is linear, on `(B, m, p)` coefficients, of which `like` has as many."""

        def move(columns: Array) -> Array:
            return None if columns is None else with_tail(change, columns.mT, like).mT

        coef = move(self.coef[..., None])[..., 0]
        return self._replace(coef=coef, root=move(self.root), expected_root=move(self.expected_root))


class SharedDesign(NamedTuple):
    """What a batch on one design works out once."""

    basis: Basis
    design: Shared
    rough: Shared | None
    """`design` in single precision."""
    row_sizes: Array
    reach: Array
    """The longest row: no step moves a predictor by more than this times its own length."""


def share_design(common: Problem, settings: Settings, rough: bool, ridge: Array) -> SharedDesign:
    """Orthonormalise `X` on the rows that the fields common to all members leave in use.

    `ridge` is the largest of the members' penalties, so that no column that any of them identifies is dropped.
    """
    xp = namespace(*common)
    row_sizes = design_row_sizes(common.X)
    used = xp.isfinite(row_sizes)
    for values in (common.y, common.offset):
        used = used if values is None else used & xp.isfinite(values)
    for factor in (common.weights, common.freq, common.trials):
        used = used if factor is None else used & (factor > 0)
    columns = xp.where(used, to_columns(common.X, settings.intercept), 0)[None]
    basis = orthonormalise(columns, used[None], settings.intercept, ridge=ridge)
    columns = basis.columns[0]
    reach = xp.sqrt((columns * columns).sum(0).max(keepdims=True))
    designs = (Shared.of(columns), Shared.of(columns.astype(np.float32)) if rough else None)
    return SharedDesign(basis._replace(columns=None), *designs, row_sizes, reach)


def fit_shared(settings: Settings, problem: Problem, shared: SharedDesign, count: int) -> Solution:
    """`count` members on one design. `problem.X` is not read."""
    basis = shared.basis
    rows, census = member_rows(problem, settings, shared.row_sizes, count)
    xp = namespace(rows.weight)
    p = basis.shift.shape[-1]
    start = None if problem.start is None else xp.broadcast_to(basis.coordinates(problem.start, 0), (count, p))
    source = Tiled(shared.design, rows.penalised(basis.transform), xp.ones_like(basis.shift), basis.dropped)
    policy = quick_policy(settings, p > 12)
    if not settings.covariance and settings.family.is_concave and not settings.family.extra:
        # An old Hessian still proves that the estimate exists, so long as no row's predictor has moved far since.
        policy = policy._replace(final_curvature=False, max_drift=xp.minimum(0.25, 2 / shared.reach))
    if settings.family.is_least_squares and not problem.has_own_weights and problem.ridge is None:
        fit = _least_squares_alike(source, settings)
    else:
        cheap = None if shared.rough is None else _in_single(source, shared.rough)
        fit = maximise(source, settings, policy, start, cheap)
    status = xp.where(basis.kept.all(), Status.OK, Status.RANK_DEFICIENT)
    return conclude(leave_basis(fit, basis), basis.shift, census, status, settings)


def _least_squares_alike(source: InMemory, settings: Settings) -> Estimates:
    """Unless their missing values differ, the members have the same weights and one factorisation serves them all."""
    weight = source.rows.weight

    def fit(weight: Array) -> Estimates:
        fit = least_squares(
            Likelihood(source._replace(rows=source.rows._replace(weight=weight)), settings.family), settings
        )
        fit = fit._replace(level=fit.level + 0 * fit.coef[:, :1], on_edge=fit.certified & False)
        return jax.tree.map(
            lambda field: namespace(field).broadcast_to(field, (len(source.rows.weight), *field.shape[1:])), fit
        )

    return branch((weight == weight[:1]).all(), lambda: fit(weight[:1]), lambda: fit(weight))


def fit_stacked(settings: Settings, problem: Problem, count: int, rough: bool = False) -> Solution:
    """`count` members, each with its own design."""
    xp = namespace(*problem)
    columns = to_columns(problem.X if problem.X.ndim == 3 else problem.X[None], settings.intercept)
    rows, census = member_rows(
        problem, settings, thin_product(np.ones(columns.shape[-2], columns.dtype), xp.abs(columns)), count
    )
    used = rows.weight > 0
    centred, shift = centre(columns, used, settings.intercept)
    # XLA would centre the columns again for each use.
    centred = centred if xp is np else jax.lax.optimization_barrier(centred)
    squares = thin_product(centred[..., None, :], centred[..., None])[..., 0, 0]
    size = squares[:, :1] if settings.intercept else used.sum(-1, keepdims=True).astype(shift.dtype)
    scale = column_scale(squares / size, shift)
    start = None if problem.start is None else recentre(xp.broadcast_to(problem.start, shift.shape), shift)
    source = InMemory(Stacked(centred), rows.penalised(), scale)
    cheap = _in_single(source, Stacked(centred.astype(np.float32))) if rough else None
    fit = maximise(source, settings, quick_policy(settings, shift.shape[-1] > 16), start, cheap)
    return conclude(fit, shift, census, Status.OK, settings)


def member_rows(problem: Problem, settings: Settings, row_sizes: Array, count: int) -> tuple[Rows, Census]:
    """`clean_rows`, with a member axis on everything and `count` members on the weights and the census."""
    rows, census = clean_rows(problem, settings.family, row_sizes)
    xp = namespace(rows.weight)
    rows = Rows._make([field if field is None or field.ndim > 1 else field[None] for field in rows])
    weight = xp.broadcast_to(rows.weight, (count, rows.weight.shape[-1]))
    return rows._replace(weight=weight), Census(*(xp.broadcast_to(field, (count,)) for field in census))


def column_scale(mean_square: Array, shift: Array) -> Array:
    """NaN, which no member passes with, for a column that is nearly constant or whose squares are near underflow."""
    xp = namespace(mean_square)
    limits = np.finfo(mean_square.dtype)
    scale = xp.sqrt(mean_square)
    return xp.where((scale > limits.eps**0.75 * xp.abs(shift)) & (scale > limits.tiny**0.4), scale, xp.nan)


def quick_policy(settings: Settings, reuse_curvature: bool) -> Policy:
    return Policy(settings.tol, min(settings.max_iter, _MAX_ITER), reuse_curvature=reuse_curvature)


class Cheap(NamedTuple):
    """A cheaper stand-in for a source, on which the first steps are taken: fewer digits, or fewer rows."""

    source: Source
    tol: float
    error: float
    """The relative error of its Hessian."""
    is_sample: bool = False


def _in_single(source: InMemory, design: Design) -> Cheap:
    rest = jax.tree.map(lambda values: values.astype(np.float32), source[1:])
    return Cheap(type(source)(design, *rest), 3e-7, 1e-3)


def maximise(
    source: Source,
    settings: Settings,
    policy: Policy,
    start: Array,
    cheap: Cheap | None = None,
    guess: Guess | None = None,
) -> Estimates:
    family = settings.family.first
    likelihood = Likelihood(source, family)
    if family.is_least_squares:
        return least_squares(likelihood, settings)
    start = None if start is None else with_extras(likelihood, start)
    if settings.firth:
        start = _near_penalised_maximum(likelihood, cheap, policy, settings.intercept) if start is None else start
        steady = policy._replace(reuse_curvature=True, final_curvature=False)
        return complete(likelihood, settings, maximise_penalised(likelihood, start, steady), policy)
    if cheap is None or family.needs_value:
        end = newton(
            likelihood, default_start(likelihood, settings.intercept) if start is None else start, policy, guess
        )
    else:
        end = _in_two_stages(likelihood, cheap, policy, start, settings.intercept)
    # A tiny Newton step on a well-conditioned Hessian also proves that no direction separates the rows.
    certified = end.converged
    if isinstance(family, GLMFamily) and family.is_bounded:
        certified = certified & ~touches_edge(source, family, end)
    if family.is_custom:
        # Derivatives can be finite where the likelihood is not. Single precision is enough to see that.
        check = cheap.source if cheap is not None and cheap.source.scale.dtype != source.scale.dtype else source
        value = total_value(Likelihood(check, family), end.estimate.astype(check.scale.dtype))
        certified = certified & namespace(value).isfinite(value)
    peak = Peak(end.estimate, end.curvature.root, end.n_iter, certified)
    return complete(Likelihood(source, settings.family), settings, peak, policy._replace(reuse_curvature=False))


def _near_penalised_maximum(likelihood: Likelihood, cheap: Cheap | None, policy: Policy, intercept: bool) -> Array:
    """For one member on the host. Where rows far outnumber columns the plain maximum is near, if there is one."""
    loose = policy._replace(reuse_curvature=True, final_curvature=False, extrapolate=True)
    if cheap is None:
        early = newton(likelihood, default_start(likelihood, intercept), loose._replace(tol=1e-3, max_iter=5))
    elif cheap.is_sample:
        early = _in_two_stages(likelihood, cheap, loose._replace(tol=1e-5, max_iter=6), None, intercept)
    else:
        first = Likelihood(cheap.source, likelihood.family, rough=True)
        early = newton(Penalised(first), default_start(first, intercept), loose._replace(tol=3e-8))
    return early.estimate if early.converged.all() else default_start(likelihood, intercept)


def _in_two_stages(likelihood: Likelihood, cheap: Cheap, policy: Policy, start: Array, intercept: bool) -> Iterate:
    xp, dtype, narrow = namespace(likelihood.source.scale), likelihood.source.scale.dtype, cheap.source.scale.dtype
    first = Likelihood(cheap.source, likelihood.family, rough=True)
    start = default_start(first, intercept) if start is None else start.astype(narrow)
    early = newton(
        first, start, policy._replace(tol=max(policy.tol, cheap.tol), final_curvature=False, extrapolate=True)
    )
    good = early.converged
    drift = xp.where(good, early.drift + early.size, xp.inf).astype(dtype)
    curvature = Curvature(early.curvature.root.astype(dtype), good)
    guess = Guess(curvature, drift, xp.where(good, early.rate + cheap.error, 0).astype(dtype))
    point = early.estimate.astype(dtype)
    # What wandered for long in single precision would do so in double; a subsample may be separated by chance alone.
    hopeless = ~good & (early.n_iter >= 4) & (not cheap.is_sample)
    point = choose(
        (good | hopeless) & xp.isfinite(point).all(-1),
        point,
        with_extras(likelihood, xp.zeros_like(likelihood.split(point)[0])),
    )
    budget = xp.where(hopeless, 0, policy.max_iter)
    end = newton(likelihood, point, policy._replace(max_iter=budget, reuse_curvature=True), guess)
    return end._replace(n_iter=early.n_iter + end.n_iter)


def least_squares(likelihood: Likelihood, settings: Settings) -> Estimates:
    level, coef, curvature, rss = likelihood.least_squares(settings.intercept)
    xp = namespace(coef)
    return Estimates(coef, curvature.root, None, rss, xp.ones(len(coef), xp.int32), curvature.proper, level)


def complete(likelihood: Likelihood, settings: Settings, peak: Peak, policy: Policy) -> Estimates:
    """From the maximum of `family.first`: theta, if it is wanted, and what else the covariance needs."""
    on_edge: Array = False
    if likelihood.family.first is not likelihood.family:
        peak, on_edge = add_theta(likelihood, peak, policy)
    point, root, n_iter, certified = peak
    pearson = namespace(point).zeros(len(point), point.dtype)
    if likelihood.family.has_dispersion and (settings.covariance or settings.dtype == np.float32):
        pearson = likelihood.pearson(point)
    expected_root = None
    if settings.expected:
        coef, family = likelihood.split(point)
        expected_root, proper = likelihood.curvature(
            lambda design, rows: family.expected_curvature(predictor(design, rows, coef))
        )
        certified = certified & proper
    rounding = likelihood.rounding(point) if settings.dtype == np.float32 else None
    return Estimates(point, root, expected_root, pearson, n_iter, certified, 0, on_edge, rounding)


def leave_basis(fit: Estimates, basis: Basis) -> Estimates:
    return fit.mapped(lambda values: values @ basis.transform, basis.shift)


def conclude(fit: Estimates, shift: Array, census: Census, status: Array, settings: Settings) -> Solution:
    """Give each member its status, and leave no NaN behind. One that failed keeps its last iterate."""
    xp = namespace(fit.coef)
    p = shift.shape[-1]
    point = fit.coef + xp.where(xp.arange(fit.coef.shape[-1]) == 0, fit.level, 0)
    shift = xp.broadcast_to(shift, (len(point), p))
    finite = xp.isfinite(point.sum(-1) + shift.sum(-1))
    good = fit.certified & census.valid & finite & xp.isfinite(fit.pearson)
    if settings.dtype == np.float32:
        good = good & is_resolved(fit, shift, census.nobs, settings)
    status = xp.where(fit.on_edge & (status != Status.SEPARATED), Status.BOUNDARY, status)
    status = xp.where(census.valid, xp.where(good, status, Status.NOT_CONVERGED), Status.INVALID)
    point, shift = (xp.where(finite[:, None], values, 0) for values in (point, shift))
    spread = (fit.root, fit.expected_root, fit.pearson)
    root, expected_root, pearson = choose(good, spread, jax.tree.map(xp.zeros_like, spread))
    extras = (point[:, p:], root[:, :, p:]) if settings.family.extra else (None, None)
    root, pearson = (root[:, :p, :p], pearson) if settings.covariance else (None, None)
    n_missing = xp.where(xp.isfinite(census.n_missing), census.n_missing, 0)
    fields = (point[:, :p], shift, root, pearson, census.nobs, n_missing, status, fit.n_iter, expected_root, *extras)
    return Solution(*(None if field is None else field.astype(settings.dtype) for field in fields))

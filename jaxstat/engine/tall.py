"""The common path for one member whose rows are streamed: a one-off fit, or one too tall to copy."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxstat.backend import Array, branch, every, join, namespace
from jaxstat.engine.basis import Basis, basis_by_products, basis_of
from jaxstat.engine.blocks import run_blocks, spans, sum_blocks
from jaxstat.engine.designs import NEAR_ORIGIN, WIDE_FROM, RowBlock, to_columns
from jaxstat.engine.linalg import is_unit, qr_triangle, stacked_triangle
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_sums
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import Cheap, Estimates, column_scale, conclude, maximise, member_rows, quick_policy
from jaxstat.engine.sources import Streamed, alone
from jaxstat.errors import Status

TALL_ELEMENTS = 1 << 19
"""A single design with more numbers than this is always streamed."""

_SUBSAMPLE_STRIDES = (17, 67, 257, 1031, 4099, 16411, 65537)
"""Prime, so that a subsample of rows in a regular order still meets every level of a factor."""

_MOMENT_ROWS = 4096


def fit_tall(settings: Settings, problem: Problem, pool: Callable[[Array], Array] = alone) -> Solution:
    """If `problem` has one device's share of the rows, `pool` sums over the devices."""
    n, q = problem.X.shape
    p, xp = q + settings.intercept, namespace(problem.X)
    source, census, finite = _scan(problem, settings, pool)
    sample = source.every(n // min(max(block_elements() // (q + 1), 256), _MOMENT_ROWS) | 1)
    shift, scale = moments = _moments(sample, settings)
    if len(sample.X) < n:
        # A rare dummy can look constant in the sample.
        shift, scale = branch(
            xp.isfinite(scale).all(), lambda: moments, lambda: _moments(source._replace(raw=finite), settings)
        )
    source = _centred(source, shift, scale, finite, settings.intercept)
    start = None if problem.start is None else recentre(problem.start[None].astype(settings.dtype), shift)
    policy = quick_policy(settings, n * p > 1 << 17)
    if xp is np and n * p < 1 << 15:
        # On few rows the second path costs little, and sees sooner that they are separated.
        policy = policy._replace(max_iter=min(policy.max_iter, 7))
    fit = maximise(source._replace(rows=source.rows.penalised()), settings, policy, start, _cheaper(source, settings))
    solution = conclude(fit, shift, census, Status.OK, settings)
    if xp is not np or n * q <= TALL_ELEMENTS // 8 or settings.firth or not _failed_at_once(solution):
        return solution
    solution = _fit_without_aliased(settings, source, shift, census, problem.start) or solution
    if n * q > TALL_ELEMENTS and _failed_at_once(solution):
        return _fit_in_basis(settings, source._replace(raw=False), shift, census, problem.start)
    return solution


def _failed_at_once(solution: Solution) -> bool:
    """Such a search has met the design's conditioning, not the likelihood's."""
    return solution.status[0] == Status.NOT_CONVERGED and solution.n_iter[0] < 4


def _scan(problem: Problem, settings: Settings, pool: Callable[[Array], Array]) -> tuple[Streamed, Census, bool]:
    """The rows as a source that is not centred; their census; and whether `X` is known to be finite."""
    if not isinstance(problem.X, np.ndarray):
        rows, census = member_rows(problem, settings, design_row_sizes(problem.X), 1)
        return Streamed(problem.X, rows, None, None, False, pool=pool), pool(census), False

    def sizes_of(at: slice) -> np.ndarray:
        return design_row_sizes(problem.X[at].astype(settings.dtype, copy=False))

    def clean(at: slice, sizes: np.ndarray | None) -> tuple[Rows, Census]:
        part = problem.rows(at)._replace(X=None).astype(settings.dtype)
        return member_rows(part, settings, np.zeros(1, settings.dtype) if sizes is None else sizes, 1)

    n, q = problem.X.shape
    blocks = spans(n, 32 * block_elements() // (q + 32))
    # Cleaned rows are kept if they are few enough, and else cleaned again at each pass.
    if n <= 32 * block_elements():
        sizes = join(run_blocks(sizes_of, blocks, "reading"))
        rows, census = clean(slice(None), sizes)
        return Streamed(problem.X, rows, None, None, False), census, every(np.isfinite(sizes))

    def scan(at: slice) -> tuple[Census, Array]:
        sizes = sizes_of(at)
        return clean(at, sizes)[1], np.count_nonzero(~np.isfinite(sizes))

    def read(at: slice) -> Rows:
        return clean(at, sizes_of(at) if odd else None)[0]

    census, odd = sum_blocks(scan, blocks, "reading")
    return (
        Streamed(problem.X, read(slice(None, None, n // _MOMENT_ROWS | 1)), None, None, False, read=read),
        census,
        not odd,
    )


def _centred(source: Streamed, shift: Array, scale: Array, finite: bool, intercept: bool) -> Streamed:
    distance = float(np.abs(shift / scale).max()) if finite else np.inf
    return source._replace(
        shift=shift[0, 1:] if intercept else None, scale=scale, raw=distance < 1e3, near=distance < NEAR_ORIGIN
    )


def _moments(source: Streamed, settings: Settings) -> tuple[Array, Array]:
    """A centre and a scale for each column, as `(1, p)`, from a source that is not centred."""
    xp = namespace(source.X)

    def sums(centre: Array, design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        used = (rows.weight[0] > 0).astype(settings.dtype)
        return used.sum(), used.dot(design.X if centre is None else (design.X - centre) ** 2)

    count, total = source.total(partial(sums, None))
    shift = total / count if settings.intercept else xp.zeros_like(total)
    scale = column_scale(source.total(partial(sums, shift))[1] / count, shift)
    lead = xp.ones(int(settings.intercept), settings.dtype)
    return xp.concatenate([0 * lead, shift])[None], xp.concatenate([lead, scale])[None]


def _cheaper(source: Streamed, settings: Settings) -> Cheap | None:
    """A subsample's fit gives a start and a Hessian, which let most passes over the data form a gradient alone.

    With too many columns for that, the early Hessians are formed in single precision.
    """
    n, q = source.X.shape
    least = max(2000, 100 * (q + 1))
    strides = [stride for stride in _SUBSAMPLE_STRIDES if n >= stride * least]
    if settings.family.is_least_squares:
        return None
    if not strides:
        rough = source._replace(rows=source.rows.penalised(), rough=True)
        return Cheap(rough, 1e-5, 1e-3) if q >= WIDE_FROM and namespace(source.X) is np else None
    part = source.every(next((s for s in strides if n * (q + 4) <= 64 * s * block_elements()), strides[-1]))
    whole, own = (each.without_columns.total(lambda _, rows: rows.weight.sum()) for each in (source, part))
    rows = part.rows._replace(weight=part.rows.weight * (whole / own))
    return Cheap(part._replace(rows=rows.penalised()), 3e-3, 0.05, True)


def _fit_without_aliased(
    settings: Settings, source: Streamed, shift: Array, census: Census, start: Array
) -> Solution | None:
    """None unless some columns are plainly aliased, and the others far from it."""
    if source.rows.ridge is not None:
        return None

    def products(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        ones = rows.weight if is_unit(rows.weight) else rows.used.astype(settings.dtype)
        return design.information(ones), ones.sum()

    def misfit(relations: np.ndarray) -> list[Array]:
        def sums(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
            left = design.whitened(relations.T[None])[0] * rows.used
            return np.vecdot(left, left), centred_sums(left, design.X, shift[0] * source.raw, settings.intercept)

        return [total / count for total in source.total(sums)]

    gram, count = source.total(products)
    basis = basis_by_products(gram / count, shift, misfit)
    if basis is None or basis.kept.all():
        return None
    scale = np.where(basis.kept, np.sqrt(gram.diagonal(0, 1, 2) / count), 0)
    source = source._replace(scale=np.where(basis.kept, scale, np.sqrt((scale**2).mean())), dropped=basis.dropped)
    start = None if start is None else basis.coefficients(basis.coordinates(start[None].astype(settings.dtype), 0))
    fit = maximise(source, settings, quick_policy(settings, True), start, _cheaper(source, settings))
    return _with_gaps(settings, fit, basis, census, lambda values: values * basis.kept)


def _fit_in_basis(settings: Settings, source: Streamed, shift: Array, census: Census, start: Array) -> Solution:
    """For nearly collinear columns: each block is turned into an orthonormal basis as it is read."""
    plain, ridge = source._replace(shift=None), source.rows.ridge

    def factor(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        used = rows.weight > 0
        return qr_triangle((to_columns(design.X, settings.intercept)[None] - shift[..., None]) * used), used.sum(-1)

    def merge(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return stacked_triangle(first[0], second[0]), first[1] + second[1]

    triangle, count = plain.total(factor, merge)
    basis = basis_of(triangle, shift, count.astype(settings.dtype), None, ridge)
    rows, scale = source.rows.penalised(basis.transform), np.ones_like(shift)
    source = source._replace(rows=rows, scale=scale, dropped=basis.dropped, transform=basis.transform)
    start = None if start is None else basis.coordinates(start[None].astype(settings.dtype), 0)
    fit = maximise(source, settings, quick_policy(settings, True), start)
    return _with_gaps(settings, fit, basis, census, lambda values: values @ basis.transform)


def _with_gaps(settings: Settings, fit: Estimates, basis: Basis, census: Census, back: Callable) -> Solution:
    status = Status.OK if basis.kept.all() else Status.RANK_DEFICIENT
    solution = conclude(fit.mapped(back, basis.shift), basis.shift, census, status, settings)
    return solution if basis.kept.all() else solution._replace(gaps=jax.tree.map(np.array, basis.gaps))

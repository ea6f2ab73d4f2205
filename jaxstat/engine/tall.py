"""The common path for one member whose rows are streamed: a one-off fit, or one too tall to copy."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxstat.backend import Array, branch, namespace
from jaxstat.engine.basis import basis_of
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.designs import RowBlock, to_columns
from jaxstat.engine.linalg import qr_triangle, stacked_triangle
from jaxstat.engine.memory import block_elements
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import Cheap, column_scale, conclude, leave_basis, maximise, member_rows, quick_policy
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
    raw = finite and bool((np.abs(shift) < 1e3 * scale).all())
    source = source._replace(shift=shift[0, 1:] if settings.intercept else None, scale=scale, raw=raw)
    start = None if problem.start is None else recentre(problem.start[None].astype(settings.dtype), shift)
    policy = quick_policy(settings, n * p > 1 << 17)
    fit = maximise(source._replace(rows=source.rows.penalised()), settings, policy, start, _subsample(source, settings))
    solution = conclude(fit, shift, census, Status.OK, settings)
    # A search that fails at once has met the design's conditioning, not the likelihood's.
    if xp is np and n * q > TALL_ELEMENTS and solution.status[0] == Status.NOT_CONVERGED and fit.n_iter[0] < 4:
        return _fit_in_basis(settings, source._replace(raw=False), census, problem.start)
    return solution


def _scan(problem: Problem, settings: Settings, pool: Callable[[Array], Array]) -> tuple[Streamed, Census, bool]:
    """The rows as a source that is not centred; their census; and whether `X` is known to be finite."""
    if not isinstance(problem.X, np.ndarray):
        rows, census = member_rows(problem, settings, design_row_sizes(problem.X), 1)
        return Streamed(problem.X, rows, None, None, False, pool=pool), pool(census), False

    def clean(at: slice, finite: bool = False) -> tuple[Rows, Census, bool]:
        part = problem.rows(at)
        sizes = np.zeros(len(part.y), settings.dtype)
        sizes = sizes if finite else design_row_sizes(part.X.astype(settings.dtype, copy=False))
        rows, census = member_rows(part._replace(X=None).astype(settings.dtype), settings, sizes, 1)
        return rows, census, bool(np.isfinite(sizes).all())

    n, q = problem.X.shape
    blocks = spans(n, 32 * block_elements() // (q + 32))
    if len(blocks) == 1:
        rows, census, finite = clean(slice(None))
        return Streamed(problem.X, rows, None, None, False), census, finite
    # Cleaned rows are kept if they are few enough, and else cleaned again at each pass.
    kept = n <= 32 * block_elements()
    rows = clean(slice(None, None, n // _MOMENT_ROWS | 1))[0]
    rows = rows.changed(lambda field: np.empty((1, n), field.dtype)) if kept else rows

    def scan(at: slice) -> tuple[Census, bool]:
        part, census, finite = clean(at)
        for whole, field in zip(rows[:3], part[:3], strict=True):
            if kept and whole is not None:
                whole[:, at] = field
        return census, finite

    censuses, flags = zip(*run_blocks(scan, blocks, "reading"), strict=True)
    read = None if kept else lambda at: clean(at, all(flags))[0]
    census = Census(*map(sum, zip(*censuses, strict=True)))
    return Streamed(problem.X, rows, None, None, False, read=read), census, all(flags)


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


def _subsample(source: Streamed, settings: Settings) -> Cheap | None:
    """Its fit gives a start and a Hessian, which let most passes over the data form a gradient alone."""
    n, q = source.X.shape
    least = max(2000, 100 * (q + 1))
    strides = [stride for stride in _SUBSAMPLE_STRIDES if n >= stride * least]
    if not strides or settings.family.is_least_squares:
        return None
    part = source.every(next((s for s in strides if n * (q + 4) <= 64 * s * block_elements()), strides[-1]))
    whole, own = (each.without_columns.total(lambda _, rows: rows.weight.sum()) for each in (source, part))
    rows = part.rows._replace(weight=part.rows.weight * (whole / own))
    return Cheap(part._replace(rows=rows.penalised()), 3e-3, 0.05)


def _fit_in_basis(settings: Settings, source: Streamed, census: Census, start: Array) -> Solution:
    """For aliased or nearly collinear columns: each block is turned into an orthonormal basis as it is read."""
    plain = source._replace(shift=None)
    shift, ridge = _moments(plain, settings)[0], source.rows.ridge

    def factor(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        used = rows.weight > 0
        return qr_triangle((to_columns(design.X, settings.intercept)[None] - shift[..., None]) * used), used.sum(-1)

    def merge(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return stacked_triangle(first[0], second[0]), first[1] + second[1]

    triangle, count = plain.total(factor, merge)
    basis = basis_of(triangle, shift, count.astype(settings.dtype), None, ridge)
    source = source._replace(
        rows=source.rows.penalised(basis.transform),
        shift=shift[0, 1:] if settings.intercept else None,
        scale=np.ones_like(shift),
        dropped=basis.dropped,
        transform=basis.transform[0],
    )
    start = None if start is None else basis.coordinates(start[None].astype(settings.dtype), 0)
    fit = leave_basis(maximise(source, settings, quick_policy(settings, True), start), basis)
    solution = conclude(fit, shift, census, Status.OK if basis.kept.all() else Status.RANK_DEFICIENT, settings)
    return solution if basis.kept.all() else solution._replace(gaps=jax.tree.map(np.array, basis.gaps))

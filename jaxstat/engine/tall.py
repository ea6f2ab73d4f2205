"""The common path for one member whose rows are streamed: a one-off fit, or one too tall to copy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxstat.backend import Array, branch, every, join, namespace
from jaxstat.engine.blocks import run_blocks, spans, sum_blocks
from jaxstat.engine.collinear import fit_in_basis, fit_without_aliased
from jaxstat.engine.designs import NEAR_ORIGIN, RowBlock
from jaxstat.engine.memory import block_elements
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import column_scale, conclude, maximise, member_rows, quick_policy
from jaxstat.engine.sources import Streamed, alone
from jaxstat.engine.stand_ins import cheaper
from jaxstat.errors import Status

TALL_ELEMENTS = 1 << 19
"""A single design with more numbers than this is always streamed."""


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
    fit = maximise(source._replace(rows=source.rows.penalised()), settings, policy, start, cheaper(source, settings))
    solution = conclude(fit, shift, census, Status.OK, settings)
    if xp is not np or n * q <= TALL_ELEMENTS // 8 or settings.firth or not _failed_at_once(solution):
        return solution
    solution = fit_without_aliased(settings, source, shift, census, problem.start) or solution
    if n * q > TALL_ELEMENTS and _failed_at_once(solution):
        return fit_in_basis(settings, source._replace(raw=False), shift, census, problem.start)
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

"""The common path for one member whose rows are streamed: a one-off fit, or one too tall to copy."""

import jax
import numpy as np

from jaxstat.backend import Array, branch, namespace
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import Cheap, column_scale, conclude, maximise, member_rows, quick_policy
from jaxstat.engine.sources import Streamed
from jaxstat.errors import Status

TALL_ELEMENTS = 1 << 19
"""A single design with more numbers than this is always streamed."""
_SUBSAMPLE_STRIDE = 17
"""Prime, so that a subsample of rows in a regular order still meets every level of a factor."""
_MOMENT_ROWS = 4096


def fit_tall(settings: Settings, problem: Problem) -> Solution:
    n, q = problem.X.shape
    p = q + settings.intercept
    rows, census, finite = _scan(problem, settings)
    xp = namespace(rows.weight)
    shift, scale = _moments(problem.X, rows.weight[0] > 0, settings)
    raw = xp is np and finite and bool((np.abs(shift) < 1e3 * scale).all())
    source = Streamed(problem.X, rows.penalised(), shift[0, 1:] if settings.intercept else None, scale, raw)

    start = None if problem.start is None else recentre(problem.start[None].astype(settings.dtype), shift)
    cheap = (
        _subsample(source)
        if n >= _SUBSAMPLE_STRIDE * max(2000, 100 * p) and not settings.family.is_least_squares
        else None
    )
    fit = maximise(source, settings, quick_policy(settings, n * p > 1 << 17), start, cheap)
    return conclude(fit, shift, census, Status.OK, settings)


def _scan(problem: Problem, settings: Settings) -> tuple[Rows, Census, bool]:
    """Clean the rows, and say whether `X` is known to be finite."""
    if not isinstance(problem.X, np.ndarray):
        return (*member_rows(problem, settings, design_row_sizes(problem.X), 1), False)

    def scan(at: slice) -> tuple[Rows, Census, bool]:
        part = problem.rows(at).astype(settings.dtype)
        sizes = design_row_sizes(part.X)
        return (*member_rows(part, settings, sizes, 1), bool(np.isfinite(sizes).all()))

    n, q = problem.X.shape
    parts = run_blocks(scan, spans(n, (1 << 21) // (q + 32)), "reading")
    if len(parts) == 1:
        return parts[0]
    rows, censuses, finite = zip(*parts, strict=True)
    vectors = jax.tree.map(lambda *pieces: np.concatenate(pieces, axis=-1), *(part[:3] for part in rows))
    joined = Rows._make((*vectors, *rows[0][3:]))
    return joined, Census(*map(sum, zip(*censuses, strict=True))), all(finite)


def _moments(X: Array, used: Array, settings: Settings) -> tuple[Array, Array]:
    """A centre and a scale for each column, as `(1, p)`. They need only be roughly right, so a sample serves."""
    xp = namespace(X)

    def moments(X: Array, used: Array) -> tuple[Array, Array]:
        count = used.sum().astype(settings.dtype)
        kept = xp.where(used[:, None], X, 0).astype(settings.dtype)
        shift = kept.sum(0) / count if settings.intercept else xp.zeros(X.shape[1], settings.dtype)
        return shift, xp.where(used[:, None], (kept - shift) ** 2, 0).sum(0) / count

    if xp is np:
        sample = np.flatnonzero(used)
        sample = sample[:: len(sample) // _MOMENT_ROWS | 1]
        shift, mean_square = moments(X[sample], used[sample])
        # A rare dummy can look constant in the sample.
        for j in np.flatnonzero(~(mean_square > 0)) if len(sample) < used.sum() else ():
            shift[j : j + 1], mean_square[j : j + 1] = moments(X[:, j : j + 1], used)
    else:
        every = slice(None, None, len(X) // _MOMENT_ROWS | 1)
        sampled = moments(X[every], used[every])
        shift, mean_square = branch((sampled[1] > 0).all(), lambda: sampled, lambda: moments(X, used))
    lead = xp.ones(int(settings.intercept), settings.dtype)
    return xp.concatenate([0 * lead, shift])[None], xp.concatenate([lead, column_scale(mean_square, shift)])[None]


def _subsample(source: Streamed) -> Cheap:
    """Its fit gives a start and a Hessian, which let most passes over the data form a gradient alone."""
    xp = namespace(source.X)
    every = slice(None, None, _SUBSAMPLE_STRIDE)
    rows = source.rows.changed(lambda field: xp.array(field[:, every]))
    rows = rows._replace(weight=rows.weight * (source.rows.weight.sum() / rows.weight.sum()))
    return Cheap(source._replace(X=xp.array(source.X[every]), rows=rows), 3e-3, 0.05)

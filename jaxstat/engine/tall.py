"""The common path for one member whose rows are streamed: a one-off fit, or one too tall to copy."""

import jax
import numpy as np

from jaxstat.backend import Array, choose, namespace
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.newton import Curvature
from jaxstat.engine.problem import Census, Problem, Rows, Settings, Solution, design_row_sizes, recentre
from jaxstat.engine.quick import column_scale, conclude, maximise, member_rows
from jaxstat.engine.sources import Streamed
from jaxstat.errors import Status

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
    source = Streamed(problem.X, rows, shift[0, 1:] if settings.intercept else None, scale, raw)

    start = None if problem.start is None else recentre(problem.start[None], shift)
    curvature = None
    if start is None and not settings.family.is_least_squares and n >= _SUBSAMPLE_STRIDE * max(2000, 100 * p):
        start, curvature = _from_subsample(source, settings)
    fit = maximise(source, settings, start, reuse_curvature=n * p > 1 << 17, curvature=curvature)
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
    nobs, n_missing, faults = (sum(counts) for counts in zip(*censuses, strict=True))
    joined = jax.tree.map(lambda *pieces: np.concatenate(pieces, axis=-1), *rows)
    return joined, Census(nobs, n_missing, faults), all(finite)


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
        shift, mean_square = moments(X, used)
    lead = xp.ones(int(settings.intercept), settings.dtype)
    return xp.concatenate([0 * lead, shift])[None], xp.concatenate([lead, column_scale(mean_square, shift)])[None]


def _from_subsample(source: Streamed, settings: Settings) -> tuple[Array, Curvature | None]:
    """A start and an approximate Hessian, which let most passes over the data form a gradient alone."""
    xp = namespace(source.X)
    every = slice(None, None, _SUBSAMPLE_STRIDE)
    rows = jax.tree.map(lambda values: xp.array(values[:, every]), source.rows)
    rough = settings._replace(tol=max(settings.tol, 1e-2), max_iter=20, expected=False)
    fit = maximise(source._replace(X=xp.array(source.X[every]), rows=rows), rough, None, reuse_curvature=False)
    if xp is np and not fit.certified[0]:
        return None, None
    root = fit.root * xp.sqrt(rows.weight.sum() / source.rows.weight.sum())
    return choose(fit.certified, fit.coef, xp.zeros_like(fit.coef)), Curvature(root, fit.certified)

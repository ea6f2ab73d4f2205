"""Adding each of many columns to a fit. Each takes the cheapest of three ways that is certain of its answer."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, every, namespace, take
from jaxstat.engine.blocks import padded_length, run_blocks, spans, sum_blocks
from jaxstat.engine.bordered import Base, fit_bordered
from jaxstat.engine.careful import prepare
from jaxstat.engine.designs import Shared
from jaxstat.engine.devices import fair_block, is_one_cpu, kernel_elements, lanes, replicate, run_members
from jaxstat.engine.kernels import quick_block_size
from jaxstat.engine.linalg import inverse_root
from jaxstat.engine.memory import block_elements, refuse_oversized
from jaxstat.engine.narrow import less_typical_row
from jaxstat.engine.packing import fill_out, pad_rows
from jaxstat.engine.predictor import whitened
from jaxstat.engine.products import column_squares, weighted_products
from jaxstat.engine.tall import TALL_ELEMENTS
from jaxstat.errors import Status
from jaxstat.inference.distributions import f_tail
from jaxstat.results.fit import Fit
from jaxstat.results.rows import at_estimate
from jaxstat.selection.refits import refit_with
from jaxstat.selection.tails import CUMULANTS, SADDLEPOINT_FROM, read_columns, saddlepoint_pvalues

_COMPILE_FROM = 1 << 16
"""The candidates' values at which they earn a compilation."""


class Findings(NamedTuple):
    """Each `(B, M)`. A candidate is `NOT_CONVERGED` until one of the ways has dealt with it."""

    coef: np.ndarray
    se: np.ndarray
    stat: np.ndarray
    pvalue: np.ndarray
    status: np.ndarray

    def store(self, index: Array, *values: Array) -> None:
        for field, value in zip(self, values, strict=True):
            field[index] = value


def add_each(fit: Fit, candidates: np.ndarray, test: str) -> Findings:
    batch, groups = fit._solution.status.ndim > 0, fit._static.groups
    n, p = len(candidates), len(fit.names)
    if n * p > TALL_ELEMENTS:
        refuse_oversized(48 * n * p, f"the candidates are streamed, but the model's own {n:,} rows", "Screen a sample")
    shape = (len(fit) if batch else 1, candidates.shape[1])
    refuse_oversized(36 * shape[0] * shape[1], f"{shape[1]:,} candidates for each of {shape[0]:,} fits")
    found = Findings._make((*np.full((4, *shape), np.nan), np.full(shape, Status.NOT_CONVERGED.value, np.int32)))
    together = batch and groups is None and fit._static.settings.family.is_least_squares and _is_plain(fit)
    together = together and _by_projection(fit, candidates, test, found)

    def add_to(i: int) -> None:
        member, own = fit[i] if batch else fit, Findings(*(field[i : i + 1] for field in found))
        columns = candidates if groups is None else candidates[groups.rows(i)]
        if member.status >= Status.NOT_CONVERGED:
            own.status[:] = member.status
            return
        family = member._static.settings.family
        if _is_plain(member) and (family.is_least_squares or not family.has_dispersion or test == "wald"):
            if not together and (family.is_least_squares or test == "score"):
                _by_projection(member, columns, test, own)
            if len(_waiting(own)) * len(columns) >= _COMPILE_FROM:
                _by_bordering(member, columns, test, own)
        index = _waiting(own)
        # Columns that never vary are common, and need no fit.
        if member._static.settings.intercept and member._fixed.ridge is None:
            for at in spans(len(index), 16 * block_elements() // len(columns)):
                low, high = (extreme.reduce(columns[:, index[at]], 0) for extreme in (np.fmin, np.fmax))
                own.status[0, index[at][(low == high) & np.isfinite(low)]] = Status.RANK_DEFICIENT
        for part, values in refit_with(member, columns, _waiting(own), test):
            own.store((0, part), *values)
        if test == "score" and family.name in CUMULANTS and not family.is_custom:
            far = np.flatnonzero(own.stat[0] > SADDLEPOINT_FROM)
            if len(far):
                own.pvalue[0, far] = saddlepoint_pvalues(member, columns, far, own.stat[0, far])

    members = np.flatnonzero((found.status == Status.NOT_CONVERGED).any(1)).tolist()
    run_blocks(add_to, members, "screening", parallel=False)
    if fit._static.settings.family.has_dispersion:
        exact = np.reshape(fit._is_exact, -1)
        found.stat[exact] = found.pvalue[exact] = np.nan
    return found


def _waiting(found: Findings) -> np.ndarray:
    return np.flatnonzero(found.status[0] == Status.NOT_CONVERGED)


def _is_plain(fit: Fit) -> bool:
    settings, special = fit._static.settings, fit._static.sandwich or fit._fixed.ridge is not None
    simple = settings.family.is_concave and not (settings.family.extra or settings.firth or special)
    return simple and bool(np.all(fit._solution.status <= Status.RANK_DEFICIENT))


def _by_projection(fit: Fit, candidates: np.ndarray, test: str, found: Findings) -> bool:
    """Least squares and score tests, for complete columns. False if the members differ in more than their responses."""
    settings, data = fit._static.settings, fit._data.astype(fit._static.settings.dtype)
    at = at_estimate(data, fit._solution, settings)
    weight = np.atleast_2d(np.where(at.used, at.rows.weight, 0)).astype(np.float64)
    if data.X.ndim > 2 or (weight != weight[0]).any():
        return False
    slope, bend = at.rows.y - at.eta, 1
    if not settings.family.is_least_squares:
        slope, bend = at.family.derivatives(at.eta, at.rows.y)[0], at.family.expected_curvature(at.eta)
    rows = slice(None) if weight[0].all() else np.flatnonzero(weight[0])
    strength, own = (weight[0] * bend)[rows], take(fit._solution, 0) if fit._solution.status.ndim else fit._solution
    X, root = data.X[rows], own.root[:, own.root.any(0)]
    p = root.shape[1]
    table = np.empty((p + len(weight), len(X)))
    table[p:] = (weight * slope)[:, rows]
    parts = spans(len(X), 4 * block_elements() // (X.shape[1] + 1))

    def whiten(at: slice) -> np.ndarray:
        table[:p, at] = white = whitened(X[at], root, own.shift, settings.intercept)
        return weighted_products(white, strength[at])

    def finish(at: slice) -> None:
        table[:p, at] = again.T.dot(table[:p, at]) * strength[at]

    # The fit's root nearly whitens the design, and a second factor makes that exact.
    again = inverse_root(sum_blocks(whiten, parts, "screening")[None])[0] if p else np.zeros((0, 0))
    run_blocks(finish, parts, "screening")
    rss, nobs = (np.reshape(field, (-1, 1)) for field in (fit._solution.pearson, fit._solution.nobs))

    def store(at: slice, sums: np.ndarray) -> None:
        shift, total, products = sums[:, 0], sums[:, 1], sums[:, 2:].T
        information = total - (products[:p] ** 2).sum(0)
        stat = products[p:] ** 2 / information
        certain = (information > 1e-4 * total) & (total > 1e-16 * strength.sum() * shift**2 + 1e-250)
        if settings.family.is_least_squares:
            certain = certain & (rss - stat > 1e-3 * rss)
        estimates = (products[p:] / information, information**-0.5, rss - stat, stat, nobs, certain)
        found.store((slice(None), at), *_inference(fit, test, p, *estimates))

    compiled = isinstance(candidates, jax.Array) or (not is_one_cpu() and candidates.size >= _COMPILE_FROM)
    unit, (n, count) = kernel_elements() if compiled else block_elements(), (len(strength), candidates.shape[1])
    length = max(2 * unit // n, min(128, 64 * block_elements() // n), 1)
    if not compiled and isinstance(rows, slice):
        # A view costs no memory, and is read a few rows at a time.
        length = max(length, min(max(256, 16 * unit // n), -(-count // lanes())))
    length = fair_block(length, count)

    def load(at: slice) -> Array:
        columns = candidates[rows, at]
        return fill_out(columns, (n, length), 0, _kernel_type(columns, np.float64)) if compiled else columns

    common, blocks = (table, strength), spans(count, length)
    run_members(_project, settings.intercept, common, load, store, blocks, np.float64, "screening", compiled)
    return True


def _project(intercept: bool, columns: Array, table: Array, strength: Array) -> Array:
    """For each column: a value near its mean, its sum of squares about that, and its products with the `table`."""
    xp, (n, count) = namespace(columns), columns.shape
    few = columns[:: n // 32 | 1]
    shift = few.mean(0, dtype=table.dtype) * intercept
    # Columns that lie about zero need no copy to be centred in.
    in_place = xp is np and columns.dtype == table.dtype and every(abs(shift) <= abs(few - shift).max(0))
    shift, is_even = shift * (not in_place), xp is np and every(strength == 1)
    products, total = xp.zeros((count, len(table))), xp.zeros(count)
    for at in spans(n, n if xp is not np else max(block_elements() // count, min(len(table), 256))):
        centred = columns[at] if in_place else columns[at] - shift
        products += centred.T @ table[:, at].T
        total += column_squares(centred) if is_even else strength[at].dot(centred * centred)
    return xp.column_stack([shift, total, products])


def _kernel_type(columns: Array, dtype: Any) -> Any:
    """Narrow types are widened inside the kernel."""
    return columns.dtype if columns.dtype.isnative and columns.dtype.itemsize <= 4 else dtype


def _by_bordering(fit: Fit, candidates: np.ndarray, test: str, found: Findings) -> None:
    settings, data, index = fit._static.settings, fit._data.astype(fit._static.settings.dtype), _waiting(found)
    _, rows, _, partition = prepare(settings, data, 1)
    basis, length = partition.basis, padded_length(max(len(candidates), 8), 16)

    freq = np.where(rows.weight > 0, 1 if data.freq is None else data.freq, 0)
    columns, freq = (fill_out(a, (len(a), length), 0, settings.dtype) for a in (basis.columns[0], freq))
    rows = pad_rows(rows, length, settings.dtype)
    coef = basis.coordinates(fit._solution.coef[None], fit._solution.shift[None])
    # Sums of squares and likelihood ratios are small differences of large totals, and stay in the host's precision.
    inner = settings.for_kernels() if test == "wald" and not settings.family.is_least_squares else settings
    base = replicate(Base(Shared.of(columns), rows, freq, coef, basis.dropped), inner.dtype)
    block = fair_block(quick_block_size(length, coef.shape[-1] + 1, True), len(index))

    def load(index: np.ndarray, at: slice) -> Array:
        columns = read_columns(candidates, index[at])
        if inner.dtype == np.float32 and settings.intercept and columns.dtype.itemsize >= 4:
            columns = less_typical_row(columns)[0]
        return fill_out(columns, (length, block), 0, _kernel_type(columns, inner.dtype))

    def fit_all(index: np.ndarray, holed: bool) -> None:
        packed = np.empty((len(index), 6))
        steps = partial(load, index), packed.__setitem__, spans(len(index), block)
        run_members(fit_bordered, (inner, test, holed), (base,), *steps, inner.dtype, "screening")
        found.store((0, index), *_inference(fit, test, int(basis.kept.sum()), *packed.T))

    def has_holes(index: np.ndarray) -> bool:
        return any(np.isnan(read_columns(candidates, index[at]).max()) for at in spans(len(index), block))

    # The kernel for complete columns is the quicker, and leaves the others waiting.
    holed = has_holes(index[:block])
    fit_all(index, holed)
    if not holed and has_holes(_waiting(found)):
        fit_all(_waiting(found), True)


def _inference(
    fit: Fit, test: str, rank: int, coef: Array, error: Array, pearson: Array, stat: Array, nobs: Array, certain: Array
) -> tuple[Array, ...]:
    family, df = fit._static.settings.family, np.inf
    if family.is_least_squares:
        gain = (coef / error) ** 2
        stat = nobs * np.log1p(gain / pearson) if test == "lrt" else gain * (nobs - rank) / (pearson + gain)
    if family.has_dispersion:
        df = nobs - rank - 1
        error, certain = error * np.sqrt(pearson / df), (certain > 0) & (df > 0)
    stat = coef / error if test == "wald" else np.maximum(stat, 0)
    pvalue = f_tail(stat**2, 1, df) if test == "wald" else f_tail(stat, 1, np.inf)
    return (
        *(np.where(certain, values, np.nan) for values in (coef, error, stat, pvalue)),
        np.where(certain, Status.OK.value, Status.NOT_CONVERGED.value),
    )

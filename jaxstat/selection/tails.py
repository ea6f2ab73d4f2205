"""The small p-values of a binomial or Poisson score screen.

Where few rows carry a column, or few are cases, its score is far from normal, and chi-squared finds false effects.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, fetch, join
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.memory import block_elements, core_count
from jaxstat.engine.predictor import whitened
from jaxstat.engine.products import weighted_products
from jaxstat.inference.saddlepoint import Responses, Scores, bernoulli_cumulant, poisson_cumulant, two_sided
from jaxstat.results.fit import Fit
from jaxstat.results.rows import at_estimate
from jaxstat.selection.refits import refit_without

CUMULANTS = {"binomial": bernoulli_cumulant, "poisson": poisson_cumulant}
SADDLEPOINT_FROM = 4.0
"""The chi-squared statistic, two standard errors, under which the normal approximation is kept."""
_SINGLE_CUT, _DOUBLE_CUTS = 1.7, (1.2, 0.2, 0.0)
"""Each is tried on the columns that the one before leaves. At zero every row is evaluated exactly."""
_SINGLE_AGREEMENT = 1e-5
"""The relative error with which factors in single precision must give a column's known statistic."""
_HOLED_AGREEMENT = 0.25
"""How nearly the whole fit must give a column's statistic on its own rows: about twice the log p-value's error."""
_VERY_FAR = 30
"""Beyond this statistic, that agreement is in proportion."""


class NullModel(NamedTuple):
    """The fit, on the rows whose responses it leaves to chance."""

    rows: slice | np.ndarray
    responses: Responses
    residual: np.ndarray
    variance: np.ndarray
    """Of each row's count."""
    gain: np.ndarray | None
    """The slope of the canonical parameter in the linear predictor; None for 1."""
    weight: np.ndarray
    basis: np.ndarray
    """`(p, n)`, orthonormal under `weight`."""
    intercept: bool

    @classmethod
    def of(cls, fit: Fit) -> "NullModel":
        settings, solution = fit._static.settings, fit._solution
        at, family = at_estimate(fit._data, solution, settings), settings.family
        mean = family.mean_value(at.eta).astype(np.float64)
        unit_variance = mean * (1 - mean) if family.is_binomial else mean
        used = at.used & np.isfinite(at.eta) & (unit_variance > 0)
        rows = slice(None) if used.all() else np.flatnonzero(used)
        mean, size, unit_variance = mean[rows], at.rows.weight[rows].astype(np.float64), unit_variance[rows]
        gain = None if family.is_canonical else np.sqrt(family.expected_curvature(at.eta[rows]) / unit_variance)
        variance = size * unit_variance
        weight = variance if gain is None else variance * gain**2

        # A fit on the edge of its range has no root to whiten the design with.
        root = solution.root if solution.root.any() else np.eye(len(solution.root))
        white = whitened(at.data.X[rows], root, solution.shift, settings.intercept)
        values, vectors = np.linalg.eigh(weighted_products(white, weight))
        kept = values > 1e-12 * values.max(initial=0)
        basis = (vectors[:, kept] / np.sqrt(values[kept])).T @ white
        responses, residual = Responses.of(CUMULANTS[family.name], mean, size), size * (at.rows.y[rows] - mean)
        return cls(rows, responses, residual, variance, gain, weight, basis, settings.intercept)


class Adjustment:
    """From candidates to their scores' factors, with the model's own columns taken out."""

    def __init__(self, null: NullModel, dtype: type) -> None:
        self.null, self.is_single = null, dtype == np.float32
        self.dtype: np.dtype = np.dtype(dtype)
        fields = (null.basis, (null.basis * null.weight).T, null.residual, null.variance)
        self.basis, self.projection, self.residual, self.variance = (a.astype(self.dtype, "C") for a in fields)

    def scores(self, columns: np.ndarray, stat: np.ndarray, cut: float) -> tuple[Scores, np.ndarray]:
        """For the `(count, n)` columns whose factors give their `stat`; and a mask of those. It overwrites them."""
        factors = np.ascontiguousarray(columns)
        coef = factors.dot(self.projection)
        is_holed = np.isnan(coef.sum(1))
        if not self.is_single:
            for i in np.flatnonzero(is_holed):
                factors[i], coef[i] = self._on_own_rows(factors[i]), 0
        work = coef.dot(self.basis)
        factors -= work
        if self.null.gain is not None:
            factors *= self.null.gain.astype(self.dtype)
        observed = factors.dot(self.residual)
        normal_point = observed / np.square(factors, out=work).dot(self.variance)
        factors *= normal_point[:, None]
        observed = (observed * normal_point).astype(np.float64)
        error = abs(observed / stat - 1)
        if self.is_single:
            agrees = error < _SINGLE_AGREEMENT
        else:
            agrees = ~is_holed | (error * np.minimum(stat, _VERY_FAR) < _HOLED_AGREEMENT)
        single = (factors if agrees.all() else factors[agrees]).astype(np.float32, copy=False)
        return Scores.of(self.null.responses, single, observed[agrees], cut), agrees

    def _on_own_rows(self, column: np.ndarray) -> np.ndarray:
        """Its residuals where it has a value, and zero elsewhere."""
        null, present = self.null, ~np.isnan(column)
        column = np.where(present, column - null.intercept * column[present].mean(), 0)
        lost = ~present
        products = np.eye(len(null.basis)) - weighted_products(null.basis[:, lost], null.weight[lost])
        coef = np.linalg.pinv(products, 1e-10, hermitian=True) @ column.dot(self.projection)
        return np.where(present, column - coef.dot(null.basis), 0)


def saddlepoint_pvalues(fit: Fit, candidates: np.ndarray, index: np.ndarray, stat: np.ndarray) -> np.ndarray:
    """For the candidates at `index`, whose chi-squared statistics are `stat`."""
    pvalues = _under_null(NullModel.of(fit), candidates, index, stat)
    # What is left lacks rows that matter to the fit, as when values are missing more often among the cases.
    for i in np.flatnonzero(np.isnan(pvalues)):
        column = fetch(read_columns(candidates, index[i : i + 1]))
        own_rows = NullModel.of(refit_without(fit, np.isnan(column.T))[0])
        pvalues[i] = _under_null(own_rows, column, np.zeros(1, np.intp), stat[i : i + 1])[0]
    return pvalues


def _under_null(null: NullModel, candidates: np.ndarray, index: np.ndarray, stat: np.ndarray) -> np.ndarray:
    single, double = Adjustment(null, np.float32), Adjustment(null, np.float64)
    attempts = [(single, _SINGLE_CUT), *((double, cut) for cut in _DOUBLE_CUTS)]
    n = len(candidates)
    # Matrix products are slow with fewer than eight columns.
    in_cache = max(2 * block_elements() // n, min(8, 16 * block_elements() // n), 1)
    pvalues = np.full(len(index), np.nan)

    def each_scores(chosen: np.ndarray, adjustment: Adjustment, cut: float) -> Iterator[tuple[Scores, np.ndarray]]:
        for some in spans(len(chosen), max(4 * in_cache, 16)):
            columns = _transposed(candidates, index[chosen[some]], adjustment.dtype)[:, null.rows]
            for at in spans(len(columns), in_cache):
                places = chosen[some][at]
                scores, agrees = adjustment.scores(columns[at], stat[places], cut)
                yield scores, places[agrees]

    def attempt(chosen: np.ndarray, adjustment: Adjustment, cut: float) -> None:
        # The saddlepoints are sought for as many columns together as a block of terms allows.
        held, terms = [], 0
        for scores, places in each_scores(chosen, adjustment, cut):
            held.append((scores, places))
            terms += len(scores.rows)
            if terms > block_elements():
                solve(*join(held))
                held, terms = [], 0
        if held:
            solve(*join(held))

    def solve(scores: Scores, places: np.ndarray) -> None:
        if len(places):
            pvalues[places] = two_sided(null.responses, scores)

    def of_block(at: slice) -> None:
        for adjustment, cut in attempts:
            attempt(at.start + np.flatnonzero(np.isnan(pvalues[at])), adjustment, cut)

    length = min(block_elements() // 16, -(-len(index) // core_count()))
    run_blocks(of_block, spans(len(index), max(length, in_cache)), "screening")
    return pvalues


def _transposed(candidates: Array, index: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy of the columns at `index`, as rows. Tiles that stay in the cache are several times quicker."""
    if not isinstance(candidates, np.ndarray) or candidates.flags.f_contiguous:
        return fetch(read_columns(candidates, index)).T.astype(dtype, order="C")
    columns = np.empty((len(index), len(candidates)), dtype)
    for at in spans(len(candidates), max(block_elements() // len(index), 256)):
        columns[:, at] = read_columns(candidates[at], index).astype(dtype).T
    return columns


def read_columns(candidates: Array, index: np.ndarray) -> Array:
    """Those at `index`, which is in order."""
    if index[-1] - index[0] == len(index) - 1:
        return candidates[:, index[0] : index[-1] + 1]
    # `take` is the quicker, but would copy the whole of an array in any other layout.
    by_rows = isinstance(candidates, np.ndarray) and candidates.flags.c_contiguous
    return candidates.take(index, 1) if by_rows else candidates[:, index]

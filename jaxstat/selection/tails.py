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

CUMULANTS = {"binomial": bernoulli_cumulant, "poisson": poisson_cumulant}
SADDLEPOINT_FROM = 4.0
"""The chi-squared statistic, two standard errors, under which the normal approximation is kept."""
_CUTS = (1.5, 0.3, 0.0)
"""Each is tried on the columns that the one before leaves. At zero every row is evaluated exactly."""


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

    def __init__(self, null: NullModel, dtype: np.dtype) -> None:
        # Small integers lose nothing in single precision, which is twice as quick.
        self.dtype = np.dtype(np.float32 if dtype.kind in "iub" and dtype.itemsize <= 2 else np.float64)
        self.null, self.may_have_holes = null, dtype.kind == "f"
        fields = (null.basis, (null.basis * null.weight).T, null.residual, null.variance)
        self.basis, self.projection, self.residual, self.variance = (a.astype(self.dtype) for a in fields)

    def scores(self, columns: np.ndarray, cut: float) -> Scores:
        """Of `(count, n)` columns."""
        factors = columns.astype(self.dtype, order="C")
        coef = factors.dot(self.projection)
        if self.may_have_holes:
            for i in np.flatnonzero(np.isnan(coef.sum(1))):
                factors[i], coef[i] = self._on_own_rows(factors[i]), 0
        work = coef.dot(self.basis)
        factors -= work
        if self.null.gain is not None:
            factors *= self.null.gain.astype(self.dtype)
        observed = factors.dot(self.residual)
        normal_point = observed / np.square(factors, out=work).dot(self.variance)
        factors *= normal_point[:, None]
        single = factors.astype(np.float32, copy=False)
        return Scores.of(self.null.responses, single, (observed * normal_point).astype(np.float64), cut)

    def _on_own_rows(self, column: np.ndarray) -> np.ndarray:
        """Its residuals where it has a value, and zero elsewhere."""
        null, present = self.null, ~np.isnan(column)
        column = np.where(present, column - null.intercept * column[present].mean(), 0)
        lost = ~present
        products = np.eye(len(null.basis)) - weighted_products(null.basis[:, lost], null.weight[lost])
        coef = np.linalg.pinv(products, 1e-10, hermitian=True) @ column.dot(self.projection)
        return np.where(present, column - coef.dot(null.basis), 0)


def saddlepoint_pvalues(fit: Fit, candidates: np.ndarray, index: np.ndarray) -> np.ndarray:
    """For the candidates at `index`."""
    null = NullModel.of(fit)
    adjustment, n = Adjustment(null, candidates.dtype), len(candidates)
    in_cache = max(2 * block_elements() // n, 1)

    def each_scores(chosen: np.ndarray, cut: float) -> Iterator[Scores]:
        for some in spans(len(chosen), max(4 * in_cache, 8)):
            columns = _transposed(candidates, chosen[some])[:, null.rows]
            yield from (adjustment.scores(columns[at], cut) for at in spans(len(columns), in_cache))

    def at_cut(chosen: np.ndarray, cut: float) -> np.ndarray:
        # The saddlepoints are sought for as many columns together as a block of terms allows.
        pvalues, held, terms = [], [], 0
        for scores in each_scores(chosen, cut):
            held.append(scores)
            terms += len(scores.rows)
            if terms > block_elements():
                pvalues.append(two_sided(null.responses, join(held)))
                held, terms = [], 0
        if held:
            pvalues.append(two_sided(null.responses, join(held)))
        return np.concatenate(pvalues)

    def of_block(at: slice) -> np.ndarray:
        pvalues = np.full(at.stop - at.start, np.nan)
        for cut in _CUTS:
            if len(left := np.flatnonzero(np.isnan(pvalues))):
                pvalues[left] = at_cut(index[at][left], cut)
        return pvalues

    length = min(block_elements() // 32, -(-len(index) // core_count()))
    return np.concatenate(run_blocks(of_block, spans(len(index), max(length, in_cache)), "screening"))


def _transposed(candidates: Array, index: np.ndarray) -> np.ndarray:
    """The columns at `index`, as rows. Tiles that stay in the cache are several times quicker than one copy."""
    if not isinstance(candidates, np.ndarray) or candidates.flags.f_contiguous:
        return fetch(read_columns(candidates, index)).T
    columns = np.empty((len(index), len(candidates)), candidates.dtype)
    for at in spans(len(candidates), max(block_elements() // len(index), 256)):
        columns[:, at] = read_columns(candidates[at], index).T
    return columns


def read_columns(candidates: Array, index: np.ndarray) -> Array:
    """Those at `index`, which is in order."""
    if index[-1] - index[0] == len(index) - 1:
        return candidates[:, index[0] : index[-1] + 1]
    # `take` is the quicker, but would copy the whole of an array in any other layout.
    by_rows = isinstance(candidates, np.ndarray) and candidates.flags.c_contiguous
    return candidates.take(index, 1) if by_rows else candidates[:, index]

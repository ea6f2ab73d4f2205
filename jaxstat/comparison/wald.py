"""Wald tests between nested spans of a fit's design, for fits whose covariance is a sandwich."""

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.predictor import centred_rows
from jaxstat.inference.estimate import Estimate
from jaxstat.results.fit import Fit
from jaxstat.results.rows import at_estimate


class Spans:
    """One fit and some `columns (n, k)` in its span, in the coordinates that whiten its model-based covariance."""

    def __init__(self, fit: Fit, columns: np.ndarray, offset: Array = None) -> None:
        """Hypotheses are about the linear predictor less `offset`."""
        settings, solution, data = fit._static.settings, fit._solution, fit._data
        at = at_estimate(data, solution, settings)
        self.fit, self.sound = fit, solution.root.any() and not fit._meat.undefined
        if self.sound:
            used = at.used & np.isfinite(at.eta)
            root = fit._covariance_root[: len(fit.names)]
            white = centred_rows(data.X[used], solution.shift, settings.intercept) @ root
            targets = np.c_[columns[used], (at.eta - (0 if offset is None else offset))[used]]
            coordinates = np.linalg.lstsq(white, targets, rcond=1e-10)[0]
            self.columns, self.estimate = coordinates[:, :-1], coordinates[:, -1]

    def test(self, inner: np.ndarray, outer: np.ndarray | None, df: int) -> float:
        """The statistic for the `df` directions of the `outer` columns, or of all, that the `inner` lack."""
        if not (self.sound and df > 0):
            return np.nan
        root = self.fit._covariance_root[: len(self.fit.names)]
        whole, part = _basis(root.T if outer is None else self.columns[:, outer]), _basis(self.columns[:, inner])
        if whole.shape[1] - part.shape[1] != df:
            # Some of the directions lie in separated rows alone.
            return np.nan
        directions = np.linalg.svd(whole - part @ (part.T @ whole))[0][:, :df].T
        estimate = self.fit._sandwiched(Estimate(directions @ self.estimate, directions, self.fit._estimate.df))
        return float(estimate.test(0, "two-sided").stat)


def _basis(vectors: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(vectors, axis=0)
    kept = length > 1e-11 * length.max(initial=0)
    left, values, _ = np.linalg.svd(vectors[:, kept] / length[kept], full_matrices=False)
    return left[:, values > 1e-11]

"""Resampling schemes: what varies between the replicates of a fit, and where each one starts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.problem import Problem, recentre
from jaxstat.errors import DataError, Status
from jaxstat.families.distributions import Distribution
from jaxstat.resampling.draws import Sampler, pairs_counts
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Block, at_estimate


class Scheme(NamedTuple):
    data: Problem
    used: np.ndarray
    """The rows of `data` that take part. The sampler draws a value for each."""
    compact: Problem
    """`data` on those rows."""
    field: str
    sampler: Sampler
    start: Callable[[np.ndarray], np.ndarray] | None

    def load(self, replicates: np.ndarray) -> Problem:
        values = self.sampler(replicates)
        return self.compact._replace(**{self.field: values}, start=None if self.start is None else self.start(values))

    def draws_by_row(self, replicates: np.ndarray) -> np.ndarray:
        """The varying field on all the rows of `data`."""
        if self.used.all():
            return self.sampler(replicates)
        values = np.zeros((len(replicates), len(self.used)))
        if self.field == "y":
            values[:] = self.data.y
        values[:, self.used] = self.sampler(replicates)
        return values


def pairs(fit: Fit, entropy: tuple[int, ...]) -> Scheme:
    data = fit._data._replace(start=None)
    compact, used, eta, y = _rows_in_use(fit, data)
    freq = None if compact.freq is None else compact.freq.astype(np.float64)
    # Single precision holds small counts exactly, and halves the memory that they pass through.
    sampler = Sampler(partial(pairs_counts, freq, len(y)), len(y), entropy, np.float32 if freq is None else np.float64)
    start = None
    if _starts_from_fit(fit):
        score = _product(y, compact.weights, compact.trials) * fit._static.settings.family.derivatives(eta, y)[0]
        start = _one_step(fit, compact.X, score, _product(y, freq))
    return Scheme(data, used, compact, "freq", sampler, start)


def parametric(fit: Fit, entropy: tuple[int, ...], every_repeat: bool) -> Scheme:
    """Unless `every_repeat`, a row that occurs several times is drawn as its average, which fixes the coefficients."""
    family, data = fit._static.settings.family, fit._data._replace(start=None)
    if family.is_quasi:
        raise DataError(f"kind='parametric' needs a distribution to draw from, and {family.name} has none; use 'pairs'")
    dispersion = float(fit._scale[0]) if family.has_dispersion else 1.0
    if family.has_dispersion and not (fit.df_resid > 0 and dispersion > 0):
        raise DataError("kind='parametric' needs a positive dispersion, and the fit has no residual variation")
    if data.freq is not None and (every_repeat or family.is_binomial) and (np.nan_to_num(data.freq) % 1).any():
        raise DataError("kind='parametric' draws each repeat of a row here, so freq must be whole")
    if data.freq is not None and every_repeat:
        repeats = np.where(_rows_in_use(fit, data)[1], data.freq, 0).astype(int)
        data = data.rows(np.repeat(np.arange(len(repeats)), repeats))._replace(freq=None)
    compact, used, eta, y = _rows_in_use(fit, data)
    mean = family.mean(eta).value.astype(np.float64)
    weight, size = _product(y, compact.weights, compact.freq, compact.trials), _product(y, compact.trials)
    sampler = Sampler(partial(_responses, family.distribution, mean, weight, dispersion, size), len(y), entropy)
    start = None
    if _starts_from_fit(fit):
        # The score is linear in the response.
        slope = family.derivatives(eta, 2 * mean)[0] / mean
        start = _one_step(fit, compact.X, weight * np.nan_to_num(slope) / size, mean * size)
    return Scheme(data, used, compact, "y", sampler, start)


def _responses(
    distribution: Distribution,
    mean: Array,
    weight: Array,
    dispersion: float,
    size: Array,
    rng: np.random.Generator,
    count: int,
) -> np.ndarray:
    return distribution.sample(rng, mean, weight, dispersion, count) * size


def _rows_in_use(fit: Fit, data: Problem) -> tuple[Problem, np.ndarray, Array, Array]:
    """`data` on the rows that the fit uses, a mask of them, and their predictors and clean responses."""
    settings = fit._static.settings
    data = data.astype(settings.dtype)
    at = at_estimate(Block(data, fit._solution, ()), settings)
    keep = slice(None) if at.used.all() else at.used
    return data.rows(keep), at.used, at.eta[keep], at.rows.y[keep]


def _product(like: np.ndarray, *factors: Array) -> np.ndarray:
    return np.prod([np.ones(len(like)), *(factor for factor in factors if factor is not None)], axis=0)


def _starts_from_fit(fit: Fit) -> bool:
    """Elsewhere a step from the fit may be needless, leave the link's domain, or reach another local maximum."""
    settings = fit._static.settings
    return settings.family.is_concave and not settings.family.is_least_squares and fit.status <= Status.RANK_DEFICIENT


def _one_step(fit: Fit, X: Array, effect: Array, centre: Array) -> Callable[[np.ndarray], np.ndarray]:
    """One Newton step from the fit, with its Hessian. `effect` is each row's score per unit of `draw - centre`."""
    solution, back = fit._solution, -fit._solution.shift
    rows = centred_rows(X, solution.shift, fit._static.settings.intercept)
    steps = (rows @ solution.root * effect[:, None]) @ solution.root.T
    origin, narrow = solution.coef - centre @ steps, steps.astype(np.float32)
    return lambda values: recentre(origin + values @ (narrow if values.dtype == np.float32 else steps), back)

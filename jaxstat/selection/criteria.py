"""Scores for candidate models: an increasing function of the loss plus a penalty on the rank; less is better."""

from collections.abc import Callable

import numpy as np

from jaxstat.backend import Array, special
from jaxstat.engine.triangle import Standardized
from jaxstat.inference.distributions import f_tail
from jaxstat.results.rows import profiled_loss
from jaxstat.selection.candidates import Candidates
from jaxstat.selection.generalized import GeneralizedCandidates, Workbench
from jaxstat.selection.linear import LinearCandidates
from jaxstat.selection.space import Fits, Space


def prepare(space: Space, fits: float, batch: int) -> Callable[[np.ndarray], Candidates]:
    """From row frequencies to candidates. About `fits` models will be fitted in all, `batch` at a time."""
    design = Standardized.of(space.problem.X, space.settings.intercept)
    if space.settings.family.is_least_squares:
        return lambda freq: LinearCandidates(space, design, freq)
    bench = Workbench(space, design, fits, batch)
    return lambda freq: GeneralizedCandidates(space, bench, freq)


class Criterion:
    """`"aic"` and `"bic"` differ from a fit's by a constant. `"cp"` needs the full model's `variance`."""

    def __init__(self, name: str, candidates: Candidates, variance: float = 1.0) -> None:
        self.name, self.candidates, self.variance = name, candidates, variance
        self.family = candidates.space.settings.family

    def measure(self, loss: Array, owner: Array) -> Array:
        candidates = self.candidates
        if not self.family.has_dispersion:
            return loss
        loss = np.maximum(loss, candidates.least_loss[owner])
        if self.name == "cp":
            return loss / self.variance
        if self.family.is_least_squares:
            return candidates.nobs[owner] * np.log(loss)
        return profiled_loss(self.family, loss, candidates.space.rows.weight[0], candidates.freq[owner])

    def loss_at(self, measure: Array) -> Array:
        """For least squares on the first weighting, the inverse of `measure`."""
        return measure * self.variance if self.name == "cp" else np.exp(measure / self.candidates.nobs[0])

    def penalty(self, rank: Array, owner: Array) -> Array:
        """Infinite for a model with no columns, or with none of the degrees of freedom that its dispersion needs."""
        nobs = self.candidates.nobs[owner]
        if self.name == "adj_r2":
            penalty = -nobs * np.log(nobs - rank)
        else:
            penalty = rank * (np.log(nobs) if self.name == "bic" else 2.0)
        return np.where((rank >= nobs) & self.family.has_dispersion, np.inf, penalty)

    def __call__(self, fits: Fits, owner: Array) -> np.ndarray:
        score = self.measure(fits.loss, owner) + self.penalty(fits.rank, owner)
        return np.where(np.isnan(score) | np.isnan(fits.loss), np.inf, score)

    def tie(self, owner: Array) -> Array:
        """Scores closer than this differ by rounding alone."""
        is_double = self.family.is_least_squares or self.candidates.space.settings.dtype == np.float64
        return 1e-7 + (1e-13 if is_double else 2e-7) * self.candidates.nobs[owner]

    def test(self, small: Fits, big: Fits, owner: Array) -> tuple[np.ndarray, np.ndarray]:
        """F where a dispersion is estimated, else the likelihood ratio; and the logarithm of the p-value."""
        df, gain = big.rank - small.rank, small.loss - big.loss
        stat, df_resid = np.maximum(gain, 0), np.full(len(df), np.inf)
        if self.family.has_dispersion:
            least = self.candidates.least_loss[owner]
            df_resid = np.where(self.candidates.nobs[owner] > big.rank, self.candidates.nobs[owner] - big.rank, np.nan)
            stat = np.where(gain <= least, 0, gain) / df / (np.maximum(big.pearson, least) / df_resid)
        stat = np.where(df > 0, stat, np.nan)
        return stat, _log_tail(stat if self.family.has_dispersion else stat / df, df, df_resid)


def _log_tail(x: Array, df1: Array, df2: Array) -> Array:
    """By its leading term where F's tail underflows, so that strong terms are still told apart."""
    tail, a, b = f_tail(x, df1, df2), df1 / 2, df2 / 2
    if np.all(np.isinf(df2)):
        far = (a - 1) * np.log(a * x) - a * x - special(np).gammaln(a)
    else:
        far = (a - 1) * np.log(a * x / (b + a * x)) - b * np.log1p(a * x / b) - np.log(b) - special(np).betaln(a, b)
    return np.where(tail < 1e-290, far, np.log(tail))

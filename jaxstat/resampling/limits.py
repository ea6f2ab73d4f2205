"""Confidence limits from the draws of one entry."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import special

USUAL_TAILS = np.array([0.025, 0.975])


class Ranked(NamedTuple):
    """Draws in order. The infinite ones are the most extreme."""

    values: np.ndarray
    unsigned: int
    """The further draws that may lie at either end. Each limit counts them on its own side."""

    @classmethod
    def of(cls, draws: np.ndarray, separated: np.ndarray) -> "Ranked":
        """A NaN from separation depends on the responses that were drawn, so unlike the others it cannot be ignored."""
        missing = np.isnan(draws)
        return cls(np.sort(draws[~missing]), int((missing & separated).sum()))

    @property
    def size(self) -> int:
        return len(self.values) + self.unsigned

    @property
    def finite(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """A lower and an upper one, interpolated as NumPy's are."""
        endless = np.full(self.unsigned, np.inf)
        lower = _quantile(np.concatenate([-endless, self.values]), shares[0], -np.inf)
        upper = _quantile(np.concatenate([self.values, endless]), shares[1], np.inf)
        return np.array([lower, upper])

    def share_below(self, value: float) -> float:
        """Ties count half."""
        return ((self.values < value).sum() + ((self.values == value).sum() + self.unsigned) / 2) / self.size


def _quantile(ordered: np.ndarray, share: float, outward: float) -> float:
    place = share * (len(ordered) - 1)
    below, above = ordered[int(np.floor(place))], ordered[int(np.ceil(place))]
    if np.isfinite(below) and np.isfinite(above):
        return below + (above - below) * (place % 1)
    return outward if outward in (below, above) else below + above


def tie_width(estimate: np.ndarray, draws: np.ndarray, single: bool) -> np.ndarray:
    """For each entry, how far apart rounding and the solvers' tolerances may put two values that are equal."""
    distance = np.where(np.isfinite(draws), abs(draws - estimate), 0).mean(0)
    if single:
        return 1e-3 * distance + 4 * float(np.finfo(np.float32).eps) * abs(estimate)
    return 1e-7 * distance + 64 * float(np.finfo(np.float64).eps) * abs(estimate)


def bca(draws: Ranked, estimate: float, acceleration: float, tails: np.ndarray) -> np.ndarray:
    """Efron's bias-corrected and accelerated limits. NaN where the correction is too great to be made."""
    normal = special(np)
    bias = normal.ndtri(draws.share_below(estimate))
    if not np.isfinite(bias):
        return np.full(2, np.nan)
    shifted = bias + normal.ndtri(tails)
    stretch = 1 - acceleration * shifted
    shares = np.nan_to_num(normal.ndtr(bias + shifted / stretch))
    return np.where(stretch > 0, draws.quantiles(shares), np.nan)


def widened(draws: Ranked, estimate: float, least_se: float, t: float, tails: np.ndarray) -> np.ndarray:
    """Percentile limits, moved out to Student's, `t` errors from the estimate, where those are wider.

    The draws of few units have short tails, and take no account of the error in their own spread.
    """
    # A few wild draws, as a ratio has, would otherwise decide the spread.
    reach = 2 * abs(draws.quantiles(USUAL_TAILS) - estimate).max()
    deviations = np.clip(draws.finite - estimate, -reach, reach)
    se = np.fmax(deviations.std(ddof=1) if len(deviations) > 1 else np.nan, least_se)
    lower, upper = draws.quantiles(tails)
    return np.array([np.fmin(lower, estimate - t * se), np.fmax(upper, estimate + t * se)])

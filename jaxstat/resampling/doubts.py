"""Draws that say nothing of the variance, or that are not finite: finding them, and telling the user."""

from collections.abc import Sequence

import numpy as np

from jaxstat.backend import Array
from jaxstat.errors import Status
from jaxstat.resampling.records import Doubt

_NAMED = 5
REASONS = {
    Doubt.LONE_UNIT: "a stratum has only one unit to draw, so its variance is unknown; merge it with a like one",
    Doubt.EXACT_FIT: "the fit is exact, so the replicates differ only by rounding",
    Doubt.NO_SPREAD: "the draws differ only by rounding or miss a cluster's effect, as with ties or one cluster an arm",
    Doubt.CONSTANT: "the statistic is the same in every replicate",
    Doubt.LONE_ROW: "the draws miss the error of a row that is fitted exactly, as the only row of a level is",
}


def relative_precision(single: bool, iterated: bool) -> float:
    """Of an estimate, with room for a statistic's own arithmetic."""
    return 1e-6 if single else 1e-8 if iterated else 1e-13


def without_spread(estimate: Array, draws: Array, precision: float, floor: Array = None) -> np.ndarray:
    """Each entry's `Doubt` code. Rounding is relative `precision`; for coefficients, which may be 0, plus a `floor`."""
    finite = np.isfinite(draws)
    spread = np.where(finite, draws, -np.inf).max(0) - np.where(finite, draws, np.inf).min(0)
    rounding = precision * abs(estimate) + (0 if floor is None else np.nan_to_num(floor))
    # Two draws may be the same by chance.
    still = (spread <= rounding) & (finite.sum(0) > 9) & np.isfinite(estimate) & ~np.isinf(draws).any(0)
    constant = (spread == 0) & (floor is None)
    return np.where(still, np.where(constant, Doubt.CONSTANT, Doubt.NO_SPREAD), Doubt.NONE).astype(np.int8)


def explain_doubts(doubts: np.ndarray | None, names: Sequence[str], ignored: Doubt = Doubt.NONE) -> list[str]:
    lines = []
    for doubt, reason in REASONS.items():
        chosen = [] if doubts is None else np.flatnonzero(doubts == doubt).tolist()
        if chosen and doubt != ignored:
            listed = ", ".join(f"'{names[j]}'" for j in chosen[:_NAMED])
            listed += f" and {len(chosen) - _NAMED:,} more" if len(chosen) > _NAMED else ""
            lines.append(f"No limits for {listed}: {reason}")
    return lines


def explain_losses(estimate: Array, draws: Array, status: Array) -> list[str]:
    lost = (~np.isfinite(draws) & np.isfinite(estimate)).reshape(len(draws), -1)
    infinite = np.isinf(draws).reshape(len(draws), -1) | (status == Status.SEPARATED)[:, None]
    extreme, missing = (lost & infinite).any(1).sum(), (lost & ~infinite).any(1).sum()
    lines = []
    if extreme:
        lines.append(f"{extreme:,} of {len(draws):,} replicates have infinite values, which limits rank as extreme")
    if missing:
        lines.append(f"{missing:,} of {len(draws):,} replicates have values that were not estimated, and are left out")
    return lines

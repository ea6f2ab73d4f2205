"""The slopes of a formula's expressions in a column, by differences. They are any Python, with kinks and jumps."""

from collections.abc import Callable

import numpy as np

Shifted = Callable[[np.ndarray], np.ndarray]
"""An expression's `(k, n)` values when each row of the column is moved by so much; NaN where it is undefined."""

_STEPS = (1e-5, 1e-8, 1e-11)
"""As shares of the column's spread. The later ones are for rows where the expression bends too fast for the first."""
_FLAT_STEP = 1e-8
_BEND = 1e-4
"""How far two successive differences of a smooth expression may differ, as a share of their size."""
_EPSILON = float(np.finfo(float).eps)


def is_flat(shifted: Shifted, column: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the expression moves only by jumps: in each of the `rows` it is constant to one side or the other."""
    step, flat = _step(column, rows, _FLAT_STEP), ~rows
    for side in (step, -step):
        near, far = shifted(side), shifted(2 * side)
        flat = flat | ((near == far) | (np.isnan(near) & np.isnan(far))).all(0)
        if 2 * flat[rows].sum() < rows.sum():
            return False
    return bool(flat.all())


def slopes(shifted: Shifted, values: np.ndarray, column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`(k, n)`: the mean of those on the left and on the right, or the one that there is; NaN if there is neither.

    `values` are the expression's own. They only give its scale, so a jump at a row's own value has no say.
    """
    found = np.where(rows, np.nan, np.zeros_like(values))
    typical = np.ptp(values[:, rows], axis=1, keepdims=True) / _spread(column, rows)
    for share in _STEPS:
        step = _step(column, rows, share)
        right, left = (_one_sided(shifted, side, typical) for side in (step, -step))
        both = np.where(np.isnan(right), left, np.where(np.isnan(left), right, (left + right) / 2))
        found = np.where(np.isnan(found), both, found)
        if not np.isnan(found).any():
            break
    return found


def _one_sided(shifted: Shifted, step: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """From the parabola through three points to one side; NaN if they straddle a jump or leave the domain."""
    first, second, third = (shifted(multiple * step) for multiple in (1, 2, 3))
    near, far = second - first, third - second
    # Near a turning point both differences are small, and are judged by the expression's typical slope.
    allowed = _BEND * (abs(near) + abs(far)) + 0.1 * typical * abs(step) + 8 * _EPSILON * abs(first)
    return np.where(abs(far - near) <= allowed, (5 * near - 3 * far) / (2 * step), np.nan)


def _step(column: np.ndarray, rows: np.ndarray, share: float) -> np.ndarray:
    """A power of two, which adds exactly. In a positive column it shrinks with the value, for logarithms' sake."""
    spread, size = _spread(column, rows), np.where(np.isfinite(column), abs(column), 0)
    is_positive = not (column[rows] <= 0).any()
    reach = np.where(is_positive & (size > 0), np.minimum(size, spread), spread)
    return 2 ** np.floor(np.log2(np.maximum(share * reach, 4 * np.spacing(size))))


def _spread(column: np.ndarray, rows: np.ndarray) -> float:
    known = column[rows & np.isfinite(column)]
    return (float(known.std()) if len(known) else 0.0) or 1.0

"""The residuals that wild and residual bootstraps draw from. A fit's own are too small, as it leans toward them.

`white` is the whitened design, `(p, n)`.
"""

import numpy as np

from jaxstat.engine.products import column_squares
from jaxstat.resampling.units import Units
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Fitted

_MANY_CLUSTERS = 200
"""With more than this, each has too little leverage to repay a factorisation of its own."""
_SPENT = 1e-7
"""Where the fit leaves less than this share of some variation, what is left is rounding."""


def wild_residuals(fit: Fit, at: Fitted, white: np.ndarray, units: Units) -> np.ndarray:
    """Each row's or cluster's from the fit without it, so that the draws have the jackknife's variance."""
    residual, count = at.rows.y - at.eta, units.size
    if count < 2 or not fit.df_resid > 0:
        return residual
    if units.cluster is not None and count > _MANY_CLUSTERS:
        return residual * np.sqrt(count / (count - 1) * (fit.nobs - 1) / fit.df_resid)
    if units.cluster is None:
        left = 1 - at.rows.weight * column_squares(white)
        residual = residual / np.where(left > _SPENT, left, 1)
    else:
        for rows in np.split(units.cluster.argsort(), np.bincount(units.cluster).cumsum()[:-1]):
            root_weight = np.sqrt(at.rows.weight[rows])
            residual[rows] = _left_out(white[:, rows] * root_weight, residual[rows] * root_weight) / root_weight
    return residual * np.sqrt((count - 1) / count)


def _left_out(white: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """`(I - H)^-1 e`, for the block `H = white' white` of the hat matrix. It is worked out on the shorter side."""
    is_short = white.shape[1] <= len(white)
    leverages, vectors = np.linalg.eigh(white.T @ white if is_short else white @ white.T)
    # An axis has the squared length of its leverage.
    axes = vectors * np.sqrt(leverages.clip(0)) if is_short else white.T @ vectors
    left = 1 - leverages
    return residual + axes @ (residual @ axes / np.where(left > _SPENT, left, np.inf))


def pooled_residuals(fit: Fit, at: Fitted, white: np.ndarray, units: Units) -> tuple[np.ndarray, bool]:
    """At unit weight, centred and stretched in each stratum to its variance; and whether some stratum shows none."""
    root_weight, stratum = np.sqrt(at.rows.weight), units.stratum
    pool, sizes = (at.rows.y - at.eta) * root_weight, np.bincount(stratum)
    df = np.array([fit.df_resid])
    if units.strata is not None:
        # Centring takes one degree of freedom, and the model takes what its columns vary by within the stratum.
        axes = white * root_weight
        df = sizes - 1 - sum(np.bincount(stratum, axis**2) - np.bincount(stratum, axis) ** 2 / sizes for axis in axes)
    spent = df <= _SPENT
    stretch = np.sqrt(sizes / np.where(spent, np.inf, df))
    return (pool - (np.bincount(stratum, pool) / sizes)[stratum]) * stretch[stratum], bool(spent.any())

"""Tests on several responses, from the error and hypothesis matrices. The F approximations are R's."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.spectra import singular
from jaxstat.engine.withhold import withhold
from jaxstat.inference.distributions import f_tail
from jaxstat.inference.estimate import Test


class MultivariateTest(NamedTuple):
    """A criterion's value, and its F approximation."""

    value: Array
    stat: Array
    df: tuple[Array, Array]
    pvalue: Array


def multivariate_tests(error: Array, hypothesis: Array, terms: Array, df: Array, missing: Array) -> tuple:
    """Wilks, Pillai, Hotelling-Lawley, Roy and Bartlett, for `terms` columns dropped and `df` residual degrees."""
    xp, m = namespace(error, hypothesis, terms, df), error.shape[-1]
    scale, root, missing = balanced_root(error, missing | (terms < 1))
    d, df = (xp.where(missing, filler, value).astype(error.dtype) for value, filler in ((terms, 1), (df, m + 2)))
    root, s = root / scale[..., None], xp.minimum(d, m)
    roots = singular(xp.where(missing[..., None, None], 0, root.mT @ hypothesis @ root))[0]
    # The others are zero but for rounding, as are any of the rounding's size.
    counted = np.arange(m) < s[..., None]
    roots = xp.where(counted & (roots > 64 * float(np.finfo(roots.dtype).eps)), roots, 0)

    def approximation(value: Array, ratio: Array, df1: Array, df2: Array) -> MultivariateTest:
        lost = missing | ~(df2 > 0)
        df2 = xp.where(lost, 1, df2)
        stat = ratio * df2 / df1
        shown = [withhold(part, lost)[()] for part in (stat, df1, df2, f_tail(stat, df1, df2))]
        return MultivariateTest(withhold(value, missing)[()], shown[0], (shown[1], shown[2]), shown[3])

    log_ratio, middle, wide = xp.log1p(roots).sum(-1), df - (m - d + 1) / 2, xp.maximum(d, m)
    spread = m * m + d * d - 5
    power = xp.sqrt(xp.where(spread > 0, ((m * d) ** 2 - 4) / xp.where(spread > 0, spread, 1), 1))
    trace, rest = (roots / (1 + roots)).sum(-1), (counted / (1 + roots)).sum(-1)
    bartlett = middle * log_ratio
    return (
        approximation(xp.exp(-log_ratio), xp.expm1(log_ratio / power), m * d, middle * power - (m * d - 2) / 2),
        approximation(trace, trace / rest, m * d, s * (df - m + s)),
        approximation(roots.sum(-1), roots.sum(-1) / s, m * d, s * (df - m - 1) + 2),
        approximation(roots[..., 0], roots[..., 0], wide, df - wide + d),
        Test(*(withhold(part, missing)[()] for part in (bartlett, m * d, f_tail(bartlett / (m * d), m * d, np.inf)))),
    )

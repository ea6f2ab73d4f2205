"""Adjusting p-values for multiple tests."""

from typing import Any

import numpy as np

from jaxstat.backend import Array, assign, is_traced, namespace
from jaxstat.errors import DataError, check_choice


def adjust(pvalues: Any, *, method: str = "bh", axis: int | None = None) -> Array:
    """Adjusted p-values, in the input's shape. NaN stays NaN, and does not count as a test.

    Args:
        method: "bh" (Benjamini and Hochberg) controls the false discovery rate; "holm" and "bonferroni" the chance
            of any false rejection.
        axis: The axis along which tests form a family. By default they are all one family.
    """
    check_choice("method", method, ("bh", "holm", "bonferroni"))
    xp = namespace(pvalues)
    given = xp.asarray(pvalues, float)
    if not is_traced(given) and ((given < 0) | (given > 1)).any():
        raise DataError("pvalues must lie between 0 and 1")
    values = given.reshape(-1) if axis is None else xp.moveaxis(given, axis, -1)
    count = (~xp.isnan(values)).sum(-1, keepdims=True)
    adjusted = values * count
    if method != "bonferroni":
        order = xp.argsort(values, axis=-1)
        ranked, rank = xp.sort(values, axis=-1), xp.arange(1, values.shape[-1] + 1)
        if method == "holm":
            ranked = xp.maximum.accumulate(ranked * (count - rank + 1), axis=-1)
        else:
            ranked = xp.minimum.accumulate(xp.fmin(ranked * count / rank, 1)[..., ::-1], axis=-1)[..., ::-1]
        members = np.indices(order.shape, sparse=True)[:-1] if order.ndim > 1 else ()
        adjusted = assign(adjusted, (*members, order), ranked)
    adjusted = xp.where(xp.isnan(values), np.nan, xp.minimum(adjusted, 1))
    adjusted = adjusted.reshape(given.shape) if axis is None else xp.moveaxis(adjusted, -1, axis)
    # A pandas input keeps its labels.
    return 0 * pvalues + adjusted if hasattr(pvalues, "iloc") else adjusted

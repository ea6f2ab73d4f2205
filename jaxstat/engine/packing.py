"""Moving data into and out of compiled kernels. Each further array costs as much as a small fit's Newton step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, aligned_empty, namespace
from jaxstat.engine.problem import HARMLESS_RESPONSE, ROW_FIELDS, Gaps, Problem, Rows, Settings, Solution


def fill_out(values: Array, shape: tuple[int, ...], filler: float, dtype: Any = None) -> Array:
    """A copy that XLA reads in place, enlarged to `shape`. An array on a device stays there."""
    if isinstance(values, jax.Array):
        widths = [(0, total - size) for total, size in zip(shape, values.shape, strict=True)]
        values = values.astype(jax.dtypes.canonicalize_dtype(dtype or values.dtype))
        return values if values.shape == shape else jnp.pad(values, widths, constant_values=filler)
    result = aligned_empty(shape, dtype or values.dtype)
    result[tuple(map(slice, values.shape))] = values
    for axis, size in enumerate(values.shape):
        result[(slice(None),) * axis + (slice(size, None),)] = filler
    return result


def pad(problem: Problem, count: int, length: int, dtype: np.dtype) -> Problem:
    """`problem` with `length` rows and, in its batched fields, `count` members. What is added counts as missing."""

    def padded(name: str, field: np.ndarray, batched: bool) -> np.ndarray:
        shape = [count, *field.shape[1:]] if batched else list(field.shape)
        if name == "X" or name in ROW_FIELDS:
            shape[-2 if name == "X" else -1] = length
        # A batched field that single precision holds is widened inside the kernel, a block at a time.
        narrow = batched and np.can_cast(field.dtype, np.float32)
        return fill_out(field, tuple(shape), np.nan, np.float32 if narrow else dtype)

    fields = zip(Problem._fields, problem, problem.batched, strict=True)
    return Problem(*(None if field is None else padded(name, field, batched) for name, field, batched in fields))


def pad_rows(rows: Rows, length: int, dtype: np.dtype) -> Rows:
    """Clean rows without any ridge, filled out with rows of weight zero."""
    fields = zip(rows[:3], (HARMLESS_RESPONSE, 0, 0), strict=True)
    y, weight, offset = (None if a is None else fill_out(a, (len(a), length), filler, dtype) for a, filler in fields)
    return Rows(y, weight, offset, None, None if rows.parameters is None else rows.parameters.astype(dtype))


def pack(solution: tuple[Any, ...]) -> Array:
    """One row for each member."""
    fields = jax.tree.leaves(solution)
    return namespace(*fields).concatenate([field.reshape(len(field), -1) for field in fields], axis=1)


def unpack(packed: np.ndarray, settings: Settings, p: int, added_rows: int) -> Solution:
    at = 0

    def vector(length: int = p) -> np.ndarray:
        nonlocal at
        at += length
        return packed[..., at - length : at]

    def matrix(rows: int = p, columns: int = p) -> np.ndarray:
        return vector(rows * columns).reshape(*packed.shape[:-1], rows, columns)

    coef, shift = vector(), vector()
    root, pearson = (matrix(), vector(1)[..., 0]) if settings.covariance else (None, None)
    nobs, n_missing, status, n_iter = vector(4).T
    expected_root = matrix() if settings.expected else None
    k = len(settings.family.extra)
    extra, extra_root = (vector(k), matrix(p + k, k)) if k else (None, None)
    gaps = Gaps(vector(), matrix(), vector(), vector(), vector()) if at < packed.shape[-1] else None
    n_missing = (n_missing - added_rows) * (n_missing > 0)
    return Solution(coef, shift, root, pearson, nobs, n_missing, status, n_iter, expected_root, extra, extra_root, gaps)

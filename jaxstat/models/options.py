"""The options that all models share."""

from typing import Any

import jax
import numpy as np

from jaxstat.backend import is_64_bit, is_traced
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.inference.sandwich import SANDWICHES
from jaxstat.results.base import Form

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def read_dtype(dtype: Any) -> np.dtype:
    double = is_64_bit()
    if dtype is None:
        return _DOUBLE if double else _SINGLE
    if str(getattr(dtype, "__name__", dtype)) not in ("float64", "float32", "float"):
        raise DataError(f"dtype must be 'float64' or 'float32'; got {dtype!r}")
    if np.dtype(dtype) == _DOUBLE and not double:
        raise DataError("dtype='float64' needs JAX's 64-bit mode, which is turned off")
    return np.dtype(dtype)


def read_precision(dtype: Any, *inputs: Any) -> tuple[np.dtype, Form]:
    """The type to work in, and the form of the answer. Outside a trace, the host's double precision is at hand."""
    dtype = read_dtype(dtype)
    widen = dtype == _SINGLE and can_widen(*inputs)
    return _DOUBLE if widen else dtype, Form.like(*inputs, single=widen)


def can_widen(*inputs: Any) -> bool:
    """Inside a trace, only data that come in double precision bring any into a single-precision program."""
    leaves = jax.tree.leaves(inputs)
    is_double = is_64_bit() and any(getattr(leaf, "dtype", None) == _DOUBLE for leaf in leaves)
    return is_double or not is_traced(*leaves)


def read_stopping(tol: Any, max_iter: Any, dtype: np.dtype) -> tuple[float, int]:
    if tol is None:
        tol = 1e-8 if dtype == _DOUBLE else 1e-4
    elif not (isinstance(tol, (float, np.floating)) and 0 < tol < 1):
        raise DataError(f"tol must be a number between 0 and 1; got {tol!r}")
    if not is_whole(max_iter, 1):
        raise DataError(f"max_iter must be a whole number, 1 or more; got {max_iter!r}")
    # A separated fit never takes a short step, so the tolerance is kept short enough to be a proof.
    return min(float(tol), 1e-3), int(max_iter)


def read_covariance(cov: str, cluster: Any, choices: tuple[str, ...], with_clusters: str) -> str | None:
    """The kind of sandwich, if any. `with_clusters` is the default correction for a clustered one."""
    check_choice("cov", cov, choices)
    if cluster is None:
        return cov if cov in SANDWICHES else None
    if cov not in ("observed", "HC0", "HC1"):
        raise DataError(f"cluster= does not combine with cov={cov!r}; leave cov out, or choose 'HC0' or 'HC1'")
    return with_clusters if cov == "observed" else cov

"""Array arguments: numbers of the right shape."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxstat.backend import Array, fetch, is_traced, namespace
from jaxstat.engine.devices import stays_on_device
from jaxstat.engine.problem import Problem
from jaxstat.errors import DataError


def as_numbers(values: Any, name: str, resident: bool = False) -> Array:
    """A tracer, or a real NumPy array of any width; or if it may be `resident`, an array on a device."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    if is_traced(values):
        # On a mesh of explicit axes, every product over split rows would have to say where its result goes.
        sharding = jax.typeof(values).sharding
        return jax.sharding.reshard(values, sharding.update(spec=jax.P())) if any(sharding.spec) else values
    if isinstance(values, jax.Array) and values.dtype.kind != "c":
        values = values.astype(np.float32) if values.dtype.kind == "V" else values
        return _sliceable(values) if resident and stays_on_device(values) else fetch(values)
    if isinstance(values, (list, tuple)) and is_traced(*jax.tree.leaves(values)):
        return jnp.asarray(values)
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    if hasattr(values, "toarray"):
        raise DataError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if isinstance(values, (jax.Array, np.ndarray, np.generic, list, tuple, range, int, float)):
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise DataError(f"{name} has rows of different lengths") from error
        if array.dtype.kind in "fiub":
            return array
    from jaxstat.data.columns import read_column

    if np.ndim(values) == 1:
        return read_column(values, name).numbers()
    array = values if isinstance(values, np.ndarray) else np.asarray(values, object)
    return read_column(array.ravel(), name).numbers().reshape(array.shape)


def _sliceable(values: jax.Array) -> jax.Array:
    """The same buffers. On a mesh of explicit axes, JAX refuses to slice an axis that is split."""
    if not isinstance(values.sharding, NamedSharding):
        return values
    mesh = Mesh(values.sharding.mesh.devices, values.sharding.mesh.axis_names)
    return jax.device_put(values, NamedSharding(mesh, values.sharding.spec))


def is_pandas(values: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(values, (pandas.Series, pandas.DataFrame))


def check_rows(values: Array, name: str, n: int) -> None:
    shape = values.shape
    if shape[-1:] == (n,) and len(shape) <= 2:
        return
    if len(shape) > 2:
        raise DataError(f"{name} has shape {shape}, but may have one batch axis at most; reshape it, or use jax.vmap")
    fix = ""
    if len(shape) == 2 and shape[0] == n:
        fix = f": pass {name}.ravel() or {name}[:, 0]" if shape[1] == 1 else f": transpose it, {name}.T, for a batch"
    raise DataError(f"{name} has shape {shape}, but its last axis must be the {n} rows of the design{fix}")


def for_each_row(values: Array, name: str, n: int) -> Array:
    """A row option, of which one number serves for all the rows."""
    values = namespace(values).broadcast_to(values, (n,)) if values.ndim == 0 else values
    check_rows(values, name, n)
    return values


def rows_of_any_member(problem: Problem) -> np.ndarray:
    """Those that the responses and the row options leave to some member."""
    used = np.ones(problem.X.shape[-2], bool)
    for name, values in problem.vectors.items():
        used &= np.atleast_2d(values > 0 if name in ("weights", "freq", "trials") else np.isfinite(values)).any(0)
    return used


def align_batches(problem: Problem) -> Problem:
    """Check that the batch axes agree, and drop those of length 1 that broadcast."""
    batched = problem.batched
    if not any(batched):
        return problem
    sizes = {name: len(field) for name, field, own in zip(Problem._fields, problem, batched, strict=True) if own}
    size = max(sizes.values())
    if 0 in sizes.values():
        raise DataError(f"the batch has no members: {min(sizes, key=sizes.__getitem__)} has length 0")
    if set(sizes.values()) - {1, size}:
        raise DataError("the batch sizes differ: " + ", ".join(f"{name} has {count}" for name, count in sizes.items()))
    return problem._replace(**{name: getattr(problem, name)[0] for name, count in sizes.items() if count < size})

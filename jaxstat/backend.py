"""Run one piece of array code in two ways: traced by JAX, or step by step on NumPy arrays.

Tracing gives compiled kernels and derivatives. Stepping needs no compilation and no copy of the data, which is what
a one-off fit and a very tall one want. The type of the arrays decides; the logic is written once.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.code_cache import CodeCache, is_forked, refuse_if_forked

type Array = Any

# Row functions are compiled for these lengths alone, so that new data compile nothing.
_ROW_CHUNKS = (1024, 4096, 16384, 65536)
_executables, _jitted = CodeCache(6000), CodeCache(8000)
_TRACED_KERNELS, _CONCRETE_KERNELS = 400, 150
"""About what JAX keeps for a jitted function: under `vmap` or `grad` it compiles a version for each."""
CALLS_BEFORE_COMPILING = 256
"""Compiling a small fit takes as long as stepping through hundreds, so it waits until its shape has come this often."""
# Asking whether something is a JAX array is slow, and a small fit asks hundreds of times.
_HOST_TYPES = frozenset({np.ndarray, np.float64, np.int64, np.bool_, float, int, bool, type(None)})


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array, else `numpy`."""
    for array in arrays:
        if type(array) not in _HOST_TYPES and isinstance(array, jax.Array):
            return jnp
    return np


def special(xp: Any) -> Any:
    """The special functions that go with a namespace."""
    if xp is np:
        import scipy.special

        return scipy.special
    return jax.scipy.special


def is_traced(*arrays: Array) -> bool:
    return not _HOST_TYPES.issuperset(map(type, arrays)) and any(isinstance(a, jax.core.Tracer) for a in arrays)


def every(mask: np.ndarray) -> bool:
    """`mask.all()`, in a third of the time where it is short."""
    return np.count_nonzero(mask) == mask.size


def fetch(values: Any) -> Any:
    """A pytree with NumPy arrays for its JAX arrays, even those that are spread over hosts."""

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or is_traced(leaf):
            return leaf
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            from jax.experimental.multihost_utils import process_allgather

            return process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    is_flat = isinstance(values, tuple) and _HOST_TYPES.issuperset(map(type, values))
    return values if is_flat else jax.tree.map(whole, values)


def while_loop[T](proceed: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    if namespace(*jax.tree.leaves(state)) is jnp:
        return lax.while_loop(proceed, body, state)
    while proceed(state):
        state = body(state)
    return state


def for_loop[T](count: int, body: Callable[[Array, T], T], state: T) -> T:
    if namespace(*jax.tree.leaves(state)) is jnp:
        return lax.fori_loop(0, count, body, state)
    for index in range(count):
        state = body(index, state)
    return state


def branch[T](condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if isinstance(condition, jax.Array):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def assign(array: Array, index: Any, values: Array) -> Array:
    """`array` with `values` at `index`. A NumPy array is changed in place."""
    if isinstance(array, np.ndarray):
        array[index] = values
        return array
    return array.at[index].set(values)


def take[T](batch: T, index: Array) -> T:
    """Some members of a pytree whose leaves lead with the member axis."""
    return jax.tree.map(lambda field: field[index], batch)


def join[T](batches: Sequence[T], axis: int = 0) -> T:
    xp = namespace(*jax.tree.leaves(batches[0]))
    return batches[0] if len(batches) == 1 else jax.tree.map(lambda *fields: xp.concatenate(fields, axis), *batches)


def choose[T](mask: Array, if_true: T, if_false: T) -> T:
    """Pick whole members from two pytrees whose leaves lead with the member axis."""
    xp = namespace(mask)
    if xp is np and mask.shape == (1,):
        return if_true if mask[0] else if_false
    return jax.tree.map(
        lambda a, b: xp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b), if_true, if_false
    )


def update_members[T](mask: Array, update: Callable[..., T], state: T, *constants: Any) -> T:
    """`update(state, *constants)` for the members in `mask`; the others keep their state.

    Every leaf leads with the member axis, or with one of length 1. On the host the others cost nothing.
    """
    if namespace(mask) is jnp:
        return lax.cond(mask.any(), lambda: choose(mask, update(state, *constants), state), lambda: state)
    if mask.all() or not mask.any():
        return update(state, *constants) if mask.any() else state
    part = update(*jax.tree.map(lambda leaf: leaf[mask] if len(leaf) > 1 else leaf, (state, *constants)))
    return jax.tree.map(lambda whole, new: assign(whole.copy(), mask, new), state, part)


@cache
def host_device() -> Any:
    """The CPU, where short kernels run so that a loop on the host never waits for an accelerator."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # `JAX_PLATFORMS` leaves it out.
        return jax.local_devices()[0]


def is_64_bit() -> bool:
    return jax.config.jax_enable_x64


def allowing(dtype: Any) -> AbstractContextManager:
    """The host works in double precision even where 64-bit mode is off."""
    return jax.enable_x64(True) if not is_64_bit() and dtype == np.float64 else nullcontext()


@contextmanager
def as_host(dtype: Any) -> Iterator[None]:
    """For JAX calls on a result's NumPy arrays."""
    refuse_if_forked()
    with allowing(dtype), jax.default_device(host_device()):
        yield


def run_compiled(
    function: Callable[..., Array], static: Hashable, *arrays: Any, dtype: Any, if_frequent: bool = False
) -> Any:
    """Call `function(static, *arrays)` compiled for the host, on concrete arrays, even inside a caller's trace.

    With `if_frequent` the answer is None, until calls like this one have come often enough to repay a compilation.
    """
    if if_frequent and is_forked():
        return None
    with allowing(dtype):
        executable = compile_kernel(function, static, arrays, sharding_on(host_device()), if_frequent)
        if executable is None:
            return None
        result = executable(*arrays)
    if hasattr(os, "sched_yield") and threading.current_thread() is threading.main_thread():
        # Waking a thread that slept takes as long as a small fit, so a short wait is spent awake.
        deadline = time.perf_counter() + 5e-4
        while not result.is_ready() and time.perf_counter() < deadline:
            os.sched_yield()
    return np.asarray(result)


@cache
def sharding_on(device: Any) -> Any:
    refuse_if_forked()
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.zeros((), np.int8), device).sharding


def compile_kernel(
    function: Callable[..., Any], static: Hashable, arrays: tuple[Any, ...], sharding: Any, if_frequent: bool = False
) -> Any:
    """For arrays like these with that `sharding`, or with their own if it is None."""
    leaves, structure = jax.tree.flatten(arrays)
    types = [(leaf.shape, leaf.dtype, sharding or leaf.sharding) for leaf in leaves]
    key = (function, static, structure, *types)

    def build() -> tuple[Any, int] | None:
        if if_frequent and next(_calls_like(key)) % CALLS_BEFORE_COMPILING:
            return None
        executable = _compile(function, static, structure, *types)
        return executable, 1 + executable.as_text().count(" fusion(")

    return _executables.find(key, build)


@lru_cache(maxsize=1024)
def _calls_like(key: Hashable) -> Iterator[int]:
    return itertools.count(1)


def call_jitted[T](function: Callable[..., T], static: Hashable, *arrays: Any) -> T:
    """`function(static, *arrays)` under `jax.jit`, for arrays that may be traced or lie on any device.

    One jitted function would keep its code for every shape that it has seen, so each shape has its own.
    """
    leaves, structure = jax.tree.flatten(arrays)
    key = (function, static, structure, *map(np.shape, leaves))
    kernels = _TRACED_KERNELS if is_traced(*leaves) else _CONCRETE_KERNELS
    return _jitted.find(key, lambda: (jax.jit(partial(function, static)), kernels))(*arrays)


def _compile(function: Callable[..., Any], static: Hashable, structure: Any, *types: Any) -> Any:
    arguments = structure.unflatten([jax.ShapeDtypeStruct(*kind[:2], sharding=kind[2]) for kind in types])
    on_cpu = next(iter(types[0][2].device_set)).platform == "cpu"
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512} if on_cpu else {}
    # A CPU's products keep every digit anyway, and are quicker unpinned (see `thin_product`).
    with jax.default_matmul_precision("default" if on_cpu else "highest"):
        return jax.jit(partial(function, static)).lower(*arguments).compile(options)


def rowwise(function: Callable[..., tuple[Array, ...]], static: Hashable, *arrays: Array) -> tuple[Array, ...]:
    """Apply an elementwise JAX function, `function(static, *arrays)`, and answer in the arrays' own kind."""
    if namespace(*arrays) is jnp:
        shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
        first = jnp.broadcast_to(arrays[0], shape)
        results = function(static, first, *(jnp.asarray(array, first.dtype) for array in arrays[1:]))
        return tuple(jnp.broadcast_to(result, shape) for result in results)
    shape = np.broadcast(*arrays).shape
    flat = [(array if array.shape == shape else np.broadcast_to(array, shape)).reshape(-1) for array in arrays]
    pieces: list[np.ndarray] = []
    start = 0
    while start < flat[0].size or not pieces:
        left = flat[0].size - start
        length = next((length for length in _ROW_CHUNKS if left <= 2 * length), _ROW_CHUNKS[-1])
        used = min(left, length)
        chunk = aligned_empty((len(flat), length), flat[0].dtype)
        chunk[:, used:] = 0.5
        for row, array in zip(chunk, flat, strict=True):
            row[:used] = array[start : start + used]
        pieces.append(run_compiled(_stacked, (function, static), chunk, dtype=chunk.dtype)[:, :used])
        start += used
    stacked = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
    return tuple(row.reshape(shape) for row in stacked)


def _stacked(call: tuple[Callable[..., tuple[Array, ...]], Hashable], chunk: Array) -> Array:
    function, static = call
    return jnp.stack(function(static, *chunk))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that XLA reads in place; it copies any input that is not on a 64-byte boundary."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    if size < 1 << 16:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)

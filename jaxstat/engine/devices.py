"""Compiled kernels on every device: each takes a block of the members, or a share of one fit's rows."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxstat.backend import Array, allowing, compile_kernel, host_device, sharding_on, take
from jaxstat.code_cache import refuse_if_forked
from jaxstat.engine.blocks import in_worker, padded_length, run_blocks, spans
from jaxstat.engine.memory import block_elements, core_count, floor_power, memory_budget

AXIS = "devices"
_ACCELERATOR_ELEMENTS = 1 << 25

_chosen: ContextVar[tuple[Any, ...] | None] = ContextVar("chosen", default=None)
# Collective programs must reach all their devices in one order.
_dispatching = threading.Lock()


def devices(dtype: Any = None) -> tuple[Any, ...]:
    """Those that work is spread over. A TPU leaves double precision to its host."""
    found, default = _chosen.get(), jax.config.jax_default_device
    if found is None and default is not None:
        found = tuple(jax.local_devices(backend=default)) if isinstance(default, str) else (default,)
    if found is None or (in_worker() and _is_global(found)):
        found = _local_devices()
    return (host_device(),) if found[0].platform == "tpu" and dtype == np.float64 else found


@cache
def _local_devices() -> tuple[Any, ...]:
    return tuple(jax.local_devices())


def _is_global(group: tuple[Any, ...]) -> bool:
    return group[0].process_index != group[-1].process_index


def own_places(group: tuple[Any, ...]) -> list[int]:
    """Where this host's devices stand in `group`."""
    return [i for i, device in enumerate(group) if device.process_index == jax.process_index()]


@contextmanager
def using(group: Any) -> Iterator[None]:
    """Work on these devices, in this thread and in its workers."""
    token = _chosen.set(tuple(group))
    try:
        yield
    finally:
        _chosen.reset(token)


def is_one_cpu() -> bool:
    """If so, NumPy in threads has all the hardware that there is."""
    group = devices()
    return len(group) == 1 and group[0].platform == "cpu"


def lanes() -> int:
    """How many blocks can be under way at once. Hosts that share a job must agree on it."""
    return core_count() if is_one_cpu() else len(devices())


def kernel_elements() -> int:
    """`block_elements` for compiled kernels, which an accelerator wants large."""
    device = devices()[0]
    if device.platform == "cpu":
        return block_elements()
    return min(floor_power((memory_budget() or _capacity() // 4) // 256), _ACCELERATOR_ELEMENTS)


@cache
def _capacity() -> int:
    return (_local_devices()[0].memory_stats() or {}).get("bytes_limit", 1 << 34)


def room_on_devices() -> int:
    """The bytes that one fit's rows may take on all the devices together."""
    return len(devices()) * (memory_budget() or _capacity() // 2)


def fair_block(block: int, size: int) -> int:
    """At most `block`, and few enough that each device gets some of `size` members."""
    count = len(devices())
    return min(block, padded_length(size, 1) if count == 1 else floor_power(size // count))


def replicate(values: Any, dtype: Any) -> Any:
    """What many kernel calls share, on each device that works in `dtype`."""
    refuse_if_forked()
    sharding = _sharding(devices(dtype), False)

    def place(leaf: Array) -> Array:
        if isinstance(leaf, jax.Array) and (leaf.sharding == sharding or sharding.is_fully_addressable):
            return leaf if leaf.sharding == sharding else jax.device_put(leaf, sharding)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(place(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        leaf = np.asarray(leaf, dtype if leaf.dtype == np.float64 else None)
        if sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

    with jax.ensure_compile_time_eval(), allowing(dtype):
        return jax.tree.map(place, values)


def run_members(
    kernel: Callable[..., Any],
    static: Hashable,
    common: tuple[Any, ...],
    load: Callable[[slice], Any],
    store: Callable[[slice, Any], Any] | None,
    blocks: list[slice],
    dtype: Any,
    label: str = "fitting",
    compiled: bool = True,
    parallel: bool = True,
) -> list[Any]:
    """`store(at, kernel(static, load(at), *common))` for each block, whose loads must all have one shape.

    The kernel's results lead with the members, and what `load` added to them is cut off. Without a `store` they are
    returned as they are. If the kernel is not `compiled`, it runs on the NumPy arrays themselves.
    """

    def finish(at: slice, result: Any) -> Any:
        result = take(result, slice(at.stop - at.start))
        return result if store is None else store(at, result)

    if not (compiled and blocks):
        return run_blocks(lambda at: finish(at, kernel(static, load(at), *common)), blocks, label, parallel=parallel)
    group, common = devices(dtype), replicate(common, dtype)
    own = own_places(group)

    def one_each(turn: slice) -> list[Any]:
        dealt = blocks[turn]
        # A device with no block of its own repeats the last.
        wanted = [min(i, len(dealt) - 1) for i in own]
        loads = run_blocks(load, dealt[wanted[0] : wanted[-1] + 1], label)
        results = run_sharded(kernel, static, shard([loads[i - wanted[0]] for i in wanted], dtype), common, dtype)
        return [finish(at, take(results, i)) for i, at in enumerate(dealt)]

    def alone(at: slice) -> Any:
        part = load(at)
        with allowing(dtype):
            result = compile_kernel(kernel, static, (part, *common), _sharding(group, False))(part, *common)
        return finish(at, jax.tree.map(np.asarray, result))

    # An accelerator's blocks are large, and two more than it is working on keep it fed.
    threads = None if group[0].platform == "cpu" else 3
    if len(group) == 1:
        return run_blocks(alone, blocks, label, parallel=parallel, threads=threads)
    turns, parallel = spans(len(blocks), len(group)), parallel and not _is_global(group)
    with using(group):
        return [
            part for turn in run_blocks(one_each, turns, label, parallel=parallel, threads=threads) for part in turn
        ]


def shard(parts: list[Any], dtype: Any) -> Any:
    """From a pytree for each of this host's devices to arrays whose first axes are split among all the devices."""
    group = devices(dtype)
    own = [group[i] for i in own_places(group)]

    def join(*pieces: Array) -> Array:
        shape = (len(group) * len(pieces[0]), *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split(group), jax.device_put(list(pieces), own))

    with jax.ensure_compile_time_eval(), allowing(dtype):
        return jax.tree.map(join, *parts)


def split(group: tuple[Any, ...]) -> NamedSharding:
    return _sharding(group, True)


def run_sharded(kernel: Callable[..., Any], static: Hashable, own: Any, common: tuple[Any, ...], dtype: Any) -> Any:
    """Each device's result from its share of `own`, stacked. The kernel may sum over `AXIS`."""
    group = devices(dtype)
    with allowing(dtype):
        executable = compile_kernel(_on_each, (kernel, static, group), (own, *common), None)
        with _dispatching:
            result = executable(own, *common)
    return jax.tree.map(lambda field: np.asarray(field.addressable_data(0) if _is_global(group) else field), result)


def _on_each(call: tuple[Callable[..., Any], Hashable, tuple[Any, ...]], own: Any, *common: Any) -> Any:
    kernel, static, group = call
    # Every host needs every result.
    stack = partial(jax.lax.all_gather, axis_name=AXIS) if _is_global(group) else lambda field: field[None]
    return jax.shard_map(
        lambda own, common: jax.tree.map(stack, kernel(static, own, *common)),
        mesh=split(group).mesh,
        in_specs=(PartitionSpec(AXIS), PartitionSpec()),
        out_specs=PartitionSpec() if _is_global(group) else PartitionSpec(AXIS),
        check_vma=False,
    )(own, common)


@lru_cache(maxsize=64)
def _sharding(group: tuple[Any, ...], is_split: bool) -> Any:
    if len(group) == 1 and not is_split:
        return sharding_on(group[0])
    return NamedSharding(Mesh(np.array(group), (AXIS,)), PartitionSpec(AXIS) if is_split else PartitionSpec())


def stays_on_device(values: Any) -> bool:
    """Whether an input is used where it lies. NumPy reads one CPU's arrays in place, and hosts each hold all data."""
    return isinstance(values, jax.Array) and not is_one_cpu() and jax.process_count() == 1

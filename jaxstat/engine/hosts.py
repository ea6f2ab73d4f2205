"""One job on several hosts, under `jax.distributed`. Each process runs the same script, and gets the whole result."""

import hashlib
import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.engine.blocks import in_worker, run_blocks, spans
from jaxstat.engine.devices import devices, kernel_elements, using
from jaxstat.engine.memory import block_elements

_CHECKSUM_WIDTH = 1021


def is_distributed() -> bool:
    """A call inside `jax.default_device` is its own process's alone."""
    return jax.distributed.is_initialized() and jax.process_count() > 1 and jax.config.jax_default_device is None  # type: ignore[attr-defined]


def across_hosts(*job: Any) -> AbstractContextManager:
    """Within it, kernels use every host's devices; unless the hosts' `job`s differ, when each works alone.

    Only public calls enter it. What a result works out later stays local, since one host alone may ask for it.
    """
    if not (
        is_distributed()
        and hosts_agree(job, block_elements(), kernel_elements(), len(devices()))
        and len(devices()) == jax.local_device_count()
    ):
        return nullcontext()
    return using(sorted(jax.devices(), key=lambda device: device.process_index))


def hosts_agree(*values: Any) -> bool:
    """Whether there are several processes, and all have these values."""
    if not is_distributed() or in_worker():
        return False
    from jax.experimental.multihost_utils import process_allgather

    leaves = jax.tree.leaves(values)
    text = [(a.shape, a.dtype.str, checksum(a)) if isinstance(a, np.ndarray) and a.ndim else str(a) for a in leaves]
    digest = np.frombuffer(hashlib.sha256(repr(text).encode()).digest(), np.uint8)
    with jax.ensure_compile_time_eval():
        return bool((process_allgather(digest) == digest).all())


def from_first_host(data: bytes) -> bytes:
    """The first process's `data`, in every process."""
    if not is_distributed():
        return data
    from jax.experimental.multihost_utils import broadcast_one_to_all

    def share(own: bytes, length: int) -> bytes:
        words = np.frombuffer(own[:length].ljust(length + -length % 4, b"\0"), np.uint32)
        return np.asarray(broadcast_one_to_all(words), np.uint32).tobytes()[:length] if length else b""

    return share(data, int.from_bytes(share(len(data).to_bytes(8), 8)))


def fetch(values: Any) -> Any:
    """A pytree with NumPy arrays for its JAX arrays, even those that are spread over hosts."""

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or is_traced(leaf):
            return leaf
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            from jax.experimental.multihost_utils import process_allgather

            return process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(whole, values)


def checksum(array: np.ndarray) -> int:
    """Sums of the bits by position, so that moving values changes it as surely as editing them."""
    array = array.T if array.flags.f_contiguous else array

    def part(rows: slice) -> bytes:
        block, sums, left = array[rows], np.zeros(_CHECKSUM_WIDTH, np.uint64), np.zeros(0, np.uint8)
        # Rows that lie apart are copied a few at a time.
        for at in spans(len(block), len(block) if block.flags.c_contiguous else (1 << 19) // block[:1].nbytes):
            data = np.ascontiguousarray(block[at]).reshape(-1).view(np.uint8)
            data = np.concatenate([left, data]) if len(left) else data
            whole = len(data) - len(data) % (8 * _CHECKSUM_WIDTH)
            sums, left = sums + data[:whole].view(np.uint64).reshape(-1, _CHECKSUM_WIDTH).sum(0), data[whole:]
        return sums.tobytes() + left.tobytes()

    parts = spans(len(array), (1 << 24) // max(array[:1].nbytes, 1))
    return zlib.crc32(b"".join(run_blocks(part, parts, "reading")))

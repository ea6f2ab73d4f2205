"""One job on several hosts, under `jax.distributed`. Each process runs the same script, and gets the whole result."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from jaxstat.engine.blocks import in_worker
from jaxstat.engine.devices import devices, kernel_elements, using
from jaxstat.engine.digests import digests
from jaxstat.engine.memory import block_elements


def is_distributed() -> bool:
    """A call inside `jax.default_device` is its own process's alone."""
    return jax.distributed.is_initialized() and jax.process_count() > 1 and jax.config.jax_default_device is None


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

    text = [
        (a.shape, a.dtype.str, digests(a).tolist()) if isinstance(a, np.ndarray) and a.ndim else str(a)
        for a in jax.tree.leaves(values)
    ]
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

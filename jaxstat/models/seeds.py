"""The `seed` option."""

import secrets
from typing import Any

import jax
import numpy as np

from jaxstat.backend import is_64_bit
from jaxstat.engine.hosts import from_first_host
from jaxstat.errors import DataError, is_whole


def settle_seed(seed: Any, shared: bool = False) -> tuple[Any, tuple[int, ...]]:
    """The seed to keep on the result, and the integers that start the generators. Hosts agree on a `shared` one."""
    if seed is None:
        # With 64-bit mode off, JAX would make another key of a longer seed.
        fresh = secrets.randbits(63 if is_64_bit() else 31).to_bytes(8)
        seed = int.from_bytes(from_first_host(fresh) if shared else fresh)
    if is_whole(seed, 0):
        # An integer means what `jax.random.key` of it means.
        return int(seed), divmod(int(seed), 1 << 32)
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.ndim == 0:
        return seed, tuple(jax.random.key_data(seed).tolist())
    if getattr(seed, "dtype", None) == np.uint32 and seed.shape == (2,):
        return seed, tuple(seed.tolist())
    raise DataError(f"seed must be an integer, zero or more, or one JAX key; got {seed!r}")

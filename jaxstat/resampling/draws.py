"""Random resamples. Replicate `i` depends on the seed and on `i` alone, whatever the blocks or the number of cores."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from jaxstat.engine.blocks import floor_power
from jaxstat.errors import DataError, is_whole


def settle_seed(seed: Any) -> tuple[Any, tuple[int, ...]]:
    """The seed to keep on the result, and the integers that start the generators."""
    if seed is None:
        seed = secrets.randbits(63)
    if is_whole(seed, 0):
        # An integer means what `jax.random.key` of it means.
        return int(seed), divmod(int(seed), 1 << 32)
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.ndim == 0:
        return seed, tuple(jax.random.key_data(seed).tolist())
    if getattr(seed, "dtype", None) == np.uint32 and seed.shape == (2,):
        return seed, tuple(seed.tolist())
    raise DataError(f"seed must be an integer, zero or more, or one JAX key; got {seed!r}")


@dataclass(frozen=True)
class Sampler:
    """`draw(rng, count)` makes `count` vectors of `length` values."""

    draw: Callable[[np.random.Generator, int], np.ndarray]
    length: int
    entropy: tuple[int, ...]
    dtype: type = np.float64
    stream_elements: int = 1 << 15
    """About how many values come from one generator."""

    def __call__(self, replicates: np.ndarray) -> np.ndarray:
        # Short vectors share a generator, because starting one costs as much as drawing thousands of values.
        share = min(floor_power(self.stream_elements // self.length), 64)
        streams, places = np.divmod(replicates, share)
        values: np.ndarray = np.empty((len(replicates), self.length), self.dtype)
        edges = [0, *(np.flatnonzero(np.diff(streams)) + 1).tolist(), len(replicates)]
        for start, stop in pairwise(edges):
            seeds = np.random.SeedSequence(self.entropy, spawn_key=(int(streams[start]),))
            drawn = self.draw(np.random.Generator(np.random.SFC64(seeds)), share)
            wanted = places[start:stop].tolist()
            values[start:stop] = drawn if wanted == list(range(share)) else drawn[wanted]
        return values

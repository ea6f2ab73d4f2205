"""Random resamples. Replicate `i` depends on the seed and on `i` alone, whatever the blocks or the number of cores."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jaxstat.engine.memory import floor_power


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
            if len(edges) == 2 and wanted == list(range(share)):
                return drawn.astype(self.dtype, copy=False)
            values[start:stop] = drawn if wanted == list(range(share)) else drawn[wanted]
        return values

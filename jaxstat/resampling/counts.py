"""Counts of `n` draws with replacement from `n` units, without drawing each one.

Independent Poisson counts, given their total, are multinomial. So each unit gets a Poisson count with a mean a little
under 1, which takes one random byte, and only the draws that are then still owed are made one by one.
"""

import math
from functools import lru_cache

import numpy as np

POISSON_FROM = 512
"""With fewer units than this, it is quicker to draw each one."""
_BY_BYTE = 5
"""Counts under this have byte values of their own. The values left over lead to a finer draw."""


def resample_counts(rng: np.random.Generator, count: int, n: int) -> np.ndarray:
    """`(count, n)`: each row is multinomial with `n` trials and equal chances."""
    counts = _poisson(rng, count * n, 1 - 2.5 / math.sqrt(n)).reshape(count, n)
    totals = counts.sum(1, dtype=np.uint32).astype(np.intp)
    counts[totals > n] = 0
    owed = n - np.where(totals > n, 0, totals)
    picks = rng.integers(n, size=owed.sum()) + np.repeat(np.arange(count) * n, owed)
    np.add.at(counts.reshape(-1), picks, np.uint8(1))
    return counts


def occurrences(picks: np.ndarray) -> np.ndarray:
    """How often each row of `picks` holds each position."""
    count, n = picks.shape
    return np.bincount((picks + np.arange(count)[:, None] * n).ravel(), minlength=count * n).reshape(count, n)


def random_bytes(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.bit_generator.random_raw(-(-size // 8)).astype("<u8", copy=False).view(np.uint8)[:size]


def _poisson(rng: np.random.Generator, size: int, mean: float) -> np.ndarray:
    edges, finer = _tables(mean)
    codes = random_bytes(rng, size)
    counts = (codes >= edges[0]).view(np.uint8)
    for edge in edges[1:-1]:
        counts += (codes >= edge).view(np.uint8)
    rest = np.flatnonzero(codes >= edges[-1])
    counts[rest] = finer.searchsorted(rng.random(len(rest)), "right")
    return counts


@lru_cache(maxsize=64)
def _tables(mean: float) -> tuple[list[int], np.ndarray]:
    """Where each small count's byte values end, and the distribution function of the probability that they leave."""
    mass = np.array([math.exp(-mean) * mean**k / math.factorial(k) for k in range(24)]) * 256
    whole = np.floor(mass[:_BY_BYTE])
    mass[:_BY_BYTE] -= whole
    return whole.cumsum().astype(int).tolist(), (mass.cumsum() / mass.sum())[:-1]

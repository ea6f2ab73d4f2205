"""What is resampled: rows or whole clusters, within strata."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.errors import DataError
from jaxstat.resampling.counts import POISSON_FROM, occurrences, random_bytes, resample_counts
from jaxstat.resampling.draws import Sampler

JACKKNIFE_FITS = 1000


class Units(NamedTuple):
    """Over the rows in use. Each method draws `count` vectors with a value for each row."""

    n: int
    freq: np.ndarray | None
    cluster: np.ndarray | None
    strata: Sequence[np.ndarray] | None
    """The units in each stratum."""

    @classmethod
    def of(cls, n: int, freq: Array, cluster: Array, strata: Array) -> "Units":
        cluster = None if cluster is None else np.unique(cluster, return_inverse=True)[1]
        if strata is not None:
            of_row = np.unique(strata, return_inverse=True)[1]
            of_unit = of_row if cluster is None else of_row[np.unique(cluster, return_index=True)[1]]
            if cluster is not None and (of_unit[cluster] != of_row).any():
                raise DataError("a cluster lies in more than one of the strata")
            strata = tuple(np.split(np.argsort(of_unit, kind="stable"), np.bincount(of_unit).cumsum()[:-1]))
        return cls(n, None if freq is None else freq.astype(np.float64), cluster, strata)

    @property
    def size(self) -> int:
        return self.n if self.cluster is None else int(self.cluster.max()) + 1

    @property
    def repeats(self) -> np.ndarray | None:
        """How many units each stands for; None for one."""
        return self.freq if self.cluster is None else None

    @property
    def groups(self) -> Sequence[np.ndarray]:
        """The strata, or all the units as one."""
        return self.strata or (np.arange(self.size),)

    @property
    def stratum(self) -> np.ndarray:
        """Each unit's."""
        codes = np.empty(self.size, np.intp)
        codes[np.concatenate(self.groups)] = np.repeat(np.arange(len(self.groups)), list(map(len, self.groups)))
        return codes

    @property
    def stratum_sizes(self) -> np.ndarray:
        """The number of units that is drawn from each."""
        return np.maximum(np.rint(np.bincount(self.stratum, self.repeats)), 1)

    @property
    def df(self) -> float:
        """The design's degrees of freedom."""
        return float((self.stratum_sizes - 1).sum())

    @property
    def is_grouped(self) -> bool:
        return self.cluster is not None or self.strata is not None

    @property
    def has_lone_unit(self) -> bool:
        return self.strata is not None and self.stratum_sizes.min() == 1

    @property
    def needs_rescaling(self) -> bool:
        """Plain draws from `n` units have `(n - 1) / n` of the design's variance, which matters where `n` is small."""
        return self.is_grouped and bool(self.stratum_sizes.min() < POISSON_FROM)

    def by_row(self, counts: np.ndarray) -> np.ndarray:
        """From counts of units to frequencies of rows."""
        if self.cluster is None:
            return counts
        return counts[:, self.cluster] if self.freq is None else counts[:, self.cluster] * self.freq

    def sampler(self, kind: str, entropy: tuple[int, ...], rescaled: bool) -> Sampler:
        """Of row frequencies, for `kind` "pairs" or "bayesian"."""
        # No count among equally likely units comes near 255.
        dtype = np.uint8 if kind == "pairs" and self.freq is None else np.float64
        if rescaled:
            return Sampler(partial(Rescaled.of(self).draw, kind), self.n, entropy, dtype)
        if kind == "pairs" and self.size >= POISSON_FROM and self.strata is None and self.repeats is None:
            return Sampler(self.many_pairs, self.n, entropy, dtype, 1 << 19)
        return Sampler(getattr(self, kind), self.n, entropy, dtype)

    def many_pairs(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.by_row(resample_counts(rng, count, self.size))

    def pairs(self, rng: np.random.Generator, count: int) -> np.ndarray:
        size, repeats = self.size, self.repeats
        if repeats is None:
            return self.by_row(occurrences(self.picks(rng, count)))
        counts = np.empty((count, size))
        for units in self.groups:
            total = repeats[units].sum()
            counts[:, units] = rng.multinomial(max(round(total), 1), repeats[units] / total, count)
        return counts

    def picks(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """For each unit, one drawn from its stratum."""
        if self.strata is None:
            return rng.integers(self.size, size=(count, self.size))
        order, sizes = np.concatenate(self.strata), np.array([len(units) for units in self.strata])
        first = np.repeat(sizes.cumsum() - sizes, sizes)
        picks = np.empty((count, self.size), np.intp)
        picks[:, order] = order[first + rng.integers(np.repeat(sizes, sizes), size=picks.shape)]
        return picks

    def bayesian(self, rng: np.random.Generator, count: int) -> np.ndarray:
        repeats, shape = self.repeats, (count, self.size)
        weights = rng.standard_exponential(shape) if repeats is None else rng.standard_gamma(repeats, shape)
        for units in self.strata or (slice(None),):
            part = weights[:, units]
            weights[:, units] = part * (
                (part.shape[1] if repeats is None else repeats[units].sum()) / part.sum(1, keepdims=True)
            )
        return self.by_row(weights)

    def signs(self, rng: np.random.Generator, count: int) -> np.ndarray:
        # The top bit of each random byte.
        signs = (random_bytes(rng, count * self.size).view(np.int8) >> 7).reshape(count, self.size)
        signs = ~signs | 1
        return signs if self.cluster is None else signs[:, self.cluster]

    def jackknife(self, fits: np.ndarray) -> np.ndarray:
        """Each fit leaves out one unit or, where there are too many of them, a share spread through the data."""
        whole = np.ones(self.size) if self.repeats is None else self.repeats
        if self.size <= JACKKNIFE_FITS:
            return self.by_row(whole - (np.arange(self.size) == fits[:, None]) * np.minimum(whole, 1))
        # The repeats of a row are dealt out to successive fits, so that no fit loses them all.
        first = np.random.default_rng(0).permutation(self.size) % JACKKNIFE_FITS
        turn = (fits[:, None] - first) % JACKKNIFE_FITS
        return self.by_row(whole - whole // JACKKNIFE_FITS - np.clip(whole % JACKKNIFE_FITS - turn, 0, 1))

    def acceleration(self, values: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """BCa's constant, from the `jackknife` fits along the first axis. Changes within `ties` are rounding."""
        exact = self.size <= JACKKNIFE_FITS
        whole = np.ones(len(values)) if self.repeats is None or not exact else self.repeats
        whole = whole.reshape(-1, *[1] * (values.ndim - 1))
        weight = np.where(np.isfinite(values), whole, 0)
        effects = np.where(weight > 0, -values, 0) / np.minimum(whole, 1)
        for units in self.strata if exact and self.strata else [slice(None)]:
            effects[units] -= np.nan_to_num((weight[units] * effects[units]).sum(0) / weight[units].sum(0))
        effects[:, (np.where(weight > 0, abs(effects), 0) <= ties).all(0)] = 0
        return np.nan_to_num((weight * effects**3).sum(0) / (6 * (weight * effects**2).sum(0) ** 1.5))


class Rescaled(NamedTuple):
    """Counts that add up to each stratum's size, and give a mean the variance that the design's formula does."""

    units: Units
    order: np.ndarray
    """The units, stratum by stratum. The counts are drawn in this order."""
    lengths: np.ndarray
    sizes: np.ndarray
    """Of each stratum: its length in `order`, and the units that it stands for."""

    @classmethod
    def of(cls, units: Units) -> "Rescaled":
        return cls(units, np.concatenate(units.groups), np.array(list(map(len, units.groups))), units.stratum_sizes)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def draw(self, kind: str, rng: np.random.Generator, count: int) -> np.ndarray:
        ordered = self._bootknife(rng, count) if kind == "pairs" else self._dirichlet(rng, count)
        counts = np.empty_like(ordered)
        counts[:, self.order] = ordered
        return self.units.by_row(counts)

    def _bootknife(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Hesterberg's: set one unit of the stratum aside, and draw all `n` from the others."""
        if self.units.repeats is not None:
            parts = zip(np.split(self.units.repeats[self.order], self.starts[1:]), self.sizes, strict=True)
            return np.hstack([_bootknife_of_repeats(rng, count, repeats, int(size)) for repeats, size in parts])
        lengths = np.repeat(self.lengths, self.lengths)
        aside = np.repeat(rng.integers(self.lengths, size=(count, len(self.lengths))), self.lengths, axis=1)
        steps = 1 + rng.integers(np.maximum(lengths - 1, 1), size=aside.shape)
        return occurrences(np.repeat(self.starts, self.lengths) + (aside + steps) % lengths)

    def _dirichlet(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Concentration `a` gives weights of variance `(n - 1) / (n a + 1)`, which is 1 at `a = (n - 2) / n`."""
        repeats = np.ones(len(self.order)) if self.units.repeats is None else self.units.repeats[self.order]
        sizes = np.repeat(self.sizes, self.lengths)
        weights = rng.standard_gamma(repeats * np.maximum(sizes - 2, 0) / sizes, (count, len(sizes)))
        if (self.sizes <= 2).any():
            # As the concentration goes to zero, one unit takes all the weight.
            weights = np.where(sizes <= 2, self._bootknife(rng, count), weights)
        scale = np.add.reduceat(repeats, self.starts) / np.add.reduceat(weights, self.starts, axis=1)
        return weights * np.repeat(scale, self.lengths, axis=1)


def _bootknife_of_repeats(rng: np.random.Generator, count: int, repeats: np.ndarray, size: int) -> np.ndarray:
    left = np.tile(repeats, (count, 1))
    if len(repeats) > 1:
        aside = rng.choice(len(repeats), count, p=repeats / repeats.sum())
        left[np.arange(count), aside] -= np.minimum(repeats[aside], 1)
    return rng.multinomial(size, left / left.sum(1, keepdims=True)).astype(np.float64)

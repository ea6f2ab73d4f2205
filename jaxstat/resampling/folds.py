"""Which rows each fold of a cross-validation holds out."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.memory import refuse_oversized
from jaxstat.errors import DataError

_FOLD_BYTES = 512
"""What a fold's arrays take, however few its rows."""


class Folds(NamedTuple):
    """Entry `i` holds `amount[i]` occurrences of `row[i]` out of `fold[i]`. The entries are sorted by fold."""

    fold: np.ndarray
    row: np.ndarray
    amount: np.ndarray
    repeats: np.ndarray
    """How many observations each entry's loss stands for."""

    @classmethod
    def labelled(cls, labels: np.ndarray, freq: np.ndarray) -> "Folds":
        codes = np.unique(labels, return_inverse=True)[1]
        row = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
        return cls(codes[row], row, freq[row], freq[row])

    @classmethod
    def singly(cls, freq: np.ndarray) -> "Folds":
        """One occurrence of a row stands for all of them."""
        return cls(np.arange(len(freq)), np.arange(len(freq)), np.minimum(freq, 1), freq)

    @classmethod
    def random(cls, count: int, freq: np.ndarray, cluster: Array, rng: np.random.Generator) -> "Folds":
        """Of equal size, as nearly as can be. The occurrences of a row are dealt out one by one, if they are whole."""
        dealt = cluster is None and (freq != 1).any() and not (freq % 1).any() and freq.sum() < 1e9
        units = np.arange(len(freq)) if cluster is None else np.unique(cluster, return_inverse=True)[1]
        size = int(freq.sum() if dealt else units.max() + 1)
        if count > size:
            raise DataError(f"folds={count} is more than the {size} {'rows' if cluster is None else 'clusters'}")
        if not dealt:
            return cls.labelled((rng.permutation(size) % count)[units], freq)
        entries = int(np.minimum(freq, count).sum())
        refuse_oversized(64 * entries + _FOLD_BYTES * count, f"{count:,} folds", "Ask for fewer, or for 'loo'")
        left, parts = freq.astype(np.int64), []
        for fold in range(count):
            held = rng.multivariate_hypergeometric(left, int(left.sum()) // (count - fold))
            left, row = left - held, np.flatnonzero(held)
            parts.append((np.full(len(row), fold), row, 1.0 * held[row], 1.0 * held[row]))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return int(self.fold[-1]) + 1

    def entries(self, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of some folds, each with its fold's position among them."""
        first, lengths = self.fold.searchsorted(folds), self.fold.searchsorted(folds, "right")
        lengths -= first
        place = np.repeat(np.arange(len(folds)), lengths)
        return np.arange(len(place)) + (first - (lengths.cumsum() - lengths))[place], place

    def training(self, freq: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """The frequencies that each of `folds` is fitted with."""
        (entry, place), left = self.entries(folds), np.tile(freq, (len(folds), 1))
        left[place, self.row[entry]] -= self.amount[entry]
        return left

"""The best models that an exact search has found so far."""

import numpy as np

from jaxstat.errors import Status
from jaxstat.selection.criteria import Criterion
from jaxstat.selection.space import Fits


class Leaders:
    """The best model so far of each size. With `winner_only`, a model must beat those of all sizes."""

    def __init__(self, criterion: Criterion, max_size: int) -> None:
        self.criterion, self.max_size, self.winner_only = criterion, max_size, False
        count = len(criterion.candidates.terms.names)
        self.scores, self.sets = np.full(count + 1, np.inf), np.zeros((count + 1, count), bool)
        self.tie = float(criterion.tie(0))
        self.failures: list[np.ndarray] = []
        self._limits: dict[int, np.ndarray] = {}

    @property
    def winner(self) -> np.ndarray:
        """Of models that tie, the smallest."""
        return self.sets[np.argmax(self.scores <= self.scores.min() + self.tie)]

    def aim(self, winner_only: bool) -> None:
        self.winner_only, self._limits = winner_only, {}

    def bars(self) -> np.ndarray:
        """The score that a model of each size must not exceed."""
        bars = np.full_like(self.scores, self.scores.min()) if self.winner_only else self.scores
        least = not self.criterion.candidates.terms.intercept
        sizes = np.arange(len(bars))
        return np.where((sizes >= least) & (sizes <= self.max_size), np.minimum(bars + self.tie, 1e300), -np.inf)

    def offer(self, sets: np.ndarray, fits: Fits) -> None:
        sizes, scores, candidates = sets.sum(1), self.criterion(fits, 0), self.criterion.candidates
        bars = self.bars()[sizes]
        self.failures += list(sets[(fits.status >= Status.NOT_CONVERGED.value) & (bars > -np.inf)])
        hopeful = np.flatnonzero(scores <= bars)
        if not len(hopeful):
            return
        if fits.cov is not None:
            trust = fits.trust[hopeful]
            rough = hopeful[(trust > 0) & ((1 - trust) * candidates.nobs[0] > self.tie / 8)]
            if len(rough):
                scores[rough] = self.criterion(candidates.fit(0 * rough, sets[rough]), 0)
        for i in hopeful[np.argsort(scores[hopeful])]:
            size = sizes[i]
            gain = self.scores[size] - scores[i]
            if gain > self.tie or (gain >= -self.tie and sets[i].tobytes() > self.sets[size].tobytes()):
                self.scores[size], self.sets[size] = min(scores[i], self.scores[size]), sets[i]
                self._limits = {}

    def room(self, extra: np.ndarray) -> np.ndarray:
        """The most that a measure can be, for each size with each of `extra` more columns than terms."""
        rank = np.arange(len(self.scores)) + extra[..., None] + self.criterion.candidates.terms.intercept
        return np.nan_to_num(self.bars() - self.criterion.penalty(np.maximum(rank, 0), 0), nan=-np.inf, neginf=-np.inf)

    def limits(self, extra: int) -> np.ndarray:
        """At `[low, high]`: the most room of any size in that range."""
        if extra not in self._limits:
            sizes, room = np.arange(len(self.scores)), self.room(np.array(extra))
            self._limits[extra] = np.maximum.accumulate(np.where(sizes >= sizes[:, None], room, -np.inf), 1)
        return self._limits[extra]

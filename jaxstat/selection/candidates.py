"""What a search asks of its models: fits of sets of terms, a batch at a time."""

from abc import ABC, abstractmethod

import numpy as np

from jaxstat.selection.space import Fits, Space


class Candidates(ABC):
    """Each row of `freq` is one weighting of the rows: the data's own, or a resample. `owner` picks among them."""

    least_loss: np.ndarray
    """For each weighting, the loss below which a fit is exact, to rounding."""

    def __init__(self, space: Space, freq: np.ndarray) -> None:
        self.space, self.terms, self.freq = space, space.terms, freq
        self.nobs = freq.sum(1, dtype=np.float64)

    @abstractmethod
    def fit(self, owner: np.ndarray, sets: np.ndarray, parent: Fits | None = None, spread: bool = False) -> Fits:
        """`spread` asks for what `drop` needs."""

    @abstractmethod
    def neighbours(self, owner: np.ndarray, sets: np.ndarray, fits: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        """The models `sets[member]`, each with its `term` added or dropped."""

    @abstractmethod
    def drop(self, sets: np.ndarray, parents: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        """On the first weighting, the models `sets`: each is `parents[member]` less its `term`."""

    @staticmethod
    def toggled(sets: np.ndarray, member: np.ndarray, term: np.ndarray) -> np.ndarray:
        changed = sets[member]
        changed[np.arange(len(term)), term] ^= True
        return changed

"""Bounds for least squares that add up over terms, and so rule out far more than a model's own loss does.

They rest on a diagonal `ceiling` that exceeds the coefficients' covariance. Dropping columns from a model then costs at
least the sum of their `coef**2 / ceiling`. Adding columns to a subset gains at most that of `score**2 * ceiling`.
"""

import numpy as np

from jaxstat.selection.leaders import Leaders
from jaxstat.selection.linear import LinearCandidates
from jaxstat.selection.space import Fits


class SumBounds:
    """For a batch of nodes, whose subsets have at least `extra` more columns than terms."""

    def __init__(self, leaders: Leaders, fits: Fits, extra: np.ndarray) -> None:
        assert isinstance(leaders.criterion.candidates, LinearCandidates)
        self.candidates, self.fits = leaders.criterion.candidates, fits
        self.costs = self._by_term(fits.coef**2 * (fits.trust[:, None] / fits.ceiling))
        least = extra.min()
        self.allowed = leaders.criterion.loss_at(leaders.room(np.arange(least, extra.max() + 1)))
        self.kind, self.position = extra - least, np.arange(self.costs.shape[1])

    def by_place(self, order: np.ndarray, free: np.ndarray, size: np.ndarray, count: np.ndarray) -> np.ndarray:
        """For each place in `order`: whether a leader can lack that term and some of the later ones."""
        members = np.arange(len(size))[:, None]
        allowed = self.allowed[self.kind[:, None], size[:, None] - 1 - self.position]
        # At `k`: the most that the loss may be without the term, if up to `k` others go with it.
        spare = np.fmax.accumulate(allowed - _least_sums(self.costs, free), 1)
        return (
            self.costs[members, order] + self.fits.loss[:, None] <= spare[members, count[:, None] - 1 - self.position]
        )

    def by_child(self, member: np.ndarray, term: np.ndarray, fixed: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Whether a leader can have the `fixed` terms and some of the `free`, judged from both ends."""
        # With few free terms a subtree is cheaper to search than to bound.
        live = np.ones(len(member), bool)
        index = np.flatnonzero((self.fits.trust[member] > 0) & (2 * free.sum(1) > fixed.sum(1)))
        if not len(index):
            return live
        member, term, fixed, free = member[index], term[index], fixed[index], free[index]
        scores, trust = self.candidates.scores(fixed), self.fits.trust[member]
        gains = self._by_term(scores[:, :-1] ** 2 * self.fits.ceiling[member])
        # At `k`: bounds on the loss of the subsets with `k` of the free terms.
        rounding = 4 * (1 - trust) * self.candidates.total
        from_below = (scores[:, -1] - rounding)[:, None] + _least_sums(-gains, free)
        left = free.sum(1)[:, None] - self.position
        dropped = np.take_along_axis(_least_sums(self.costs[member], free), left, 1)
        from_above = (self.fits.loss[member] + self.costs[member, term])[:, None] + dropped
        sizes = np.minimum(fixed.sum(1)[:, None] + self.position, len(self.position))
        fits = np.maximum(from_below, from_above) <= self.allowed[self.kind[member, None], sizes]
        live[index] = (fits & (left >= 0)).any(1)
        return live

    def _by_term(self, values: np.ndarray) -> np.ndarray:
        terms = self.candidates.terms
        return np.add.reduceat(values, terms.starts, 1) if terms.widths.max() > 1 else values[:, int(terms.intercept) :]


def _least_sums(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """At `k`: the sum of the `k` least."""
    sums = np.zeros_like(values)
    np.cumsum(np.sort(np.where(among, values, np.inf), 1)[:, :-1], 1, out=sums[:, 1:])
    return sums

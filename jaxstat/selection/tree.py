"""Branch and bound on the tree of dropped terms. No subset of a model fits better than the model itself."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import join, take
from jaxstat.selection.leaders import Leaders
from jaxstat.selection.space import Fits
from jaxstat.selection.sums import SumBounds


class Nodes(NamedTuple):
    """Each stands for the subsets of its `sets` that lack only `free` terms."""

    sets: np.ndarray
    free: np.ndarray
    fits: Fits


class Tree:
    def __init__(self, leaders: Leaders) -> None:
        self.leaders, self.criterion = leaders, leaders.criterion
        self.candidates, self.terms = self.criterion.candidates, self.criterion.candidates.terms
        self.visited = 0
        sets = np.ones((1, len(self.terms.names)), bool)
        root = Nodes(sets, sets & ~self.candidates.space.keep, self.candidates.fit(np.zeros(1, int), sets, spread=True))
        self.root = self._seen(root, np.full(1, -np.inf))

    def descend(self) -> None:
        """Backward elimination, whose models are the first to beat."""
        node = self.root
        while (droppable := node.free & ~self.terms.needed_by(node.sets)).any():
            term = np.where(droppable, self._costs(node.fits)[0], np.inf).argmin(1)
            sets = self.candidates.toggled(node.sets, np.zeros(1, int), term)
            node = self._children(node, np.zeros(1, int), term, node.free & sets)

    def branches(self, nodes: Nodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The children that may hold a leader: each one's parent, the term that it drops, and its free terms.

        Terms are taken costliest first, and a child keeps those before its own. So the largest subtrees fit worst.
        """
        sets, free, fits = nodes
        terms, position = self.terms, np.arange(sets.shape[1])
        droppable = free & ~terms.needed_by(sets) if terms.margins is not None else free
        costs, least = self._costs(fits)
        order = np.where(droppable, -costs, 1).argsort(1)
        size, count, wide = sets.sum(1), free.sum(1), terms.widths - 1
        # The kept terms' columns beyond one each, less those that are aliased.
        extra = (fits.rank - terms.intercept - size - (free @ wide if wide.any() else 0)).astype(int)
        hopeful = position < droppable.sum(1)[:, None]
        sums = None if fits.ceiling is None else SumBounds(self.leaders, fits, extra)
        if sums is not None:
            hopeful &= sums.by_place(order, free, size, count)
        member, place = np.nonzero(hopeful)
        term = order[member, place]

        if fits.cov is None:
            floor = self.criterion.measure(fits.loss, 0)[member]
        else:
            floor = self.criterion.measure(fits.loss[member] + fits.trust[member] * least[member, term], 0)
        low, high = (size - count)[member] + place, size[member] - 1
        extra = extra[member] + (wide[order].cumsum(1)[member, place] - wide[term] if wide.any() else 0)
        live = np.empty(len(member), bool)
        for value in range(extra.min(initial=0), extra.max(initial=0) + 1):
            if (at := extra == value).any():
                at = slice(None) if at.all() else at
                limit = self.leaders.limits(value)[low[at], high[at]]
                live[at] = (floor[at] <= limit) & (limit > -np.inf)
        member, place, term = member[live], place[live], term[live]
        rank = np.empty(order.shape, np.uint8)
        rank[np.arange(len(order))[:, None], order] = position
        later = free[member] & (rank[member] > place.astype(np.uint8)[:, None])
        if terms.margins is not None:
            later = later | (free & ~droppable)[member]
            later &= ~terms.needed_by(self.candidates.toggled(sets, member, term) & ~later)
        if sums is not None and len(member):
            live = sums.by_child(member, term, self.candidates.toggled(sets, member, term) & ~later, later)
            member, term, later = member[live], term[live], later[live]
        return member, term, later

    def expand(self, nodes: Nodes, most: int) -> list[Nodes]:
        """The nodes that there was no room to expand, if any; then about `most` children of the others."""
        member, term, free = self.branches(nodes)
        if len(member) <= most:
            return [self._children(nodes, member, term, free)] if len(member) else []
        first = member[-most]
        mine = member >= first
        waiting = [take(nodes, slice(first))] if member[0] < first else []
        return [*waiting, self._children(nodes, member[mine], term[mine], free[mine])]

    def estimate(self, stack: list[Nodes], rng: np.random.Generator, width: int) -> float:
        """How many more nodes the search needs at most, by following a weighted sample of them to the leaves."""
        promise = np.concatenate([self._promise(nodes.free) for nodes in stack])
        chosen, weight = _sample(rng, promise, np.ones(len(promise)), width)
        ends = np.cumsum([len(nodes.sets) for nodes in stack])
        parts = zip(stack, ends, np.split(chosen, np.searchsorted(chosen, ends[:-1])), strict=True)
        nodes, total = join([take(part, index - end + len(part.sets)) for part, end, index in parts]), 0.0
        while len((found := self.branches(nodes))[0]):
            member, term, free = found
            total += weight[member].sum()
            chosen, weight = _sample(rng, self._promise(free), weight[member], width)
            nodes = self._children(nodes, member[chosen], term[chosen], free[chosen])
        return total

    @staticmethod
    def _promise(free: np.ndarray) -> np.ndarray:
        return 1.15 ** free.sum(1)

    def _children(self, nodes: Nodes, member: np.ndarray, term: np.ndarray, free: np.ndarray) -> Nodes:
        sets = self.candidates.toggled(nodes.sets, member, term)
        children = Nodes(sets, free, self.candidates.drop(sets, nodes.fits, member, term))
        return self._seen(children, nodes.fits.loss[member])

    def _seen(self, nodes: Nodes, bound: np.ndarray) -> Nodes:
        """Offer the nodes. One whose fit failed still has its parent's `bound`."""
        self.leaders.offer(nodes.sets, nodes.fits)
        self.visited += len(bound)
        failed = np.isnan(nodes.fits.loss)
        nodes.fits.loss[failed] = bound[failed]
        nodes.fits.rank[failed] = 0
        return nodes

    def _costs(self, fits: Fits) -> tuple[np.ndarray, np.ndarray]:
        """About what dropping each term adds to the loss, and the most that any one of its columns does."""
        costs = np.fmax(fits.coef**2 / np.where(fits.variance > 0, fits.variance, np.inf), 0)
        if self.terms.widths.max() == 1:
            return (costs[:, int(self.terms.intercept) :],) * 2
        return np.add.reduceat(costs, self.terms.starts, 1), np.maximum.reduceat(costs, self.terms.starts, 1)


def _sample(
    rng: np.random.Generator, promise: np.ndarray, weight: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """About `count` positions, in order, and weights that keep any total unbiased."""
    chance = np.minimum(1, count * promise * weight / (promise @ weight))
    chance = np.ones(len(weight)) if len(weight) <= count else chance
    chosen = np.flatnonzero(np.diff(np.floor(chance.cumsum() + rng.random()), prepend=0))
    return chosen, weight[chosen] / chance[chosen]

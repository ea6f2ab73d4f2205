"""Running an exact search to its end, with progress, or refusing one that would take too long."""

import math
import time
from contextlib import ExitStack
from itertools import chain, combinations, islice

import numpy as np

from jaxstat.backend import join
from jaxstat.engine.blocks import PROGRESS_DELAY, progress_bar, run_blocks
from jaxstat.engine.memory import block_elements
from jaxstat.errors import DataError
from jaxstat.selection.leaders import Leaders
from jaxstat.selection.tree import Tree

MAX_TERMS = 150
"""For branch and bound, whose stack grows as the fourth power of this."""
_ADVICE = "Lower max_size, keep or remove some terms, raise max_seconds, or use stepwise"


def count_subsets(free: int, most: int) -> int:
    return sum(math.comb(free, size) for size in range(most + 1))


class Searcher:
    """A second search starts from the leaders of the first."""

    def __init__(self, leaders: Leaders) -> None:
        keep = leaders.criterion.candidates.space.keep
        free, self.most = int((~keep).sum()), leaders.max_size - int(keep.sum())
        self.leaders, self.tree, self.complete = leaders, None, False
        # Large models bound small ones poorly, so a few small ones are simply all fitted.
        if free <= MAX_TERMS and not (3 * self.most < free and count_subsets(free, self.most) <= 100 * free**2):
            self.tree = Tree(leaders)
            self.tree.descend()

    def run(self, winner_only: bool, max_seconds: float) -> Leaders:
        self.leaders.aim(winner_only and self.tree is not None)
        if self.tree is not None:
            _branch_and_bound(self.tree, max_seconds)
        elif not self.complete:
            _enumerate(self.leaders, self.most, max_seconds)
            self.complete = True
        return self.leaders


def _refuse_if_long(seconds: float, models: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise DataError(
            f"the exact search is too large: it needs about {models:.1g} models and {seconds:.1g} s, "
            f"and max_seconds is {max_seconds:g}. {_ADVICE}"
        )


def _enumerate(leaders: Leaders, most: int, max_seconds: float) -> None:
    candidates = leaders.criterion.candidates
    keep, terms = candidates.space.keep, candidates.terms
    free = np.flatnonzero(~keep).tolist()
    total, length = count_subsets(len(free), most), max(16 * block_elements() // len(keep), 256)
    _refuse_if_long(min(total, 10**300) * 1e-6, min(total, 10**300), max_seconds)
    subsets = chain.from_iterable(combinations(free, size) for size in range(most + 1))
    began = time.monotonic()

    def fit(block: int) -> None:
        chosen = list(islice(subsets, length))
        sets = np.tile(keep, (len(chosen), 1))
        sets[np.repeat(np.arange(len(chosen)), list(map(len, chosen))), list(chain.from_iterable(chosen))] = True
        sets = sets[~(terms.needed_by(sets) & ~sets).any(1)]
        if len(sets):
            leaders.offer(sets, candidates.fit(np.zeros(len(sets), int), sets))
        if (elapsed := time.monotonic() - began) > 2 * PROGRESS_DELAY:
            _refuse_if_long(elapsed * total / min((block + 1) * length, total), total, max_seconds)

    run_blocks(fit, range(-(-total // length)), "searching", parallel=False)


def _branch_and_bound(tree: Tree, max_seconds: float) -> None:
    tree.visited = 0
    columns = int(tree.terms.widths.sum())
    batch = max(16 * block_elements() // (columns**2 + 512), 16)
    stack, rng, bar = [tree.root], np.random.default_rng(0), None
    began, review = time.monotonic(), PROGRESS_DELAY
    with ExitStack() as context:
        while stack:
            nodes = [stack.pop()]
            while stack and sum(len(part.sets) for part in (*nodes, stack[-1])) <= batch:
                nodes.insert(0, stack.pop())
            stack += tree.expand(join(nodes), batch)
            elapsed = time.monotonic() - began
            if stack and elapsed > review:
                pace, review = elapsed / max(tree.visited, 1), 2 * elapsed
                total = tree.visited + tree.estimate(stack, rng, batch // 2)
                # Leaders improve as the search goes on, so an early estimate is given the benefit of the doubt.
                doubt = max(1.0, min(30.0, max_seconds / elapsed / 8))
                if total * pace > doubt * max_seconds:
                    _refuse_if_long(total * pace, total, max_seconds)
                if bar is None:
                    bar = context.enter_context(progress_bar(desc="searching", unit="model", unit_scale=True))
                bar.total = total
            if bar is not None:
                bar.total = max(bar.total, tree.visited)
                bar.update(tree.visited - bar.n)

"""The stepwise search itself, for many weightings of the rows at once."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import take
from jaxstat.selection.candidates import Candidates
from jaxstat.selection.criteria import Criterion
from jaxstat.selection.space import Fits


class Rule(NamedTuple):
    criterion: str
    direction: str
    from_full: bool
    alpha_in: float
    alpha_out: float


class Step(NamedTuple):
    """The candidates of one step, over all searches that are still running."""

    owner: np.ndarray
    term: np.ndarray
    adds: np.ndarray
    df: np.ndarray
    score: np.ndarray
    """The criterion, or the logarithm of the p-value."""
    stat: np.ndarray
    status: np.ndarray
    chosen: np.ndarray


class Walk:
    """Iterate over it for the steps; `sets` then holds each search's terms."""

    def __init__(self, candidates: Candidates, rule: Rule) -> None:
        self.candidates, self.rule, self.criterion = candidates, rule, Criterion(rule.criterion, candidates)
        self.sets = np.tile(candidates.space.keep | rule.from_full, (len(candidates.freq), 1))
        self.start = candidates.fit(np.arange(len(self.sets)), self.sets)
        self.status, self.score = self.start.status.copy(), self.criterion(self.start, np.arange(len(self.sets)))

    def __iter__(self) -> Iterator[Step]:
        owner, current, history = np.arange(len(self.sets)), self.start, [self.sets.copy()]
        while True:
            sets = self.sets[owner]
            member, term = np.nonzero(self._moves(sets))
            if not len(term):
                return
            fits = self.candidates.neighbours(owner, sets, current, member, term)
            adds, before = ~sets[member, term], take(current._replace(coef=None, variance=None), member)
            score, stat, merit, tie = self._judge(before, fits, adds, owner[member])
            # Terms of unequal width can lead a search by tests round in a circle.
            for earlier in history:
                differs = earlier[owner] != sets
                merit[(differs.sum(1) == 1)[member] & differs[member, term]] = np.inf
            df = np.abs(fits.rank - before.rank)
            chosen = _choose(member, merit, tie, adds, df == 0, np.isfinite(fits.loss + before.loss), self.rule)
            yield Step(owner[member], term, adds, df, score, stat, fits.status, chosen)

            owner, current = owner[member[chosen]], take(fits, chosen)
            self.sets[owner, term[chosen]] ^= True
            self.status[owner], self.score[owner] = current.status, score[chosen]
            history.append(self.sets.copy())

    def _moves(self, sets: np.ndarray) -> np.ndarray:
        terms, direction = self.candidates.terms, self.rule.direction
        drops = sets & ~self.candidates.space.keep & ~terms.needed_by(sets)
        drops &= terms.intercept | (sets.sum(1, keepdims=True) > 1)
        adds = ~sets & ~terms.lacking_margins(sets)
        return drops if direction == "backward" else adds if direction == "forward" else adds | drops

    def _judge(self, before: Fits, fits: Fits, adds: np.ndarray, owner: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each move's score and statistic; its merit, least for the best and infinite if it fails; and the tie."""
        rule, tie = self.rule, self.criterion.tie(owner)
        if rule.criterion != "test":
            score = self.criterion(fits, owner)
            merit = np.where(score < self.criterion(before, owner) - tie, score, np.inf)
            return score, np.full(len(score), np.nan), merit, tie
        pair = (before, fits._replace(coef=None, variance=None))
        small, big = (jax.tree.map(lambda a, b: np.where(adds, a, b), *order) for order in (pair, pair[::-1]))
        stat, score = self.criterion.test(small, big, owner)
        passes = np.where(adds, score < np.log(rule.alpha_in), score > np.log(rule.alpha_out))
        merit = np.where(passes, np.where(adds, score, -score), np.inf)
        # Nothing can be tested against a model that failed, which gives way to the best that does not.
        escapes = np.isnan(before.loss) & ~np.isnan(fits.loss)
        return score, stat, np.where(escapes, fits.loss + 2 * fits.rank, merit), tie


def _choose(
    member: np.ndarray,
    merit: np.ndarray,
    tie: np.ndarray,
    adds: np.ndarray,
    idle: np.ndarray,
    fitted: np.ndarray,
    rule: Rule,
) -> np.ndarray:
    """At most one move for each member: of those that tie for the best, the first."""
    starts = np.flatnonzero(np.diff(member, prepend=-1))

    def least(values: np.ndarray) -> np.ndarray:
        return np.repeat(np.minimum.reduceat(values, starts), np.diff(starts, append=len(member)))

    # An aliased term leaves first, the last such as in a fit. By tests, any term leaves before another enters.
    redundant, position = idle & fitted & ~adds, np.arange(len(member))
    order = np.where(redundant, 0, np.where(merit < np.inf, 1 + (adds & (rule.criterion == "test")), 3))
    merit = np.where(order == least(order), np.where(redundant, -position, merit), np.inf)
    best = (order < 3) & (merit <= least(merit) + np.where(redundant, 0, tie))
    return best & (position == least(np.where(best, position, len(member))))

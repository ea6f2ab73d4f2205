"""Least-squares candidates, which need no iteration."""

from functools import cached_property

import numpy as np

from jaxstat.backend import join, take
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.triangle import Standardized, Triangle
from jaxstat.errors import Status
from jaxstat.selection.candidates import Candidates
from jaxstat.selection.space import Fits, Space

_EPS = float(np.finfo(np.float64).eps)
_UPDATES_BELOW = 1e10
"""The condition number up to which a model's covariance is updated, not formed again, as its columns are dropped."""


class LinearCandidates(Candidates):
    def __init__(self, space: Space, design: Standardized, freq: np.ndarray) -> None:
        super().__init__(space, freq)
        rows = space.rows
        y, weights = (rows.y if rows.offset is None else rows.y - rows.offset)[0], rows.weight * freq
        centred = y - y.mean() * space.terms.intercept
        self.triangle = Triangle.of(design, centred, weights)
        self.least_loss = weights @ (1e-11 * centred) ** 2 + weights @ (16 * _EPS * y) ** 2

    def fit(self, owner: np.ndarray, sets: np.ndarray, parent: Fits | None = None, spread: bool = False) -> Fits:
        def fit(at: slice) -> Fits:
            mask = self.terms.columns(sets[at])
            kept, root, target, rss = self.triangle.fit(owner[at], mask)
            fits = self._fits(rss, kept.sum(1), mask.sum(1))
            if not spread:
                return fits
            variance = np.vecdot(root, root)
            lengths = np.vecdot(self.triangle.vectors[0, :-1], self.triangle.vectors[0, :-1])
            condition = np.where(fits.status == Status.OK, variance @ lengths, np.inf)
            trust = np.where(condition < _UPDATES_BELOW, 1 - 16 * _EPS * condition, 0)
            cov, scale = root @ root.mT, np.sqrt(np.where(variance > 0, variance, 1))
            # This diagonal exceeds the covariance in every direction, and so that of every smaller model.
            stretch = np.ones(len(rss))
            stretch[trust > 0] = np.linalg.eigvalsh((cov / scale[:, None] / scale[..., None])[trust > 0])[:, -1]
            return Fits(*fits[:4], np.vecdot(root, target[:, None]), variance, cov, trust, stretch[:, None] * scale**2)

        size = self.triangle.vectors.shape[1] * (1 + self.terms.columns(sets).sum(1).max())
        return join(run_blocks(fit, spans(len(sets), (1 << 17) // size), "fitting"))

    def neighbours(self, owner: np.ndarray, sets: np.ndarray, _: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        mask, widths = self.terms.columns(sets), self.terms.widths[term]
        factor = self.triangle.fit(owner, mask)
        rank, leaves = factor.kept.sum(1)[member], sets[member, term]
        rss, asked = np.empty(len(term)), mask.sum(1)[member]
        # Where a column is aliased, another may take the place of one that leaves.
        refit = leaves & (rank < asked)
        left = None if leaves.all() else self.triangle.remainders(owner, factor)
        for width in np.unique(widths):
            columns = self.terms.starts[term, None] + np.arange(width)
            out, into = (widths == width) & leaves & ~refit, (widths == width) & ~leaves
            if out.any():
                rss[out] = self.triangle.without(factor, member[out], columns[out])
                rank[out] -= width
            if left is not None and into.any():
                rss[into], gained = left.adding(member[into], columns[into])
                rank[into] += gained
        if refit.any():
            again = self.fit(owner[member[refit]], self.toggled(sets, member[refit], term[refit]))
            rss[refit], rank[refit] = again.loss, again.rank
        return self._fits(rss, rank, asked + np.where(leaves, -widths, widths))

    def drop(self, sets: np.ndarray, parents: Fits, member: np.ndarray, term: np.ndarray) -> Fits:
        """Where the parent is trusted, the loss is a lower bound that falls short by `1 - trust` of the rise."""
        trusted = parents.trust[member] > 0
        if not trusted.all():
            refitted = self.fit(np.zeros((~trusted).sum(), int), sets[~trusted], spread=True)
            if not trusted.any():
                return refitted
            updated = self.drop(sets[trusted], parents, member[trusted], term[trusted])
            return take(join([refitted, updated]), np.argsort(np.argsort(trusted, kind="stable")))
        loss, rank, _, status, coef, variance, cov, trust, ceiling = take(parents, member)
        widths, members = self.terms.widths[term], np.arange(len(term))
        for step in range(widths.max()):
            column = self.terms.starts[term] + np.minimum(step, widths - 1)
            along = cov[members, column]
            pivot = np.where(step < widths, along[members, column], np.inf)
            value, share = coef[members, column], along / pivot[:, None]
            loss += trust * value**2 / pivot
            coef -= share * value[:, None]
            variance -= share * along
            cov -= np.einsum("bi,bj->bij", share, along)
        return Fits(loss, rank - widths, loss, status, coef, variance, cov, trust, ceiling)

    def scores(self, sets: np.ndarray) -> np.ndarray:
        """Each column's product with the residuals of well-conditioned models, and then the response's: the RSS."""
        mask = self.terms.columns(sets)
        size, p = mask.sum(1), mask.shape[1]
        # Narrower models are filled up with columns that are orthogonal to all others.
        order = np.sort(np.where(mask, np.arange(p), p + 1 + np.arange(p)), 1)[:, : size.max()]
        gram, coef = self._gram, np.zeros((len(sets), 2 * p + 1))
        solved = np.linalg.solve(gram.take(order[..., None] * len(gram) + order[:, None]), gram[p, order, None])
        coef[np.arange(len(sets))[:, None], order] = solved[..., 0]
        return gram[p, : p + 1] - coef[:, :p] @ gram[:p, : p + 1]

    @cached_property
    def _gram(self) -> np.ndarray:
        vectors = self.triangle.vectors[0]
        gram = np.eye(2 * len(vectors) - 1)
        gram[: len(vectors), : len(vectors)] = vectors @ vectors.T
        return gram

    @property
    def total(self) -> float:
        """The loss of the model with no terms."""
        return self._gram[len(self._gram) // 2, len(self._gram) // 2]

    @staticmethod
    def _fits(rss: np.ndarray, rank: np.ndarray, columns: np.ndarray) -> Fits:
        return Fits(rss, rank, rss, np.where(rank < columns, Status.RANK_DEFICIENT.value, Status.OK.value))

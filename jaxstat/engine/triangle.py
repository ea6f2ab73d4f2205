"""Least squares on subsets of columns. One QR factorisation reduces the rows to a triangle that serves every subset."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.basis import column_rounding, gram_schmidt
from jaxstat.engine.blocks import run_blocks, spans, sum_blocks
from jaxstat.engine.designs import to_columns
from jaxstat.engine.linalg import qr_triangle, trusted_root
from jaxstat.engine.memory import block_elements


class Standardized(NamedTuple):
    """Columns with mean square 1, centred if there is an intercept. Unlike a basis, any of them can be left out."""

    columns: np.ndarray
    shift: np.ndarray
    """In units of each column's scale."""

    @classmethod
    def of(cls, X: np.ndarray, intercept: bool) -> "Standardized":
        columns = to_columns(X, intercept).astype(np.float64, copy=False)
        shift = np.zeros(len(columns))

        def standardize(at: slice) -> None:
            part, moved = columns[at], (np.arange(at.start, at.stop) > 0) * intercept
            # The second pass makes a constant column exactly zero.
            for _ in range(2 * intercept):
                part -= (mean := part.mean(1) * moved)[:, None]
                shift[at] += mean
            # Squares could overflow, so the largest value is brought to 1 first.
            for by_largest in (True, False):
                size = np.maximum(part.max(1), -part.min(1)) if by_largest else _length(part) / len(X) ** 0.5
                size[size == 0] = 1
                part /= size[:, None]
                shift[at] /= size

        run_blocks(standardize, spans(len(columns), 2 * block_elements() // len(X)), "reading")
        return cls(columns, shift)


class Factor(NamedTuple):
    """Fits whose coefficients are `root @ target`, with covariance `root @ root.T` at unit dispersion."""

    kept: np.ndarray
    root: np.ndarray
    target: np.ndarray
    rss: np.ndarray


class Triangle(NamedTuple):
    """Short vectors with the same inner products as the columns and the response, for each of some row weightings."""

    vectors: np.ndarray
    """`(G, p + 1, m)`; the response is last."""
    rounding: np.ndarray

    @classmethod
    def of(cls, design: Standardized, y: np.ndarray, weights: np.ndarray) -> "Triangle":
        """Of several responses `(m, n)`, all but the last count as further columns."""
        y, roots = np.atleast_2d(y), None if (weights == 1).all() else np.sqrt(weights)[:, None]

        def table(at: slice) -> np.ndarray:
            whole = np.vstack([design.columns[:, at], y[:, at]])[None]
            return whole if roots is None else whole * roots[..., at]

        def products(at: slice) -> np.ndarray:
            return np.stack([part.dot(part.T) for part in table(at)])

        (p, n), vectors = design.columns.shape, None
        if n * p * p > 1 << 22 and n > 2 * p:
            # Scores are compared to their last digits, so products serve only where they cost next to none.
            gram = sum_blocks(products, spans(n, max(2 * block_elements() // p, 4 * p)), "factorising")
            vectors = None if (root := trusted_root(gram, 0.1)) is None else np.tril(gram @ root)
        if vectors is None:
            pieces = run_blocks(lambda at: qr_triangle(table(at)), spans(n, max(8192, 32 * p)), "factorising")
            vectors = (pieces[0] if len(pieces) == 1 else qr_triangle(np.concatenate(pieces, 1).mT)).mT
        vectors = np.ascontiguousarray(np.broadcast_to(vectors, (len(weights), *vectors.shape[1:])))
        shift = np.pad(design.shift, (0, len(y) - 1)) * np.sqrt(weights.sum(1, keepdims=True))
        return cls(vectors, column_rounding(_length(vectors[:, :-1]), shift))

    def fit(self, owner: np.ndarray, mask: np.ndarray, checked: bool = False) -> Factor:
        """Member `i` has weighting `owner[i]` and the columns `mask[i]`, less any that earlier ones explain."""
        count, p = mask.shape
        members, size = np.arange(count)[:, None], mask.sum(1)
        k = int(size.max(initial=0))
        # Each member's columns come first, and then its response.
        order = np.argsort(~np.c_[mask, np.ones(count, bool)], 1, kind="stable")[:, : k + 1]
        vectors = self.vectors[owner[:, None], order]
        if vectors.shape[-1] <= k:
            vectors = np.pad(vectors, [(0, 0), (0, 0), (0, k + 1 - vectors.shape[-1])])
        upper: Array = np.linalg.qr(vectors.mT, mode="r")
        own, diagonal = np.arange(k) < size[:, None], np.arange(k)
        rounding = np.where(own, self.rounding[owner[:, None], np.minimum(order[:, :k], p - 1)], 0)
        block = np.where(own[:, None], upper[:, :k, :k], 0)
        clear = np.abs(block[:, diagonal, diagonal]) > rounding
        block[:, diagonal, diagonal] = np.where(clear, block[:, diagonal, diagonal], 1)
        inverse = np.linalg.inv(block) * own[:, None]
        aliased = (own & ~(clear & ((rounding[:, None] @ np.abs(inverse))[:, 0] < 1))).any(1)
        if aliased.any() and not checked:
            kept = np.zeros((aliased.sum(), p + 1), bool)
            found = gram_schmidt(vectors[aliased, :k], rounding[aliased], own[aliased])[3]
            np.put_along_axis(kept, order[aliased, :k], found, 1)
            mask = mask.copy()
            mask[aliased] = kept[:, :p]
            return self.fit(owner, mask, True)
        root, last = np.zeros((count, p + 1, k)), upper[members[:, 0], :, size]
        root[members, order[:, :k]] = inverse
        return Factor(mask, root[:, :p], np.where(own, last[:, :k], 0), last[members[:, 0], size] ** 2)

    def without(self, factor: Factor, member: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The RSS once each `member` loses its row of `columns`. None of its columns may be aliased."""
        vectors, target = factor.root[member[:, None], columns], factor.target[member]
        return factor.rss[member] + _length(_projection(vectors, np.zeros(columns.shape), target)[0]) ** 2

    def remainders(self, owner: np.ndarray, factor: Factor) -> "Triangle":
        """For each member, what its fit leaves of every column and of the response."""
        vectors, rounding = self.vectors[owner], self.rounding[owner]
        basis = factor.root.mT @ vectors[:, :-1]
        parts = vectors @ basis.mT
        left = vectors - parts @ basis
        left -= (left @ basis.mT) @ basis
        return Triangle(left, rounding + (np.abs(parts[:, :-1] @ factor.root.mT) @ rounding[..., None])[..., 0])

    def adding(self, member: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On `remainders`: the RSS once each `member` gains its row of `columns`, and the gain in rank."""
        at, residual = (member[:, None], columns), self.vectors[member, -1]
        explained, rank = _projection(self.vectors[at], self.rounding[at], residual)
        return _length(residual - explained) ** 2, rank


def _projection(vectors: np.ndarray, rounding: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each target on the span of its vectors; and that span's dimension."""
    if vectors.shape[1] == 1:
        length = _length(vectors)
        kept = length > rounding
    else:
        relations, _, length, kept = gram_schmidt(vectors, rounding, np.ones(rounding.shape, bool))
        vectors = relations @ vectors
    along = np.where(kept, np.vecdot(vectors, target[:, None]) / length**2, 0)
    return np.einsum("bw,bwm->bm", along, vectors), kept.sum(1)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))

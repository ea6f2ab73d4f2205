"""The eigenvalues and vectors of a covariance or correlation matrix, and their large-sample variances."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, fetch, is_traced, namespace
from jaxstat.engine.blocks import run_blocks, spans, sum_blocks
from jaxstat.engine.designs import to_columns
from jaxstat.engine.linalg import qr_triangle, stacked_triangle
from jaxstat.engine.memory import block_elements
from jaxstat.engine.scatter import is_constant, scatter
from jaxstat.engine.spectra import eigen, is_dwarfed, is_graded, orient, singular, spectral_rounding
from jaxstat.errors import Status


class Spectrum(NamedTuple):
    """Largest first. Every number is finite."""

    values: Array
    vectors: Array
    rounding: Array
    """How far the values may be from their true ones."""
    mean: Array
    scale: Array
    """What each variable is divided by."""
    nobs: Array
    status: Array

    def tied(self) -> Array:
        """The values that cannot be told from a neighbour or from zero."""
        xp, values = namespace(self.values), self.values
        slack = float(np.finfo(values.dtype).eps) ** 0.65 * values + self.rounding[..., None]
        edge = xp.zeros_like(values[..., :1])
        below = values - xp.concatenate([values[..., 1:], edge], -1) <= slack
        return (
            below
            | xp.concatenate([edge > 0, below[..., :-1] & (values[..., 1:] > 0)], -1)
            | (self.status > 0)[..., None]
        )

    def value_variances(self, count: int, standardized: bool) -> Array:
        """Of `sqrt(n)` times the first `count` values, for normal data."""
        values, squares = self.values[..., :count], self.vectors[..., :count] ** 2
        if not standardized:
            return 2 * values**2
        shared = (squares * (self._squared_matrix() @ squares)).sum(-2)
        return namespace(values).maximum(2 * values**2 * (1 - 2 * values * (squares**2).sum(-2) + shared), 0)

    def vector_covariance(self, k: int, rows: Array, standardized: bool) -> tuple[Array, Array]:
        """For some `rows` of `sqrt(n)` times vector `k`: the covariance is `first @ second.mT`."""
        xp, values, own = namespace(self.values), self.values, self.values[..., k, None]
        # The vector turns toward each other one by the matrix's change between them, over their values' gap.
        apart = (np.arange(values.shape[-1]) != k) & ~self.tied()[..., k, None]
        turns = self.vectors[..., rows, :] * xp.where(apart, 1 / xp.where(apart, own - values, 1), 0)[..., None, :]
        plain = turns * (values * own)[..., None, :]
        if not standardized:
            return plain, turns
        # Standardizing takes the variances' own changes out of the matrix.
        both = (self.vectors * self.vectors[..., k, None]).mT
        # A wide table's vectors leave out a null space, toward which standardizing turns them too.
        whole = np.eye(both.shape[-1], dtype=values.dtype)[rows] * self.vectors[..., None, :, k]
        moved, cross = whole + (turns * (values + own)[..., None, :] - self.vectors[..., rows, :]) @ both, plain @ both
        first = [moved @ self._squared_matrix() / 2 - cross, -moved, plain]
        return xp.concatenate(first, -1), xp.concatenate([moved, cross, turns], -1)

    def _squared_matrix(self) -> Array:
        return ((self.vectors * self.values[..., None, :]) @ self.vectors.mT) ** 2


def of_covariance(cov: Array, mean: Array, nobs: Array, standardize: bool) -> Spectrum:
    xp = namespace(cov, mean)
    variance = xp.where(xp.isfinite(cov).all(-1), xp.diagonal(cov, axis1=-2, axis2=-1), xp.nan)
    mean, scale, status = _scales(variance, mean, standardize)
    stand_in = np.diag(np.arange(1, cov.shape[-1] + 1, dtype=cov.dtype))
    matrix = xp.where((status > 0)[..., None, None], stand_in, cov / scale[..., None] / scale[..., None, :])
    return _spectrum(*_descending(matrix), 1 + is_graded(matrix), mean, scale, nobs, status)


def of_data(X: Array, standardize: bool, dtype: np.dtype) -> Spectrum:
    n, p = X.shape[-2:]
    if p >= n:
        found = of_wide(fetch(X).astype(dtype, copy=False), None, standardize)
    else:
        _, mean, products = scatter(X, None, 1, True, dtype)
        found = of_covariance(products[..., 0, :, :] / (n - 1), mean[..., 0, :], n, standardize)
    if is_traced(X):
        return found
    # Squaring the data has cost the small values half of their digits, or all.
    blurred = (found.values[..., -1] < 3e7 * np.finfo(dtype).eps * found.values[..., 0]) & (found.status == Status.OK)
    fields = [np.array(field) for field in found]
    for at in map(tuple, np.argwhere(blurred)):
        rows = _centred_root(fetch(X[at]), found.mean[at], found.scale[at])
        _, lengths, rows = np.linalg.svd(rows, full_matrices=False)
        count = found.values.shape[-1]
        again = _spectrum(
            lengths[:count] ** 2 / (n - 1), rows[:count].T, 2, found.mean[at], found.scale[at], n, found.status[at]
        )
        for field, values in zip(fields, again, strict=True):
            field[at] = values
    return Spectrum(*fields)


def _centred_root(X: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """It has the centred rows' singular values and right vectors. A column of ones takes up the mean's rounding."""
    n, p = X.shape
    if p >= n:
        centred = X - mean
        return (centred - centred.mean(0)) / scale

    def factor(at: slice) -> np.ndarray:
        return qr_triangle(to_columns((X[at] - mean) / scale, True)[None])

    return sum_blocks(factor, spans(n, max(block_elements() // 8, 8 * p)), "factorising", stacked_triangle)[0, 1:, 1:]


def of_wide(X: Array, freq: Array, standardize: bool) -> Spectrum:
    """Through the rows' products with each other, which are the fewer. `freq (..., n)` repeats rows."""
    xp, n = namespace(X, freq), X.shape[-2]
    weight = xp.ones((1, n), X.dtype) if freq is None else freq[..., None, :].astype(X.dtype)
    nobs = weight.sum(-1)
    mean = weight @ X / nobs[..., None]
    centred = X - mean if freq is None else (X - mean) * xp.sqrt(weight).mT
    variance = xp.einsum("...np,...np->...p", centred, centred) / (nobs - 1)
    mean, scale, status = _scales(variance, mean[..., 0, :], standardize)
    centred = centred / scale[..., None, :] if standardize else centred
    if xp is not np or status.any():
        centred = xp.where((status > 0)[..., None, None], xp.eye(*X.shape[-2:], dtype=X.dtype), centred)
    # Where a few columns dwarf the others, the products would lose those others.
    if xp is not np or is_dwarfed(np.partition(variance / scale**2, -n)[..., -n], (variance / scale**2).max(-1)).any():
        lengths, vectors = singular(centred.mT)
        values = lengths[..., : n - 1] ** 2 / (nobs - 1)
        return _spectrum(values, vectors[..., : n - 1], 2, mean, scale, nobs[..., 0], status)
    squares, left = _descending(centred @ centred.mT)
    squares, left = squares[..., : n - 1], left[..., : n - 1]
    vectors = centred.mT @ (left / xp.sqrt(xp.where(squares > 0, squares, xp.inf))[..., None, :])
    return _spectrum(squares / (nobs - 1), vectors, 1, mean, scale, nobs[..., 0], status)


def _scales(variance: Array, mean: Array, standardize: bool) -> tuple[Array, Array, Array]:
    xp, constant = namespace(variance, mean), is_constant(variance, mean)
    invalid = ~xp.isfinite(variance + mean).all(-1) | (constant.any(-1) if standardize else constant.all(-1))
    scale = xp.sqrt(xp.where(invalid[..., None] | (not standardize), 1, variance))
    return xp.where(invalid[..., None], 0, mean), scale, xp.asarray(invalid * Status.INVALID.value, variance.dtype)


def _descending(matrix: Array) -> tuple[Array, Array]:
    if isinstance(matrix, np.ndarray) and matrix.ndim == 3:
        parts = run_blocks(lambda at: eigen(matrix[at]), spans(len(matrix), 20_000 // matrix[0].size), "decomposing")
        values, vectors = map(np.concatenate, zip(*parts, strict=True))
    else:
        values, vectors = eigen(matrix if isinstance(matrix, np.ndarray) else jnp.asarray(matrix))
    return values[..., ::-1], vectors[..., ::-1]


def _spectrum(
    values: Array, vectors: Array, power: Array, mean: Array, scale: Array, nobs: Array, status: Array
) -> Spectrum:
    """The values' errors are the working precision to this `power`, times the largest."""
    xp = namespace(values, nobs)
    rounding = xp.asarray(spectral_rounding(values) ** power, values.dtype) * values[..., 0]
    values = xp.where(values > rounding[..., None], values, 0)
    return Spectrum(
        values,
        orient(vectors).astype(values.dtype),
        rounding,
        mean,
        scale,
        (nobs + 0 * rounding).astype(values.dtype),
        status,
    )

"""The middle of a sandwich covariance, with the corrections of R's `vcovHC` and `vcovCL`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, every, is_traced, namespace
from jaxstat.engine.products import matvec, weighted_products

SANDWICHES = ("HC0", "HC1", "HC2", "HC3")
_CANCELLATION_ROUNDOFFS = 64
_CONVERGENCE_MARGIN = 16


class Scores(NamedTuple):
    """Each row's score, in the coordinates that the covariance's root whitens."""

    whitened: Array
    """`(..., r, n)`, for one occurrence of the row."""
    freq: Array
    """Zero in rows that are no observation."""
    leverage: Array = None
    residual: Array = None
    """The score in the linear predictor."""


class Tally(NamedTuple):
    """What a sandwich needs of some rows. Those of separate rows add up."""

    products: Array
    """Of the scores; with clusters, the scores' sums in each."""
    nobs: Array
    score: Array
    """The scores' total, which is zero at an exact maximum."""
    exact: Array = None
    """The rows of leverage 1, which are fitted whatever their variance, so that the data say nothing of it."""
    rows: Array = None
    repeats: Array = None
    """In each cluster: the rows in use, and the clusters that they stand for."""
    residuals: Array = None
    """In each cluster: the total of the residuals, and of their sizes."""
    unmoved: Array = None
    """How many rows have a residual of zero."""


class Meat(NamedTuple):
    """The middle of a sandwich, for each member."""

    matrix: Array
    undefined: Array
    noise: Array
    """Along each of the matrix's axes, the variance that rounding alone could give."""
    clusters: Array = None
    """How many have rows in use."""
    blind: Array = None
    """Projects on the directions in which one cluster or row can move the estimate and change no residual."""


def tally(kind: str, scores: Scores, cluster: Array, copies: Array, count: int | None = None) -> Tally:
    """`count` is the number of clusters, if these rows may lack the last."""
    whitened, freq, leverage, residual = scores
    xp, nobs, exact = namespace(whitened, freq), freq.sum(-1), None
    score = matvec(whitened, freq)
    unmoved = None
    if residual is not None and xp is np:
        size = abs(residual)
        unmoved = ((size <= _nearly_zero(size) * size.mean(-1, keepdims=True)) & (freq > 0)).sum(-1)
    if cluster is not None:
        copies, used = 1 if copies is None else xp.where(copies > 0, copies, 1), (freq > 0).astype(whitened.dtype)
        share, sizes = freq / xp.sqrt(copies), xp.stack([used, used * copies], -2)
        whitened = whitened if xp is np and every(share == 1) else whitened * share[..., None, :]
        sums, sizes = (cluster_sums(values, cluster, count) for values in (whitened, sizes))
        totals = None
        if unmoved is not None:
            totals = cluster_sums(np.stack([residual * freq, abs(residual) * freq], -2), cluster, count)
        return Tally(sums, nobs, score, None, sizes[..., 0, :], sizes[..., 1, :], totals, unmoved)
    if kind in ("HC2", "HC3"):
        is_exact = leverage > 1 - float(np.finfo(whitened.dtype).eps) ** 0.6
        exact = (is_exact & (freq > 0)).sum(-1)
        freq = freq / xp.where(is_exact, 1, 1 - leverage) ** (1 if kind == "HC2" else 2)
    return Tally(weighted_products(whitened, freq), nobs, score, exact, unmoved=unmoved)


def _nearly_zero(residuals: Array) -> float:
    """A share of a typical residual that is more than an iterated fit leaves of a zero."""
    return float(np.finfo(residuals.dtype).eps) ** 0.4


def meat(kind: str, total: Tally, rank: Array, is_stationary: bool = True) -> Meat:
    """The scores sum to zero if the fit `is_stationary`. The noise leaves out the rounding of the scores themselves."""
    matrix, nobs, score, exact, rows, repeats, *_ = total
    clusters = None
    xp, factor = namespace(matrix, nobs), 1
    if rows is not None:
        clusters = (repeats / xp.maximum(rows, 1)).sum(-1)
        undefined = clusters < 1.5
        matrix, factor = matrix @ matrix.mT, clusters / xp.where(undefined, 1, clusters - 1)
    else:
        undefined = (nobs <= rank) | (False if exact is None else exact > 0)
    if kind == "HC1":
        undefined = undefined | (nobs <= rank)
        factor = factor * (nobs - (rows is not None)) / xp.where(undefined, 1, nobs - rank)
    matrix = matrix * xp.asarray(factor, matrix.dtype)[..., None, None]
    # What is left of the total score shows how far short of the maximum the solver stopped.
    unconverged = _CONVERGENCE_MARGIN * xp.vecdot(score, score) if is_stationary else 0 * nobs
    cancellation = _CANCELLATION_ROUNDOFFS * float(np.finfo(matrix.dtype).eps) * xp.diagonal(matrix, 0, -2, -1)
    noise = cancellation + unconverged[..., None]
    return Meat(matrix, undefined, noise.astype(matrix.dtype), clusters)


def may_have_own_columns(total: Tally) -> bool:
    """Whether some cluster's or row's residuals cancel, as they do where the design has a column for it alone."""
    if total.unmoved is None or total.unmoved.any():
        return True
    if total.residuals is None:
        return False
    balance, sizes = np.moveaxis(total.residuals, -2, 0)
    typical = sizes + sizes.sum(-1, keepdims=True) / total.nobs[..., None]
    return bool(((abs(balance) <= _nearly_zero(sizes) * typical) & (total.rows > 0)).any())


def blind_directions(sums: Array) -> Array:
    """`Meat.blind`, from each cluster's sums of the whitened rows and, last, of ones, both times the rows' information.

    The design spans a cluster's indicator if the first sum is as long as the indicator itself.
    """
    xp, sums = namespace(sums), sums if namespace(sums) is np else jax.lax.stop_gradient(sums)
    directions, information = sums[..., :-1, :], sums[..., -1, :]
    shortfall = abs(information - (directions**2).sum(-2))
    is_spanned = shortfall < float(np.finfo(sums.dtype).eps) ** 0.4 * information
    return weighted_products(directions, xp.where(is_spanned, 1 / xp.where(is_spanned, information, 1), 0))


def with_null_space_blind(found: Meat, nobs: Array, rank: Array) -> Meat:
    """For a model with no design: given enough clusters, a direction with no variance is one cluster's alone."""
    xp = namespace(found.matrix)
    matrix = xp.nan_to_num(found.matrix if xp is np else jax.lax.stop_gradient(found.matrix))
    variances, directions = xp.linalg.eigh(matrix)
    units = nobs if found.clusters is None else found.clusters
    is_null = (variances < found.noise.max(-1, keepdims=True)) & (units > rank)[..., None]
    return found._replace(blind=(directions * is_null[..., None, :]) @ directions.mT)


def cluster_sums(values: Array, cluster: Array, count: int | None) -> Array:
    """From `(..., r, n)` to `(..., r, clusters)`. A row with no cluster has value zero."""
    if namespace(values, cluster) is jnp:
        count = cluster.shape[-1] if is_traced(cluster) else int(np.nanmax(cluster)) + 1
        add = jnp.vectorize(lambda a, codes: jax.ops.segment_sum(a.T, codes, count).T, signature="(r,n),(n)->(r,g)")
        return add(values, jnp.nan_to_num(cluster).astype(int))
    codes = np.fmax(cluster, 0).astype(np.intp)
    if values.ndim == 2 and cluster.ndim == 1 and len(cluster) > 1000:
        return np.array([np.bincount(codes, row, count or 0) for row in values], values.dtype)
    # Members that left a vmap may each have their own labels.
    codes = codes[..., None, :]
    count, series = count or codes.max() + 1, np.arange(values[..., 0].size).reshape(*values.shape[:-1], 1)
    sums = np.bincount((series * count + codes).ravel(), values.ravel(), series.size * count)
    return sums.reshape(*values.shape[:-1], count).astype(values.dtype, copy=False)

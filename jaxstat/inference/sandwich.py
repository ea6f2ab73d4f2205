"""The middle of a sandwich covariance, with the corrections of R's `vcovHC` and `vcovCL`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, is_traced, namespace

SANDWICHES = ("HC0", "HC1", "HC2", "HC3")


class Scores(NamedTuple):
    """Each row's score, in the coordinates that the covariance's root whitens."""

    whitened: Array
    """`(..., r, n)`, for one occurrence of the row."""
    freq: Array
    """Zero in rows that are no observation."""
    leverage: Array = None


def meat(kind: str, scores: Scores, rank: Array, cluster: Array, copies: Array) -> tuple[Array, Array]:
    """The `(..., r, r)` matrix, and the members for which it is undefined."""
    whitened, freq, leverage = scores
    xp = namespace(whitened, freq)
    nobs, factor = freq.sum(-1), 1
    if cluster is not None:
        copies = 1 if copies is None else xp.where(copies > 0, copies, 1)
        sums = _cluster_sums(whitened * (freq / xp.sqrt(copies))[..., None, :], cluster)
        used = (freq > 0).astype(whitened.dtype)
        rows, repeats = (_cluster_sums(values[..., None, :], cluster)[..., 0, :] for values in (used, used * copies))
        clusters = (repeats / xp.maximum(rows, 1)).sum(-1)
        undefined = clusters < 1.5
        matrix, factor = sums @ sums.mT, clusters / xp.where(undefined, 1, clusters - 1)
    else:
        undefined = nobs <= rank
        if kind in ("HC2", "HC3"):
            # A row of leverage 1 is fitted exactly whatever its variance, so the data say nothing of that.
            exact = leverage > 1 - float(np.finfo(whitened.dtype).eps) ** 0.6
            undefined = undefined | (exact & (freq > 0)).any(-1)
            freq = freq / xp.where(exact, 1, 1 - leverage) ** (1 if kind == "HC2" else 2)
        matrix = (whitened * freq[..., None, :]) @ whitened.mT
    if kind == "HC1":
        undefined = undefined | (nobs <= rank)
        factor = factor * (nobs - (cluster is not None)) / xp.where(undefined, 1, nobs - rank)
    return matrix * xp.asarray(factor, matrix.dtype)[..., None, None], undefined


def _cluster_sums(values: Array, cluster: Array) -> Array:
    """From `(..., r, n)` to `(..., r, clusters)`. A row with no cluster has value zero."""
    if namespace(values, cluster) is jnp:
        count = cluster.shape[-1] if is_traced(cluster) else int(np.nanmax(cluster)) + 1
        add = jnp.vectorize(lambda a, codes: jax.ops.segment_sum(a.T, codes, count).T, signature="(r,n),(n)->(r,g)")
        return add(values, jnp.nan_to_num(cluster).astype(int))
    # Members that left a vmap may each have their own labels.
    codes = np.nan_to_num(cluster).astype(np.intp)[..., None, :]
    count, series = codes.max() + 1, np.arange(values[..., 0].size).reshape(*values.shape[:-1], 1)
    sums = np.bincount((series * count + codes).ravel(), values.ravel(), series.size * count)
    return sums.reshape(*values.shape[:-1], count).astype(values.dtype, copy=False)

"""Means, and sums of squares and products about them. Rows are centred first, so a large mean costs no digits."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, allowing, call_jitted, every, fetch, is_traced, join, namespace
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.designs import NEAR_ORIGIN
from jaxstat.engine.devices import fair_block, is_one_cpu, kernel_elements, run_members
from jaxstat.engine.memory import block_elements, core_count, floor_power
from jaxstat.engine.narrow import less_typical_row
from jaxstat.engine.products import is_long, long_product, symmetric_product

_COMPILE_FROM = 1 << 20


class Scatter(NamedTuple):
    """Each field has an axis of classes after any of members."""

    count: Array
    mean: Array
    products: Array
    """With one class alone if they are pooled."""


def scatter(X: Array, codes: Array, classes: int, pooled: bool, dtype: np.dtype) -> Scatter:
    """`codes` gives each row's class, or -1 to leave it out; None puts all rows in one."""
    n, p = X.shape[-2:]
    lead = np.broadcast_shapes(X.shape[:-2], () if codes is None else codes.shape[:-1])
    static, resident = (classes, pooled, dtype), isinstance(X, jax.Array)
    if is_traced(X, codes):
        return _scatter_kernel(static, (X, codes))
    if not (lead or resident):
        return _of_one(X, codes, classes, pooled, dtype)
    if not lead:
        with allowing(dtype):
            return fetch(call_jitted(_scatter_kernel, static, (X, codes)))
    compiled = resident or (not is_one_cpu() and X.size >= _COMPILE_FROM)
    block = fair_block(
        floor_power(3 * (kernel_elements() if compiled else block_elements()) // (n * (p + classes))), lead[0]
    )

    def load(at: slice) -> tuple[Array, Array]:
        index = np.resize(np.arange(at.start, at.stop), block) if compiled else at
        return X[index] if X.ndim > 2 else X, codes[index] if codes is not None and codes.ndim > 1 else codes

    return join(run_members(_scatter_kernel, static, (), load, None, spans(lead[0], block), dtype, "summing", compiled))


def _scatter_kernel(static: tuple[int, bool, np.dtype], own: tuple[Array, Array]) -> Scatter:
    (classes, pooled, dtype), (X, codes) = static, own
    xp = namespace(X, codes)
    X, origin = less_typical_row(X) if dtype == np.float32 else (X, None)
    X = xp.asarray(X, dtype)
    if codes is None:
        member = xp.ones((1, X.shape[-2]), dtype)
    else:
        member = (codes[..., None, :] == np.arange(classes)[:, None]).astype(dtype)
        X = X if xp is np and codes.min() >= 0 else xp.where(codes[..., None] >= 0, X, 0)
    count = member.sum(-1)
    share = member / xp.maximum(count, 1)[..., None]
    mean = (share[0] @ X)[..., None, :] if codes is None and not is_long(share) else long_product(share, X.mT)
    centred = X - (mean if codes is None else member.mT @ mean)
    if pooled or codes is None:
        products = symmetric_product(centred.mT, centred.mT)[..., None, :, :]
    else:
        products = xp.stack(
            [symmetric_product(centred.mT * member[..., k, None, :], centred.mT) for k in range(classes)], axis=-3
        )
    mean = mean if origin is None else (mean + origin[..., None, :]).astype(dtype)
    return Scatter(xp.broadcast_to(count, mean.shape[:-1]), mean, products)


def _of_one(X: np.ndarray, codes: Array, classes: int, pooled: bool, dtype: np.dtype) -> Scatter:
    """A class at a time, in blocks that stay in the cache."""
    n, p = X.shape
    length = max(2 * block_elements() // p, 4 * p, 256)
    order, bounds = None, np.array([0, n])
    if codes is not None:
        order = np.argsort(codes.astype(np.min_scalar_type(-classes)), kind="stable")
        bounds = np.bincount(codes + 1, minlength=classes + 1).cumsum()
    blocks = [
        (k, a, min(a + length, bounds[k + 1])) for k in range(classes) for a in range(bounds[k], bounds[k + 1], length)
    ]
    ones, count = np.ones(min(length, n), dtype), np.diff(bounds).astype(dtype)

    def read(start: Any, stop: Any, step: int = 1) -> np.ndarray:
        if order is None:
            return X[start:stop:step]
        return X.take(order[start:stop:step], 0) if X.flags.c_contiguous else X[order[start:stop:step]]

    # Rows are taken about the mean of a few of their class, which is near enough to lose no digits.
    mean = np.zeros((classes, p), dtype)
    for k in np.flatnonzero(count).tolist():
        few = read(bounds[k], bounds[k + 1], int(count[k]) // 256 + 1)
        mean[k] = few.mean(0, dtype)
    # Rows that are near the origin as they are need no copy.
    in_place = order is None and X.dtype == dtype == np.float64 and n > 1024 and X.flags.c_contiguous
    in_place = in_place and every(abs(mean) <= NEAR_ORIGIN * np.median(abs(few - mean), 0) / 0.67)
    mean *= not in_place

    def of_run(run: slice) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        sums = np.zeros_like(mean)
        totals: dict[int, np.ndarray] = {}
        for k, start, stop in blocks[run]:
            centred = X[start:stop] if in_place else np.subtract(read(start, stop), mean[k], dtype=dtype)
            sums[k] += ones[: len(centred)].dot(centred)
            totals[k * (not pooled)] = totals.get(k * (not pooled), 0) + centred.T.dot(centred)
        return sums, totals

    runs = spans(len(blocks), max(-(-len(blocks) // (4 * core_count())), 2 * block_elements() // (n * p) * classes))
    parts = run_blocks(of_run, runs, "summing")
    moves = sum(sums for sums, _ in parts) / np.maximum(count, 1)[:, None]
    weighted = moves * count[:, None]
    products = -(weighted.T @ moves)[None] if pooled else -weighted[..., None] * moves[:, None]
    for _, totals in parts:
        for k, total in totals.items():
            products[k] += total
    return Scatter(count, mean + moves, products)


def is_constant(variance: Array, mean: Array) -> Array:
    """Whether a column varies by no more than the rounding of its mean."""
    spacings = 256 if variance.dtype == np.float64 else 1
    return variance <= (spacings * float(np.finfo(variance.dtype).eps) * mean) ** 2

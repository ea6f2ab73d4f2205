"""Each row's score at a regression's estimate: the stuff of sandwich covariances and of influence."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, as_host, call_jitted, every, join, namespace
from jaxstat.engine.blocks import run_blocks
from jaxstat.engine.designs import to_columns
from jaxstat.engine.implicit import solution_tangent
from jaxstat.engine.predictor import whitened
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, joint_root, recentre
from jaxstat.engine.products import column_squares
from jaxstat.engine.withhold import withhold
from jaxstat.inference.sandwich import Scores, blind_directions, cluster_sums
from jaxstat.results.base import TRACED
from jaxstat.results.passes import FitPasses


def row_scores(fit: FitPasses, data: Problem, root: Array, with_leverage: bool = False) -> tuple[Scores, Array]:
    """Scores times `root`, for every complete one of some rows whatever its frequency; and which rows those are.

    With no root they are those of the centred coefficients.
    """
    settings, solution = fit._static.settings, fit._solution
    at = fit._at_estimate(data if data.freq is None else data._replace(freq=None))
    xp, p = namespace(at.eta), solution.coef.shape[-1]
    complete = at.used if data.freq is None else at.used & ~xp.isnan(data.freq)
    finite = complete & xp.isfinite(at.eta)
    eta = xp.where(finite, at.eta, at.family.harmless_eta)
    if settings.family.is_least_squares:
        slopes, bend = [at.rows.y - eta], 1
    else:
        terms = at.family.terms(eta, at.rows.y, False)
        slopes, bend = terms.slopes, terms.bends[0][0]
        bend = at.family.expected_curvature(eta) if settings.expected and with_leverage else bend
        # A row of frequency zero may lie outside the likelihood's domain.
        finite = finite & xp.isfinite(sum(slopes) + bend)
        slopes, bend = [xp.where(finite, slope, 0) for slope in slopes], xp.where(finite, bend, 0)
    weight = xp.where(finite, at.rows.weight, 0)
    if root is None:
        white = to_columns(at.data.X, settings.intercept) - solution.shift[..., None]
    else:
        white = whitened(at.data.X, root[..., :p, :], solution.shift, settings.intercept)
    leverage = weight * bend * column_squares(white[..., :p, :]) if with_leverage else None
    scores = white * (weight * slopes[0])[..., None, :]
    for row, slope in enumerate(slopes[1:] if root is not None and root.shape[-2] > p else (), p):
        scores = scores + root[..., row, :, None] * (weight * slope)[..., None, :]
    freq = (complete if data.freq is None else xp.where(complete, data.freq, 0)).astype(settings.dtype)
    return Scores(scores, freq, leverage, weight * slopes[0]), complete


def cluster_count(fit: FitPasses) -> int | None:
    """One more than the largest code, if there are clusters and it is known."""
    cluster = fit._data.cluster
    return None if cluster is None or fit._place == TRACED else int(np.nanmax(cluster)) + 1


def blind_spots(fit: FitPasses, root: Array) -> Array:
    """`Meat.blind`, in the coordinates that `root` whitens."""
    settings, solution, count = fit._static.settings, fit._solution, cluster_count(fit)
    p = solution.coef.shape[-1]

    def of_rows(data: Problem, _: slice) -> tuple[Array, Array]:
        at = fit._at_estimate(data)
        xp, finite = namespace(at.eta), at.used & namespace(at.eta).isfinite(at.eta)
        eta, information = xp.where(finite, at.eta, at.family.harmless_eta), xp.where(finite, at.rows.weight, 0)
        if not settings.family.is_least_squares:
            bend = at.family.expected_curvature(eta) if settings.expected else at.family.derivatives(eta, at.rows.y)[1]
            information = xp.where(finite, information * bend, 0)
        # Any further columns of the root are the extras', which such a move leaves alone.
        white = whitened(
            at.data.X, root[..., :p, :] * (np.arange(root.shape[-1]) < p), solution.shift, settings.intercept
        )
        terms = xp.concatenate([white * information[..., None, :], information[..., None, :]], -2)
        # A row is like a cluster of its own, unless it is repeated.
        of_single_rows = blind_directions(terms if data.freq is None else terms * (data.freq <= 1)[..., None, :])
        return of_single_rows, None if data.cluster is None else cluster_sums(terms, data.cluster, count)

    of_single_rows, by_cluster = fit._sum_over_rows(of_rows, 2 * (count or 0))
    return of_single_rows if by_cluster is None else of_single_rows + blind_directions(by_cluster)


def row_influence(fit: FitPasses) -> Array:
    """The derivative of the raw coefficients in each row's frequency, `(..., n, p)`."""
    settings, solution, data = fit._static.settings, fit._solution, fit._data
    root, p, xp = joint_root(solution), solution.coef.shape[-1], namespace(solution.coef, *data)
    back = -solution.shift[..., None, :]
    lost = (~fit.estimated | (solution.root == 0).all((-2, -1))[..., None])[..., None]
    # Nearly collinear columns would cost a product with the inverse information twice the digits of two with its root.
    steps = [root, recentre(root[..., :p, :].mT, back)]
    steps = [root @ steps[1]] if xp is np and root.ndim == 2 and is_well_conditioned(root) else steps

    def of_rows(at: slice) -> Array:
        scores, complete = row_scores(fit, data.rows(at), steps[0])
        values = steps[1].mT @ scores.whitened if steps[1:] else scores.whitened
        if settings.firth:
            with as_host(settings.dtype) if xp is np else nullcontext():
                values = recentre(xp.asarray(call_jitted(_by_implicit_rule, settings, data, solution)), back).mT
        if xp is np and every(complete) and not lost.any():
            return values
        return withhold(values, ~complete[..., None, :] | lost)

    return join(run_blocks(of_rows, [slice(None)] if settings.firth else fit._row_blocks(), "evaluating"), -1).mT


def is_well_conditioned(root: np.ndarray) -> bool:
    """Of a triangular root: no coefficient's variance is much more than it would be if the later ones were known."""
    return every(np.vecdot(root, root) <= 1e3 * root.diagonal(0, -2, -1) ** 2)


def _by_implicit_rule(settings: Settings, data: Problem, solution: Solution) -> Array:
    """Firth's penalty depends on the frequencies too, so a row's score is not the whole of its effect."""
    if solution.coef.ndim > 1:
        axes = Problem(*(0 if own and len(field) > 1 else None for field, own in zip(data, data.batched, strict=True)))
        data = Problem(*(a[0] if own and len(a) == 1 else a for a, own in zip(data, data.batched, strict=True)))
        return jax.vmap(partial(_by_implicit_rule, settings), (axes, 0))(data, solution)
    data = data._replace(freq=jnp.ones(len(data.y)) if data.freq is None else data.freq).astype(settings.dtype)
    solution, still = (
        solution._replace(gaps=solution.gaps or Gaps.none(solution.coef)),
        jax.tree.map(jnp.zeros_like, data),
    )
    return jax.jacrev(lambda freq: solution_tangent(settings, data, still._replace(freq=freq), solution).coef)(
        still.freq
    ).T

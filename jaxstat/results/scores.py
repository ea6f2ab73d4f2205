"""Each row's score at a regression's estimate: the stuff of sandwich covariances and of influence."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, as_host, namespace
from jaxstat.engine.implicit import solution_tangent
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.problem import Gaps, Problem, Settings, Solution, joint_root, recentre
from jaxstat.inference.sandwich import Scores
from jaxstat.results.rows import Block, at_estimate, finite_part


def row_scores(
    settings: Settings, data: Problem, solution: Solution, root: Array, expected: bool
) -> tuple[Scores, Array]:
    """Scores whitened by `root`, for every complete row whatever its frequency; and which rows those are."""
    xp = namespace(root, *data)
    data = jax.tree.map(xp.asarray, data).astype(settings.dtype)
    at = at_estimate(Block(data._replace(freq=None), solution, ()), settings)
    complete = at.used if data.freq is None else at.used & ~xp.isnan(data.freq)
    finite = complete & xp.isfinite(at.eta)
    eta, p = xp.where(finite, at.eta, at.family.harmless_eta), solution.coef.shape[-1]
    if settings.family.is_least_squares:
        slopes, bend = [at.rows.y - eta], 1
    else:
        terms = at.family.terms(eta, at.rows.y, False)
        slopes, bend = terms.slopes, at.family.expected_curvature(eta) if expected else terms.bends[0][0]
    # A row of frequency zero may lie outside the likelihood's domain.
    finite = finite & xp.isfinite(sum(slopes) + bend)
    weight = xp.where(finite, at.rows.weight, 0)
    slopes = [weight * xp.where(finite, slope, 0) for slope in slopes]

    white = (centred_rows(finite_part(data.X)[0], solution.shift, settings.intercept) @ root[..., :p, :]).mT
    whitened = white * slopes[0][..., None, :]
    for row, slope in enumerate(slopes[1:] if root.shape[-2] > p else (), p):
        whitened = whitened + root[..., row, :, None] * slope[..., None, :]
    leverage = weight * xp.where(finite, bend, 0) * (white[..., :p, :] ** 2).sum(-2)
    freq = xp.where(complete, 1 if data.freq is None else data.freq, 0).astype(settings.dtype)
    return Scores(whitened, freq, leverage), complete


def row_influence(settings: Settings, data: Problem, solution: Solution) -> tuple[Array, Array]:
    """The derivative of the raw coefficients in each row's frequency, `(..., n, p)`, and which rows have one."""
    root, p, xp = joint_root(solution), solution.coef.shape[-1], namespace(solution.coef)
    scores, complete = row_scores(settings, data, solution, root, False)
    centred = scores.whitened.mT @ root[..., :p, :].mT
    if settings.firth:
        with as_host(settings.dtype) if xp is np else nullcontext():
            centred = xp.asarray(_by_implicit_rule(settings, data, solution))
    return recentre(centred, -solution.shift[..., None, :]), complete


@partial(jax.jit, static_argnums=0)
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

"""A fitted model with one more column, for each of a block of columns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxstat.backend import Array
from jaxstat.engine.designs import Bordered, Shared, row_totals
from jaxstat.engine.likelihood import Likelihood, predictor, solve_with, weigh
from jaxstat.engine.narrow import is_resolved
from jaxstat.engine.newton import Curvature, Guess, newton
from jaxstat.engine.problem import Rows, Settings
from jaxstat.engine.products import vecmat
from jaxstat.engine.quick import column_scale, maximise, quick_policy
from jaxstat.engine.sources import InMemory, Tiled


class Base(NamedTuple):
    """The fitted model, in an orthonormal basis. Every array has a member axis of length 1."""

    design: Shared
    rows: Rows
    freq: Array
    coef: Array
    dropped: Array


def score_step(likelihood: Likelihood, slope: Array, bend: Array) -> tuple[Array, Curvature, Array]:
    """The Newton step from rows with these derivatives, its curvature, and the score statistic."""
    curvature = likelihood.curvature(lambda *_: bend)
    score = likelihood.source.total(lambda design, rows: design.score(weigh(rows, slope)))
    return solve_with(curvature.root, score), curvature, (vecmat(score, curvature.root) ** 2).sum(-1)


def fit_bordered(static: tuple[Settings, str, bool], columns: Array, base: Base) -> Array:
    """For a concave likelihood and `columns (n, B)`, which have missing values only if `static` says so.

    A row of the result has the coefficient, its error at unit dispersion, Pearson's statistic, the likelihood-ratio
    or score statistic, the number of observations, and 1 if these are certain.
    """
    settings, test, holed = static
    # Without the barrier, XLA would keep the columns as they came, and transpose what it makes of them several times.
    family, own = settings.family, lax.optimization_barrier(columns.T).astype(settings.dtype)
    present = (base.rows.weight > 0) & ~jnp.isnan(own) if holed else base.rows.weight > 0
    rows, used = base.rows._replace(weight=jnp.where(present, base.rows.weight, 0)), row_totals(1.0 * present)
    shift = settings.intercept * row_totals(jnp.where(present, own, 0)) / used
    own = jnp.where(present, own - shift[:, None], 0)
    scale = column_scale(jnp.vecdot(own, own) / used, shift).astype(settings.dtype)
    own = own.astype(settings.dtype) * (1 / scale)[:, None]

    policy, coef, ones = quick_policy(settings, True), base.coef, jnp.ones_like(base.coef)
    null, found = Likelihood(InMemory(base.design, rows, ones, base.dropped), family), jnp.ones(len(own), bool)
    if holed and test != "wald" and not family.is_least_squares:
        end = newton(null, coef + 0 * own[:, :1], policy._replace(final_curvature=False, extrapolate=True))
        coef, found = end.estimate, end.converged

    def widened(values: Array, last: float = 0) -> Array:
        return jnp.pad(values, [(0, 0), (0, 1)], constant_values=last)

    source = InMemory(Bordered(base.design, own), rows, widened(ones, 1), widened(base.dropped))
    likelihood, eta = Likelihood(source, family), predictor(base.design, rows, coef)
    slope, bend = null.split(coef)[1].derivatives(eta, rows.y)
    bend = null.split(coef)[1].expected_curvature(eta) if test == "score" else bend
    step, curvature, stat = score_step(likelihood, slope, bend)
    point, root, pearson = widened(coef) + step, curvature.root, 0 * stat
    if family.is_least_squares:
        before = row_totals(weigh(rows, slope**2))
        pearson = before - stat
        found = curvature.proper & (pearson > 1e-3 * before)
    elif test == "score":
        found = found & curvature.proper
    else:
        drift = jnp.sqrt((step * step).sum(-1))
        guess = Guess(curvature, drift, jnp.minimum(drift / 2, 0.2))
        fit = maximise(Tiled(*source), settings, policy, point, guess=guess)
        point, pearson, found = fit.coef, fit.pearson, found & fit.certified
        if settings.dtype == jnp.float32:
            found = found & is_resolved(
                fit, widened(0 * point[:, :-1]) + (shift / scale)[:, None] * widened(0 * coef, 1), used, settings
            )
        root = fit.root if fit.expected_root is None else fit.expected_root
        if test == "lrt":
            loss = null.split(coef)[1].loss
            stat = row_totals(weigh(rows, loss(eta, rows.y) - loss(predictor(source.design, rows, point), rows.y)))
    error, nobs = jnp.sqrt((root[:, -1] ** 2).sum(-1)), row_totals(jnp.where(present, base.freq, 0))
    fields = (point[:, -1] / scale, error / scale, pearson, stat, nobs, found & jnp.isfinite(stat + scale))
    return jnp.stack([jnp.broadcast_to(field, scale.shape).astype(settings.dtype) for field in fields], -1)

"""GLMs on subsets of one design's columns. Every subset has the same shape, so one compilation serves a search."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.designs import Masked, Shared, Stacked, row_totals
from jaxstat.engine.likelihood import Likelihood, predictor, weigh
from jaxstat.engine.newton import Guess
from jaxstat.engine.problem import Rows, Settings
from jaxstat.engine.quick import maximise, quick_policy
from jaxstat.engine.sources import InMemory
from jaxstat.engine.starts import working_terms


class Common(NamedTuple):
    design: Shared
    rows: Rows
    reach: Array
    """The longest row of the design."""


def fit_masked(static: tuple[Settings, bool], own: tuple[Array, ...], common: Common) -> Array:
    """`own` is `order`, `mask`, `parent` and `freq`.

    Each member starts from the predictor of its `parent`'s coefficients, or of the only one.
    `mask` is over all the columns, or over those that `order` lists for each member. `static` says whether the response
    is binary. A row of the result has the coefficients, their rough variances, the loss, Pearson's statistic, and 1 if
    the maximum is certain.
    """
    (settings, binary), (order, mask, parent, freq) = static, own
    xp, family, (count, p) = namespace(mask), settings.family, mask.shape
    mask, rows = mask.astype(settings.dtype), common.rows
    weight = rows.weight if freq is None else rows.weight * freq.astype(settings.dtype)
    rows = rows._replace(weight=weight if family.is_concave else xp.broadcast_to(weight, (count, weight.shape[-1])))
    design = Masked(common.design if order is None else Stacked(common.design.columns[order]), mask)
    source = InMemory(design, rows, xp.ones((1, p), settings.dtype), 1 - mask)
    policy, start, guess = quick_policy(settings, True), None, None
    # Elsewhere a start from the parent could lead to another maximum than a single fit finds.
    if family.is_concave:
        eta = predictor(common.design, rows, parent)
        slope, bend = rows.family(family.first).derivatives(eta, rows.y)
        start, curvature = Likelihood(source, family.first).regress(
            lambda _, rows: working_terms(rows, eta, slope, bend)
        )
        moved = xp.abs(predictor(design, rows, start) - eta).max(-1)
        guess = Guess(curvature, moved / common.reach, xp.minimum(moved / 2, 0.2))
        if not (family.extra or family.has_dispersion):
            # The likelihood's error is the square of the coefficients', and no covariance is wanted.
            limit = xp.minimum(1, 6 / common.reach)
            policy = policy._replace(tol=10 * policy.tol, final_curvature=False, extrapolate=True, max_drift=limit)
    fit = maximise(source, settings, policy, start, guess=guess)
    coef, bound = Likelihood(source, family).split(fit.coef)
    eta = predictor(design, rows, coef)
    # The kernel of a binary row's likelihood is its deviance, and is cheaper.
    terms = -2 * bound.terms(eta, rows.y, True, False).value if binary else bound.loss(eta, rows.y)
    loss = row_totals(weigh(rows, terms))
    summaries = xp.stack([loss, fit.pearson, (fit.certified & xp.isfinite(loss)).astype(loss.dtype)], -1)
    return xp.concatenate([coef, (fit.root[:, :p] ** 2).sum(-1), summaries], -1)


def longest_row(columns: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("pn,pn->n", columns, columns).max(keepdims=True))

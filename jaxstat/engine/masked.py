"""GLMs on subsets of one design's columns. Every subset has the same shape, so one compilation serves a search."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.designs import Masked, Shared
from jaxstat.engine.likelihood import Likelihood, predictor
from jaxstat.engine.newton import Guess
from jaxstat.engine.problem import Rows, Settings
from jaxstat.engine.quick import maximise, quick_policy
from jaxstat.engine.sources import InMemory
from jaxstat.engine.starts import total_value, working_terms


class Common(NamedTuple):
    design: Shared
    rows: Rows
    reach: Array
    """The longest row of the design."""


def fit_masked(settings: Settings, common: Common, mask: Array, parent: Array, freq: Array) -> Array:
    """Each member starts from the predictor of its `parent`'s coefficients, or of the only one.

    A row of the result has the coefficients, their rough variances, the log-likelihood's kernel, Pearson's statistic,
    and 1 if the maximum is certain.
    """
    xp, family, (count, p) = namespace(mask), settings.family, mask.shape
    mask, rows = mask.astype(settings.dtype), common.rows
    weight = rows.weight if freq is None else rows.weight * freq.astype(settings.dtype)
    rows = rows._replace(weight=weight if family.is_concave else xp.broadcast_to(weight, (count, weight.shape[-1])))
    source = InMemory(Masked(common.design, mask), rows, xp.ones((1, p), settings.dtype), 1 - mask)
    policy, start, guess = quick_policy(settings, True), None, None
    # Elsewhere a start from the parent could lead to another maximum than a single fit finds.
    if family.is_concave:
        eta = predictor(common.design, rows, parent)
        slope, bend = rows.family(family.first).derivatives(eta, rows.y)
        start, curvature = Likelihood(source, family.first).regress(
            lambda _, rows: working_terms(rows, eta, slope, bend)
        )
        moved = xp.abs(common.design.predict(start - parent)).max(-1)
        guess = Guess(curvature, moved / common.reach, xp.minimum(moved / 2, 0.2))
        if not family.extra:
            # The likelihood's error is the square of the coefficients', and no covariance is wanted.
            limit = xp.minimum(1, 6 / common.reach)
            policy = policy._replace(tol=10 * policy.tol, final_curvature=False, extrapolate=True, max_drift=limit)
    fit = maximise(source, settings, policy, start, guess=guess)
    value = total_value(Likelihood(source, family), fit.coef)
    summaries = xp.stack([value, fit.pearson, (fit.certified & xp.isfinite(value)).astype(value.dtype)], -1)
    return xp.concatenate([fit.coef[:, :p], (fit.root[:, :p] ** 2).sum(-1), summaries], -1)


def longest_row(columns: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("pn,pn->n", columns, columns).max(keepdims=True))

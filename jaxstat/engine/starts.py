"""Default starting points."""

import numpy as np

from jaxstat.backend import Array, namespace, special
from jaxstat.engine.designs import Design, row_totals
from jaxstat.engine.likelihood import Likelihood, predictor, weigh
from jaxstat.engine.problem import Rows
from jaxstat.families import CustomFamily, GLMFamily

_TRIAL_ROWS = 64


def default_start(likelihood: Likelihood, intercept: bool) -> Array:
    family = likelihood.family
    if isinstance(family, CustomFamily):
        return _by_trial(likelihood, intercept)
    assert isinstance(family, GLMFamily)
    family, average = likelihood.source.rows.family(family), likelihood.average()

    def working(_: Design, rows: Rows) -> tuple[Array, Array]:
        # One scoring step from a guess at each row's mean.
        mean = family.initial_mean(rows.y, average)
        eta = family.link.predictor(mean)
        return working_terms(
            rows, eta, family.terms(eta, rows.y, False).slopes[0], family.terms(eta, mean, False).bends[0][0]
        )

    start = likelihood.regress(working)[0]
    if not (family.needs_value and intercept and likelihood.source.rows.offset is None):
        return start
    # That step may leave the link's domain or cross a pole. From the constant model no fit can end up below it.
    level = family.link.predictor(family.initial_mean(average, average))
    return best_of(likelihood, start, namespace(start).where(np.arange(start.shape[-1]) == 0, level, 0))


def best_of(likelihood: Likelihood, *points: Array) -> Array:
    """For each member, the first of the points with the highest likelihood."""
    xp = namespace(*points)
    values = xp.stack([total_value(likelihood, point) for point in points])
    best = xp.argmax(xp.where(xp.isnan(values), -xp.inf, values), axis=0)
    return xp.take_along_axis(xp.stack(points), best[None, :, None], 0)[0]


def levelled(likelihood: Likelihood, point: Array) -> tuple[Array, Array]:
    """`point` with its intercept moved until no predictor is far above the average, and until none is far below.

    Offsets can put rows deep in an exponential tail, which Newton's method climbs out of by one unit a step.
    """
    xp, (coef, _) = namespace(point), likelihood.split(point)

    def excess(design: Design, rows: Rows) -> tuple[Array, Array]:
        eta, used = predictor(design, rows, coef), rows.weight > 0
        eta = xp.where(used, eta - (row_totals(weigh(rows, eta)) / row_totals(rows.weight))[:, None], 0)
        return eta.max(-1, keepdims=True), eta.min(-1, keepdims=True)

    first = np.arange(point.shape[-1]) == 0
    highest, lowest = likelihood.source.total(excess)
    return point - xp.where(first, highest, 0), point - xp.where(first, lowest, 0)


def working_terms(rows: Rows, eta: Array, slope: Array, bend: Array) -> tuple[Array, Array]:
    """For `regress`: the Newton step from predictors `eta`, which the design need not be able to reproduce."""
    return bend, bend * (eta if rows.offset is None else eta - rows.offset) + slope


def with_extras(likelihood: Likelihood, coef: Array) -> Array:
    """A point from coefficients and the family's own start values."""
    family, xp = likelihood.family, namespace(coef)
    if not (isinstance(family, CustomFamily) and family.extra):
        return coef
    return xp.concatenate(
        [coef, xp.broadcast_to(xp.asarray(family.starts, coef.dtype), (len(coef), len(family.starts)))], -1
    )


def _by_trial(likelihood: Likelihood, intercept: bool) -> Array:
    """A user's link is unknown, so the usual ones are tried on the average response, on a few of the rows."""
    source = likelihood.source
    average, count = likelihood.average(), len(source.rows.weight)
    xp = namespace(average)
    zero = xp.zeros((count, source.scale.shape[-1]), average.dtype)
    family = likelihood.split(with_extras(likelihood, zero))[1]
    usual = (0 * average, xp.log(average), xp.log(average / (1 - average)), special(xp).ndtri(average), average)
    levels = xp.stack([*usual, 1 / average, xp.sqrt(average)])
    few = source.rows.changed(lambda field: field[:, :: max(field.shape[-1] // _TRIAL_ROWS, 1)])
    values = source.pool(row_totals(weigh(few, family.terms(levels + 0 * few.weight, few.y, True, False).value)))
    best = xp.argmax(xp.where(xp.isfinite(values + levels[..., 0]), values, -xp.inf), axis=0)
    level = xp.take_along_axis(levels, best[None, :, None], 0)[0]
    if intercept and source.rows.offset is None and not likelihood.careful:
        return with_extras(likelihood, xp.where(xp.arange(zero.shape[-1]) == 0, level, zero))

    def fit_to(target: Array) -> Array:
        return with_extras(likelihood, likelihood.regress(lambda _, rows: working_terms(rows, target(rows), 0, 1))[0])

    start = fit_to(lambda rows: level + 0 * rows.y)
    if not likelihood.careful:
        return start
    # Where the predictor is a location, least squares is close.
    linear = fit_to(lambda rows: rows.y)
    return best_of(likelihood, start, linear)


def total_value(likelihood: Likelihood, point: Array) -> Array:
    """The log-likelihood without any penalty."""
    coef, family = likelihood.split(point)
    return likelihood.source.total(
        lambda design, rows: row_totals(
            weigh(rows, family.terms(predictor(design, rows, coef), rows.y, True, False).value)
        )
    )

"""The negative binomial's theta: estimated from the Poisson fit, or found to be infinite."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, choose, namespace
from jaxstat.engine.designs import Design, row_totals
from jaxstat.engine.likelihood import Likelihood, predictor, weigh
from jaxstat.engine.newton import Evaluation, Policy, newton
from jaxstat.engine.problem import Rows
from jaxstat.engine.starts import total_value
from jaxstat.families.family import POISSON_LOG_THETA


class Peak(NamedTuple):
    """Where a search ended."""

    point: Array
    root: Array
    n_iter: Array
    converged: Array


class _ShortOfLimit(NamedTuple):
    """The likelihood, with the search ended where theta's logarithm passes a ceiling. Beyond it steps are rounding."""

    likelihood: Likelihood
    ceiling: Array

    @property
    def has_value(self) -> bool:
        return self.likelihood.has_value

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        return self.likelihood.evaluate(point, with_curvature)

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        size, fraction = self.likelihood.measure(point, step, slope, reference)
        return namespace(size).where(point[:, -1] > self.ceiling, 0, size), fraction


def add_theta(likelihood: Likelihood, poisson: Peak, policy: Policy) -> tuple[Peak, Array]:
    """The joint maximum, and whether it is the Poisson limit. There theta's column of the root is zero."""
    xp, coef = namespace(poisson.point), poisson.point

    def moments(design: Design, rows: Rows) -> tuple[Array, ...]:
        mean = likelihood.family.first.mean_value(predictor(design, rows, coef))
        excess = (rows.y - mean) ** 2 - rows.y
        return tuple(row_totals(weigh(rows, term)) for term in (excess, mean * mean, excess / mean, mean, 1))

    excess, squares, relative, means, count = likelihood.source.total(moments)
    # The score for 1 / theta at zero is half the excess. Less than this would change no variance in its first 7 digits.
    least = float(np.finfo(coef.dtype).eps) ** 0.42 * means
    rising = excess > least
    # Large counts rule that score, and can hide a higher maximum that overdispersed small ones make.
    hidden = relative > xp.sqrt(2 * count)
    spread = xp.maximum(xp.where(rising, excess / squares, 0), xp.where(hidden, relative / means, 0))
    search = poisson.converged & (rising | (hidden & likelihood.careful))

    def with_theta(log_theta: Array) -> Array:
        return xp.concatenate([coef, (log_theta + 0 * excess)[:, None]], axis=-1)

    start = with_theta(-xp.log(xp.where(search, spread, 1)))
    # Where the likelihood falls away from the Poisson limit, a search that nears the limit can only run off to it.
    nearly_poisson = xp.where(rising, xp.inf, xp.log(squares / least))
    end = newton(
        _ShortOfLimit(likelihood, nearly_poisson), start, policy._replace(max_iter=xp.where(search, policy.max_iter, 0))
    )
    limit = Peak(with_theta(POISSON_LOG_THETA), xp.pad(poisson.root, [(0, 0), (0, 1), (0, 1)]), *poisson[2:])
    at_limit = ~rising & ~hidden
    if likelihood.careful:
        # A search that ran off toward the limit can be above it by rounding.
        apart = end.converged & (xp.maximum(end.point, end.estimate)[:, -1] < nearly_poisson)
        at_limit = ~rising & ~(apart & (total_value(likelihood, end.estimate) > total_value(likelihood, limit.point)))
    interior = Peak(end.estimate, end.curvature.root, poisson.n_iter + end.n_iter, end.converged)
    return choose(at_limit | ~poisson.converged, limit, interior), at_limit

"""Firth's bias reduction: the log-likelihood plus half the log-determinant of the information."""

from typing import Any, NamedTuple

from jaxstat.backend import Array, branch, choose, for_loop, namespace
from jaxstat.engine.curvature import plain_curvature
from jaxstat.engine.designs import Stacked
from jaxstat.engine.likelihood import Likelihood, predictor, weigh
from jaxstat.engine.newton import Curvature, Evaluation, Policy, newton
from jaxstat.engine.overdispersion import Peak
from jaxstat.engine.problem import Rows
from jaxstat.engine.products import column_squares


class Penalised(NamedTuple):
    likelihood: Likelihood

    @property
    def has_value(self) -> bool:
        return self.likelihood.has_value

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        size, fraction = self.likelihood.measure(point, step, slope, reference)
        # Without the full Hessian, a rare level's coefficient settles later than the predictor as a whole.
        return size if self.likelihood.careful else namespace(size).maximum(size, slope**0.5 / 100), fraction

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        (source, family, careful, _), xp = self.likelihood, namespace(point)
        plain = self.likelihood.evaluate(point, True)
        assert plain.curvature is not None
        root, one = plain.curvature.root, xp.ones_like(point)

        def factor(information: Array) -> Curvature:
            return plain_curvature(information, one, source.dropped, 0.6)

        def sums(design: Any, rows: Rows) -> tuple[Array, Any]:
            terms = family.derivatives(predictor(design, rows, point), rows.y, 3 + careful)
            bend, third, *fourth = (weigh(rows, term) for term in terms[1:])
            white = Stacked(design.whitened(root))
            variance = column_squares(white.columns).astype(point.dtype)
            gradient = design.score(third * variance) / 2
            if not with_curvature:
                return gradient, None
            # Spreading each row's leverage over its own weight gives a Hessian that is always positive definite.
            weight = bend * (1 + bend / xp.where(bend > 0, rows.weight, 1) * variance)
            spread = white.information(weight.astype(white.columns.dtype)).astype(point.dtype)
            if not careful:
                return gradient, spread
            inner = factor(spread)

            def exact() -> Curvature:
                found = factor(white.information(bend - fourth[0] * variance / 2) + _skewness(white, third))
                return choose(found.proper, found, inner._replace(proper=found.proper))

            # The penalty's full Hessian costs up to `p` times as much, and matters only where leverages are large.
            large = 0.02 if point.shape[-1] <= 16 else 0.4
            return gradient, branch((bend * variance > large).any(), exact, lambda: inner)

        gradient, inner = source.total(sums)
        value, gradient = None, xp.where(plain.curvature.proper[:, None] | careful, plain.gradient + gradient, xp.nan)
        if careful:
            penalty = -(xp.log(xp.abs(xp.diagonal(root, axis1=-2, axis2=-1))) * (1 - source.dropped)).sum(-1)
            value = xp.where(plain.curvature.proper, plain.value + penalty, -xp.inf)
        if not with_curvature:
            return Evaluation(value, gradient, plain.reference, None)
        inner = inner if careful else factor(inner)
        return Evaluation(value, gradient, plain.reference, Curvature(root @ inner.root, inner.proper))


def _skewness(white: Stacked, third: Array) -> Array:
    """The part of minus the penalty's Hessian that couples the rows."""
    p, n = white.columns.shape[-2:]
    if n <= min(p * p, 4096):
        skewed, overlap = white.columns * third[:, None], white.columns.mT @ white.columns
        return skewed @ overlap**2 @ skewed.mT / 2

    def add(j: Array, total: Array) -> Array:
        skew = white.information(third * white.columns[:, j])
        return total + skew @ skew / 2

    return for_loop(p, add, namespace(third).zeros((len(white.columns), p, p), third.dtype))


def maximise_penalised(likelihood: Likelihood, start: Array, policy: Policy) -> Peak:
    """Its root is that of the likelihood's own information."""
    end = newton(Penalised(likelihood), start, policy)
    curvature = likelihood.evaluate(end.estimate, True).curvature
    assert curvature is not None
    return Peak(end.estimate, curvature.root, end.n_iter, end.converged & curvature.proper)

"""Firth's bias reduction: the log-likelihood plus half the log-determinant of the information."""

from typing import NamedTuple

from jaxstat.backend import Array, branch, choose, for_loop, namespace
from jaxstat.engine.curvature import plain_curvature
from jaxstat.engine.designs import Stacked
from jaxstat.engine.likelihood import Likelihood, predictor, weigh
from jaxstat.engine.newton import Curvature, Evaluation
from jaxstat.engine.sources import InMemory


class Penalised(NamedTuple):
    likelihood: Likelihood

    @property
    def has_value(self) -> bool:
        return True

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        return self.likelihood.measure(point, step, slope, reference)

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        source = self.likelihood.source
        assert isinstance(source, InMemory) and isinstance(source.design, Stacked)
        xp = namespace(point)
        plain = self.likelihood.evaluate(point, True)
        assert plain.curvature is not None
        root, (p, n) = plain.curvature.root, source.design.columns.shape[-2:]
        rows = source.rows
        terms = self.likelihood.family.derivatives(predictor(source.design, rows, point), rows.y, 4)
        _, bend, third, fourth = (weigh(rows, term) for term in terms)

        white = Stacked(root.mT @ source.design.columns)
        variance = (white.columns * white.columns).sum(-2)
        penalty = -(xp.log(xp.abs(xp.diagonal(root, axis1=-2, axis2=-1))) * (1 - source.dropped)).sum(-1)
        value = xp.where(plain.curvature.proper, plain.value + penalty, -xp.inf)
        gradient = plain.gradient + source.design.score(third * variance) / 2

        # Spreading each row's leverage over its own weight gives a Hessian that is always positive definite.
        one = xp.ones_like(point)
        inner = plain_curvature(
            white.information(bend * (1 + bend / xp.where(bend > 0, rows.weight, 1) * variance)),
            one,
            source.dropped,
            0.6,
        )

        def add(j: Array, total: Array) -> Array:
            skew = white.information(third * white.columns[:, j])
            return total + skew @ skew / 2

        def exact() -> Curvature:
            hessian = white.information(bend - fourth * variance / 2)
            if n <= min(p * p, 4096):
                skewed, overlap = white.columns * third[:, None], white.columns.mT @ white.columns
                hessian = hessian + skewed @ overlap**2 @ skewed.mT / 2
            else:
                hessian = for_loop(p, add, hessian)
            found = plain_curvature(hessian, one, source.dropped, 0.6)
            return choose(found.proper, found, inner._replace(proper=found.proper))

        # The penalty's full Hessian costs up to `p` times as much, and matters only where leverages are large.
        inner = branch((bend * variance > (0.02 if p <= 16 else 0.4)).any(), exact, lambda: inner)
        return Evaluation(value, gradient, plain.reference, Curvature(root @ inner.root, inner.proper))

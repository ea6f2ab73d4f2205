"""Firth's bias reduction: the log-likelihood plus half the log-determinant of the information."""

from typing import NamedTuple

from jaxstat.backend import Array, choose, namespace
from jaxstat.engine.designs import Stacked
from jaxstat.engine.likelihood import Likelihood, plain_curvature, predictor, weigh
from jaxstat.engine.newton import Curvature, Evaluation
from jaxstat.engine.sources import InMemory

EXACT_HESSIAN_MAX = 1 << 22
"""The penalty's full Hessian takes `n * p * p` numbers. Beyond this many, leverages are small and its bulk serves."""


class Penalised(NamedTuple):
    likelihood: Likelihood

    @property
    def scale(self) -> Array:
        return self.likelihood.scale

    @property
    def has_value(self) -> bool:
        return True

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        source = self.likelihood.source
        assert isinstance(source, InMemory) and isinstance(source.design, Stacked)
        xp = namespace(point)
        plain = self.likelihood.evaluate(point, True)
        assert plain.curvature is not None
        root = plain.curvature.root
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
        count, p, n = white.columns.shape
        if n * p * p <= EXACT_HESSIAN_MAX:
            pairs = (white.columns[:, :, None] * white.columns[:, None]).reshape(count, p * p, n)
            skew = (white.columns * third[:, None]) @ pairs.mT
            hessian = white.information(bend - fourth * variance / 2) + skew @ skew.mT / 2
            exact = plain_curvature(hessian, one, source.dropped, 0.6)
            inner = choose(exact.proper, exact, inner._replace(proper=exact.proper))
        return Evaluation(value, gradient, None, Curvature(root @ inner.root, inner.proper))

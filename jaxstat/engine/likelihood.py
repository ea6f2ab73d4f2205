"""A GLM's log-likelihood as an objective for the solver, and the least-squares fits that start it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, branch, choose, namespace
from jaxstat.engine.designs import Design, Stacked, row_totals
from jaxstat.engine.linalg import condition, inverse_root, matvec, vecmat
from jaxstat.engine.newton import Curvature, Evaluation
from jaxstat.engine.problem import Rows
from jaxstat.engine.sources import InMemory, Source
from jaxstat.families import GLMFamily


def weigh(rows: Rows, values: Array) -> Array:
    """Weight times value, and zero in a row that is left out whatever its value."""
    return namespace(values, rows.weight).where(rows.weight > 0, rows.weight * values, 0)


def predictor(design: Design, rows: Rows, coef: Array) -> Array:
    eta = design.predict(coef)
    return eta if rows.offset is None else eta + rows.offset


def solve_with(root: Array, vector: Array) -> Array:
    return matvec(root, vecmat(vector, root))


class Likelihood(NamedTuple):
    source: Source
    family: GLMFamily
    careful: bool = False
    """Whether to watch the value and to repair poor Hessians. It needs a `Stacked` design in an orthonormal basis."""
    rough: bool = False
    """Whether the fit only leads up to another, so that its Hessians need few right digits."""

    @property
    def scale(self) -> Array:
        return self.source.scale

    @property
    def has_value(self) -> bool:
        return self.careful or not self.family.is_concave

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        family = self.family

        def sums(design: Design, rows: Rows) -> tuple[Array, ...]:
            eta = predictor(design, rows, point)
            value = None
            if self.has_value:
                value, *terms = (weigh(rows, term) for term in family.value_and_derivatives(eta, rows.y))
                value = row_totals(value)
            else:
                terms = [weigh(rows, term) for term in family.derivatives(eta, rows.y, 1 + with_curvature)]
            reference = None
            if family.link.has_units or family.is_bounded:
                # In this order of factors, a row that is left out gives zero however large its predictor.
                room = family.room(eta) if family.is_bounded else eta
                reference = row_totals(abs(terms[1]) * room * room)
            information = self._gather(design, terms[1], terms[0]) if with_curvature else None
            return value, design.score(terms[0]), reference, information

        value, gradient, reference, information = self.source.total(sums)
        return Evaluation(value, gradient, reference, self._factor(information) if with_curvature else None)

    def curvature(self, bend: Callable[[Design, Rows], Array]) -> Curvature:
        """The factor of `X' diag(weight * bend) X`."""
        return self._factor(
            self.source.total(lambda design, rows: self._gather(design, weigh(rows, bend(design, rows))))
        )

    def regress(self, working: Callable[[Design, Rows], tuple[Array, Array]]) -> tuple[Array, Curvature]:
        """Weighted least squares. `working` gives each row's weight factor and that factor times its response."""

        def sums(design: Design, rows: Rows) -> tuple[Array, Array]:
            bend, target = working(design, rows)
            return self._gather(design, weigh(rows, bend)), design.score(weigh(rows, target))

        information, moment = self.source.total(sums)
        curvature = self._factor(information)
        return solve_with(curvature.root, moment), curvature

    def average_response(self) -> Array:
        total, weight = self.source.total(lambda _, rows: (row_totals(rows.weight * rows.y), row_totals(rows.weight)))
        return (total / namespace(weight).where(weight > 0, weight, 1))[:, None]

    def initial_coef(self) -> Array:
        """One scoring step from a guess at each row's mean."""
        family, average = self.family, self.average_response()

        def working(_: Design, rows: Rows) -> tuple[Array, Array]:
            mean = family.initial_mean(rows.y, average)
            eta = family.link.predictor(mean)
            return working_terms(rows, eta, family.derivatives(eta, rows.y)[0], family.derivatives(eta, mean)[1])

        return self.regress(working)[0]

    def least_squares(self, intercept: bool) -> tuple[Array, Array, Curvature, Array]:
        """The Gaussian fit, refined once: the level taken off `y`, the coefficients, their curvature and the RSS."""
        level = self.average_response() if intercept else 0

        def target(rows: Rows) -> Array:
            return rows.y - level if rows.offset is None else rows.y - level - rows.offset

        coef, curvature = self.regress(lambda _, rows: (1, target(rows)))

        def sums(design: Design, rows: Rows) -> tuple[Array, Array]:
            residual = target(rows) - design.predict(coef)
            weighted = weigh(rows, residual)
            return design.score(weighted), (weighted * residual).sum(-1)

        gradient, rss = self.source.total(sums)
        correction = solve_with(curvature.root, gradient)
        rss = namespace(rss).maximum(rss - (gradient * correction).sum(-1), 0)
        return level, coef + correction, curvature, rss

    def pearson(self, coef: Array) -> Array:
        def sums(design: Design, rows: Rows) -> Array:
            residual = self.family.distribution.pearson_residual(
                self.family.mean(predictor(design, rows, coef)), rows.y
            )
            return weigh(rows, residual * residual).sum(-1)

        return self.source.total(sums)

    def _gather(self, design: Design, bend: Array, slope: Array = 0) -> Array:
        # A careful fit has all its rows at hand, and may need them again to repair the factor.
        return (bend, abs(bend) + abs(slope)) if self.careful else design.information(bend)

    def _factor(self, information: Array) -> Curvature:
        if self.careful:
            assert isinstance(self.source, InMemory) and isinstance(self.source.design, Stacked)
            return repaired_curvature(self.source.design, self.source.dropped, *information)
        # Least squares is held to the accuracy of a QR factorisation.
        digits = 0.19 if self.family.is_least_squares else 0.36
        digits = 0.7 if self.rough and information.dtype == np.float32 else digits
        return plain_curvature(information, self.source.scale, self.source.dropped, digits)


def working_terms(rows: Rows, eta: Array, slope: Array, bend: Array) -> tuple[Array, Array]:
    """For `regress`: the Newton step from predictors `eta`, which the design need not be able to reproduce."""
    return bend, bend * (eta if rows.offset is None else eta - rows.offset) + slope


def plain_curvature(information: Array, scale: Array, dropped: Array, digits: float) -> Curvature:
    """Factor directly. The result is proper if that loses at most the share `digits` of the working precision."""
    xp = namespace(information)
    limits = np.finfo(information.dtype)
    if dropped is not None:
        # A dropped column gets a diagonal entry of the others' size, which keeps the condition number.
        typical = xp.diagonal(information, axis1=-2, axis2=-1).sum(-1, keepdims=True) / information.shape[-1]
        filler = dropped * xp.where((dropped > 0).all(-1, keepdims=True), 1, xp.abs(typical))
        information = information + filler[:, None] * xp.eye(information.shape[-1], dtype=information.dtype)
    root = inverse_root(information)
    return Curvature(root, condition(information, root, scale) < float(limits.eps) ** -digits)


def repaired_curvature(design: Stacked, dropped: Array, bend: Array, size: Array) -> Curvature:
    """Factor `X' diag(bend) X` to a QR factorisation's accuracy; where it is not positive definite, a stand-in.

    A poorly conditioned matrix is formed again in the basis that a first, regularised factor whitens.
    """
    xp = namespace(design.columns)
    one = xp.ones(dropped.shape, bend.dtype)
    plain = plain_curvature(design.information(bend), one, dropped, 0.25)

    def repair() -> Curvature:
        eps = float(np.finfo(bend.dtype).eps)
        floor = eps**0.85 * size.sum(-1)[:, None, None] * xp.eye(dropped.shape[-1], dtype=bend.dtype)
        whitener = inverse_root(design.information(xp.abs(bend)) + floor)
        second = plain_curvature(Stacked(whitener.mT @ design.columns).information(bend), one, dropped, 0.6)
        repaired = Curvature(choose(second.proper, whitener @ second.root, whitener), second.proper)
        return choose(plain.proper, plain, repaired)

    return branch(plain.proper.all(), lambda: plain, repair)

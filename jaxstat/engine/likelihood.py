"""A GLM's log-likelihood as an objective for the solver. A point holds the coefficients, then the family's extras."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.curvature import joint_curvature, plain_curvature, repaired_curvature
from jaxstat.engine.designs import Design, Stacked, row_totals
from jaxstat.engine.newton import Curvature, Evaluation
from jaxstat.engine.problem import Rows
from jaxstat.engine.products import is_unit, matvec, vecmat
from jaxstat.engine.sources import InMemory, Source
from jaxstat.families import RowFamily

LEAST_SQUARES_DIGITS = 0.19
"""The share of the digits that a Gram matrix may cost, if least squares is to be as accurate as a QR factorisation."""


def weigh(rows: Rows, values: Array) -> Array:
    """Weight times value, and zero in a row that is left out whatever its value."""
    if is_unit(rows.weight) and np.shape(values) == rows.weight.shape:
        return values
    return namespace(values, rows.weight).where(rows.weight > 0, rows.weight * values, 0)


def predictor(design: Design, rows: Rows, coef: Array) -> Array:
    eta = design.predict(coef)
    return eta if rows.offset is None else eta + rows.offset


def solve_with(root: Array, vector: Array) -> Array:
    return matvec(root, vecmat(vector, root))


def _length(vectors: Array) -> Array:
    return namespace(vectors).sqrt((vectors * vectors).sum(-1))


class Likelihood(NamedTuple):
    source: Source
    family: RowFamily
    careful: bool = False
    """Whether to watch the value and to repair poor Hessians. It needs a `Stacked` design in an orthonormal basis."""
    rough: bool = False
    """Whether the fit only leads up to another, so that its Hessians need few right digits."""

    @property
    def has_value(self) -> bool:
        return self.careful or self.family.needs_value

    def split(self, point: Array) -> tuple[Array, RowFamily]:
        """The coefficients, and the family given all its parameters."""
        p = self.source.scale.shape[-1]
        return point[:, :p], self.source.rows.family(self.family, point[:, p:])

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        coef, family = self.split(point)
        xp = namespace(point)

        def sums(design: Design, rows: Rows) -> tuple[Array, ...]:
            eta = predictor(design, rows, coef)
            terms = family.terms(eta, rows.y, self.has_value, with_curvature or self.has_value)
            slopes = [weigh(rows, slope) for slope in terms.slopes]
            bends = [[weigh(rows, bend) for bend in row] for row in terms.bends]
            value = row_totals(weigh(rows, terms.value)) if self.has_value else None
            gradient, reference, information = _joint_score(design, slopes), None, None
            if family.is_custom:
                reference = row_totals(rows.weight)
            elif family.has_units or family.is_bounded:
                # In this order of factors, a row that is left out gives zero however large its predictor.
                room = family.room(eta) if family.is_bounded else eta
                reference = row_totals(abs(bends[0][0]) * room * room)
            elif self.careful:
                reference = row_totals(abs(bends[0][0]))
            if with_curvature and family.extra:
                border = xp.stack([_joint_score(design, row) for row in bends[1:]], axis=-1)
                left = xp.concatenate([design.information(bends[0][0]), border[:, : coef.shape[-1]].mT], axis=-2)
                information = xp.concatenate([left, border], axis=-1)
            elif with_curvature:
                information = self._gather(design, bends[0][0], slopes[0])
            return value, gradient, reference, information

        value, gradient, reference, information = self.source.total(sums)
        if self.source.rows.ridge is not None:
            pull = matvec(self._penalty(point.shape[-1]), point)
            value, gradient = None if value is None else value - (pull * point).sum(-1) / 2, gradient - pull
        return Evaluation(value, gradient, reference, self._factor(information) if with_curvature else None)

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        xp, scale = namespace(point), self.source.scale
        p = scale.shape[-1]
        moved, position = _length(step[:, :p] * scale), _length(point[:, :p] * scale)
        tail = _length(step[:, p:]) if self.family.extra else 0
        if not (self.family.is_custom or self.family.has_units or self.family.is_bounded):
            # A step from a flat stretch of the likelihood can be astronomically long.
            size, fraction = moved, xp.minimum(1, (10 + position) / moved)
            if self.family.extra:
                # Theta's logarithm matters little where it is large, and rounding there would keep it from settling.
                size, fraction = size + tail / (1 + xp.exp(point[:, -1])), xp.minimum(fraction, 3 / tail)
            if reference is not None:
                # An outlying row can move far in a step that is short in the others' basis.
                size = xp.maximum(size, xp.sqrt(slope / xp.where(slope > 0, reference + slope, 1)))
            return size, fraction
        size = xp.sqrt(slope / xp.where(slope > 0, reference, 1))
        if self.family.is_custom:
            # A parameter that runs off gains ever less, in steps that stay long.
            size = xp.maximum(size, moved / (1 + position) + tail / (1 + _length(point[:, p:])))
        return size, xp.ones_like(size)

    def curvature(self, bend: Callable[[Design, Rows], Array]) -> Curvature:
        """The factor of `X' diag(weight * bend) X`, with any ridge."""
        return self._factor(
            self.source.total(lambda design, rows: self._gather(design, weigh(rows, bend(design, rows))))
        )

    def regress(self, working: Callable[[Design, Rows], tuple[Array, Array]]) -> tuple[Array, Curvature]:
        """Weighted least squares. `working` gives each row's weight factor, or None, and that times its response."""

        def sums(design: Design, rows: Rows) -> tuple[Array, Array]:
            bend, target = working(design, rows)
            return self._gather(design, rows.weight if bend is None else weigh(rows, bend)), design.score(
                weigh(rows, target)
            )

        information, moment = self.source.total(sums)
        curvature = self._factor(information)
        return solve_with(curvature.root, moment), curvature

    def average(self) -> Array:
        """Each member's weighted mean response, as `(B, 1)`."""
        total, weight = self.source.without_columns.total(
            lambda _, rows: (row_totals(weigh(rows, rows.y)), row_totals(rows.weight))
        )
        return (total / namespace(weight).where(weight > 0, weight, 1))[:, None]

    def least_squares(self, intercept: bool) -> tuple[Array, Array, Curvature, Array]:
        """The Gaussian fit, refined once: the level taken off `y`, the coefficients, their curvature and the RSS."""
        level = self.average() if intercept else 0

        def target(rows: Rows) -> Array:
            return rows.y - level if rows.offset is None else rows.y - level - rows.offset

        coef, curvature = self.regress(lambda _, rows: (None, target(rows)))

        def sums(design: Design, rows: Rows) -> tuple[Array, Array]:
            residual = target(rows) - design.predict(coef)
            weighted = weigh(rows, residual)
            return design.score(weighted), (weighted * residual).sum(-1)

        gradient, rss = self.source.total(sums)
        if self.source.rows.ridge is not None:
            gradient = gradient - matvec(self.source.rows.ridge, coef)
        correction = solve_with(curvature.root, gradient)
        rss = namespace(rss).maximum(rss - (gradient * correction).sum(-1), 0)
        return level, coef + correction, curvature, rss

    def pearson(self, point: Array) -> Array:
        coef, family = self.split(point)

        def sums(design: Design, rows: Rows) -> Array:
            return weigh(rows, family.pearson_residual(predictor(design, rows, coef), rows.y) ** 2).sum(-1)

        return self.source.total(sums)

    def rounding(self, point: Array) -> tuple[Array, Array]:
        """In roundoffs, what inexact responses, offsets and means do: the square of the error that differs between
        rows, in standard errors; and the most that all predictors could be moved together.
        """
        coef, family = self.split(point)

        def sums(design: Design, rows: Rows) -> tuple[Array, ...]:
            eta = predictor(design, rows, coef)
            slope, bend = family.derivatives(eta, rows.y)
            # A built-in family's score is linear in the response.
            by_response = 0 if family.is_custom else abs(slope - family.derivatives(eta, 0 * rows.y)[0])
            reach = (not family.has_units) + (0 if rows.offset is None else abs(rows.offset))
            moved, bend = weigh(rows, abs(bend) * reach), weigh(rows, abs(bend))
            return row_totals((weigh(rows, by_response) + moved) ** 2), row_totals(moved), row_totals(bend)

        squares, moved, total = self.source.total(sums)
        total = namespace(total).where(total > 0, total, 1)
        return squares / total, moved / total

    def _penalty(self, size: int) -> Array:
        """The ridge's matrix, with zeros for any extras."""
        ridge = self.source.rows.ridge
        if ridge is None or size == ridge.shape[-1]:
            return ridge
        return namespace(ridge).pad(ridge, [(0, 0), *[(0, size - ridge.shape[-1])] * 2])

    def _gather(self, design: Design, bend: Array, slope: Array = 0) -> Array:
        # A careful fit has all its rows at hand, and may need them again to repair the factor.
        return (bend, slope + 0 * bend) if self.careful else design.information(bend)

    def _factor(self, information: Array) -> Curvature:
        source = self.source
        if isinstance(information, tuple):
            assert isinstance(source, InMemory) and isinstance(source.design, Stacked)
            return repaired_curvature(source.design, source.dropped, source.rows.ridge, *information)
        if source.rows.ridge is not None:
            information = information + self._penalty(information.shape[-1])
        if self.careful:
            return joint_curvature(information, source.dropped)
        digits = LEAST_SQUARES_DIGITS if self.family.is_least_squares and information.dtype == np.float64 else 0.36
        digits = 0.7 if self.rough and information.dtype == np.float32 else digits
        return plain_curvature(information, source.scale, source.dropped, digits)


def _joint_score(design: Design, terms: list[Array]) -> Array:
    """`X'` times the first of some row terms, followed by the totals of the others."""
    score = design.score(terms[0])
    return (
        namespace(score).concatenate([score, *(row_totals(t)[:, None] for t in terms[1:])], -1) if terms[1:] else score
    )

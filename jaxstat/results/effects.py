"""Average marginal effects of a regression, with the Jacobian that gives their errors."""

from collections.abc import Callable

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import rows_of_any_member
from jaxstat.engine.predictor import product
from jaxstat.engine.problem import recentre
from jaxstat.errors import DataError
from jaxstat.results.passes import FitPasses
from jaxstat.results.units import row_units

Effects = tuple[Array, Array]
"""`(..., m)` effects, and their `(..., m, p + k)` derivatives in the raw coefficients and the extras."""


def average_effects(fit: FitPasses) -> tuple[list[str], Effects]:
    coding = fit._static.labels.coding
    names, of_part = _of_columns(fit) if coding is None or coding.is_plain else _of_formula(fit)
    if not names:
        raise DataError("the model has no variable to take a marginal effect of")
    return names, fit._by_parts(of_part)


def _of_columns(fit: FitPasses) -> tuple[list[str], Callable[[FitPasses], Effects]]:
    """Each column of the design is a variable. A frame's boolean column has a contrast, as in any formula."""
    origin, first = fit._static.origin, int(fit._static.settings.intercept)
    columns = [j for j, name in enumerate(fit.names) if name != "Intercept"]
    names = [fit.names[j] for j in columns]
    flags = [i for i, name in enumerate(names) if origin is not None and origin.frame[name].values.dtype.kind == "b"]

    def of_part(part: FitPasses) -> Effects:
        average = _Averages(part)
        X, xp = average.X, average.xp
        slope, gradient = average.slope(None)
        unit = np.eye(gradient.shape[-1], dtype=gradient.dtype)[columns]
        coef = average.coef[..., columns]
        effects = coef * slope[..., None], unit * slope[..., None, None] + coef[..., None] * gradient[..., None, :]
        for i in flags:
            is_flag, is_own = np.arange(X.shape[-1]) == columns[i] - first, np.arange(len(columns)) == i
            value, jacobian = _less(average.mean(xp.where(is_flag, 1, X)), average.mean(xp.where(is_flag, 0, X)))
            effects = (
                xp.where(is_own, value[..., None], effects[0]),
                xp.where(is_own[:, None], jacobian[..., None, :], effects[1]),
            )
        return effects

    return names, of_part


def _of_formula(fit: FitPasses) -> tuple[list[str], Callable[[FitPasses], Effects]]:
    from jaxstat.data.effects import FormulaEffects

    coding, origin, data = fit._static.labels.coding, fit._static.origin, fit._data
    assert coding is not None and origin is not None
    frame = origin.frame if origin.rows is None else origin.frame.rows(origin.rows, coding.columns)
    used = np.ones(len(frame), bool) if is_traced(*data) else rows_of_any_member(data)
    formula = FormulaEffects(coding, frame, used, fit._codes)

    def of_part(part: FitPasses) -> Effects:
        own = part._static.origin.rows if fit._codes is not None and part._static.origin else None
        rows = slice(None) if own is None else own if origin.rows is None else origin.rows.searchsorted(own)
        average, found = _Averages(part), []
        for design, others in formula.changes(rows):
            if others is None:
                found.append(average.slope(design))
            else:
                reference = average.mean(design)
                found += [_less(average.mean(other), reference) for other in others]
        values, gradients = zip(*found, strict=True)
        return average.xp.stack(values, axis=-1), average.xp.stack(gradients, axis=-2)

    return formula.names, of_part


def _less(first: Effects, second: Effects) -> Effects:
    return jax.tree.map(lambda a, b: a - b, first, second)


class _Averages:
    """Over the units that a fit's rows stand for. Each comes with its derivatives in the coefficients and extras."""

    def __init__(self, fit: FitPasses) -> None:
        self.settings, self.solution, data = fit._static.settings, fit._solution, fit._data
        self.xp, self.at = namespace(self.solution.coef, *data), fit._at_estimate(data)
        self.X, self.coef = self.at.data.X, recentre(self.solution.coef, -self.solution.shift)
        dtype = self.settings.dtype
        units = row_units(self.at.data, self.at.used, self.settings.family.is_binomial).astype(dtype)
        self.share = units / self.xp.maximum(units.sum(-1, keepdims=True), np.finfo(dtype).tiny)
        self._own_terms: tuple[Array, ...] = ()

    def mean(self, design: Array) -> Effects:
        """Of the mean response, if the rows had this design."""
        design = design.astype(self.settings.dtype)
        mean, slope, _, *extras = self._terms(design)
        return self._of(mean), self._joined(self._times_columns(slope, design), extras[::2])

    def slope(self, direction: Array) -> Effects:
        """Of the mean's derivative as the design moves along `direction`; or, without one, in the predictor."""
        self._own_terms = self._own_terms or self._terms(self.X)
        _, slope, bend, *extras = self._own_terms
        if direction is None:
            return self._of(slope), self._joined(self._times_columns(bend, self.X), extras[1::2])
        direction = direction.astype(self.settings.dtype)
        rate = self.coef[..., int(self.settings.intercept) :] @ direction.T
        gradient = self._times_columns(bend * rate, self.X) + self._times_columns(slope, direction, constant=0)
        return self._of(slope * rate), self._joined(gradient, [extra * rate for extra in extras[1::2]])

    def _terms(self, design: Array) -> tuple[Array, ...]:
        """`RowFamily.mean_derivatives` in each row."""
        family, offset = self.at.family, self.at.rows.offset
        eta = product(design, self.solution.coef, self.solution.shift, self.settings.intercept)
        eta = self.xp.where(self.share > 0, eta if offset is None else eta + offset, family.harmless_eta)
        # Least squares needs nothing compiled.
        is_linear = self.settings.family.is_least_squares
        return (eta, self.xp.ones_like(eta), self.xp.zeros_like(eta)) if is_linear else family.mean_derivatives(eta)

    def _of(self, values: Array) -> Array:
        return (self.share * values).sum(-1)

    def _times_columns(self, values: Array, design: Array, constant: int = 1) -> Array:
        """The average of `values` times each column, where the intercept's is `constant`."""
        weighted = self.share * values
        lead = weighted.sum(-1, keepdims=True)[..., : int(self.settings.intercept)] * constant
        return self.xp.concatenate([lead, (weighted[..., None, :] @ design)[..., 0, :]], -1)

    def _joined(self, gradient: Array, extras: list[Array]) -> Array:
        return self.xp.concatenate([gradient, *(self._of(extra)[..., None] for extra in extras)], -1)

"""What a regression sums over its rows: its deviance, its likelihood, and those of other models."""

from collections.abc import Callable

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.members import gather
from jaxstat.engine.problem import Settings, design_row_sizes
from jaxstat.engine.solve import solve
from jaxstat.engine.withhold import withhold
from jaxstat.errors import Status
from jaxstat.families import get_family
from jaxstat.results.base import derived
from jaxstat.results.estimates import FitEstimates
from jaxstat.results.members import Model
from jaxstat.results.rows import Fitted, one_member_axis


class FitTotals(FitEstimates):
    @property
    def _rows_in_use(self) -> np.ndarray:
        return self._over_rows(lambda at: at.used, with_design=False)

    @derived
    def _deviance(self) -> Array:
        family = self._static.settings.family
        if family.is_least_squares:
            return self._solution.pearson
        total = self._total(lambda at: at.rows.weight * at.family.deviance(at.eta, at.rows.y))
        return namespace(total).maximum(total, 0)

    @derived
    def loglik(self) -> Array:
        """As R's `logLik`; NaN for a quasi family."""
        family, nobs = self._static.settings.family, self._solution.nobs
        xp = namespace(nobs)
        if family.is_quasi:
            return withhold(nobs, xp.ones(nobs.shape, bool))

        def density(at: Fitted, dispersion: Array) -> Array:
            one = xp.ones((), at.eta.dtype)
            weights, freq, trials = (None if a is None else xp.where(at.used, a, 1) for a in at.data[2:5])
            weights = one if weights is None else weights
            value = at.family.log_density(at.eta, at.rows.y, weights, trials, dispersion)
            return value if freq is None else freq * value

        fitted = self._solution.status < Status.NOT_CONVERGED
        dispersion = (
            xp.where(fitted, self._deviance, 1) / xp.where(fitted, nobs, 1) if family.has_dispersion else 1 + 0 * nobs
        )
        return withhold(self._total(density, dispersion), self._failed)

    def _refit(self, settings: Settings, **fields: Array) -> "FitTotals":
        """Another model on the same rows."""
        data = self._data._replace(start=None, ridge=None)
        y = fields.pop("y", data.y)
        xp = namespace(y, *data)
        dropped = xp.isnan(design_row_sizes(data.X)) if data.X.dtype.kind == "f" else False
        if data.offset is not None:
            dropped = dropped | xp.isnan(data.offset)
        data = data._replace(y=xp.where(dropped, xp.nan, y), **fields)
        lead, groups = self._solution.status.shape, self._static.groups
        if groups is not None and data.size is not None:
            # Groups that differ in a parameter are fitted one by one.
            members = (data.rows(groups.rows(i)).members(i) for i in range(len(self)))
            solution = gather(settings, [solve(settings, member) for member in members])
        elif groups is None and lead:
            solution = solve(settings, one_member_axis(data, lead))
            solution = jax.tree.map(
                lambda a: xp.broadcast_to(a, (np.prod(lead), *a.shape[data.size is not None :])).reshape(
                    lead + a.shape[data.size is not None :]
                ),
                solution,
            )
        else:
            solution = solve(settings, data, groups)
        return FitTotals(Model(settings, self._static.labels, groups), (solution, data))

    @derived
    def _has_constant(self) -> Array:
        """Whether the columns span a constant, however it was written."""
        settings, status = self._static.settings, self._solution.status
        xp = namespace(status)
        if settings.intercept:
            return xp.ones(status.shape, bool)
        y, trials = self._data.y, self._data.trials
        ones = xp.where(xp.isnan(y), xp.nan, 1 if trials is None else trials).astype(settings.dtype)
        plain = Settings(get_family("gaussian"), False, settings.dtype, settings.tol, settings.max_iter)
        misfit = self._refit(plain, y=ones, offset=None, parameters=None)._solution.pearson
        return misfit <= float(np.finfo(settings.dtype).eps) ** 1.4 * self._weight

    @derived
    def _weight(self) -> Array:
        return self._total(lambda at: at.rows.weight, with_design=False)

    def _average(self, values: Callable[[Fitted], Array]) -> Array:
        weight, total = self._weight, self._total(lambda at: at.rows.weight * values(at), with_design=False)
        return total / namespace(weight).where(weight > 0, weight, 1)

    @derived
    def _variation(self) -> tuple[Array, Array]:
        """The total sum of squares, and where there is none beyond rounding for the model to explain."""

        def response(at: Fitted) -> Array:
            return at.rows.y if at.rows.offset is None else at.rows.y - at.rows.offset

        centre = self._average(response) * self._has_constant
        total = self._total(lambda at, mean: at.rows.weight * (response(at) - mean) ** 2, centre, with_design=False)
        rounding = 16 * float(np.finfo(total.dtype).eps) * centre
        return total, total <= rounding**2 * self._weight

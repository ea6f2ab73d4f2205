"""What every regression result has."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.new_rows import read_new_rows
from jaxstat.engine.gaps import missing_coefficients
from jaxstat.engine.implicit import withhold
from jaxstat.engine.problem import Problem, Settings, recentre
from jaxstat.engine.solve import solve
from jaxstat.errors import DataError, Status, check_choice
from jaxstat.families import get_family
from jaxstat.inference.estimate import Estimate
from jaxstat.results.base import HOST, TRACED, computed, derived
from jaxstat.results.members import FitMembers, Model
from jaxstat.results.predictions import predict_block, predict_new
from jaxstat.results.report import describe, frame_of
from jaxstat.results.rows import Block, Fitted, at_estimate, over_rows
from jaxstat.results.tables import Summary

if TYPE_CHECKING:
    import pandas as pd


class Fit(FitMembers):
    """One fit or a batch of them. In a batch every number has a leading member axis."""

    # Counts

    @property
    def names(self) -> list[str]:
        return list(self._static.labels.names)

    @derived
    def status(self) -> Any:
        """A `Status`, or an array of its codes."""
        status = self._solution.status
        return Status(int(status)) if self._place == HOST and status.ndim == 0 else status.astype(np.int32)

    @derived
    def n_iter(self) -> Array:
        return self._solution.n_iter.astype(np.int32)

    @derived
    def nobs(self) -> Array:
        """The rows of positive weight, each counted `freq` times."""
        return _whole(self._solution.nobs)

    @derived
    def n_missing(self) -> Array:
        return self._solution.n_missing.astype(int)

    @derived
    def rank(self) -> Array:
        """The number of columns that are not aliased."""
        coef, gaps = self._solution.coef, self._solution.gaps
        aliased = namespace(coef).zeros(coef.shape[:-1]) if gaps is None else gaps.aliased.sum(-1)
        return (coef.shape[-1] - aliased).astype(int)

    @derived
    def df_resid(self) -> Array:
        return _whole(withhold(self._solution.nobs - self.rank, self._failed))

    @derived
    def _failed(self) -> Array:
        """The members with no estimates; None if it is known that there are none."""
        failed = self._solution.status >= Status.NOT_CONVERGED.value
        return None if self._place == HOST and not np.count_nonzero(failed) else failed

    @derived
    def _scale(self) -> tuple[Array, Array, Array]:
        """The dispersion, its degrees of freedom, and the members that have none left, for which both are 1."""
        solution = self._solution
        xp = namespace(solution.nobs)
        df = solution.nobs - self.rank.astype(solution.nobs.dtype)
        spent = (df <= 0) | (solution.status >= Status.NOT_CONVERGED.value)
        if self._place == HOST and not np.count_nonzero(spent):
            return solution.pearson / df, df, None
        df = xp.where(spent, 1, df)
        return xp.where(spent, 1, solution.pearson / df), df, spent

    # Estimates

    @derived
    def _estimate(self) -> Estimate:
        settings, solution = self._static.settings, self._solution
        xp = namespace(solution.coef)
        value, root = solution.coef, solution.root if solution.expected_root is None else solution.expected_root
        if settings.intercept:
            back = -solution.shift
            value, root = recentre(value, back), recentre(root.mT, back[..., None, :]).mT
        df, spent = xp.asarray(xp.inf, value.dtype), None
        if settings.family.has_dispersion:
            dispersion, df, spent = self._scale
            root = root * xp.sqrt(dispersion)[..., None, None]
        if solution.gaps is None and spent is None and self._failed is None:
            return Estimate(value, root, df, None, None, None)
        no_value, fill = missing_coefficients(solution, self._static.pinned, settings.intercept)
        on_edge = (solution.status == Status.BOUNDARY) | (
            (solution.status == Status.SEPARATED) & (solution.root == 0).all((-2, -1))
        )
        no_error = no_value | (on_edge if spent is None else on_edge | spent)[..., None]
        return Estimate(withhold(value, on_edge[..., None], value), root, df, no_value, fill, no_error)

    @derived
    def coef(self) -> Array:
        return self._estimate.coef()

    @derived
    def estimated(self) -> Array:
        """Which coefficients have a finite estimate."""
        return namespace(self.coef).isfinite(self.coef)

    @derived
    def se(self) -> Array:
        return self._estimate.se()

    @derived
    def cov(self) -> Array:
        return self._estimate.cov()

    @derived
    def stat(self) -> Array:
        """t where a dispersion is estimated, else z."""
        return self._estimate.stat()

    @derived
    def pvalue(self) -> Array:
        return self._estimate.pvalue()

    @computed
    def confint(self, level: float = 0.95, method: str = "wald") -> Array:
        """Limits, `(p, 2)`. `"bonferroni"` and `"scheffe"` hold for all the coefficients together."""
        return self._estimate.limits(level, method)

    # Likelihood

    def _total(self, term: Callable[[Fitted, Block], Array], *values: Array) -> Array:
        """The sum of `term` over each member's rows in use."""

        def terms(block: Block) -> Array:
            fitted = at_estimate(block, self._static.settings)
            return namespace(fitted.eta).where(fitted.used, term(fitted, block), 0)

        total = over_rows(terms, self._data, self._solution, self._codes, values, total=True)
        # A failed member has no rows in use; this gives `withhold` a route to its data.
        return total + 0 * self._solution.pearson

    @derived
    def _deviance(self) -> Array:
        family = self._static.settings.family
        if family.is_least_squares:
            return self._solution.pearson
        total = self._total(lambda at, _: at.rows.weight * family.distribution.deviance(family.mean(at.eta), at.rows.y))
        return namespace(total).maximum(total, 0)

    @derived
    def loglik(self) -> Array:
        """As R's `logLik`; NaN for a quasi family."""
        family, nobs = self._static.settings.family, self._solution.nobs
        xp = namespace(nobs)
        if family.is_quasi:
            return withhold(nobs, xp.ones(nobs.shape, bool))

        def density(at: Fitted, block: Block) -> Array:
            one = xp.ones((), at.eta.dtype)
            weights, freq, trials = (None if a is None else xp.where(at.used, a, 1) for a in block.problem[2:5])
            weights = one if weights is None else weights
            value = family.distribution.log_density(family.mean(at.eta), at.rows.y, weights, trials, *block.values)
            return value if freq is None else freq * value

        fitted = self._solution.status < Status.NOT_CONVERGED
        dispersion = (
            xp.where(fitted, self._deviance, 1) / xp.where(fitted, nobs, 1) if family.has_dispersion else 1 + 0 * nobs
        )
        return withhold(self._total(density, dispersion), self._failed)

    @derived
    def aic(self) -> Array:
        return 2 * (self.rank + self._static.settings.family.has_dispersion) - 2 * self.loglik

    @derived
    def bic(self) -> Array:
        nobs = self._solution.nobs
        xp = namespace(nobs)
        return (
            xp.log(xp.where(nobs > 0, nobs, 1)) * (self.rank + self._static.settings.family.has_dispersion)
            - 2 * self.loglik
        )

    def _refit(self, settings: Settings, **fields: Array) -> "Fit":
        """Another model on the same rows."""
        data = self._data._replace(start=None)
        y = fields.pop("y", data.y)
        xp = namespace(y, *data)
        dropped = xp.isnan(data.X).any(-1)
        if data.offset is not None:
            dropped = dropped | xp.isnan(data.offset)
        data = data._replace(y=xp.where(dropped, xp.nan, y), **fields)
        lead, groups = self._solution.status.shape, self._static.groups
        if groups is None and lead:
            # The engine takes one member axis; a result that left nested vmaps has more.
            flat = [
                xp.broadcast_to(a, lead + a.shape[-axes:]).reshape(np.prod(lead), *a.shape[-axes:]) if own else a
                for a, own, axes in zip(data, data.batched, (2, 1, 1, 1, 1, 1, 1), strict=True)
            ]
            solution = jax.tree.map(lambda a: a.reshape(lead + a.shape[1:]), solve(settings, Problem(*flat)))
        else:
            solution = solve(settings, data, groups)
        return Fit(Model(settings, self._static.labels, groups), (solution, data))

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
        misfit = self._refit(plain, y=ones, offset=None)._solution.pearson
        return misfit <= float(np.finfo(settings.dtype).eps) ** 1.4 * self._weight

    @derived
    def _weight(self) -> Array:
        return self._total(lambda at, _: at.rows.weight)

    def _average(self, values: Callable[[Fitted], Array]) -> Array:
        weight = self._weight
        return self._total(lambda at, _: at.rows.weight * values(at)) / namespace(weight).where(weight > 0, weight, 1)

    # Rows

    @derived
    def fitted(self) -> Array:
        """The fitted mean of each row of the input; NaN in a dropped one."""
        return self._fitted(False)

    def _fitted(self, on_link_scale: bool) -> Array:
        settings = self._static.settings
        return over_rows(
            lambda block: predict_block(block, settings, on_link_scale), self._data, self._solution, self._codes
        )

    @computed
    def residuals(self, kind: str = "response") -> Array:
        """`"response"`, `"pearson"` or `"deviance"` residuals; NaN in a row that is no observation."""
        check_choice("kind", kind, ("response", "pearson", "deviance"))
        settings = self._static.settings
        distribution = settings.family.distribution

        def residual(block: Block) -> Array:
            at = at_estimate(block, settings)
            xp = namespace(at.eta)
            mean, weight = settings.family.mean(at.eta), xp.ones((), at.eta.dtype)
            for factor in (block.problem.weights, block.problem.trials):
                weight = weight if factor is None else weight * xp.where(at.used, factor, 1)
            value = at.rows.y - mean.value
            if kind == "pearson":
                value = xp.sqrt(weight) * distribution.pearson_residual(mean, at.rows.y)
            if kind == "deviance":
                deviance = weight * distribution.deviance(mean, at.rows.y)
                value = xp.where(deviance > 0, xp.sign(value), 0) * xp.sqrt(xp.where(deviance > 0, deviance, 1))
            return withhold(value, ~at.used)

        return over_rows(residual, self._data, self._solution, self._codes)

    @computed
    def predict(self, new: Any = None, scale: str = "response", offset: Any = None, *, by: Any = None) -> Array:
        """The mean at new rows, or with `scale="link"` the linear predictor. Without `new`, at the fit's own rows."""
        check_choice("scale", scale, ("response", "link"))
        if new is None:
            if offset is not None or by is not None:
                raise DataError("offset= and by= describe new rows, and none were given")
            return self._fitted(scale == "link")
        model = self._static
        rows = read_new_rows(new, offset, by, model.labels, self._unchecked_data.offset is not None, model.groups)
        return predict_new(self, rows, scale == "link")

    # Output

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """The coefficient table, by `term`; for a batch by `(member, term)`, with `status`."""
        if self._place == TRACED:
            raise DataError("a table needs concrete numbers: return the fit from the traced function first")
        return frame_of(self._on_host, level)

    def _describe(self) -> Summary:
        return describe(self)

    def _title(self) -> str:
        raise NotImplementedError

    def _statistics(self) -> list[str]:
        raise NotImplementedError


def _whole(values: Array) -> Array:
    """As integers, where that is known to lose nothing."""
    return values.astype(int) if not isinstance(values, jax.Array) and (values % 1 == 0).all() else values

"""The result of `mlm`."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.matching import numbers_by_label
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.problem import recentre
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, Status, is_whole
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import check_level
from jaxstat.results.base import Result, computed, derived
from jaxstat.results.intervals import predictor_errors
from jaxstat.results.linear import LinearFit
from jaxstat.results.region import Region
from jaxstat.results.tables import Summary, aligned, number

if TYPE_CHECKING:
    import pandas as pd


class Responses(NamedTuple):
    """The responses lie along the axis before the last."""

    y: Array
    coef: Array
    """Centred, as a `Solution`'s."""
    error: Array
    """The residuals' weighted sums of squares and products."""


def _of_design(name: str) -> Any:
    return property(computed(lambda self: getattr(self._design, name)), doc="As for `lm`.")


def _by_response(name: str) -> Any:
    return property(
        computed(lambda self: getattr(self._each, name).mT), doc="As for `lm`, with a column for each response."
    )


class MultivariateFit(Result):
    """Several responses on one design. In a batch every number has a leading member axis."""

    _static: tuple[str, ...]
    _arrays: tuple[LinearFit, Responses]

    names, status, nobs, n_missing, rank, df_resid, leverage, vif, condition_number = map(
        _of_design, ("names", "status", "nobs", "n_missing", "rank", "df_resid", "leverage", "vif", "condition_number")
    )
    se, stat, pvalue, estimated, fitted = map(_by_response, ("se", "stat", "pvalue", "estimated", "fitted"))

    cooks_distance, n_iter = _by_response("cooks_distance"), _of_design("n_iter")

    @derived
    def coef(self) -> Array:
        """`(p, m)`: a column for each response."""
        design, responses = self._arrays
        raw = recentre(responses.coef, -design._solution.shift[..., None, :])
        return withhold(raw.mT, ~design.estimated[..., None])

    @property
    def responses(self) -> list[str]:
        """Their names."""
        return list(self._static)

    @property
    def _design(self) -> LinearFit:
        """The first response's fit, on the rows that are complete in all of them."""
        return self._arrays[0]

    @derived
    def _each(self) -> LinearFit:
        """One fit for each response, along a last member axis."""
        design, (y, coef, error) = self._arrays
        xp, lead = namespace(coef, y), coef.ndim - 2
        solution = jax.tree.map(
            lambda a: xp.broadcast_to(xp.expand_dims(a, lead), coef.shape[:-1] + a.shape[lead:]), design._solution
        )
        solution = solution._replace(coef=coef, pearson=xp.diagonal(error, axis1=-2, axis2=-1))
        data = design._arrays[1]
        data = jax.tree.map(lambda field: xp.expand_dims(field, lead), data)
        model = design._static
        return LinearFit(
            model._replace(labels=model.labels._replace(members=None if lead else self._static)),
            (solution, data._replace(y=y)),
        )

    @computed
    def response(self, name: Any) -> LinearFit:
        """The least-squares fit of one response, by name or position. It has all of `lm`'s members."""
        if name not in self._static and not (is_whole(name, -len(self._static)) and name < len(self._static)):
            raise DataError(f"there is no response {name!r}; they are {', '.join(map(repr, self._static))}")
        j = self._static.index(name) if isinstance(name, str) else name
        design, (y, coef, error) = self._arrays
        solution = design._solution._replace(coef=coef[..., j, :], pearson=error[..., j, j])
        labels = design._static.labels
        formula = labels.formula and f"{self._static[j]} ~{labels.formula.partition('~')[2]}"
        model = design._static._replace(labels=labels._replace(response=self._static[j], formula=formula))
        return LinearFit(model, (solution, design._arrays[1]._replace(y=y[..., j, :])))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._design)

    @computed
    def __getitem__(self, index: Any) -> Self:
        design, (y, coef, error) = self._arrays
        own = y[index] if len(y) > 1 else y[0] if np.ndim(coef[index]) < coef.ndim else y
        return type(self)(self._static, (design[index], Responses(own, coef[index], error[index])))

    @property
    def _failed(self) -> Array:
        return self._design._solution.status >= Status.NOT_CONVERGED

    @derived
    def _spread(self) -> Array:
        """`residual_cov`, and finite."""
        return self._arrays[1].error / self._design._scale[1][..., None, None]

    @derived
    def residual_cov(self) -> Array:
        """`(m, m)`, with divisor `df_resid`."""
        return withhold(self._spread, self._failed[..., None, None])

    @derived
    def residual_cov_mle(self) -> Array:
        """`(m, m)`, with divisor `nobs`."""
        nobs = namespace(self._spread).where(self._failed, 1, self._design._solution.nobs)
        return withhold(self._arrays[1].error / nobs[..., None, None], self._failed[..., None, None])

    @derived
    def partial_correlation(self) -> Array:
        """The responses' correlations, given the predictors."""
        return withhold(correlation(self._spread), self._failed[..., None, None])

    @derived
    def cov(self) -> Array:
        """`(m p, m p)`, of `coef.T.ravel()`: the first response's coefficients, and then the second's."""
        estimate, spread = self._design._estimate, self._spread
        xp, size = namespace(spread), spread.shape[-1] * len(self.names)
        unit = estimate.finite_cov() / self._design._scale[0][..., None, None]
        joint = spread[..., :, None, :, None] * unit[..., None, :, None, :]
        lost = xp.tile(~xp.isfinite(self._design.se), spread.shape[-1])
        return withhold(joint.reshape(*spread.shape[:-2], size, size), lost[..., None] | lost[..., None, :])

    @derived
    def r2(self) -> Array:
        """Of each response."""
        return self._each.r2

    @derived
    def loglik(self) -> Array:
        """Of the multivariate normal."""
        xp, nobs, m = namespace(self._spread), self._design._solution.nobs, len(self._static)
        sound = xp.where(self._failed[..., None, None], np.eye(m, dtype=nobs.dtype), self._spread)
        # Against as many copies of the first response's own likelihood, which bring the constants and the weights.
        scale, root, _ = balanced_root(sound / sound[..., :1, :1])
        volume = 2 * xp.log(scale / xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
        return m * self._design.loglik - nobs * volume / 2

    @derived
    def _parameters(self) -> Array:
        m = len(self._static)
        return m * self.rank + m * (m + 1) // 2

    @derived
    def aic(self) -> Array:
        """It counts the residual covariance among the parameters."""
        return 2 * self._parameters - 2 * self.loglik

    @derived
    def bic(self) -> Array:
        """As `aic`, with the logarithm of `nobs` for each parameter."""
        return namespace(self.loglik).log(self._design._solution.nobs) * self._parameters - 2 * self.loglik

    @computed
    def residuals(self, kind: str = "response") -> Array:
        """As for `lm`, with a column for each response."""
        return self._each.residuals(kind).mT

    @computed
    def confint(self, level: float = 0.95, method: str = "wald") -> Array:
        """`(p, m, 2)`. `"bonferroni"` and `"scheffe"` hold for all the coefficients of all the responses together."""
        check_level(level)
        level = level if method in ("wald", "profile") else 1 - (1 - level) / len(self._static)
        return self._each.confint(level, method).swapaxes(-2, -3)

    @computed
    def predict(self, new: Any = None) -> Array:
        """`(k, m)`."""
        if new is None:
            return self.fitted
        columns = [self.response(j).predict(new) for j in range(len(self._static))]
        return namespace(*columns).stack(columns, axis=-1)

    def _at(self, new: Any, kind: str, level: float, weights: Any) -> tuple[Array, Array]:
        """The predictions, and each row's multiple of the residual covariance's root."""
        check_level(level)
        design, m = self._design, len(self._static)
        rows, precision = design._interval_rows(new, kind, None, None, weights)
        variance, df, _ = design._scale
        share = predictor_errors(design, rows.X) ** 2 / variance[..., None] + (
            0 if precision is None else 1 / precision
        )
        xp = namespace(share, level)
        left = xp.maximum(df - m + 1, 1e-3)
        return self.predict(new), xp.sqrt(share * (m * df / left * f_critical(1 - level, m, left))[..., None])

    @computed
    def interval(
        self, new: Any = None, kind: str = "mean", level: float = 0.95, combine: Any = None, *, weights: Any = None
    ) -> Array:
        """`(k, m, 2)` limits that, in each row, hold for all the responses together, or for all rows of `combine`."""
        (center, multiple), m = self._at(new, kind, level, weights), len(self._static)
        matrix = (
            np.eye(m, dtype=center.dtype)
            if combine is None
            else numbers_by_label(combine, self._static, "combine", fill=0)
        )
        if matrix.ndim not in (1, 2) or matrix.shape[-1] != m:
            raise DataError(f"combine has shape {matrix.shape}, but needs a column for each of the {m} responses")
        matrix, xp = matrix.reshape(-1, m), namespace(center, multiple, matrix)
        center = center @ matrix.T
        half = multiple[..., None] * xp.sqrt(((matrix @ self._spread) * matrix).sum(-1))[..., None, :]
        return xp.stack([center - half, center + half], axis=-1)

    @computed
    def prediction_region(self, row: Any, kind: str = "mean", level: float = 0.95, *, weights: Any = None) -> Region:
        """The ellipsoid for the responses' `"mean"` at one new row, or for a new `"observation"` there."""
        row = self._design._as_rows(row)
        if is_pandas(row) and row.ndim == 1:
            row = row.to_numpy()
        if not hasattr(row, "keys") and not hasattr(row, "columns") and np.ndim(row) < 2:
            row = as_numbers(row, "row").reshape(1, -1)
        center, multiple = self._at(row, kind, level, weights)
        if center.shape[-2] != 1:
            raise DataError(f"prediction_region takes one row, and was given {center.shape[-2]}")
        xp, missing = namespace(center), ~namespace(center).isfinite(center[..., 0, :].sum(-1) + multiple[..., 0])
        center = xp.where(missing[..., None], 0, center[..., 0, :])
        return Region.of(self._static, center, self._spread, multiple[..., 0], missing)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """By `(response, term)`; for a batch, by `(member, response, term)`, with `status`."""
        import pandas as pd

        if is_traced(self._spread):
            raise DataError("a table needs concrete numbers: return the result from the traced function first")
        table, lead = self._on_host._each.table(level), self._spread.shape[:-2]
        levels = [*map(range, lead), self._static, self.names]
        table.index = pd.MultiIndex.from_product(levels, names=[*["member"] * len(lead), "response", "term"])
        return table if lead else table.drop(columns="status")

    def _describe(self) -> Summary:
        design, batch = self._design, self._spread.ndim > 2
        table = self.table()[: 5 * len(self._static) * len(self.names) if batch else None]
        cells = table[["coef", "se", "stat", "pvalue", "lower", "upper"]].to_numpy()
        rows = [(*map(str, labels), *map(number, values)) for labels, values in zip(table.index, cells, strict=True)]
        notes = design._notes()[: 1 + batch]
        if not batch:
            fields = zip(self._static, self.r2, self.residual_cov, strict=True)
            lines = [(name, number(r2, 4), *map(number, row)) for name, r2, row in fields]
            notes += [
                "",
                "R-squared, and the residual covariance",
                *aligned([("", "R-squared", *self._static), *lines], 1),
            ]
        header = [*table.index.names[:-1], "", "coef", "se", "t", "p-value", "2.5%", "97.5%"]
        title = f"Multivariate least squares: {design._static.labels.formula or ', '.join(self._static)}"
        return Summary(title, header, rows, notes, table.index.nlevels)


def correlation(cov: Array) -> Array:
    xp = namespace(cov)
    variance = xp.diagonal(cov, axis1=-2, axis2=-1)
    scale = xp.sqrt(xp.where(variance > 0, variance, 1))
    return withhold(
        cov / scale[..., None] / scale[..., None, :], ~((variance[..., None] > 0) & (variance[..., None, :] > 0))
    )

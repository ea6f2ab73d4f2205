"""A regression row by row: fitted values, residuals, leverage and influence; and its variance inflation."""

from collections.abc import Callable

import numpy as np

from jaxstat.backend import Array, join, namespace
from jaxstat.engine.blocks import run_blocks
from jaxstat.engine.linalg import inverse_root
from jaxstat.engine.predictor import centred_rows, whitened
from jaxstat.engine.products import column_squares, weighted_products
from jaxstat.engine.withhold import withhold
from jaxstat.errors import check_choice
from jaxstat.families import CustomFamily
from jaxstat.results.base import computed, derived
from jaxstat.results.predictions import predict_block
from jaxstat.results.rows import Fitted, over_rows
from jaxstat.results.totals import FitTotals


class FitRows(FitTotals):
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
        """`"response"`, `"pearson"`, `"deviance"`, `"standardized"` or `"studentized"`; NaN where undefined."""
        check_choice("kind", kind, ("response", "pearson", "deviance", "standardized", "studentized"))
        if kind in ("standardized", "studentized"):
            return self._studentize(kind == "studentized")
        return self._residuals(kind)

    def _residuals(self, kind: str) -> Array:
        def residual(at: Fitted) -> Array:
            xp, weight = namespace(at.eta), 1
            for factor in (at.data.weights, at.data.trials):
                weight = weight if factor is None else weight * xp.where(at.used, factor, 1)
            if kind == "pearson":
                return withhold(weight**0.5 * at.family.pearson_residual(at.eta, at.rows.y), ~at.used)
            value = at.rows.y - at.family.mean_value(at.eta)
            if kind == "deviance":
                deviance = weight * at.family.deviance(at.eta, at.rows.y)
                value = xp.where(deviance > 0, xp.sign(value), 0) * xp.sqrt(xp.where(deviance > 0, deviance, 1))
            return withhold(value, ~at.used)

        return self._over_rows(residual)

    def _studentize(self, externally: bool) -> Array:
        family, xp = self._static.settings.family, namespace(self._solution.coef)
        left, deviance, undefined = self._unexplained("deviance")
        if not externally:
            return withhold(deviance / xp.sqrt(self._row_dispersion(undefined) * left), self._row_spent(undefined))
        square = deviance**2 + (1 - left) / left * self._unexplained("pearson")[1] ** 2
        if family.name not in ("binomial", "poisson"):
            df = self._per_row(self._scale[1]) - 1
            undefined = undefined | (df <= 0)
            rest = xp.maximum(self._per_row(self._deviance) - deviance**2 / left, 0)
            square = square * xp.where(undefined, 1, df) / xp.where(undefined, 1, rest)
        value = xp.sign(deviance) * xp.sqrt(xp.where(square > 0, square, 1))
        return withhold(value, self._row_spent(undefined))

    def _unexplained(self, kind: str) -> tuple[Array, Array, Array]:
        """One less the leverage, and a kind of residual, both harmless in the rows where they are undefined."""
        leverage, residual = self.leverage, self._pearson if kind == "pearson" else self._deviance_residuals
        xp = namespace(leverage)
        undefined = ~(leverage < 1) | xp.isnan(residual)
        return xp.where(undefined, 1, 1 - leverage), xp.where(undefined, 0, residual), undefined

    @derived
    def _pearson(self) -> Array:
        return self._residuals("pearson")

    @derived
    def _deviance_residuals(self) -> Array:
        return self._pearson if self._static.settings.family.is_least_squares else self._residuals("deviance")

    def _per_row(self, values: Array) -> Array:
        return values[..., None] if self._codes is None else values[self._codes]

    def _row_dispersion(self, undefined: Array) -> Array:
        if not self._static.settings.family.has_dispersion:
            return 1
        return namespace(undefined).where(self._row_spent(undefined), 1, self._per_row(self._scale[0]))

    def _row_spent(self, undefined: Array) -> Array:
        """`undefined`, and also the rows of members that have no residual variation to scale by."""
        return undefined | self._per_row(self._is_exact) if self._static.settings.family.has_dispersion else undefined

    @derived
    def cooks_distance(self) -> Array:
        """R's. NaN in a row of leverage 1."""
        left, pearson, undefined = self._unexplained("pearson")
        rank = namespace(left).maximum(self._per_row(self.rank), 1).astype(left.dtype)
        value = (pearson / left) ** 2 * (1 - left) / (self._row_dispersion(undefined) * rank)
        return withhold(value, self._row_spent(undefined))

    @derived
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, for one occurrence of each row. NaN in a separated row."""

        # An iterated fit's information is formed within its tolerance of the estimate.
        settings = self._static.settings
        error = float(np.finfo(settings.dtype).eps) ** 0.77 if settings.family.is_least_squares else 10 * settings.tol

        def of_part(fit: FitRows) -> Array:
            root = fit._expected_root
            xp, lost = namespace(root), ~root.any((-2, -1))[..., None]

            def of_rows(X: Array, weight: Array, _: Array, __: Array) -> Array:
                white = whitened(X, root, fit._solution.shift, settings.intercept)
                value = weight * column_squares(white)
                return withhold(xp.where(value > 1 - error, 1, value), (weight == 0) | lost)

            return join(fit._weighted_rows(of_rows), -1)

        return self._by_rows(of_part)

    @derived
    def vif(self) -> Array:
        """For each column but the intercept: how much the other columns multiply its coefficient's variance."""
        is_slope = np.array(self.names) != "Intercept"

        def of_part(fit: FitRows) -> Array:
            root, ridge = fit._expected_root, fit._fixed.ridge

            def total(power: int, centre: Array) -> Array:
                def of_rows(X: Array, weight: Array, _: Array, freq: Array) -> Array:
                    rows = centred_rows(X, fit._solution.shift, fit._static.settings.intercept)
                    return (weight * freq)[..., None, :] @ (rows - centre) ** power

                return sum(fit._weighted_rows(of_rows))

            centre: Array = 0
            if not is_slope.all():
                sums = total(1, 0)
                centre = sums / namespace(sums).where(sums[..., ~is_slope] != 0, sums[..., ~is_slope], 1)
            spread = total(2, centre)[..., 0, :]
            value = (spread if ridge is None else spread + ridge) * (root**2).sum(-1)
            return withhold(value, ~fit.estimated | (root == 0).all(-1))[..., is_slope]

        return self._by_parts(of_part)

    @derived
    def _expected_root(self) -> Array:
        """A root of the inverse expected information, with any extra parameters held fixed."""
        solution = self._solution
        if solution.expected_root is not None or self._static.settings.family.is_canonical:
            return solution.root if solution.expected_root is None else solution.expected_root

        def excess(X: Array, weight: Array, observed: Array, freq: Array) -> Array:
            white = whitened(X, solution.root, solution.shift, self._static.settings.intercept)
            return weighted_products(white, (weight - observed) * freq)

        p = solution.coef.shape[-1]
        ratio = np.eye(p, dtype=solution.coef.dtype) + sum(self._weighted_rows(excess))
        return solution.root @ inverse_root(ratio.reshape(-1, p, p)).reshape(ratio.shape)

    def _weighted_rows(self, function: Callable[[Array, Array, Array, Array], Array]) -> list[Array]:
        """On blocks of rows, with one occurrence's expected and observed weight, and its frequency."""
        settings, solution, data = self._static.settings, self._solution, self._data
        xp, family = namespace(solution.coef, *data), settings.family
        is_observed = isinstance(family, CustomFamily) and not {"mean", "variance"} <= family.programs.keys()

        def of_block(at: slice) -> Array:
            fitted = self._at_estimate(data.rows(at))
            part, used = fitted.data, fitted.used & xp.isfinite(fitted.eta)
            freq = 1 if part.freq is None else xp.where(used, part.freq, 1)
            observed = expected = xp.where(used, fitted.rows.weight, 0) / freq
            if not family.is_least_squares:
                eta = xp.where(used, fitted.eta, family.harmless_eta)
                observed = xp.where(used, observed * fitted.family.derivatives(eta, fitted.rows.y)[1], 0)
                if is_observed or family.is_canonical:
                    expected = observed
                else:
                    expected = xp.where(used, expected * fitted.family.expected_curvature(eta), 0)
            return function(part.X, expected, observed, freq)

        return run_blocks(of_block, self._row_blocks(), "evaluating")

"""The result of `lm`."""

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.predictor import whitened
from jaxstat.engine.problem import Problem, recentre
from jaxstat.engine.products import matvec
from jaxstat.engine.spectra import singular
from jaxstat.engine.withhold import withhold
from jaxstat.errors import Status
from jaxstat.inference.distributions import f_tail
from jaxstat.inference.estimate import Estimate, Test
from jaxstat.results.base import derived
from jaxstat.results.fit import Fit
from jaxstat.results.tables import aligned, count, number


class LinearFit(Fit):
    """A least-squares fit. Sums of squares are about the mean if the columns span a constant, else about zero."""

    @derived
    def rss(self) -> Array:
        """The residual sum of squares."""
        return withhold(self._solution.pearson, self._failed)

    @derived
    def tss(self) -> Array:
        """The total sum of squares."""
        return withhold(self._variation[0], self._failed)

    @derived
    def ess(self) -> Array:
        """The regression sum of squares."""
        return withhold(self._explained, self._failed)

    @derived
    def sigma(self) -> Array:
        """The residual standard error, with divisor `df_resid`."""
        variance, _, spent = self._scale
        return withhold(namespace(variance).sqrt(variance), spent)

    @derived
    def sigma_mle(self) -> Array:
        """`sigma`, with divisor `nobs`."""
        solution = self._solution
        xp = namespace(solution.nobs)
        fitted = solution.status < Status.NOT_CONVERGED
        return withhold(
            xp.sqrt(xp.where(fitted, solution.pearson, 1) / xp.where(fitted, solution.nobs, 1)), self._failed
        )

    @derived
    def r2(self) -> Array:
        """`ess / tss`."""
        total, flat = self._variation
        return withhold(self._explained / namespace(total).where(flat, 1, total), flat)

    @derived
    def adj_r2(self) -> Array:
        """`r2`, with each sum of squares over its degrees of freedom."""
        (total, flat), (variance, _, spent) = self._variation, self._scale
        ratio = variance * (self._solution.nobs - self._has_constant) / namespace(total).where(flat, 1, total)
        return withhold(1 - ratio, flat if spent is None else flat | spent)

    @derived
    def f_test(self) -> Test:
        """The test that every coefficient but the constant is zero."""
        variance, df, _ = self._scale
        xp, shown_df = namespace(variance), self.df_resid
        terms = self.rank - self._has_constant
        missing = self._variation[1] | (terms == 0) | self._is_exact
        df1 = xp.maximum(terms, 1).astype(variance.dtype)
        stat = self._explained / df1 / xp.where(missing, 1, variance)
        if self._static.sandwich is not None:
            stat, df = self._robust_f(df1), self._estimate.df
            missing, shown_df = missing | xp.isnan(stat), shown_df if self.n_clusters is None else self.n_clusters - 1
        return Test(withhold(stat, missing)[()], (terms, shown_df), withhold(f_tail(stat, df1, df), missing)[()])

    @derived
    def condition_number(self) -> Array:
        """The ratio of the weighted design's extreme singular values, in the columns' own units."""
        solution = self._solution
        values = singular(recentre(solution.root.mT, -solution.shift[..., None, :]))[0]
        xp, aliased = namespace(values), self.rank < values.shape[-1]
        failed = solution.status >= Status.NOT_CONVERGED
        ratio = values[..., 0] / xp.where(aliased | failed, 1, values[..., -1])
        return withhold(ratio, aliased | failed, xp.where(failed, xp.nan, xp.inf).astype(ratio.dtype))

    def _robust_f(self, df1: Array) -> Array:
        """The Wald form on the sandwich covariance, in coordinates where the design is orthonormal."""
        settings, solution, (matrix, undefined, noise, _, blind) = self._static.settings, self._solution, self._meat
        xp, p = namespace(matrix), solution.coef.shape[-1]

        def moments(fit: LinearFit) -> tuple[Array, Array]:
            def of_rows(data: Problem, _: slice) -> tuple[Array, Array]:
                at, solution = fit._at_estimate(data), fit._solution
                white = whitened(at.data.X, solution.root, solution.shift, settings.intercept)
                weight, offset = xp.where(at.used, at.rows.weight, 0), 0 if at.rows.offset is None else at.rows.offset
                return matvec(white, weight), matvec(white, weight * (at.eta - offset))

            return fit._sum_over_rows(of_rows)

        constant, fitted = self._by_parts(moments)
        constant = constant * (self._has_constant / xp.sqrt(xp.where(self._weight > 0, self._weight, 1)))[..., None]
        # The hypothesis is about every direction that is fitted, but for the constant's.
        others = (
            xp.eye(p, dtype=matrix.dtype) * (solution.root != 0).any(-2)[..., None]
            - constant[..., None] * constant[..., None, :]
        )
        size = xp.sqrt(xp.diagonal(matrix, axis1=-2, axis2=-1).mean(-1))[..., None, None]
        filled = others @ matrix @ others + size**2 * (xp.eye(p, dtype=matrix.dtype) - others)
        blind = None if blind is None else others @ blind @ others
        axes = xp.eye(p, dtype=matrix.dtype) + 0 * matrix
        joint = Estimate(matvec(others, fitted), axes, None, meat=filled, noise=noise, blind=blind)
        return xp.where(undefined, xp.nan, joint.test(0, "two-sided").stat / df1)

    @derived
    def _explained(self) -> Array:
        xp = namespace(self._solution.pearson)
        explained = xp.maximum(self._variation[0] - self._solution.pearson, 0)
        return xp.where(self.rank > self._has_constant, explained, 0)

    def _kind(self) -> str:
        return "Least squares"

    def _variance_table(self) -> list[str]:
        terms, constant = self.f_test.df[0], self._has_constant
        sources = [
            ("Regression", terms, self.ess),
            ("Residual", self.df_resid, self.rss),
            ("Total", self.nobs - constant, self.tss),
        ]
        cells = [
            (name, count(df), number(total, 6), number(total / df if df > 0 else np.nan, 6))
            for name, df, total in sources
        ]
        return ["", *aligned([("Source", "df", "Sum of squares", "Mean square"), *cells], 1), ""]

    def _statistics(self) -> list[str]:
        test, about = self.f_test, "" if self._has_constant else " (about zero: the model has no constant)"
        return [
            *self._variance_table(),
            f"Residual standard error {number(self.sigma)}; R-squared {number(self.r2, 4)}, "
            f"adjusted {number(self.adj_r2, 4)}{about}",
            f"F = {number(test.stat)} on ({count(test.df[0])}, {count(test.df[1])}) degrees of freedom, "
            f"p = {number(test.pvalue, 3)}",
        ]

"""A regression's coefficients and their covariance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, every, namespace
from jaxstat.engine.gaps import missing_coefficients, missing_combinations
from jaxstat.engine.problem import Problem, joint_root, recentre
from jaxstat.engine.products import matvec, vecmat
from jaxstat.engine.profile import profile_coefficients
from jaxstat.engine.withhold import withhold, without_derivative
from jaxstat.errors import Status
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import Estimate
from jaxstat.inference.sandwich import Meat, Tally, may_have_own_columns, meat, tally
from jaxstat.results.base import HOST, TRACED, computed, derived
from jaxstat.results.passes import FitPasses
from jaxstat.results.rows import one_member_axis
from jaxstat.results.scores import blind_spots, cluster_count, is_well_conditioned, row_influence, row_scores

_LINEAR_DIGITS, _ITERATED_DIGITS = 0.92, 0.8
"""A fit is exact if it matches the responses to this share of their digits."""


class FitEstimates(FitPasses):
    @derived
    def rank(self) -> Array:
        """The number of coefficients that are not aliased."""
        coef, gaps = self._solution.coef, self._solution.gaps
        aliased = namespace(coef).zeros(coef.shape[:-1], int) if gaps is None else gaps.aliased.sum(-1).astype(int)
        return coef.shape[-1] - aliased

    @property
    def _other_parameters(self) -> int:
        return self._static.settings.family.has_dispersion + len(self._static.settings.family.extra)

    @derived
    def _scale(self) -> tuple[Array, Array, Array]:
        """The dispersion, its degrees of freedom, and the members that have none left, for which both are 1."""
        solution = self._solution
        xp = namespace(solution.nobs)
        df = solution.nobs - (
            solution.coef.shape[-1] if solution.gaps is None else self.rank.astype(solution.nobs.dtype)
        )
        spent = (df <= 0) | (solution.status >= Status.NOT_CONVERGED.value)
        if self._place == HOST and not np.count_nonzero(spent):
            return solution.pearson / df, df, None
        df = xp.where(spent, 1, df)
        return xp.where(spent, 1, solution.pearson / df), df, spent

    @derived
    def _rounding(self) -> Array:
        """The Pearson statistic that rounding alone could give; zero where the fit's own is plainly more."""
        solution, family = self._solution, self._static.settings.family
        if not family.has_dispersion or self._is_plainly_inexact:
            return 0 * solution.nobs
        eps = float(np.finfo(solution.nobs.dtype).eps)
        if not family.is_least_squares:
            # The mean's square over its variance, which an inverse link and an iteration each blur further.
            size = self._total(lambda at: at.rows.weight * at.family.pearson_residual(at.eta, 0 * at.rows.y) ** 2)
            return eps ** (2 * _ITERATED_DIGITS) * size
        origin = ((solution.coef * solution.shift) ** 2).sum(-1)
        size = self._total(lambda at, origin: at.rows.weight * (at.rows.y**2 + origin), origin, with_design=False)
        return eps ** (2 * _LINEAR_DIGITS) * size

    @property
    def _is_plainly_inexact(self) -> bool:
        """Of every member, by its solution alone: its fitted values' size is about that of its t statistics."""
        solution, family = self._solution, self._static.settings.family
        if self._place != HOST or (family.has_units and self._held_data.offset is not None):
            return False
        root = solution.root if solution.root.ndim != 3 or solution.root.strides[0] else solution.root[:1]
        variance = np.vecdot(root, root)
        squares = solution.coef**2 + (not family.has_units)
        squares[..., 0] += ((solution.coef * solution.shift) ** 2).sum(-1)
        size = (squares / np.where(variance > 0, variance, np.inf)).sum(-1)
        is_clear = solution.pearson > float(np.finfo(size.dtype).eps) ** 0.75 * size
        return every((is_clear & (size > 0)) | (solution.status >= Status.NOT_CONVERGED.value))

    @derived
    def _is_exact(self) -> Array:
        """Of a family with a dispersion: the members that have no residual variation beyond rounding."""
        exact, spent = self._solution.pearson <= self._rounding, self._scale[2]
        return exact if spent is None else exact | spent

    def _for_tests(self, estimate: Estimate) -> Estimate:
        if not self._static.settings.family.has_dispersion or (self._place == HOST and not self._is_exact.any()):
            return estimate
        return estimate._replace(exact=self._is_exact)

    @property
    def _covariance_root(self) -> Array:
        solution = self._solution
        return joint_root(solution) if solution.expected_root is None else solution.expected_root

    def _with_errors(self, value: Array, root: Array, missing: Callable[[], tuple[Array, Array]]) -> Estimate:
        """An estimate from its value and its root at unit dispersion; `missing` gives its mask and what fills it."""
        solution, df, spent = self._solution, None, None
        if self._static.settings.family.has_dispersion:
            dispersion, df, spent = self._scale
            root = root if self._static.sandwich else root * namespace(root).sqrt(dispersion)[..., None, None]
        if solution.gaps is None and spent is None and self._failed is None:
            return Estimate(value, root, df)
        no_value, fill = missing()
        on_edge = (solution.status >= Status.SEPARATED) & (solution.root == 0).all((-2, -1))
        no_error = no_value | (on_edge if spent is None else on_edge | spent)[..., None]
        return Estimate(withhold(value, on_edge[..., None], value), root, df, no_value, fill, no_error)

    @derived
    def _by_likelihood(self) -> Estimate:
        return self._uncentred(self._covariance_root, self._solution.shift, lambda root: root)

    @derived
    def _marginal(self) -> Estimate:
        """In a batch, each row of the root is cut down to its length; and only once, if the members share it."""
        root, shift = self._covariance_root, self._solution.shift
        if self._place != HOST or self._static.sandwich or root.ndim != 3:
            return self._estimate
        members = slice(None) if root.strides[0] else slice(1)
        shape = (*shift.shape, 1)
        return self._uncentred(
            root[members], shift[members], lambda a: np.broadcast_to(np.vecdot(a, a)[..., None] ** 0.5, shape)
        )

    def _uncentred(self, root: Array, shift: Array, reduce: Callable[[Array], Array]) -> Estimate:
        model, solution = self._static, self._solution
        value, root = solution.coef, root[..., : solution.coef.shape[-1], :]
        if model.settings.intercept:
            value, root = recentre(value, -solution.shift), recentre(root.mT, -shift[..., None, :]).mT
        return self._with_errors(
            value, reduce(root), lambda: missing_coefficients(solution, model.pinned, model.settings.intercept)
        )

    @property
    def _root_with_extras(self) -> Array:
        """For a mean that the extras move. The expected information is of the coefficients alone."""
        solution = self._solution
        if solution.expected_root is None or not self._static.settings.family.is_custom:
            return self._covariance_root
        return joint_root(solution._replace(root=solution.expected_root))

    def _combine(self, rows: Array) -> Estimate:
        """`rows` may go on to the extras. Centring it first keeps its digits where the columns' means are large."""
        model, solution, p = self._static, self._solution, self._solution.coef.shape[-1]
        root = self._root_with_extras if rows.shape[-1] > p else self._covariance_root
        centred = rows[..., :p] - rows[..., :1] * solution.shift[..., None, :]
        combined = centred @ root[..., :p, :]
        if rows.shape[-1] == root.shape[-2] > p:
            combined = combined + rows[..., p:] @ root[..., p:, :]
        missing = partial(
            missing_combinations, solution, model.pinned, model.settings.intercept, rows[..., :p], centred
        )
        estimate = self._with_errors(matvec(centred, solution.coef), combined, missing)
        return self._sandwiched(estimate)._replace(span=self.rank)

    @derived
    def _meat(self) -> Meat:
        def of_part(fit: FitEstimates) -> Meat:
            data, kind, root = fit._data, str(fit._static.sandwich), fit._covariance_root
            count = cluster_count(fit)
            # Sums are cheaper to whiten than rows. Those of products then lose twice the digits.
            later = fit._place != TRACED and root.shape[-2] == len(fit.names) and kind in ("HC0", "HC1")
            later = later and (count is not None or is_well_conditioned(root))

            def of_rows(rows: Problem, _: slice) -> Tally:
                scores = row_scores(fit, rows, None if later else root, kind in ("HC2", "HC3"))[0]
                return tally(kind, scores, rows.cluster, rows.copies, count)

            total = fit._sum_over_rows(of_rows, 2 * (count or 0))
            if later:
                half = root.mT @ total.products
                total = total._replace(products=half @ root if count is None else half, score=vecmat(total.score, root))
            is_penalised = fit._static.settings.firth or data.ridge is not None
            found = meat(kind, total, fit.rank, not is_penalised)
            is_worth_a_pass = is_penalised or may_have_own_columns(total)
            return found._replace(blind=blind_spots(fit, root) if is_worth_a_pass else np.zeros_like(found.matrix))

        found = self._by_parts(of_part, self._held_data.cluster is None)
        xp, eps = namespace(found.noise), float(np.finfo(found.noise.dtype).eps)
        if not self._static.settings.family.has_dispersion:
            return found._replace(noise=found.noise + eps)
        # An exact fit's errors are rounding by any method, and stay as they are.
        noise = found.noise + (eps * self._scale[0] + self._rounding / self._scale[1])[..., None]
        return found._replace(noise=xp.where(self._is_exact[..., None], 0, noise))

    @computed
    def influence(self) -> Array:
        """`(n, p)`: the derivative of `coef` in each row's frequency. NaN in a dropped row."""
        return self._by_rows(row_influence, len(self.names))

    def _profile(self, level: float) -> Array:
        self._check_profile(level)

        def of_part(fit: FitEstimates) -> Array:
            estimate, lead = fit._estimate, fit._solution.status.shape
            xp, sides = namespace(estimate.value), np.array([-np.inf, np.inf])
            one = xp.ones(lead, estimate.value.dtype)
            dispersion = fit._scale[0] if estimate.df is not None else one
            critical = one * xp.sqrt(f_critical(1 - level, 1, np.inf if estimate.df is None else estimate.df)).astype(
                one.dtype
            )
            has_test = xp.isfinite(fit.stat)
            endless = fit.coef[..., None] == sides
            wanted = has_test[..., None] | (xp.isinf(fit.coef)[..., None] & ~endless)
            flat = jax.tree.map(
                lambda a: a.reshape(-1, *a.shape[len(lead) :]), (fit._solution, critical, dispersion, wanted)
            )
            data = one_member_axis(fit._data.for_engine()._replace(start=None), lead).astype(one.dtype)
            given: tuple[Any, ...] = (data, *flat)
            if xp is not np:
                given = jax.lax.stop_gradient((jax.tree.map(xp.asarray, data), *flat))
            limits = profile_coefficients(fit._static.settings, *given)
            limits = xp.where(endless, sides, limits.reshape(wanted.shape))
            return without_derivative(limits, estimate.value[..., None])

        return self._by_parts(of_part)

"""What every regression result has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.new_rows import read_new_rows
from jaxstat.engine.batch import gather
from jaxstat.engine.gaps import missing_coefficients, missing_combinations
from jaxstat.engine.linalg import matvec
from jaxstat.engine.problem import Problem, Settings, joint_root, recentre
from jaxstat.engine.profile import profile_coefficients
from jaxstat.engine.solve import solve
from jaxstat.engine.withhold import withhold, without_derivative
from jaxstat.errors import DataError, Status, check_choice
from jaxstat.families import get_family
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import Estimate
from jaxstat.inference.sandwich import meat
from jaxstat.results.base import HOST, computed, derived
from jaxstat.results.members import FitMembers, Model
from jaxstat.results.predictions import predict_block, predict_new
from jaxstat.results.rows import Block, Fitted, at_estimate, over_rows
from jaxstat.results.scores import row_influence, row_scores
from jaxstat.results.tables import MAX_PRINTED_MEMBERS


class Fit(FitMembers):
    """One fit or a batch of them. In a batch every number has a leading member axis."""

    @derived
    def rank(self) -> Array:
        coef, gaps = self._solution.coef, self._solution.gaps
        aliased = namespace(coef).zeros(coef.shape[:-1]) if gaps is None else gaps.aliased.sum(-1)
        return (coef.shape[-1] - aliased).astype(int)

    @property
    def _other_parameters(self) -> int:
        return self._static.settings.family.has_dispersion + len(self._static.settings.family.extra)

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
            return self._sandwiched(Estimate(value, root, df))
        no_value, fill = missing()
        on_edge = (solution.status >= Status.SEPARATED) & (solution.root == 0).all((-2, -1))
        no_error = no_value | (on_edge if spent is None else on_edge | spent)[..., None]
        return self._sandwiched(
            Estimate(withhold(value, on_edge[..., None], value), root, df, no_value, fill, no_error)
        )

    @derived
    def _estimate(self) -> Estimate:
        model, solution = self._static, self._solution
        value, root = solution.coef, self._covariance_root[..., : solution.coef.shape[-1], :]
        if model.settings.intercept:
            back = -solution.shift
            value, root = recentre(value, back), recentre(root.mT, back[..., None, :]).mT
        return self._with_errors(
            value, root, lambda: missing_coefficients(solution, model.pinned, model.settings.intercept)
        )

    def _combine(self, rows: Array) -> Estimate:
        """`rows` may go on to the extras. Centring it first keeps its digits where the columns' means are large."""
        model, solution, root = self._static, self._solution, self._covariance_root
        p = solution.coef.shape[-1]
        centred = rows[..., :p] - rows[..., :1] * solution.shift[..., None, :]
        combined = centred @ root[..., :p, :]
        if rows.shape[-1] == root.shape[-2] > p:
            combined = combined + rows[..., p:] @ root[..., p:, :]
        missing = partial(missing_combinations, solution, model.pinned, model.settings.intercept, centred)
        return self._with_errors(matvec(centred, solution.coef), combined, missing)._replace(span=self.rank)

    @derived
    def _meat(self) -> tuple[Array, Array]:
        def of_part(fit: Fit) -> tuple[Array, Array]:
            settings, data = fit._static.settings, fit._unchecked_data
            scores = row_scores(settings, data, fit._solution, fit._covariance_root, settings.expected)[0]
            return meat(str(fit._static.sandwich), scores, fit.rank, data.cluster, data.copies)

        return self._by_parts(of_part)

    @computed
    def influence(self) -> Array:
        """`(n, p)`: the derivative of `coef` in each row's frequency. NaN in a dropped row."""

        def of_part(fit: Fit) -> Array:
            values, complete = row_influence(fit._static.settings, fit._unchecked_data, fit._solution)
            plain = type(fit)(fit._static._replace(sandwich=None), fit._arrays)
            on_edge = (fit._solution.root == 0).all((-2, -1))[..., None]
            return withhold(values, ~complete[..., None] | (~plain.estimated | on_edge)[..., None, :])

        groups = self._static.groups
        if groups is None:
            return self._by_parts(of_part)
        values = np.full((len(groups.codes), len(self.names)), np.nan)
        for i, member in enumerate(self):
            values[groups.rows(i)] = of_part(member)
        return values

    def _profile(self, level: float) -> Array:
        self._check_profile(level)

        def of_part(fit: Fit) -> Array:
            estimate, lead = fit._estimate, fit._solution.status.shape
            xp, sides = namespace(estimate.value), np.array([-np.inf, np.inf])
            one = xp.ones(lead, estimate.value.dtype)
            dispersion = fit._scale[0] if estimate.df is not None else one
            critical = one * xp.sqrt(f_critical(1 - level, 1, np.inf if estimate.df is None else estimate.df)).astype(
                one.dtype
            )
            endless = fit.coef[..., None] == sides
            wanted = xp.isfinite(fit.se)[..., None] | (xp.isinf(fit.coef)[..., None] & ~endless)
            flat = jax.tree.map(
                lambda a: a.reshape(-1, *a.shape[len(lead) :]), (fit._solution, critical, dispersion, wanted)
            )
            data = _one_member_axis(fit._unchecked_data.for_engine()._replace(start=None), lead).astype(one.dtype)
            given: tuple[Any, ...] = (data, *flat)
            if xp is not np:
                given = jax.lax.stop_gradient((jax.tree.map(xp.asarray, data), *flat))
            limits = profile_coefficients(fit._static.settings, *given)
            limits = xp.where(endless, sides, limits.reshape(wanted.shape))
            return without_derivative(limits, estimate.value[..., None])

        return self._by_parts(of_part)

    # Likelihood

    def _total(self, term: Callable[[Fitted, Block], Array], *values: Array) -> Array:
        """The sum of `term` over each member's rows in use."""

        def terms(block: Block) -> Array:
            fitted = at_estimate(block, self._static.settings, with_zero_freq=True)
            return namespace(fitted.eta).where(fitted.used, term(fitted, block), 0)

        total = over_rows(terms, self._data, self._solution, self._codes, values, total=True)
        # A failed member has no rows in use; this gives `withhold` a route to its data.
        return total + 0 * self._solution.pearson

    @derived
    def _deviance(self) -> Array:
        family = self._static.settings.family
        if family.is_least_squares:
            return self._solution.pearson
        total = self._total(lambda at, _: at.rows.weight * at.family.deviance(at.eta, at.rows.y))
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
            value = at.family.log_density(at.eta, at.rows.y, weights, trials, *block.values)
            return value if freq is None else freq * value

        fitted = self._solution.status < Status.NOT_CONVERGED
        dispersion = (
            xp.where(fitted, self._deviance, 1) / xp.where(fitted, nobs, 1) if family.has_dispersion else 1 + 0 * nobs
        )
        return withhold(self._total(density, dispersion), self._failed)

    def _refit(self, settings: Settings, **fields: Array) -> "Fit":
        """Another model on the same rows."""
        data = self._data._replace(start=None, ridge=None)
        y = fields.pop("y", data.y)
        xp = namespace(y, *data)
        dropped = xp.isnan(data.X).any(-1)
        if data.offset is not None:
            dropped = dropped | xp.isnan(data.offset)
        data = data._replace(y=xp.where(dropped, xp.nan, y), **fields)
        lead, groups = self._solution.status.shape, self._static.groups
        if groups is not None and data.size is not None:
            # Groups that differ in a parameter are fitted one by one.
            members = (data.rows(groups.rows(i)).members(i) for i in range(len(self)))
            solution = gather(settings, [solve(settings, member) for member in members])
        elif groups is None and lead:
            solution = solve(settings, _one_member_axis(data, lead))
            solution = jax.tree.map(
                lambda a: xp.broadcast_to(a, (np.prod(lead), *a.shape[data.size is not None :])).reshape(
                    lead + a.shape[data.size is not None :]
                ),
                solution,
            )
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
        misfit = self._refit(plain, y=ones, offset=None, parameters=None)._solution.pearson
        return misfit <= float(np.finfo(settings.dtype).eps) ** 1.4 * self._weight

    @derived
    def _weight(self) -> Array:
        return self._total(lambda at, _: at.rows.weight)

    def _average(self, values: Callable[[Fitted], Array]) -> Array:
        weight = self._weight
        return self._total(lambda at, _: at.rows.weight * values(at)) / namespace(weight).where(weight > 0, weight, 1)

    @derived
    def _variation(self) -> tuple[Array, Array]:
        """The total sum of squares, and where there is none beyond rounding for the model to explain."""

        def response(at: Fitted) -> Array:
            return at.rows.y if at.rows.offset is None else at.rows.y - at.rows.offset

        centre = self._average(response) * self._has_constant
        total = self._total(lambda at, block: at.rows.weight * (response(at) - block.values[0]) ** 2, centre)
        rounding = 16 * float(np.finfo(total.dtype).eps) * centre
        return total, total <= rounding**2 * self._weight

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

        def residual(block: Block) -> Array:
            at = at_estimate(block, settings)
            xp = namespace(at.eta)
            weight = xp.ones((), at.eta.dtype)
            for factor in (block.problem.weights, block.problem.trials):
                weight = weight if factor is None else weight * xp.where(at.used, factor, 1)
            value = at.rows.y - at.family.mean(at.eta).value
            if kind == "pearson":
                value = xp.sqrt(weight) * at.family.pearson_residual(at.eta, at.rows.y)
            if kind == "deviance":
                deviance = weight * at.family.deviance(at.eta, at.rows.y)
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
        self._codes_rowwise  # noqa: B018
        rows = read_new_rows(new, offset, by, model.labels, self._unchecked_data.offset is not None, model.groups)
        return predict_new(self, rows, scale == "link")

    @derived
    def _codes_rowwise(self) -> bool:
        """True, or an error if the formula would mean something else on new rows."""
        model = self._static
        if model.labels.coding is not None and model.labels.coding.spec is not None and model.origin is not None:
            from jaxstat.data.coding import check_rowwise

            check_rowwise(model.labels.coding, model.origin.frame, self._unchecked_data.X, model.origin.rows)
        return True

    # Output

    def _title(self) -> str:
        labels = self._static.labels
        return f"{self._kind()}: {labels.formula or labels.response}"

    def _kind(self) -> str:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        labels, single, notes = self._static.labels, self.coef.ndim == 1, super()._notes()
        if self._codes is not None and (self._codes < 0).any():
            notes.append(f"{(self._codes < 0).sum():,} rows dropped for a missing group")
        events = [
            f"The event is {name} = {event!r}" for name, event in labels.events if not single or name == labels.response
        ]
        in_days = labels.coding.in_days if labels.coding else ()
        return (
            notes
            + events[:MAX_PRINTED_MEMBERS]
            + [f"{name} is in days (dates count from 1970-01-01)" for name in in_days]
        )

    def _explain_status(self) -> str:
        gaps, family, parts = self._solution.gaps, self._static.settings.family, []
        if self.status >= Status.NOT_CONVERGED:
            return super()._explain_status()
        if gaps is not None and self.status == Status.SEPARATED:
            advice = (
                "; firth=True gives finite estimates"
                if family.allows_firth and self._unchecked_data.ridge is None
                else ""
            )
            parts.append(
                f"the data are separated, so there is no finite estimate for {self._named(gaps.limits != 0)}{advice}"
            )
        if self.status == Status.BOUNDARY and self._solution.root.any():
            parts.append("the counts are not overdispersed, so 'theta' is infinite and the fit is the Poisson's")
        elif self.status == Status.BOUNDARY:
            parts.append(
                f"the maximum puts a mean on the edge of its range, "
                f"so {self._named(self.estimated)} have no standard errors"
            )
        if gaps is not None and gaps.aliased.any():
            parts.append(f"aliased with earlier columns, and not estimated: {self._named(gaps.aliased > 0)}")
        return "; ".join(parts)


def _one_member_axis(data: Problem, lead: tuple[int, ...]) -> Problem:
    """The engine takes one member axis, of full length. A result may have several, and some of length 1."""
    xp = namespace(*data)

    def flatten(field: Array, axes: int) -> Array:
        return xp.broadcast_to(field, lead + field.shape[-axes:]).reshape(int(np.prod(lead)), *field.shape[-axes:])

    return Problem(*(flatten(a, 1 + (a is data.X)) if own else a for a, own in zip(data, data.batched, strict=True)))

"""The result of `glm`."""

from typing import Any

from jaxstat.backend import Array, namespace
from jaxstat.data.matching import numbers_by_label
from jaxstat.engine.problem import joint_root
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, Status
from jaxstat.families import GLMFamily, get_family
from jaxstat.families.family import POISSON_LOG_THETA
from jaxstat.inference.estimate import Estimate
from jaxstat.results.base import computed, derived
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Fitted
from jaxstat.results.tables import number


class GLMFit(Fit):
    """A generalized linear model's fit."""

    @property
    def family(self) -> str:
        """The family's name."""
        return self._static.settings.family.name

    @property
    def link(self) -> str | None:
        """The link's name; None for a `Family`."""
        family = self._static.settings.family
        return family.link.name if isinstance(family, GLMFamily) else None

    @property
    def extra(self) -> dict[str, Array]:
        """The estimates of a `Family`'s further parameters."""
        return self._extras(self._extra_estimate[0])

    @property
    def extra_se(self) -> dict[str, Array]:
        """The standard errors of `extra`."""
        return self._extras(self._extra_estimate[1])

    def _extras(self, values: Array) -> dict[str, Array]:
        family = self._static.settings.family
        return {name: values[..., i][()] for i, name in enumerate(family.extra) if family.is_custom}

    @derived
    def _extra_estimate(self) -> tuple[Array, Array]:
        solution = self._solution
        if solution.extra is None:
            return None, None
        failed = (solution.status >= Status.NOT_CONVERGED)[..., None] | (solution.extra != solution.extra)
        root, lost = solution.extra_root[..., len(self.names) :, :], failed | (solution.extra_root == 0).all(-2)
        estimate = Estimate(solution.extra, root, None, failed, None, lost)
        if self._static.sandwich is not None and solution.expected_root is None:
            estimate = self._sandwiched(estimate._replace(root=joint_root(solution)[..., len(self.names) :, :]))
        return estimate.coef(), estimate.se()

    @derived
    def theta(self) -> Array:
        """The negative binomial's: the variance is `mean + mean**2 / theta`."""
        if self.family != "negative_binomial":
            raise DataError(f"theta belongs to the negative binomial family, and this fit's is {self.family}")
        solution = self._solution
        log_theta = self._family.parameters[0][..., 0] + 0 * solution.nobs
        xp, failed = namespace(log_theta), solution.status >= Status.NOT_CONVERGED
        return withhold(xp.exp(log_theta), failed | (log_theta >= POISSON_LOG_THETA), xp.where(failed, xp.nan, xp.inf))

    @computed
    def odds_ratios(self, level: float = 0.95, change: Any = 1) -> Array:
        """`(p, 3)`: the odds ratio for a `change` in each column, and its Wald limits."""
        if self.link != "logit" or not self._static.settings.family.is_binomial:
            raise DataError("odds_ratios needs a binomial fit with the logit link")
        change = numbers_by_label(change, self.names, "change", fill=1)
        if change.shape not in ((), (len(self.names),)):
            raise DataError(f"change has shape {change.shape}, but must be one number or one for each coefficient")
        estimate = self._for_tests(self._estimate)
        xp, missing = namespace(estimate.value, change), estimate.lacks_test()
        root = estimate.root * change[..., None]
        root = root if missing is None else xp.where(missing[..., None], 1, root)
        safe = estimate._replace(
            value=estimate.value * change, root=root, no_error=None, noise=None, exact=None, blind=None
        )
        ratio = withhold(xp.exp(safe.value), estimate.no_value, xp.exp(self.coef * change))
        limits = withhold(xp.exp(safe.limits(level, "wald")), None if missing is None else missing[..., None])
        return xp.concatenate([ratio[..., None], limits], axis=-1)

    @derived
    def deviance(self) -> Array:
        """As R's. A `Family` has none."""
        return withhold(self._deviance, self._failed)

    @derived
    def null_deviance(self) -> Array:
        """Of the model with the offset and a constant, or with the offset alone if the columns span no constant."""
        settings, data = self._static.settings, self._data
        family, constant = settings.family, self._has_constant
        if not isinstance(family, GLMFamily):
            raise DataError("a js.Family has no null_deviance; fit the null model and compare loglik")
        xp = namespace(constant)

        def deviance(at: Fitted, level: Array) -> Array:
            eta = family.clipped(level + (0 if at.rows.offset is None else at.rows.offset))
            return at.rows.weight * at.family.deviance(xp.where(at.used, eta, family.harmless_eta), at.rows.y)

        unknown = self._solution.status >= Status.NOT_CONVERGED
        if data.offset is None:
            # The best constant mean is the average response, or the nearest that the link allows.
            average = xp.where(unknown | ~constant, 0.5, self._average(lambda at: at.rows.y))
            level = family.link.predictor(xp.clip(average, *family.means))
        else:
            alone = settings._replace(intercept=True, firth=False, expected=False, max_iter=max(settings.max_iter, 100))
            fields = {"X": data.X[..., :0]}
            if family.extra:
                # The null model keeps the fit's theta, as in R.
                alone, fields["parameters"] = (
                    alone._replace(family=get_family(family.name, self.link)),
                    self._solution.extra,
                )
            null = self._refit(alone, **fields)._solution
            level = null.coef[..., 0] + (0 if null.gaps is None else null.gaps.limits[..., 0])
            unknown = unknown | (constant & (null.status >= Status.NOT_CONVERGED))
        return withhold(xp.maximum(self._total(deviance, xp.where(constant, level, 0), with_design=False), 0), unknown)

    @derived
    def dispersion(self) -> Array:
        """Pearson's estimate, or 1 for the binomial and Poisson families."""
        if not self._static.settings.family.has_dispersion:
            return withhold(namespace(self._solution.nobs).ones_like(self._solution.nobs), self._failed)
        return withhold(self._scale[0], self._scale[2])

    def _kind(self) -> str:
        settings = self._static.settings
        details = [self.family, *[f"{self.link} link"] * bool(self.link), *["Firth's penalty"] * settings.firth]
        details += ["ridge"] * (self._fixed.ridge is not None)
        details += ["expected information"] * (settings.expected and not self._static.sandwich)
        return f"GLM ({', '.join(details)})"

    def _statistics(self) -> list[str]:
        if self._static.settings.family.is_custom:
            return [
                f"{name} = {number(value)} (se {number(self.extra_se[name])})" for name, value in self.extra.items()
            ]
        last = (
            f"theta {number(self.theta)}"
            if self.family == "negative_binomial"
            else f"dispersion {number(self.dispersion)}"
        )
        return [f"Deviance {number(self.deviance, 6)}; null deviance {number(self.null_deviance, 6)}; {last}"]

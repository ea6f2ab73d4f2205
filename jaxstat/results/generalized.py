"""The result of `glm`."""

from jaxstat.backend import Array, namespace
from jaxstat.engine.implicit import withhold
from jaxstat.errors import Status
from jaxstat.results.base import derived
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Block, Fitted
from jaxstat.results.tables import number


class GLMFit(Fit):
    """A generalized linear model's fit."""

    @property
    def family(self) -> str:
        return self._static.settings.family.name

    @property
    def link(self) -> str:
        return self._static.settings.family.link.name

    @derived
    def deviance(self) -> Array:
        return withhold(self._deviance, self._failed)

    @derived
    def null_deviance(self) -> Array:
        """Of the model with the offset and a constant, or with the offset alone if the columns span no constant."""
        settings, data = self._static.settings, self._unchecked_data
        family, constant = settings.family, self._has_constant
        xp = namespace(constant)

        def deviance(at: Fitted, block: Block) -> Array:
            eta = block.values[0] + (0 if at.rows.offset is None else at.rows.offset)
            mean = family.mean(xp.where(at.used, eta, family.harmless_eta))
            return at.rows.weight * family.distribution.deviance(mean, at.rows.y)

        unknown = self._solution.status >= Status.NOT_CONVERGED
        if data.offset is None:
            # The best constant mean is the average response, or the nearest that the link allows.
            average = xp.where(unknown | ~constant, 0.5, self._average(lambda at: at.rows.y))
            level = family.link.predictor(xp.clip(average, *family.means))
        else:
            alone = settings._replace(intercept=True, firth=False, expected=False, max_iter=max(settings.max_iter, 100))
            null = self._refit(alone, X=data.X[..., :0])._solution
            level = null.coef[..., 0] + (0 if null.gaps is None else null.gaps.limits[..., 0])
            unknown = unknown | (constant & (null.status >= Status.NOT_CONVERGED))
        return withhold(xp.maximum(self._total(deviance, xp.where(constant, level, 0)), 0), unknown)

    @derived
    def dispersion(self) -> Array:
        """Pearson's estimate, or 1 for the binomial and Poisson families."""
        if not self._static.settings.family.has_dispersion:
            return withhold(namespace(self._solution.nobs).ones_like(self._solution.nobs), self._failed)
        return withhold(self._scale[0], self._scale[2])

    def _title(self) -> str:
        settings = self._static.settings
        details = ", Firth's penalty" * settings.firth + ", expected information" * settings.expected
        return f"GLM ({self.family}, {self.link} link{details})"

    def _statistics(self) -> list[str]:
        return [
            f"Deviance {number(self.deviance, 6)}; null deviance {number(self.null_deviance, 6)}; "
            f"dispersion {number(self.dispersion)}"
        ]

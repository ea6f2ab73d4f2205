"""An estimated vector with its covariance, and the Wald inference that follows from them."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.engine.implicit import withhold
from jaxstat.errors import DataError, check_choice
from jaxstat.inference.distributions import f_critical, f_tail


class Test(NamedTuple):
    """A test's statistic, its degrees of freedom (a pair for F) and its p-value."""

    stat: Array
    df: Array
    pvalue: Array


def check_level(level: float) -> None:
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise DataError(f"level must lie between 0 and 1, such as 0.95; got {level!r}")


class Estimate(NamedTuple):
    """All numbers here are finite. The masks, None where nothing is missing, say which ones mean nothing."""

    value: Array
    root: Array
    """The covariance is `root @ root.T`."""
    df: Array
    """Of the t distribution, for each member; infinite for z."""
    no_value: Array
    fill: Array
    no_error: Array

    def coef(self) -> Array:
        return withhold(self.value, self.no_value, self.fill)

    def se(self) -> Array:
        return withhold(self._error(), self.no_error)

    def cov(self) -> Array:
        missing = None if self.no_error is None else self.no_error[..., None] | self.no_error[..., None, :]
        return withhold(self.root @ self.root.mT, missing)

    def stat(self) -> Array:
        return withhold(self.value / self._error(), self.no_error)

    def pvalue(self) -> Array:
        return withhold(f_tail((self.value / self._error()) ** 2, 1, self.df[..., None]), self.no_error)

    def limits(self, level: float, method: str) -> Array:
        check_level(level)
        check_choice("method", method, ("wald", "bonferroni", "scheffe"))
        xp = namespace(self.value, level)
        count = self.value.shape[-1] if self.no_value is None else xp.maximum((~self.no_value).sum(-1), 1)
        if method == "scheffe":
            multiple = count * f_critical(1 - level, count, self.df)
        else:
            multiple = f_critical((1 - level) / (count if method == "bonferroni" else 1), 1, self.df)
        half = xp.sqrt(multiple).astype(self.value.dtype)[..., None] * self._error()
        missing = None if self.no_error is None else self.no_error[..., None]
        return withhold(xp.stack([self.value - half, self.value + half], axis=-1), missing)

    def _error(self) -> Array:
        xp = namespace(self.root)
        variance = (self.root * self.root).sum(-1)
        return xp.sqrt(variance if self.no_error is None else xp.where(self.no_error, 1, variance))

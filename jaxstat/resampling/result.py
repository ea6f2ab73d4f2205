"""The result of `bootstrap`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array
from jaxstat.errors import DataError, Status, check_choice
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import check_level
from jaxstat.resampling.doubts import explain_doubts, explain_losses
from jaxstat.resampling.limits import USUAL_TAILS, Ranked, bca, tie_width, widened
from jaxstat.resampling.records import Doubt, Draws, Resampling
from jaxstat.results.base import Result, computed, derived
from jaxstat.results.tables import Summary, count, number, status_counts

if TYPE_CHECKING:
    import pandas as pd


METHODS = ("percentile", "widened", "basic", "bca", "studentized")


class Replicates(Result):
    _static: Draws
    _arrays: tuple[Array, Array, Array]

    @derived
    def estimate(self) -> Array:
        """The value on the original data."""
        return self._arrays[0]

    @derived
    def draws(self) -> Array:
        """`(reps, p)`. What a replicate did not estimate is NaN, or infinite under separation."""
        return self._arrays[1]

    @property
    def status(self) -> Array:
        """Each replicate's `Status` code."""
        return self._arrays[2]

    @property
    def names(self) -> list[str]:
        """Of the columns of `draws`."""
        return list(self._static.names)

    @property
    def kind(self) -> str:
        """As it was given to `bootstrap`."""
        return self._static.kind

    @property
    def seed(self) -> Any:
        """It gives the same replicates again."""
        return self._static.seed

    def __len__(self) -> int:
        return len(self.status)

    def freq(self, i: int) -> np.ndarray:
        """The frequency that replicate `i` gave each row of the fit's input."""
        if self._static.counts is None:
            raise DataError(f"a {self.kind} bootstrap keeps the rows as they are, so it has no row counts")
        draw, used = self._static.counts.sampler, self._static.counts.used
        counts = np.zeros(len(used))
        counts[used] = draw(np.array([range(len(self))[i]]))[0]
        return counts if (counts % 1).any() else counts.astype(int)


class Bootstrap(Replicates):
    """Replicates of a fit's coefficients, or of a statistic."""

    _static: Resampling

    @derived
    def n_used(self) -> Array:
        """The number of finite draws of each entry."""
        return np.asarray(np.isfinite(self.draws).sum(0))

    @derived
    def se(self) -> Array:
        """The finite draws' standard deviation; infinite if the other draws reach a 95% limit."""

        def of_entry(draws: Ranked, _: tuple[int, ...]) -> float:
            if np.isinf(draws.quantiles(USUAL_TAILS)).any():
                return np.inf
            return draws.finite.std(ddof=1)

        se = self.draws.std(0, ddof=1) if self._all_finite else self._each_entry(of_entry, self.draws)
        return np.where(np.isin(self._doubts, (Doubt.LONE_UNIT, Doubt.NO_SPREAD)), np.nan, se)

    @derived
    def bias(self) -> Array:
        """The finite draws' mean less the estimate; infinite, or NaN, if the other draws reach a 95% limit."""

        def of_entry(draws: Ranked, _: tuple[int, ...]) -> float:
            ends = draws.quantiles(USUAL_TAILS)
            return ends.sum() if np.isinf(ends).any() else draws.finite.mean()

        return (self.draws.mean(0) if self._all_finite else self._each_entry(of_entry, self.draws)) - self.estimate

    @computed
    def confint(self, level: float = 0.95, method: str | None = None) -> Array:
        """`"percentile"`, `"widened"`, `"basic"`, `"bca"` or `"studentized"` limits. The last two refit, once.

        By default they are widened for a wild, clustered or stratified bootstrap, and otherwise percentile.
        """
        check_level(level)
        method = self._static.method if method is None else method
        check_choice("method", method, METHODS)
        tails = np.array([1 - level, 1 + level]) / 2
        limits = getattr(self, f"_{method}_limits")(tails)
        return np.where(self._doubts[..., None] == Doubt.NONE, limits, np.nan)

    def table(self, level: float = 0.95, method: str | None = None) -> "pd.DataFrame":
        """By `term`: the estimate, its error, bias and limits, and `n_used`."""
        import pandas as pd

        return pd.DataFrame(self._on_host._columns(level, method), pd.Index(self.names, name="term"))

    def _percentile_limits(self, tails: np.ndarray) -> np.ndarray:
        return self._each_entry(lambda draws, _: draws.quantiles(tails), self._tied_draws, (2,))

    def _basic_limits(self, tails: np.ndarray) -> np.ndarray:
        return 2 * self.estimate[..., None] - self._percentile_limits(tails)[..., ::-1]

    def _widened_limits(self, tails: np.ndarray) -> np.ndarray:
        about = self._static
        least = np.zeros_like(self.estimate) if about.least_se is None else about.least_se
        t = np.sqrt(f_critical(2 * tails[0], 1, about.df))
        return self._each_entry(
            lambda draws, at: widened(draws, self.estimate[at], least[at], t, tails), self._tied_draws, (2,)
        )

    def _bca_limits(self, tails: np.ndarray) -> np.ndarray:
        acceleration = self._static.corrections.acceleration
        if acceleration is None:
            raise DataError(
                "method='bca' calls statistic again with a row left out, and it changed its shape or no longer gives "
                "the estimate. It must be pure, and what it reads from a module or a class must stay as it was"
            )
        return self._each_entry(
            lambda draws, at: bca(draws, self.estimate[at], acceleration[at], tails), self._tied_draws, (2,)
        )

    def _studentized_limits(self, tails: np.ndarray) -> np.ndarray:
        pivots, errors = self._static.corrections.pivots, self._static.corrections.errors
        if pivots is None or errors is None:
            raise DataError("method='studentized' needs standard errors, which a statistic or a pca lacks")
        # A draw with no standard error is as far out as any can be, and a tie's may be only rounding.
        distance = self._tied_draws - self.estimate
        pivots = np.where(distance == 0, 0, np.where(np.isnan(pivots), distance * np.inf, pivots))
        quantiles = self._each_entry(lambda ranked, _: ranked.quantiles(tails), pivots, (2,))
        return self.estimate[:, None] - errors[:, None] * quantiles[:, ::-1]

    @derived
    def _tied_draws(self) -> np.ndarray:
        """With the estimate itself for those that differ from it only by rounding."""
        width = tie_width(self.estimate, self.draws, self._static.single)
        return np.where(abs(self.draws - self.estimate) <= width, self.estimate, self.draws)

    @property
    def _doubts(self) -> np.ndarray:
        return np.zeros(np.shape(self.estimate), np.int8) if self._static.doubts is None else self._static.doubts

    @property
    def _all_finite(self) -> bool:
        return len(self) > 1 and bool(np.isfinite(self.draws + self.estimate).all())

    def _each_entry(self, summary: Callable[..., Array], values: np.ndarray, shape: tuple[int, ...] = ()) -> np.ndarray:
        estimate, separated = np.asarray(self.estimate), self.status == Status.SEPARATED
        result = np.full(estimate.shape + shape, np.nan)
        for at in np.ndindex(estimate.shape):
            draws = Ranked.of(values[(slice(None), *at)], separated)
            if draws.size > 1 and np.isfinite(estimate[at]):
                result[at] = summary(draws, at)
        return result

    def _columns(self, level: float, method: str | None) -> dict[str, np.ndarray]:
        limits = self.confint(level, method)
        values = (self.estimate, self.se, self.bias, limits[..., 0], limits[..., 1], self.n_used)
        return dict(zip(("coef", "se", "bias", "lower", "upper", "n_used"), map(np.ravel, values), strict=True))

    def _describe(self) -> Summary:
        about = self._static
        *columns, used = self._columns(0.95, None).values()
        rows = list(zip(self.names, *(map(number, values) for values in columns), map(count, used), strict=True))
        widening = f", widened to t on {count(about.df)} degrees of freedom" if about.method == "widened" else ""
        notes = [f"Replicates: {status_counts(self.status)}", f"Percentile limits{widening}"]
        notes += explain_losses(self.estimate, self.draws, self.status) + explain_doubts(about.doubts, about.names)
        header = ["", "estimate", "se", "bias", "2.5%", "97.5%", "finite"]
        return Summary(f"Bootstrap ({self.kind}, {len(self):,} replicates)", header, rows, notes)

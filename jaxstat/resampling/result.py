"""The result of `bootstrap`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array, special
from jaxstat.errors import DataError, check_choice
from jaxstat.inference.estimate import check_level
from jaxstat.results.base import Deferred, Result, computed, derived
from jaxstat.results.tables import Summary, count, number, status_counts

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Draws:
    kind: str
    seed: Any
    names: tuple[str, ...]
    counts: tuple[Callable[[np.ndarray], np.ndarray], np.ndarray] | None
    """What draws the frequencies of the rows in use, and a mask of those rows."""


@dataclass(frozen=True, eq=False)
class Resampling(Draws):
    acceleration: Deferred
    pivots: Deferred | None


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
        draw, used = self._static.counts
        counts = np.zeros(len(used))
        counts[used] = draw(np.array([range(len(self))[i]]))[0]
        return counts if (counts % 1).any() else counts.astype(int)


class Bootstrap(Replicates):
    """Replicates of a fit's coefficients, or of a statistic. Each summary is over an entry's finite draws."""

    _static: Resampling

    @derived
    def n_used(self) -> Array:
        """The number of finite draws of each entry."""
        return np.asarray(np.isfinite(self.draws).sum(0))

    @derived
    def se(self) -> Array:
        """The draws' standard deviation."""
        return self._summarise_alike(lambda draws: draws.std(0, ddof=1))

    @derived
    def bias(self) -> Array:
        """The draws' mean less the estimate."""
        return self._summarise_alike(lambda draws: draws.mean(0)) - self.estimate

    @computed
    def confint(self, level: float = 0.95, method: str = "percentile") -> Array:
        """`"percentile"`, `"basic"`, `"bca"` or `"studentized"` limits. The last two refit, the first time."""
        check_level(level)
        check_choice("method", method, ("percentile", "basic", "bca", "studentized"))
        estimate, tails = self.estimate[..., None], np.array([1 - level, 1 + level]) / 2
        if method == "studentized":
            if self._static.pivots is None:
                raise DataError("method='studentized' needs standard errors, which a statistic or a pca lacks")
            pivots, errors = self._static.pivots.value
            return estimate - errors[:, None] * self._summarise(
                lambda draws, _: np.quantile(draws, tails[::-1]), pivots, (2,)
            )

        def quantiles(draws: np.ndarray, at: tuple[int, ...]) -> Array:
            if method != "bca":
                return np.quantile(draws, tails)
            bias = special(np).ndtri(((draws < self.estimate[at]).mean() + (draws <= self.estimate[at]).mean()) / 2)
            shifted = bias + special(np).ndtri(tails)
            stretch = 1 - self._static.acceleration.value[at] * shifted
            moved = special(np).ndtr(bias + shifted / stretch)
            return (
                np.where(stretch > 0, np.quantile(draws, np.nan_to_num(moved)), np.nan) if np.isfinite(bias) else np.nan
            )

        limits = self._summarise(quantiles, self.draws, (2,))
        return 2 * estimate - limits[..., ::-1] if method == "basic" else limits

    def table(self, level: float = 0.95, method: str = "percentile") -> "pd.DataFrame":
        """By `term`: the estimate, its error, bias and limits, and `n_used`."""
        import pandas as pd

        return pd.DataFrame(self._on_host._columns(level, method), pd.Index(self.names, name="term"))

    def _summarise_alike(self, summary: Callable[[np.ndarray], Array]) -> np.ndarray:
        if len(self) > 1 and np.isfinite(self.draws + self.estimate).all():
            return np.asarray(summary(self.draws))
        return self._summarise(lambda draws, _: summary(draws), self.draws)

    def _summarise(self, summary: Callable[..., Array], values: np.ndarray, shape: tuple[int, ...] = ()) -> np.ndarray:
        estimate = np.asarray(self.estimate)
        result = np.full(estimate.shape + shape, np.nan)
        for at in np.ndindex(estimate.shape):
            draws = values[(slice(None), *at)]
            draws = draws[np.isfinite(draws)]
            if len(draws) > 1 and np.isfinite(estimate[at]):
                result[at] = summary(draws, at)
        return result

    def _columns(self, level: float, method: str) -> dict[str, np.ndarray]:
        limits = self.confint(level, method)
        values = (self.estimate, self.se, self.bias, limits[..., 0], limits[..., 1], self.n_used)
        return dict(zip(("coef", "se", "bias", "lower", "upper", "n_used"), map(np.ravel, values), strict=True))

    def _describe(self) -> Summary:
        *columns, used = self._columns(0.95, "percentile").values()
        rows = list(zip(self.names, *(map(number, values) for values in columns), map(count, used), strict=True))
        notes = [f"Replicates: {status_counts(self.status)}", "Percentile limits, from each row's finite draws"]
        header = ["", "estimate", "se", "bias", "2.5%", "97.5%", "draws"]
        return Summary(f"Bootstrap ({self.kind}, {len(self):,} replicates)", header, rows, notes)

"""The result of `bootstrap`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array
from jaxstat.errors import DataError, check_choice
from jaxstat.inference.estimate import check_level
from jaxstat.resampling.draws import Sampler
from jaxstat.results.base import Result, computed, derived
from jaxstat.results.tables import Summary, count, number, status_counts

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Resampling:
    kind: str
    seed: Any
    names: tuple[str, ...]
    sampler: Sampler
    used: np.ndarray


class Bootstrap(Result):
    """Replicates of a fit's coefficients, or of a statistic. Each summary is over an entry's finite draws."""

    _static: Resampling
    _arrays: tuple[Array, Array, Array]

    @property
    def estimate(self) -> Array:
        """The value on the original data."""
        return self._arrays[0]

    @property
    def draws(self) -> Array:
        """`(reps, p)`. What a replicate did not estimate is NaN, or infinite under separation."""
        return self._arrays[1]

    @property
    def status(self) -> Array:
        return self._arrays[2]

    @property
    def names(self) -> list[str]:
        return list(self._static.names)

    @property
    def kind(self) -> str:
        return self._static.kind

    @property
    def seed(self) -> Any:
        return self._static.seed

    def __len__(self) -> int:
        return len(self.status)

    @derived
    def n_used(self) -> Array:
        """The number of finite draws of each entry."""
        return np.asarray(np.isfinite(self.draws).sum(0))

    @derived
    def se(self) -> Array:
        return self._summarise(lambda draws: draws.std(ddof=1))

    @derived
    def bias(self) -> Array:
        return self._summarise(np.mean) - self.estimate

    @computed
    def confint(self, level: float = 0.95, method: str = "percentile") -> Array:
        """`"percentile"` limits are quantiles of the draws; `"basic"` limits reflect them about the estimate."""
        check_level(level)
        check_choice("method", method, ("percentile", "basic"))
        limits = self._summarise(lambda draws: np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]), (2,))
        return limits if method == "percentile" else 2 * self.estimate[..., None] - limits[..., ::-1]

    def freq(self, i: int) -> np.ndarray:
        """How often replicate `i` drew each row of the fit's input."""
        if self.kind != "pairs":
            raise DataError(f"a {self.kind} bootstrap keeps the rows as they are, so it has no row counts")
        counts = np.zeros(len(self._static.used), int)
        counts[self._static.used] = self._static.sampler(np.array([range(len(self))[i]]))[0]
        return counts

    def table(self, level: float = 0.95, method: str = "percentile") -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._on_host._columns(level, method), pd.Index(self.names, name="term"))

    def _summarise(self, summary: Callable[[np.ndarray], Array], shape: tuple[int, ...] = ()) -> np.ndarray:
        estimate = np.asarray(self.estimate)
        result = np.full(estimate.shape + shape, np.nan)
        for at in np.ndindex(estimate.shape):
            draws = self.draws[(slice(None), *at)]
            draws = draws[np.isfinite(draws)]
            if len(draws) > 1 and np.isfinite(estimate[at]):
                result[at] = summary(draws)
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

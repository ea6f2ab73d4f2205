"""`best_subsets`."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.engine.blocks import host_arithmetic
from jaxstat.errors import ConvergenceError, DataError, FitWarning, check_choice, is_whole
from jaxstat.models.regression import callers_scope
from jaxstat.selection.arguments import read_search
from jaxstat.selection.candidates import Candidates
from jaxstat.selection.criteria import Criterion, prepare
from jaxstat.selection.exhaustive import Searcher, count_subsets
from jaxstat.selection.leaders import Leaders
from jaxstat.selection.result import Selection, listing
from jaxstat.selection.space import Space, fit_terms

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {"aic": "AIC", "bic": "BIC", "cp": "Cp", "adj_r2": "adjusted R-squared"}


def best_subsets(
    design: Any,
    source: Any = None,
    /,
    *,
    family: Any = None,
    criterion: str = "aic",
    keep: Any = None,
    max_size: int | None = None,
    max_seconds: float = 600,
    **options: Any,
) -> "Subsets":
    """Find the best of all sets of terms, exactly: `best_subsets(formula, frame)` or `best_subsets(X, y)`.

    Args:
        family: As for `glm`. Left out, the models are fitted by least squares.
        criterion: "aic" or "bic"; for least squares also "cp" or "adj_r2".
        keep: Terms that every model has.
        max_size: The most terms, those in `keep` included.
        max_seconds: A search that is on course to take longer stops early with an error.
        options: Those of `glm`, but for `ridge`, `firth` and `by`.
    """
    check_choice("criterion", criterion, _TITLES)
    if not (isinstance(max_seconds, Real) and float(max_seconds) > 0):
        raise DataError(f"max_seconds must be a positive number; got {max_seconds!r}")
    request = read_search(design, source, family, criterion, options, callers_scope(design))
    with host_arithmetic():
        space = Space.of(request, keep)
    own = space.terms.names.count("Intercept")
    least = max(int(space.keep.sum()), not space.terms.intercept) - own
    if max_size is not None and not is_whole(max_size, least):
        raise DataError(f"max_size must be a whole number, {least} or more, as it counts kept terms; got {max_size!r}")
    record = Record(space, criterion, len(space.keep) if max_size is None else max_size + own, max_seconds)
    return Subsets(record, fit_terms(request, record.chosen, family is None))


@dataclass(frozen=True, eq=False)
class Record:
    """Each of its two searches is made when first needed."""

    space: Space
    criterion: str
    max_size: int
    max_seconds: float

    @cached_property
    def candidates(self) -> Candidates:
        free = int((~self.space.keep).sum())
        models = min(count_subsets(free, min(self.max_size, free, 4)), 1.4 ** min(free, 99) * 8)
        return prepare(self.space, models, int(min(models / 8, 1024)))(self.space.freq)

    @cached_property
    def variance(self) -> float:
        """Of the full model's errors, by least squares."""
        full = self.candidates.fit(np.zeros(1, int), np.ones((1, len(self.space.keep)), bool))
        df = self.candidates.nobs[0] - full.rank[0]
        return max(full.loss[0], self.candidates.least_loss[0]) / df if df > 0 else np.nan

    @cached_property
    def searcher(self) -> Searcher:
        variance = self.variance if self.criterion == "cp" else 1.0
        if np.isnan(variance):
            raise DataError("criterion='cp' needs the full model's variance, and it has no residual degrees of freedom")
        criterion = Criterion(self.criterion, self.candidates, variance)
        return Searcher(Leaders(criterion, min(self.max_size, len(self.space.keep))))

    @cached_property
    def chosen(self) -> np.ndarray:
        return self._search(True).winner

    @cached_property
    def by_size(self) -> np.ndarray:
        leaders = self._search(False)
        return leaders.sets[np.isfinite(leaders.scores)]

    @host_arithmetic()
    def _search(self, winner_only: bool) -> Leaders:
        leaders = self.searcher.run(winner_only, self.max_seconds)
        if np.isinf(leaders.scores).all():
            raise (ConvergenceError if leaders.failures else DataError)(
                "no model can be scored: each fails to converge or has no residual degrees of freedom"
            )
        if leaders.failures:
            models = sorted({" + ".join(self.space.terms.named(terms)) or "1" for terms in leaders.failures}, key=len)
            warnings.warn(f"these models did not converge, and were left out: {listing(models, 3)}", FitWarning, 6)
        return leaders


class Subsets(Selection):
    """The result of `best_subsets`."""

    _static: Record

    def table(self) -> "pd.DataFrame":
        """The best model of each size by the criterion. This needs a longer search, which the first call makes."""
        return self._table(self._static.by_size)

    @host_arithmetic()
    def _table(self, sets: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        record, fit = self._static, self.fit._on_host
        candidates, every = record.candidates, np.vstack([record.chosen, sets])
        fits = candidates.fit(np.zeros(len(every), int), every)
        columns = {"terms": [tuple(self._named(terms)) for terms in every], "p": fits.rank.astype(int)}
        for name in ("aic", "bic"):
            scores = Criterion(name, candidates)(fits, 0)
            columns[name] = scores - scores[0] + float(getattr(fit, name))
        family, nobs = record.space.settings.family, candidates.nobs[0]
        if family.is_least_squares:
            total, constant = float(fit._variation[0]), int(fit._has_constant)
            columns["rss"], columns["r2"] = fits.loss, 1 - fits.loss / total
            columns["adj_r2"] = 1 - fits.loss / (nobs - fits.rank) / (total / (nobs - constant))
            columns["cp"] = fits.loss / record.variance - nobs + 2 * fits.rank
        elif not (family.is_custom or family.extra):
            columns["deviance"] = fits.loss
        columns["status"] = fits.status.astype(np.int32)
        return pd.DataFrame(columns, pd.Index(list(map(len, columns["terms"])), name="size")).iloc[1:]

    def _account(self) -> tuple[str, list[str]]:
        return f"Best subset by {_TITLES[self.criterion]}", ["The search was exact; table() has the best of each size"]

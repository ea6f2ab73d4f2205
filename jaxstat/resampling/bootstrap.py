"""The bootstrap: a batch of fits that differ in their row counts or their responses."""

from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.data.kept import hashing_once
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.engine.hosts import across_hosts
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.models.seeds import settle_seed
from jaxstat.resampling.doubts import relative_precision, without_spread
from jaxstat.resampling.limits import tie_width
from jaxstat.resampling.records import Counts, Doubt, PendingCorrections, Resampling
from jaxstat.resampling.replicates import refit_replicates
from jaxstat.resampling.request import Request, check_single, warn_of_faults
from jaxstat.resampling.result import Bootstrap
from jaxstat.resampling.sandwich import errors_of_statistic, with_sandwich
from jaxstat.resampling.schemes import Scheme, from_residuals, parametric, reweighting
from jaxstat.resampling.statistic import Evaluator, ShapeChanged, Statistic, evaluator_of
from jaxstat.resampling.units import JACKKNIFE_FITS, Units
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit
from jaxstat.results.tables import entry_names
from jaxstat.snapshots import snapshot


@hashing_once
def bootstrap(
    fit: Any,
    reps: int = 2000,
    *,
    seed: Any = None,
    kind: str = "pairs",
    cluster: Any = None,
    strata: Any = None,
    statistic: Statistic | None = None,
) -> Any:
    """Refit a model to `reps` resamples of its data, or repeat a stepwise search or a `pca` on them.

    Args:
        seed: An integer or a JAX key. Left out, a fresh one is drawn and kept as `.seed`.
        kind: "pairs" draws rows with replacement, and "bayesian" gives them Dirichlet weights. "parametric" simulates
            the response from the fit. For least squares, "residual" redraws the residuals and "wild" their signs.
        cluster: Labels, or a column's name, of groups that are drawn whole. By default the fit's own clusters.
        strata: Labels, or a column's name, of groups that keep their size.
        statistic: A pure function from a fit to a number or an array, which then stands in for `coef`. The
            rows of a replicate's `residuals()`, `fitted` and the like are those that were drawn.
    """
    if not is_whole(reps, 1):
        raise DataError(f"reps must be a whole number, 1 or more; got {reps!r}")
    if statistic is not None and not callable(statistic):
        raise DataError("statistic must be a function of a fit")
    check_choice("kind", kind, ("pairs", "bayesian", "parametric", "residual", "wild"))
    seed, entropy = settle_seed(snapshot(seed), shared=True)
    return resample(fit, Request(reps, seed, entropy, kind, cluster, strata, statistic))


@singledispatch
def resample(fit: Any, request: Request) -> Any:
    """Each kind of result registers its own way."""
    raise DataError(f"fit must be the result of lm, glm, quantreg, mle, stepwise or pca; got {type(fit).__name__}")


class Plan(NamedTuple):
    """What is drawn for the replicates of a fit."""

    kind: str
    entropy: tuple[int, ...]
    units: Units
    used: np.ndarray
    counts: Counts | None
    cluster: np.ndarray | None
    strata: np.ndarray | None
    """Codes of every row."""
    own_clusters: bool
    """Whether the clusters are those of the fit's own sandwich."""

    def scheme(self, fit: ModelFit, whole_fits: bool) -> Scheme:
        if self.counts is not None:
            return reweighting(fit, self.used, self.counts.sampler, self.own_clusters)
        assert isinstance(fit, Fit)
        if self.kind == "parametric":
            return parametric(fit, self.entropy, whole_fits)
        return from_residuals(fit, self.entropy, self.kind == "wild", self.cluster, self.strata)


@resample.register
def _refit(fit: ModelFit, request: Request) -> Bootstrap:
    _check_kind(fit, request)
    reps, seed, entropy, kind, *_, statistic = request
    form, fit = fit._form, fit._on_host
    kept_statistic = snapshot(statistic)
    with host_arithmetic():
        evaluate = None if statistic is None else evaluator_of(fit, statistic)
        estimate = fit.coef if evaluate is None else evaluate.estimate
        request.check_size(estimate.size)
        used, own = fit._rows_in_use, fit._data.cluster
        units, cluster, strata = request.units(fit, used)
        own_clusters = own is not None and cluster is not None and _same_groups(own[used], cluster[used])
        plan = Plan(kind, entropy, units, used, request.counts(units, used), cluster, strata, own_clusters)
        scheme = plan.scheme(fit, statistic is not None)
    with form.working(), across_hosts(fit._data, fit.coef, reps, entropy, kind, cluster, strata, statistic is None):
        draws, status = refit_replicates(fit, scheme, reps, evaluate)
    draws.flags.writeable = status.flags.writeable = False

    single = form.single or fit.coef.dtype == np.float32
    with host_arithmetic():
        sandwich_se = _sandwich_errors(fit, plan, evaluate, draws)
        if units.has_lone_unit or scheme.has_spent_stratum:
            doubts = np.full(estimate.shape, Doubt.LONE_UNIT, np.int8)
        elif _is_exact(fit):
            doubts = np.full(estimate.shape, Doubt.EXACT_FIT, np.int8)
        elif statistic is None:
            doubts = _doubts_of_coefficients(fit, draws, single)
        else:
            is_iterated = not (isinstance(fit, Fit) and fit._static.settings.family.is_least_squares)
            doubts = without_spread(estimate, draws, relative_precision(single, is_iterated))
        if sandwich_se is not None:
            doubts[np.isnan(sandwich_se) & (doubts == Doubt.NONE)] = (
                Doubt.LONE_ROW if cluster is None else Doubt.NO_SPREAD
            )
        about = Resampling(
            kind,
            seed,
            tuple(fit.names if statistic is None else entry_names("", estimate.shape)),
            plan.counts,
            PendingRefits(fit, plan, reps, kept_statistic, estimate, tie_width(estimate, draws, single)),
            method=request.default_limits(units),
            df=units.df if units.is_grouped else float(max(fit.df_resid, 1)),
            # Strata may rightly make limits narrower than the sandwich's.
            least_se=sandwich_se if strata is None and (cluster is not None or kind == "wild") else None,
            doubts=doubts if doubts.any() else None,
            single=single,
        )
    warn_of_faults(fit, about, estimate, draws, status)
    return form.deliver(Bootstrap(about, (estimate, draws, status)))


def _check_kind(fit: ModelFit, request: Request) -> None:
    check_single(fit)
    if isinstance(fit, Fit) and fit._static.settings.quantile:
        request.only_reweighting("a quantile regression")
    if request.kind == "parametric" and not isinstance(fit, Fit):
        raise DataError("kind='parametric' needs a sampler, and an mle fit has none; use 'pairs' or 'bayesian'")
    if request.kind in ("residual", "wild") and not _is_least_squares(fit):
        raise DataError(f"kind={request.kind!r} is for least squares")


def _same_groups(a: np.ndarray, b: np.ndarray) -> bool:
    return len(np.unique(a)) == len(np.unique(b)) == len(np.unique(a + 1j * b))


def _is_least_squares(fit: ModelFit) -> bool:
    return isinstance(fit, Fit) and fit._static.settings.family.is_least_squares and not fit._static.settings.quantile


def _is_exact(fit: ModelFit) -> bool:
    """A ridge fit may have no degrees of freedom left, and residuals all the same."""
    if not (isinstance(fit, Fit) and fit._static.settings.family.has_dispersion):
        return False
    return bool(fit._is_exact) and (fit._fixed.ridge is None or fit.df_resid > 0)


def _doubts_of_coefficients(fit: ModelFit, draws: np.ndarray, single: bool) -> np.ndarray:
    """Rounding is judged beside the errors that trust the likelihood, which are not zero where a sandwich is."""
    model_se = fit.se if fit._static.sandwich is None else with_sandwich(fit, None, None).se
    floor = model_se * (1e-3 if single else 1e-8)
    if isinstance(fit, Fit) and fit._static.settings.quantile:
        # These errors are those of least squares, which an outlier can make as large as it likes.
        return without_spread(fit.coef, draws, relative_precision(single, False), floor / 1000)
    return without_spread(fit.coef, draws, relative_precision(single, False), floor)


def _sandwich_errors(fit: ModelFit, plan: Plan, evaluate: Evaluator | None, draws: np.ndarray) -> Array:
    """Of the coefficients or the statistic. NaN where the sandwich supports no test, as the draws then do not."""
    is_quantile = isinstance(fit, Fit) and fit._static.settings.quantile
    is_widened = plan.cluster is not None or plan.kind == "wild"
    if not is_widened and (plan.counts is None or not isinstance(fit, Fit) or is_quantile):
        return None
    robust = fit if plan.own_clusters else with_sandwich(fit, "HC1" if _is_least_squares(fit) else "HC0", plan.cluster)
    # The draws still give errors where the formulas give none: with more columns than rows, or on a boundary.
    if robust._meat.undefined:
        return None
    errors = np.where(np.isfinite(robust._by_likelihood.se()), robust._estimate.tested_se(), 0)
    if evaluate is None:
        return errors
    return errors_of_statistic(fit, robust, evaluate, draws) if is_widened or np.isnan(errors).any() else None


@dataclass(frozen=True, eq=False)
class PendingRefits(PendingCorrections):
    fit: ModelFit
    plan: Plan
    reps: int
    statistic: Statistic | None
    """A snapshot of the user's."""
    estimate: np.ndarray
    ties: np.ndarray

    @cached_property
    @host_arithmetic()
    def acceleration(self) -> np.ndarray | None:
        fit, units = self.fit, self.plan.units
        evaluate = None if self.statistic is None else evaluator_of(fit, self.statistic)
        if evaluate is not None and not evaluate.is_unchanged(self.estimate):
            return None
        scheme = reweighting(fit, self.plan.used, units.jackknife, False)
        try:
            values = refit_replicates(fit, scheme, min(units.size, JACKKNIFE_FITS), evaluate)[0]
        except ShapeChanged:
            return None
        return units.acceleration(values, self.ties)

    @cached_property
    @host_arithmetic()
    def pivots(self) -> np.ndarray | None:
        if self.statistic is not None:
            return None
        pivot = evaluator_of(self.fit, lambda replicate: (replicate.coef - self.estimate) / replicate.se)
        return refit_replicates(self.fit, self.plan.scheme(self.fit, True), self.reps, pivot)[0]

    @property
    def errors(self) -> np.ndarray | None:
        return self.fit.se if self.statistic is None else None

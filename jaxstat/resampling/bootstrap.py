"""The bootstrap: a batch of fits that differ in their row counts or their responses."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import numpy as np

from jaxstat.data.kept import hashing_once
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.engine.hosts import across_hosts
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.models.seeds import settle_seed
from jaxstat.resampling.replicates import Statistic, as_floats, refit_replicates
from jaxstat.resampling.request import Request, check_single, warn_of_losses
from jaxstat.resampling.result import Bootstrap, Resampling
from jaxstat.resampling.schemes import Scheme, from_residuals, parametric, reweighting
from jaxstat.resampling.units import JACKKNIFE_FITS, Units
from jaxstat.results.base import Deferred
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit
from jaxstat.results.tables import entry_names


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
        statistic: A pure function from a fit to a number or an array, which then stands in for `coef`.
    """
    if not is_whole(reps, 1):
        raise DataError(f"reps must be a whole number, 1 or more; got {reps!r}")
    if statistic is not None and not callable(statistic):
        raise DataError("statistic must be a function of a fit")
    check_choice("kind", kind, ("pairs", "bayesian", "parametric", "residual", "wild"))
    return resample(fit, Request(reps, *settle_seed(seed, shared=True), kind, cluster, strata, statistic))


@singledispatch
def resample(fit: Any, request: Request) -> Any:
    """Each kind of result registers its own way."""
    raise DataError(f"fit must be the result of lm, glm, quantreg, mle, stepwise or pca; got {type(fit).__name__}")


@resample.register
def _refit(fit: ModelFit, request: Request) -> Bootstrap:
    _check_kind(fit, request)
    reps, seed, entropy, kind, *_, statistic = request
    form, fit = fit._form, fit._on_host
    estimate = fit.coef if statistic is None else as_floats(statistic(fit))
    with host_arithmetic():
        used, own = fit._rows_in_use, fit._data.cluster
        units, cluster, strata = request.units(fit, used)
        own_clusters = own is not None and cluster is not None and _same_groups(own[used], cluster[used])

        def plan(whole_fits: bool) -> Scheme:
            if kind in ("pairs", "bayesian"):
                return reweighting(fit, used, units.sampler(kind, entropy), own_clusters)
            assert isinstance(fit, Fit)
            if kind == "parametric":
                return parametric(fit, entropy, whole_fits)
            return from_residuals(fit, entropy, kind == "wild", cluster, strata)

        scheme = plan(statistic is not None)
    with form.working(), across_hosts(fit._data, fit.coef, reps, entropy, kind, cluster, strata, statistic is None):
        draws, status = refit_replicates(fit, scheme, reps, statistic)
    warn_of_losses(fit, estimate, draws, status)

    names = fit.names if statistic is None else entry_names("", estimate.shape)
    counts = (scheme.draw, used) if scheme.field == "freq" else None
    pivots = None if statistic else Deferred(partial(_pivots, fit, plan, reps))
    acceleration = Deferred(partial(_acceleration, fit, used, units, statistic))
    draws.flags.writeable = status.flags.writeable = False
    result = Bootstrap(Resampling(kind, seed, tuple(names), counts, acceleration, pivots), (estimate, draws, status))
    return form.deliver(result)


def _check_kind(fit: ModelFit, request: Request) -> None:
    check_single(fit)
    if isinstance(fit, Fit) and fit._static.settings.quantile:
        request.only_reweighting("a quantile regression")
    if request.kind == "parametric" and not isinstance(fit, Fit):
        raise DataError("kind='parametric' needs a sampler, and an mle fit has none; use 'pairs' or 'bayesian'")
    if request.kind in ("residual", "wild") and not (
        isinstance(fit, Fit) and fit._static.settings.family.is_least_squares
    ):
        raise DataError(f"kind={request.kind!r} is for least squares")


def _same_groups(a: np.ndarray, b: np.ndarray) -> bool:
    return len(np.unique(a)) == len(np.unique(b)) == len(np.unique(a + 1j * b))


def _acceleration(fit: ModelFit, used: np.ndarray, units: Units, statistic: Statistic | None) -> np.ndarray:
    with host_arithmetic():
        scheme = reweighting(fit, used, units.jackknife, False)
        return units.acceleration(refit_replicates(fit, scheme, min(units.size, JACKKNIFE_FITS), statistic)[0])


def _pivots(fit: ModelFit, plan: Callable[[bool], Scheme], reps: int) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate's distance from the estimate in its own standard errors, and the fit's errors."""
    with host_arithmetic():
        return refit_replicates(fit, plan(True), reps, lambda replicate: (replicate.coef - fit.coef) / replicate.se)[
            0
        ], fit.se

"""The bootstrap: a batch of fits that differ in their row counts or their responses."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.errors import DataError, FitWarning, Status, check_choice, is_whole
from jaxstat.models.seeds import settle_seed
from jaxstat.multivariate.components import PCA
from jaxstat.resampling.components import ComponentBootstrap, entries, entry_names, replicate_components
from jaxstat.resampling.replicates import Statistic, as_floats, replicate
from jaxstat.resampling.result import Bootstrap, Resampling
from jaxstat.resampling.schemes import Scheme, from_residuals, parametric, reweighting, row_labels
from jaxstat.resampling.searches import Searches, repeat_search
from jaxstat.resampling.units import JACKKNIFE_FITS, Units
from jaxstat.results.base import DEVICE, TRACED, Deferred, to_device
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit
from jaxstat.results.tables import status_counts
from jaxstat.selection.stepwise import Stepwise


def bootstrap(
    fit: ModelFit | Stepwise | PCA,
    reps: int = 2000,
    *,
    seed: Any = None,
    kind: str = "pairs",
    cluster: Any = None,
    strata: Any = None,
    statistic: Statistic | None = None,
) -> Any:
    """Refit a model to `reps` resamples of its data, or repeat a stepwise search on them.

    Args:
        seed: An integer or a JAX key. Left out, a fresh one is drawn and kept as `.seed`.
        kind: "pairs" draws rows with replacement, and "bayesian" gives them Dirichlet weights. "parametric" simulates
            the response from the fit. For least squares, "residual" redraws the residuals and "wild" their signs.
        cluster: Labels, or a column's name, of groups that are drawn whole. By default the fit's own clusters.
        strata: Labels, or a column's name, of groups that keep their size.
        statistic: A pure function from a fit to a number or an array, which then stands in for `coef`.
    """
    if isinstance(fit, PCA):
        return _of_components(fit, reps, seed, kind, cluster, strata, statistic)
    search, fit = (fit, fit.fit) if isinstance(fit, Stepwise) else (None, fit)
    _check_arguments(fit, reps, kind, statistic)
    if search is not None and (statistic is not None or kind not in ("pairs", "bayesian")):
        raise DataError("a search is repeated with kind='pairs' or 'bayesian' and no statistic; or pass its .fit")
    seed, entropy = settle_seed(seed)
    on_device, fit = fit._place == DEVICE, fit._on_host
    estimate = fit.coef if statistic is None else as_floats(statistic(fit))
    with host_arithmetic():
        used, own = fit._rows_in_use, fit._data.cluster
        cluster = own if cluster is None else _labels(fit, cluster, "cluster", used)
        strata = None if strata is None else _labels(fit, strata, "strata", used)
        units = Units.of(
            int(used.sum()), *(None if field is None else field[used] for field in (fit._data.freq, cluster, strata))
        )
        if cluster is not None and (kind in ("parametric", "residual") or units.size < 2):
            raise DataError(
                f"clusters need kind='pairs', 'bayesian' or 'wild', and at least two of them; got {units.size}"
            )
        if strata is not None and kind in ("parametric", "wild"):
            raise DataError(f"strata= does not apply to kind={kind!r}, which keeps every row in its place")
        if search is not None:
            about = Searches(kind, seed, search._static.space.terms.names, (units.sampler(kind, entropy), used))
            return repeat_search(search, about, reps)
        own_clusters = own is not None and cluster is not None and _same_groups(own[used], cluster[used])

        def plan(whole_fits: bool) -> Scheme:
            if kind in ("pairs", "bayesian"):
                return reweighting(fit, used, units.sampler(kind, entropy), own_clusters)
            assert isinstance(fit, Fit)
            if kind == "parametric":
                return parametric(fit, entropy, whole_fits)
            return from_residuals(fit, entropy, kind == "wild", cluster, strata)

        scheme = plan(statistic is not None)
    draws, status = replicate(fit, scheme, reps, statistic)
    _warn_of_losses(fit, estimate, draws, status)

    names = fit.names if statistic is None else _statistic_names(estimate)
    counts = (scheme.draw, used) if scheme.field == "freq" else None
    pivots = None if statistic else Deferred(partial(_pivots, fit, plan, reps))
    acceleration = Deferred(partial(_acceleration, fit, used, units, statistic))
    draws.flags.writeable = status.flags.writeable = False
    result = Bootstrap(Resampling(kind, seed, tuple(names), counts, acceleration, pivots), (estimate, draws, status))
    return to_device(result) if on_device else result


def _of_components(pca: PCA, reps: int, seed: Any, kind: str, cluster: Any, strata: Any, statistic: Any) -> Bootstrap:
    _check_arguments(pca, reps, kind, statistic)
    check_choice("kind", kind, ("pairs", "bayesian"))
    (seed, entropy), on_device, pca = settle_seed(seed), pca._place == DEVICE, pca._on_host
    used = np.ones(len(pca._own_data("the bootstrap")[0]), bool)
    labels = (
        None if given is None else _labels(None, given, name, used)
        for name, given in (("cluster", cluster), ("strata", strata))
    )
    units = Units.of(len(used), None, *labels)
    estimate = entries(pca) if statistic is None else as_floats(statistic(pca))
    draw = units.sampler(kind, entropy)
    draws, status = replicate_components(pca, draw, reps, statistic)
    _warn_of_losses(pca, estimate, draws, status)
    names = entry_names(pca) if statistic is None else _statistic_names(estimate)
    fits = min(units.size, JACKKNIFE_FITS)
    acceleration = Deferred(lambda: units.acceleration(replicate_components(pca, units.jackknife, fits, statistic)[0]))
    about = Resampling(kind, seed, tuple(names), (draw, used), acceleration, None)
    result = (ComponentBootstrap if statistic is None else Bootstrap)(about, (estimate, draws, status))
    return to_device(result) if on_device else result


def _statistic_names(estimate: np.ndarray) -> list[str]:
    return [f"statistic{list(at) or ''}" for at in np.ndindex(estimate.shape)]


def _check_arguments(fit: Any, reps: Any, kind: str, statistic: Any) -> None:
    if not isinstance(fit, (ModelFit, PCA)):
        raise DataError(f"fit must be the result of lm, glm, quantreg, mle, stepwise or pca; got {type(fit).__name__}")
    if fit._place == TRACED or np.ndim(fit.status):
        raise DataError("fit must be one fit, outside jit, vmap and grad; from a batch, take a member: fit[i]")
    if fit.status >= Status.NOT_CONVERGED:
        raise DataError(f"fit has status {Status(int(fit.status)).name}, so there is nothing to resample")
    if not is_whole(reps, 1):
        raise DataError(f"reps must be a whole number, 1 or more; got {reps!r}")
    if statistic is not None and not callable(statistic):
        raise DataError("statistic must be a function of a fit")
    check_choice("kind", kind, ("pairs", "bayesian", "parametric", "residual", "wild"))
    if isinstance(fit, Fit) and fit._static.settings.quantile and kind not in ("pairs", "bayesian"):
        raise DataError("a quantile regression is resampled with kind='pairs' or 'bayesian'")
    if kind == "parametric" and isinstance(fit, ModelFit) and not isinstance(fit, Fit):
        raise DataError("kind='parametric' needs a sampler, and an mle fit has none; use 'pairs' or 'bayesian'")
    if kind in ("residual", "wild") and not (isinstance(fit, Fit) and fit._static.settings.family.is_least_squares):
        raise DataError(f"kind={kind!r} is for least squares")


def _labels(fit: ModelFit | None, given: Any, name: str, used: np.ndarray) -> np.ndarray:
    codes = row_labels(fit, given, name, len(used))
    for row in np.flatnonzero(used & np.isnan(codes))[:1]:
        raise DataError(f"{name} is missing in row {row}, which the fit used")
    return codes


def _same_groups(a: np.ndarray, b: np.ndarray) -> bool:
    return len(np.unique(a)) == len(np.unique(b)) == len(np.unique(a + 1j * b))


def _warn_of_losses(fit: Any, estimate: Array, draws: Array, status: Array) -> None:
    lost = (~np.isfinite(draws) & np.isfinite(estimate)).reshape(len(draws), -1).any(-1).sum()
    problems = [f"not every replicate fitted cleanly: {status_counts(status)}"] * bool((status > fit.status).any())
    if lost:
        problems.append(
            f"{lost:,} of {len(draws):,} replicates have values that are not finite, which are left out of the "
            "standard errors, bias and limits"
        )
    if problems:
        warnings.warn(". ".join(problems), FitWarning, stacklevel=3)


def _acceleration(fit: ModelFit, used: np.ndarray, units: Units, statistic: Statistic | None) -> np.ndarray:
    with host_arithmetic():
        scheme = reweighting(fit, used, units.jackknife, False)
        return units.acceleration(replicate(fit, scheme, min(units.size, JACKKNIFE_FITS), statistic)[0])


def _pivots(fit: ModelFit, plan: Callable[[bool], Scheme], reps: int) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate's distance from the estimate in its own standard errors, and the fit's errors."""
    with host_arithmetic():
        return replicate(fit, plan(True), reps, lambda replicate: (replicate.coef - fit.coef) / replicate.se)[0], fit.se

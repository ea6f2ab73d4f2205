"""The bootstrap of principal components."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstat.backend import Array, join, take
from jaxstat.engine.blocks import host_arithmetic, spans
from jaxstat.engine.designs import Shared, to_columns
from jaxstat.engine.devices import fair_block, is_one_cpu, run_members
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.packing import fill_out
from jaxstat.multivariate.components import PCA
from jaxstat.multivariate.spectrum import of_covariance, of_wide
from jaxstat.resampling.bootstrap import resample
from jaxstat.resampling.doubts import relative_precision, without_spread
from jaxstat.resampling.limits import tie_width
from jaxstat.resampling.records import Doubt, PendingCorrections, Resampling
from jaxstat.resampling.request import Request, check_single, warn_of_faults
from jaxstat.resampling.result import Bootstrap
from jaxstat.resampling.rows import RowLayout
from jaxstat.resampling.statistic import Evaluator, ShapeChanged, Statistic
from jaxstat.resampling.units import JACKKNIFE_FITS, Units
from jaxstat.results.tables import entry_names
from jaxstat.snapshots import snapshot


@resample.register
def _repeat(pca: PCA, request: Request) -> Bootstrap:
    check_single(pca)
    request.only_reweighting("a pca")
    statistic, form, pca = request.statistic, pca._form, pca._on_host
    used = np.ones(len(pca._own_data("the bootstrap")[0]), bool)
    units, kept_statistic = request.units(None, used)[0], snapshot(statistic)
    evaluate = _evaluator(pca, statistic, units.n)
    estimate = entries(pca) if evaluate is None else evaluate.estimate
    request.check_size(estimate.size)
    counts = request.counts(units, used)
    assert counts is not None
    draws, status = replicate_components(pca, counts.sampler, request.reps, evaluate)
    draws.flags.writeable = status.flags.writeable = False

    single = form.single or pca.variances.dtype == np.float32
    with host_arithmetic():
        lone = np.full(estimate.shape, Doubt.LONE_UNIT, np.int8)
        doubts = lone if units.has_lone_unit else without_spread(estimate, draws, relative_precision(single, False))
        about = Resampling(
            request.kind,
            request.seed,
            tuple(_titles(pca) if statistic is None else entry_names("", estimate.shape)),
            counts,
            PendingComponents(pca, units, kept_statistic, estimate, tie_width(estimate, draws, single)),
            method=request.default_limits(units),
            df=units.df,
            doubts=doubts if doubts.any() else None,
            single=single,
        )
    warn_of_faults(pca, about, estimate, draws, status)
    result = (ComponentBootstrap if statistic is None else Bootstrap)(about, (estimate, draws, status))
    return form.deliver(result)


@dataclass(frozen=True, eq=False)
class PendingComponents(PendingCorrections):
    pca: PCA
    units: Units
    statistic: Statistic | None
    """A snapshot of the user's."""
    estimate: np.ndarray
    ties: np.ndarray

    @cached_property
    @host_arithmetic()
    def acceleration(self) -> np.ndarray | None:
        units = self.units
        evaluate = _evaluator(self.pca, self.statistic, units.n)
        if evaluate is not None and not evaluate.is_unchanged(self.estimate):
            return None
        try:
            values = replicate_components(self.pca, units.jackknife, min(units.size, JACKKNIFE_FITS), evaluate)[0]
        except ShapeChanged:
            return None
        return units.acceleration(values, self.ties)


def _evaluator(pca: PCA, statistic: Statistic | None, n: int) -> Evaluator | None:
    def leading_scores() -> tuple[np.ndarray, np.ndarray]:
        return pca.scores[:, min(1, pca.n_components - 1)], pca.scores[:, 0]

    return None if statistic is None else Evaluator(statistic, RowLayout(np.ones(n, bool), None, leading_scores), pca)


def entries(pca: PCA) -> Array:
    """The variances, and then each component's loadings."""
    return np.concatenate([pca.variances, pca.loadings.mT.reshape(*pca.variances.shape[:-1], -1)], -1)


def _titles(pca: PCA) -> list[str]:
    components, names = range(pca.n_components), pca.names
    return [f"variance[{k}]" for k in components] + [f"loading[{name}, {k}]" for k in components for name in names]


@host_arithmetic()
def replicate_components(
    pca: PCA, draw: Callable[[np.ndarray], np.ndarray], reps: int, statistic: Evaluator | None
) -> tuple[Array, Array]:
    """Each replicate's entries or statistic, and its status. Its loadings point the way of the data's own."""
    whole, standardize = pca._arrays[0], pca._static.standardize
    X = pca._own_data("the bootstrap")[0].astype(whole.values.dtype) - whole.mean
    n, p = X.shape
    design = None if p >= n else Shared.of(to_columns(X, True))

    length = min(max(8 * block_elements() // (n * (p if design is None else 1) + p * min(n, p)), 1), 256)
    compiled = design is not None and not is_one_cpu() and statistic is None
    length = fair_block(floor_power(length), reps) if compiled else length

    def load(at: slice) -> np.ndarray:
        freq = draw(np.arange(at.start, at.stop)).astype(X.dtype)
        return fill_out(freq, (length, n), 0) if compiled else freq

    def of_block(at: slice, moments: np.ndarray) -> tuple[Array, Array]:
        if design is None:
            found = of_wide(X, moments, standardize)
        else:
            nobs, mean = moments[:, :1, :1], moments[:, :1, 1:] / moments[:, :1, :1]
            cov = (moments[:, 1:, 1:] - nobs * mean.mT * mean) / (nobs - 1)
            found = of_covariance(cov, mean[:, 0], nobs[:, 0, 0], standardize)
        signs = np.where((found.vectors * whole.vectors).sum(-2, keepdims=True) < 0, -1, 1)
        # A resample has fewer distinct rows, and no direction for the components that it loses.
        lost = (found.values == 0) & (whole.values > 0) if design is None else np.zeros_like(found.values, bool)
        vectors = np.where(lost[:, None], np.nan, found.vectors * signs).astype(X.dtype)
        # Bayesian weights add up to a whole number only within rounding.
        found = found._replace(nobs=np.round(found.nobs, 3))
        members = PCA(pca._static, (found._replace(vectors=vectors, mean=found.mean + whole.mean), (None, None)))
        if statistic is None:
            return entries(members), members.status
        own = pca._static.kept.fields[0] if pca._arrays[1][0] is None else pca._arrays[1][0]
        singles = (PCA(pca._static, (take(members._arrays[0], i), (own, None))) for i in range(len(moments)))
        return np.array(list(map(statistic, singles, draw(np.arange(at.start, at.stop))))), members.status

    # A user's function is not called from several threads.
    steps = (load, of_block, spans(reps, length))
    return join(run_members(_resampled_moments, None, (design,), *steps, X.dtype, "bootstrap", compiled, not statistic))


def _resampled_moments(_: None, freq: Array, design: Shared | None) -> Array:
    """A wide table has none worth forming, and keeps its frequencies."""
    return freq if design is None else design.information(freq)


class ComponentBootstrap(Bootstrap):
    """Replicates of the variances and then the loadings. Components are matched by rank, and their signs aligned."""

    @property
    def variances(self) -> Any:
        """`(reps, k)`."""
        return self.draws[:, : next(k for k, name in enumerate(self.names) if name.startswith("loading["))]

    @property
    def loadings(self) -> Any:
        """`(reps, p, k)`."""
        k = self.variances.shape[1]
        return self.draws[:, k:].reshape(len(self), k, -1).mT

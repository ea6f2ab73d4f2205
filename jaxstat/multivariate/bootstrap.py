"""The bootstrap of principal components."""

from collections.abc import Callable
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
from jaxstat.resampling.replicates import Statistic, as_floats
from jaxstat.resampling.request import Request, check_single, warn_of_losses
from jaxstat.resampling.result import Bootstrap, Resampling
from jaxstat.resampling.units import JACKKNIFE_FITS
from jaxstat.results.base import Deferred
from jaxstat.results.tables import entry_names


@resample.register
def _repeat(pca: PCA, request: Request) -> Bootstrap:
    check_single(pca)
    request.only_reweighting("a pca")
    statistic, form, pca = request.statistic, pca._form, pca._on_host
    used = np.ones(len(pca._own_data("the bootstrap")[0]), bool)
    units = request.units(None, used)[0]
    estimate = entries(pca) if statistic is None else as_floats(statistic(pca))
    draw, fits = units.sampler(request.kind, request.entropy), min(units.size, JACKKNIFE_FITS)
    draws, status = replicate_components(pca, draw, request.reps, statistic)
    warn_of_losses(pca, estimate, draws, status)
    names = _titles(pca) if statistic is None else entry_names("", estimate.shape)
    acceleration = Deferred(lambda: units.acceleration(replicate_components(pca, units.jackknife, fits, statistic)[0]))
    about = Resampling(request.kind, request.seed, tuple(names), (draw, used), acceleration, None)
    result = (ComponentBootstrap if statistic is None else Bootstrap)(about, (estimate, draws, status))
    return form.deliver(result)


def entries(pca: PCA) -> Array:
    """The variances, and then each component's loadings."""
    return np.concatenate([pca.variances, pca.loadings.mT.reshape(*pca.variances.shape[:-1], -1)], -1)


def _titles(pca: PCA) -> list[str]:
    components, names = range(pca.n_components), pca.names
    return [f"variance[{k}]" for k in components] + [f"loading[{name}, {k}]" for k in components for name in names]


@host_arithmetic()
def replicate_components(
    pca: PCA, draw: Callable[[np.ndarray], np.ndarray], reps: int, statistic: Statistic | None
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

    def of_block(_: slice, moments: np.ndarray) -> tuple[Array, Array]:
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
        members = PCA(pca._static, (found._replace(vectors=vectors, mean=found.mean + whole.mean), (None, None)))
        if statistic is None:
            return entries(members), members.status
        own = pca._static.kept.fields[0] if pca._arrays[1][0] is None else pca._arrays[1][0]
        singles = (PCA(pca._static, (take(members._arrays[0], i), (own, None))) for i in range(len(moments)))
        return np.array([as_floats(statistic(member)) for member in singles]), members.status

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

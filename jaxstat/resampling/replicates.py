"""Fitting the replicates of a scheme."""

from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, join
from jaxstat.engine.batch import fit_batch
from jaxstat.engine.blocks import host_arithmetic, run_blocks, spans
from jaxstat.engine.devices import fair_block, kernel_elements, run_members
from jaxstat.engine.gaps import missing_coefficients
from jaxstat.engine.general import Maximum, Sample, Specification, maximise
from jaxstat.engine.members import Members
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.packing import pack
from jaxstat.engine.problem import Problem, recentre
from jaxstat.errors import Status
from jaxstat.resampling.schemes import Scheme
from jaxstat.resampling.statistic import Evaluator, of_replicates, pinned
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.model import ModelFit


@host_arithmetic()
def refit_replicates(fit: ModelFit, scheme: Scheme, reps: int, statistic: Evaluator | None) -> tuple[Array, Array]:
    """Each replicate's coefficients or statistic, and its status."""
    if statistic is None and (changes := scheme.changes) is not None:
        blocks = spans(
            reps, max(floor_power(4 * block_elements() // len(scheme.used)), floor_power(min(64, 2 * len(fit.names))))
        )
        parts = run_blocks(lambda at: changes(np.arange(at.start, at.stop)), blocks, "bootstrap")
        return fit.coef + join(parts), np.full(reps, fit.status, np.int32)

    def one_round(at: slice) -> tuple[Array, Array]:
        numbers = np.arange(at.start, at.stop)
        if isinstance(fit, Fit):
            solution = fit_regressions(fit, scheme, numbers, statistic is not None)
        else:
            solution = fit_likelihoods(fit, scheme, numbers)
        status = solution.status.astype(np.int32)
        if statistic is None:
            return _coefficients(fit, solution), status
        return of_replicates(statistic, fit, scheme, solution, numbers), status

    values, status = zip(*run_blocks(one_round, rounds(fit, reps), "bootstrap", parallel=False), strict=True)
    return np.concatenate(values), np.concatenate(status)


def rounds(fit: ModelFit, count: int) -> list[slice]:
    """They bound the numbers that are held at once for the replicates' factors."""
    return spans(count, floor_power(max(128 * block_elements(), 4 * kernel_elements()) // len(fit.names) ** 2))


def fit_regressions(fit: Fit, scheme: Scheme, numbers: np.ndarray, whole_fits: bool, compiled: bool = True) -> Any:
    settings, data = fit._static.settings, scheme.compact()
    # Where there may be several maxima, the replicates look for the fit's.
    if settings.quantile:
        data = data._replace(start=recentre(fit._solution.coef, -fit._solution.shift))
    elif not settings.family.is_concave and not settings.family.is_bounded and fit.status == Status.OK:
        data = data._replace(start=fit.coef)
    elif settings.family.is_concave:
        data = data._replace(start=None)

    def load(index: Array) -> Problem:
        values = scheme.draw(numbers[index])
        return data._replace(
            **{scheme.field: values}, start=data.start if scheme.start is None else scheme.start(values)
        )

    settings = settings if whole_fits else settings._replace(covariance=False, expected=False)
    return fit_batch(settings, Members(len(numbers), load, False, data.largest_ridge, compiled, scheme.field == "freq"))


def fit_likelihoods(fit: ModelFit, scheme: Scheme, numbers: np.ndarray) -> Maximum:
    spec, found, sample = fit._static.spec, fit._solution, scheme.compact()
    # From an edge the slope is too slight to lead a replicate inward.
    start = np.where(found.edge != 0, 3 * found.edge, found.point)
    size = len(sample.values[0]) * len(start)
    length = fair_block(floor_power(2 * kernel_elements() // size), len(numbers))
    packed = np.empty((len(numbers), sum(field.size for field in found)), start.dtype)

    def load(at: slice) -> np.ndarray:
        return np.resize(scheme.draw(numbers[at]), (length, len(sample.values[0]))).astype(start.dtype)

    blocks = spans(len(numbers), length)
    run_members(_likelihood_kernel, spec, (sample, start), load, packed.__setitem__, blocks, start.dtype)
    parts = np.split(packed, np.cumsum([field.size for field in found])[:-1], axis=1)
    return Maximum(*(part.reshape(len(part), *field.shape) for part, field in zip(parts, found, strict=True)))


def _likelihood_kernel(spec: Specification, freq: Array, sample: Sample, start: Array) -> Array:
    return pack(jax.vmap(lambda freq: maximise(spec, sample._replace(freq=freq), start))(freq))


def _coefficients(fit: ModelFit, solution: Any) -> np.ndarray:
    if not isinstance(fit, Fit):
        return MLEFit(fit._static, (solution, None)).coef
    missing, fill = missing_coefficients(solution, pinned(fit), fit._static.settings.intercept)
    return np.where(missing, np.nan if fill is None else fill, recentre(solution.coef, -solution.shift))

"""Fitting the replicates of a scheme, and taking a statistic of each."""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, as_host, join
from jaxstat.engine.batch import fit_batch
from jaxstat.engine.blocks import host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.devices import fair_block, kernel_elements, run_members
from jaxstat.engine.gaps import missing_coefficients
from jaxstat.engine.general import Maximum, Sample, Specification, maximise
from jaxstat.engine.members import Members
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.packing import pack
from jaxstat.engine.problem import Problem, recentre
from jaxstat.errors import DataError, Status
from jaxstat.resampling.schemes import Scheme
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.model import ModelFit

Statistic = Callable[[Any], Any]


def as_floats(value: Any) -> np.ndarray:
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError("statistic must return a number or an array of numbers") from error


@host_arithmetic()
def refit_replicates(fit: ModelFit, scheme: Scheme, reps: int, statistic: Statistic | None) -> tuple[Array, Array]:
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
        values = (
            _coefficients(fit, solution) if statistic is None else _apply(statistic, fit, scheme, solution, numbers)
        )
        return values, solution.status.astype(np.int32)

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


def _replicate_model(fit: ModelFit, scheme: Scheme) -> Any:
    model = fit._static
    if scheme.source_rows is not None and model.origin is not None:
        model = model._replace(origin=model.origin.take(scheme.source_rows))
    return model._replace(pinned=_pinned(fit), constants=None) if isinstance(fit, Fit) else model


def _pinned(fit: Fit) -> tuple[bool, ...]:
    gaps = fit._solution.gaps
    return fit._static.pinned or ((True,) * len(fit.names) if gaps is None else tuple((gaps.aliased == 0).tolist()))


def _coefficients(fit: ModelFit, solution: Any) -> np.ndarray:
    if not isinstance(fit, Fit):
        return MLEFit(fit._static, (solution, None)).coef
    missing, fill = missing_coefficients(solution, _pinned(fit), fit._static.settings.intercept)
    return np.where(missing, np.nan if fill is None else fill, recentre(solution.coef, -solution.shift))


def _apply(statistic: Statistic, fit: ModelFit, scheme: Scheme, solution: Any, numbers: np.ndarray) -> np.ndarray:
    """The statistic of each replicate that has estimates: vectorised if JAX can trace it, else one fit at a time."""
    model, shape = _replicate_model(fit, scheme), as_floats(statistic(fit)).shape
    solution = solution._replace(n_missing=solution.n_missing + fit.n_missing)
    draws = np.full((len(numbers), *shape), np.nan)
    length = min(max(32 * block_elements() // (len(scheme.used) * len(fit.names)), 1), padded_length(len(numbers), 1))

    def of_member(member: Any, values: Array) -> Any:
        return statistic(type(fit)(model, (member, scheme.replicate_data(values))))

    def together(index: np.ndarray) -> None:
        full = np.resize(index, length)
        members = jax.tree.map(itemgetter(full), solution)
        with as_host(solution.status.dtype):
            values = jax.vmap(lambda *member: jnp.asarray(of_member(*member)))(
                members, scheme.draws_by_row(numbers[full])
            )
        draws[index] = np.asarray(values)[: len(index)]

    def singly(index: np.ndarray) -> None:
        for i, values in zip(index, scheme.draws_by_row(numbers[index]), strict=True):
            value = as_floats(of_member(jax.tree.map(itemgetter(i), solution), values))
            if value.shape != shape:
                raise DataError(f"statistic has shape {shape} on the fit, but {value.shape} on a replicate")
            draws[i] = value

    def blocks(chosen: np.ndarray, length: int) -> list[np.ndarray]:
        index = np.flatnonzero(chosen)
        return [index[at] for at in spans(len(index), length)]

    # Traced code cannot work out every limit of a separated fit.
    rest = solution.status < Status.NOT_CONVERGED
    plain = rest & (solution.status != Status.SEPARATED)
    # The statistic has run on the fit itself, so whatever fails here is the tracing.
    with suppress(Exception):
        run_blocks(together, blocks(plain, length), "statistic", parallel=False)
        rest = rest & ~plain
    run_blocks(singly, blocks(rest, min(length, 64)), "statistic", parallel=False)
    return draws

"""A user's statistic, taken of a fit and of each of its replicates."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, as_host
from jaxstat.engine.blocks import padded_length, run_blocks, spans
from jaxstat.engine.memory import block_elements
from jaxstat.errors import DataError, Status
from jaxstat.resampling.rows import Resampled, RowLayout, RowsNeeded
from jaxstat.resampling.schemes import Scheme
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit

Statistic = Callable[[Any], Any]

_TRACING_ERRORS = (TypeError, IndexError, AttributeError, ValueError, NotImplementedError, AssertionError)
"""What code that works on NumPy's arrays raises on tracers. JAX's own errors derive from the first two."""


class ShapeChanged(DataError):
    """A statistic has another shape on a replicate than on the data."""


class _NotVectorised(Exception):
    """The replicates must be taken one at a time. A fault of the statistic itself is then raised again."""


def as_floats(value: Any) -> np.ndarray:
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError("statistic must return a number or an array of numbers") from error


class Evaluator:
    """It calls a statistic, and writes out rows from the first time that the statistic asks for them."""

    def __init__(self, statistic: Statistic, layout: RowLayout, original: Any) -> None:
        self.statistic, self.layout, self.needs_rows = statistic, layout, False
        self.estimate = self._value(original, layout.freq)

    def __call__(self, replicate: Any, counts: np.ndarray | None) -> np.ndarray:
        value = self._value(replicate, counts)
        if value.shape != self.estimate.shape:
            raise ShapeChanged(
                f"statistic has shape {self.estimate.shape} on the fit, but {value.shape} on a replicate, whose rows "
                "are those that were drawn; for values at fixed rows, pass those rows to predict"
            )
        return value

    def _value(self, result: Any, counts: np.ndarray | None) -> np.ndarray:
        if counts is None:
            return as_floats(self.statistic(result))
        if not self.needs_rows:
            try:
                return as_floats(self.statistic(Resampled(result)))
            except RowsNeeded:
                self.needs_rows = True
        return as_floats(self.statistic(Resampled(result, self.layout.rows(counts))))

    def is_unchanged(self, estimate: np.ndarray) -> bool:
        """Whether a snapshot of a statistic still gives the estimate that the statistic gave."""
        return np.array_equal(self.estimate, estimate, equal_nan=True)


def evaluator_of(fit: ModelFit, statistic: Statistic) -> Evaluator:
    features = (lambda: (fit.fitted, fit.residuals())) if isinstance(fit, Fit) else None
    return Evaluator(statistic, RowLayout(fit._rows_in_use, fit._data.freq, features), fit)


def of_replicates(evaluate: Evaluator, fit: ModelFit, scheme: Scheme, solution: Any, numbers: np.ndarray) -> np.ndarray:
    """The statistic of each replicate that has estimates: vectorised if JAX can trace it, else one fit at a time.

    One that reads each row's values gains little from tracing, and would be compiled anew for every number of rows.
    """
    model, shape = _replicate_model(fit, scheme), evaluate.estimate.shape
    solution = solution._replace(n_missing=solution.n_missing + fit.n_missing)
    draws = np.full((len(numbers), *shape), np.nan)
    length = min(max(32 * block_elements() // (len(scheme.used) * len(fit.names)), 1), padded_length(len(numbers), 1))

    def replicate(member: Any, values: Array) -> tuple[ModelFit, Array]:
        data = scheme.replicate_data(values)
        return type(fit)(model, (member, data)), data.freq

    def traced(member: Any, values: Array) -> Array:
        result = Resampled(replicate(member, values)[0])
        try:
            return jnp.asarray(evaluate.statistic(result))
        except (RowsNeeded, *_TRACING_ERRORS) as error:
            raise _NotVectorised from error

    def together(index: np.ndarray) -> None:
        full = np.resize(index, length)
        members, values = jax.tree.map(itemgetter(full), solution), scheme.draws_by_row(numbers[full])
        with as_host(solution.status.dtype):
            found = jax.vmap(traced)(members, values)
        if found.shape[1:] != shape:
            raise _NotVectorised
        draws[index] = np.asarray(found)[: len(index)]

    def singly(index: np.ndarray) -> None:
        for i, values in zip(index, scheme.draws_by_row(numbers[index]), strict=True):
            draws[i] = evaluate(*replicate(jax.tree.map(itemgetter(i), solution), values))

    def blocks(chosen: np.ndarray, length: int) -> list[np.ndarray]:
        index = np.flatnonzero(chosen)
        return [index[at] for at in spans(len(index), length)]

    # Traced code cannot work out every limit of a separated fit.
    fitted = solution.status < Status.NOT_CONVERGED
    traceable = fitted & (solution.status != Status.SEPARATED)
    try:
        run_blocks(together, blocks(traceable, length), "statistic", parallel=False)
        left = fitted & ~traceable
    except _NotVectorised:
        left = fitted
    run_blocks(singly, blocks(left, min(length, 64)), "statistic", parallel=False)
    return draws


def _replicate_model(fit: ModelFit, scheme: Scheme) -> Any:
    model = fit._static
    if scheme.source_rows is not None and model.origin is not None:
        model = model._replace(origin=model.origin.take(scheme.source_rows))
    return model._replace(pinned=pinned(fit), constants=None) if isinstance(fit, Fit) else model


def pinned(fit: Fit) -> tuple[bool, ...]:
    """The columns that the whole data identify."""
    gaps = fit._solution.gaps
    return fit._static.pinned or ((True,) * len(fit.names) if gaps is None else tuple((gaps.aliased == 0).tolist()))

"""`mle`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, as_host, fetch, is_traced
from jaxstat.data.sample import keep_read, read_parameters, read_sample, working_type
from jaxstat.engine.general import Sample, Specification, maximise, row_logliks
from jaxstat.errors import ConvergenceError, DataError, FitWarning, Status
from jaxstat.families.reads import entries_read
from jaxstat.families.staging import stage
from jaxstat.models.options import given, read_covariance, read_dtype, read_stopping
from jaxstat.results.base import TRACED, Form
from jaxstat.results.general import Layout, Likelihood, MLEFit
from jaxstat.results.members import Origin

_DEFAULT_MAX_ITER = {"newton": 200, "lbfgs": 2000}


def mle(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any,
    *,
    constraints: Any = None,
    weights: Any = None,
    freq: Any = None,
    cov: str = "observed",
    cluster: Any = None,
    optimizer: Any = "newton",
    tol: float | None = None,
    max_iter: int | None = None,
    dtype: Any = None,
) -> MLEFit:
    """Maximise the sum of `loglik(params, row)` over the rows of `data`. Batches come from `jax.vmap`.

    Args:
        loglik: The log-likelihood of one row, written in `jax.numpy`.
        init: A pytree of start values.
        data: A pytree of arrays with rows along their first axis, or a frame. A row with a NaN that `loglik`
            reads is dropped.
        constraints: Maps parameter names to "positive" or "unit".
        weights: Multiply the rows' log-likelihoods.
        freq: How many times each row occurs.
        cov: "observed", "HC0" or "HC1".
        cluster: Labels for a clustered covariance.
        optimizer: "newton", "lbfgs" or an Optax transformation, which minimises the mean negative log-likelihood.
        tol: Stop when the squared Newton decrement is under `tol**2` times the log-likelihood's size.
        max_iter: The most steps: 200 for Newton's method, 2,000 for L-BFGS, and otherwise 100,000.
        dtype: "float64", the default, or "float32".
    """
    dtype = read_dtype(dtype)
    sandwich = read_covariance(cov, cluster, ("observed", "HC0", "HC1"), "HC0")
    if not (optimizer in _DEFAULT_MAX_ITER if isinstance(optimizer, str) else hasattr(optimizer, "update")):
        raise DataError(f"optimizer must be 'newton', 'lbfgs' or an Optax transformation; got {optimizer!r}")
    max_iter = _DEFAULT_MAX_ITER.get(optimizer, 100_000) if max_iter is None else max_iter
    rows, form = (
        given(weights=weights, freq=freq, cluster=cluster),
        Form.like(*jax.tree.leaves((init, data, weights, freq))),
    )

    def fit_in(dtype: np.dtype) -> MLEFit:
        start, names, kinds, *shape = read_parameters(init, constraints, dtype)
        sample, structure, frame, left_out = read_sample(data, rows, dtype)
        layout, stopping = Layout(*shape), read_stopping(tol, max_iter, dtype)
        row = tuple(jax.ShapeDtypeStruct(values.shape[1:], working_type(values, dtype)) for values in sample.values)
        flat = jax.ShapeDtypeStruct(start.shape, start.dtype)
        try:
            program, captured = stage("loglik", partial(_of_flat, loglik, layout, structure), flat, row)
        except KeyError as error:
            for name in set(error.args) & set(left_out):
                raise left_out[name] from error
            raise
        values = keep_read(sample.values, entries_read(program.jaxpr)[1:], dtype)
        spec, sample = (
            Specification(program, kinds, optimizer, *stopping),
            sample._replace(values=values, captured=tuple(captured)),
        )
        with np.errstate(all="ignore"):
            start = spec.release(start)
        padded = sample.padded(dtype)
        found = maximise(spec, padded, start)
        found = found if is_traced(found.status) else jax.device_get(found)
        found = found._replace(n_missing=found.n_missing - (len(padded.values[0]) - len(values[0])))
        if not is_traced(found.status) and found.status == Status.INVALID and dtype == np.float64:
            _raise_fault(spec, fetch(sample), start)
        # What follows a fit starts at its maximum, and needs no other optimizer.
        spec = spec._replace(optimizer="newton", max_iter=200)
        origin = None if frame is None else Origin(frame.snapshot())
        return MLEFit(Likelihood(spec, layout, names, sandwich, origin), (found, sample))

    fit = fit_in(dtype)
    if fit._place == TRACED:
        return fit
    if fit.status != Status.OK and dtype == np.float32:
        # Whether the fault is the model's or the precision's, the host can tell.
        with as_host(np.float64):
            data = fetch(data)
            fit, form = fit_in(np.dtype(np.float64)), form._replace(single=True)
    if fit.status == Status.NOT_CONVERGED:
        raise ConvergenceError(
            f"{fit._explain_status()}: the search ran out of steps, or ended on a saddle or with a parameter running "
            "off. Try other start values, constraints or a larger max_iter"
        )
    if fit.status != Status.OK:
        warnings.warn(fit._explain_status(), FitWarning, stacklevel=2)
    return form.deliver(fit)


def _of_flat(loglik: Callable[[Any, Any], Array], layout: Layout, structure: Any, params: Array, row: tuple) -> Array:
    return loglik(layout.unravel(params), structure.unflatten(row))


def _raise_fault(spec: Specification, sample: Sample, start: Array) -> None:
    present, weights, freq = sample.counts()
    for name, values in (("weights", weights), ("freq", freq)):
        for row in np.flatnonzero(~((values >= 0) & np.isfinite(values)))[:1]:
            raise DataError(f"{name} must be finite and not negative, but is {values[row]:g} in row {row}")
    if not freq.any():
        raise DataError(
            f"there are no rows to fit: every row has {'weight zero' if present.any() else 'a missing value'}"
        )
    values = np.asarray(row_logliks(spec, sample, start))
    row = np.argmax((freq > 0) & ~np.isfinite(values))
    raise DataError(f"the log-likelihood is not finite at init: it is {values[row]:g} in row {row}")

"""The bootstrap: a batch of fits that differ in their row counts or their responses."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.batch import Members, fit_batch
from jaxstat.engine.blocks import block_elements, host_arithmetic, padded_length, run_blocks, spans
from jaxstat.engine.gaps import missing_coefficients
from jaxstat.engine.problem import Solution, recentre
from jaxstat.errors import DataError, FitWarning, Status, check_choice, is_whole
from jaxstat.resampling.draws import settle_seed
from jaxstat.resampling.result import Bootstrap, Resampling
from jaxstat.resampling.schemes import Scheme, pairs, parametric
from jaxstat.results.base import DEVICE, TRACED, to_device
from jaxstat.results.fit import Fit
from jaxstat.results.tables import status_counts

_ROUND_ELEMENTS = 1 << 23
"""Bounds the numbers held at once for the replicates' factors."""


def bootstrap(
    fit: Fit, reps: int = 2000, *, seed: Any = None, kind: str = "pairs", statistic: Callable[[Fit], Any] | None = None
) -> Bootstrap:
    """Refit a model to `reps` resamples of its data.

    Args:
        seed: An integer or a JAX key. Left out, a fresh one is drawn and kept as `.seed`.
        kind: "pairs" draws rows with replacement; "parametric" simulates the response from the fit.
        statistic: A pure function from a fit to a number or an array, which then stands in for `coef`.
    """
    _check_arguments(fit, reps, statistic)
    check_choice("kind", kind, ("pairs", "parametric"))
    seed, entropy = settle_seed(seed)
    on_device, fit = fit._place == DEVICE, fit._on_host
    estimate = fit.coef if statistic is None else _numbers(statistic(fit))
    settings = fit._static.settings if statistic else fit._static.settings._replace(covariance=False, expected=False)

    def replicate(at: slice) -> tuple[Array, Array]:
        replicates = np.arange(at.start, at.stop)
        solution = fit_batch(settings, Members(len(replicates), lambda index: scheme.load(replicates[index])))
        if statistic is None:
            missing, fill = missing_coefficients(solution, _pinned(fit), settings.intercept)
            values: Array = np.where(missing, fill, recentre(solution.coef, -solution.shift))
        else:
            values = _apply(statistic, estimate.shape, fit, scheme, solution, replicates)
        return values, solution.status.astype(np.int32)

    with host_arithmetic():
        scheme = pairs(fit, entropy) if kind == "pairs" else parametric(fit, entropy, statistic is not None)
        rounds = spans(reps, 1 << max(_ROUND_ELEMENTS // len(fit.names) ** 2, 1).bit_length() - 1)
        draws, status = map(
            np.concatenate, zip(*run_blocks(replicate, rounds, "bootstrap", parallel=False), strict=True)
        )

    lost = (~np.isfinite(draws) & np.isfinite(estimate)).reshape(reps, -1).any(-1)
    if lost.any() or (status > fit.status).any():
        warnings.warn(
            f"not every replicate fitted cleanly: {status_counts(status)}. {lost.sum():,} of {reps:,} have values that "
            "are not finite, which are left out of the standard errors, bias and limits",
            FitWarning,
            stacklevel=2,
        )
    names = fit.names if statistic is None else [f"statistic{list(at) or ''}" for at in np.ndindex(estimate.shape)]
    draws.flags.writeable = status.flags.writeable = False
    result = Bootstrap(Resampling(kind, seed, tuple(names), scheme.sampler, scheme.used), (estimate, draws, status))
    return to_device(result) if on_device else result


def _check_arguments(fit: Any, reps: Any, statistic: Any) -> None:
    if not isinstance(fit, Fit):
        raise DataError(f"fit must be the result of lm or glm; got {type(fit).__name__}")
    if fit._place == TRACED or fit._solution.coef.ndim > 1:
        raise DataError("fit must be one fit, outside jit, vmap and grad; from a batch, take a member: fit[i]")
    if fit.status >= Status.NOT_CONVERGED:
        raise DataError(f"fit has status {Status(int(fit.status)).name}, so there is nothing to resample")
    if not is_whole(reps, 1):
        raise DataError(f"reps must be a whole number, 1 or more; got {reps!r}")
    if statistic is not None and not callable(statistic):
        raise DataError("statistic must be a function of a fit")


def _pinned(fit: Fit) -> tuple[bool, ...]:
    gaps = fit._solution.gaps
    return fit._static.pinned or ((True,) * len(fit.names) if gaps is None else tuple((gaps.aliased == 0).tolist()))


def _numbers(value: Any) -> np.ndarray:
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError("statistic must return a number or an array of numbers") from error


def _apply(
    statistic: Callable[[Fit], Any],
    shape: tuple[int, ...],
    fit: Fit,
    scheme: Scheme,
    solution: Solution,
    replicates: np.ndarray,
) -> np.ndarray:
    """The statistic of each replicate that has estimates: vectorised if JAX can trace it, else one fit at a time."""
    model = fit._static._replace(pinned=_pinned(fit), constants=None)
    solution = solution._replace(n_missing=solution.n_missing + fit.n_missing)
    draws = np.full((len(replicates), *shape), np.nan)
    length = min(max(16 * block_elements() // len(scheme.used), 1), padded_length(len(replicates), 1))

    def of_member(member: Solution, values: Array) -> Any:
        return statistic(type(fit)(model, (member, scheme.data._replace(**{scheme.field: values}))))

    def together(index: np.ndarray) -> None:
        full = np.resize(index, length)
        members = jax.tree.map(lambda field: field[full], solution._replace(gaps=gaps))
        values = jax.vmap(lambda *member: jnp.asarray(of_member(*member)))(
            members, scheme.draws_by_row(replicates[full])
        )
        draws[index] = np.asarray(values)[: len(index)]

    def singly(index: np.ndarray) -> None:
        for i, values in zip(index, scheme.draws_by_row(replicates[index]), strict=True):
            value = _numbers(of_member(jax.tree.map(lambda field, i=i: field[i], solution), values))
            if value.shape != shape:
                raise DataError(f"statistic has shape {shape} on the fit, but {value.shape} on a replicate")
            draws[i] = value

    def blocks(chosen: np.ndarray) -> list[np.ndarray]:
        index = np.flatnonzero(chosen)
        return [index[at] for at in spans(len(index), length)]

    gaps = solution.gaps if fit.status != Status.OK or (solution.status == Status.RANK_DEFICIENT).any() else None
    # Traced code cannot work out every limit of a separated fit.
    plain, rest = solution.status <= Status.RANK_DEFICIENT, solution.status < Status.NOT_CONVERGED
    try:
        run_blocks(together, blocks(plain), "statistic", parallel=False)
        rest = rest & ~plain
    except Exception:  # It has run on the fit itself, so tracing is what failed.
        pass
    run_blocks(singly, blocks(rest), "statistic", parallel=False)
    return draws

"""Resampling schemes: what varies between the replicates of a fit, and where each one starts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, run_compiled
from jaxstat.data.inputs import cluster_codes
from jaxstat.engine.blocks import spans
from jaxstat.engine.memory import block_elements, refuse_oversized
from jaxstat.engine.predictor import whitened
from jaxstat.engine.problem import recentre
from jaxstat.errors import DataError, Status
from jaxstat.families import CustomFamily, GLMFamily, RowFamily
from jaxstat.resampling.draws import Sampler
from jaxstat.resampling.residuals import pooled_residuals, wild_residuals
from jaxstat.resampling.units import Units
from jaxstat.results.fit import Fit
from jaxstat.results.model import ModelFit


class Scheme(NamedTuple):
    data: Any
    """The fit's `Problem` or `Sample`."""
    used: np.ndarray
    """The rows of `data` that take part. `draw` gives a value for each."""
    field: str
    draw: Callable[[np.ndarray], np.ndarray]
    """From replicates' numbers to their values of `field`."""
    start: Callable[[np.ndarray], np.ndarray] | None = None
    """From those values to starting coefficients."""
    source_rows: np.ndarray | None = None
    """The fit's row behind each of `data`'s, if repeated rows were written out."""
    repeats_clusters: bool = False
    """Whether the fit's own clusters are drawn, so that one drawn twice counts as two."""
    changes: Callable[[np.ndarray], np.ndarray] | None = None
    """From replicates' numbers to their coefficients less the fit's, where that needs no refit."""
    has_spent_stratum: bool = False
    """Whether the fit leaves some stratum no residual variation to draw from."""

    def compact(self) -> Any:
        return (self.data if self.used.all() else self.data.rows(self.used)).for_engine()

    def draws_by_row(self, replicates: np.ndarray) -> np.ndarray:
        """The varying field on all the rows of `data`."""
        values = np.zeros((len(replicates), len(self.used)))
        if self.field == "y":
            values[:] = self.data.y
        values[:, self.used] = self.draw(replicates)
        return values

    def replicate_data(self, values: Array) -> Any:
        data = self.data._replace(**{self.field: values})
        if not self.repeats_clusters:
            return data
        return data._replace(
            copies=values if self.data.freq is None else values / np.where(self.used, self.data.freq, 1)
        )


def row_labels(fit: ModelFit | None, given: Any, name: str, n: int) -> np.ndarray:
    """Codes for the fit's `n` rows, from labels or a column's name. NaN where one is missing."""
    origin = None if fit is None else fit._static.origin
    if isinstance(given, str) and origin is None:
        raise DataError(f"{name}={given!r} names a column, but the fit did not come from a frame; pass an array")
    if fit is not None:
        fit._check_index(**{name: given})
    codes = cluster_codes(given, origin and origin.frame, name)
    codes = codes[origin.rows] if isinstance(given, str) and origin and origin.rows is not None else codes
    if len(codes) != n:
        raise DataError(f"{name} has {len(codes)} labels for the fit's {n} rows")
    return codes


def reweighting(
    fit: ModelFit, used: np.ndarray, draw: Callable[[np.ndarray], np.ndarray], own_clusters: bool
) -> Scheme:
    """The replicates differ in their row frequencies."""
    scheme = Scheme(fit._data, used, "freq", draw, repeats_clusters=own_clusters)
    if not (isinstance(fit, Fit) and _starts_from_fit(fit)):
        return scheme
    data = scheme.compact()
    at = fit._at_estimate(data)
    score = _product(at.eta, data.weights, data.trials) * at.family.derivatives(at.eta, at.rows.y, 1)[0]
    return scheme._replace(start=_one_step(fit, data.X, score, _product(at.eta, data.freq)))


def parametric(fit: Fit, entropy: tuple[int, ...], whole_fits: bool) -> Scheme:
    """Unless `whole_fits` are wanted, a row that occurs several times is drawn as its average, which fixes `coef`."""
    family = fit._static.settings.family
    if family.is_quasi:
        raise DataError(f"kind='parametric' needs a distribution to draw from, and {family.name} has none; use 'pairs'")
    dispersion = float(fit._scale[0]) if family.has_dispersion else 1.0
    if family.has_dispersion and not (fit.df_resid > 0 and dispersion > 0):
        raise DataError("kind='parametric' needs a positive dispersion, and the fit has no residual variation")
    if isinstance(family, CustomFamily):
        family.require("sample", "kind='parametric'")
    scheme = _new_responses(fit, whole_fits or family.is_custom or family.name == "negative_binomial")
    data = scheme.compact()
    at = fit._at_estimate(data)
    weight, size = _product(at.eta, data.weights, data.freq, data.trials), _product(at.eta, data.trials)
    if isinstance(at.family, CustomFamily):
        if (weight != 1).any():
            raise DataError("a js.Family with weights has no distribution to draw from")
        return scheme._replace(draw=Sampler(partial(_from_users_sampler, at.family, at.eta), len(size), entropy))
    assert isinstance(family, GLMFamily)
    mean = at.family.mean(at.eta)
    sampler = Sampler(partial(_from_distribution, family, mean, weight, dispersion, size), len(size), entropy)
    if not _starts_from_fit(fit):
        return scheme._replace(draw=sampler)
    # The score is linear in the response.
    slope = np.nan_to_num(at.family.derivatives(at.eta, 2 * mean.value, 1)[0] / mean.value)
    return scheme._replace(draw=sampler, start=_one_step(fit, data.X, weight * slope / size, mean.value * size))


def from_residuals(fit: Fit, entropy: tuple[int, ...], wild: bool, cluster: Array, strata: Array) -> Scheme:
    """Fitted values plus residuals, which keep their rows and take random signs, or are drawn with replacement."""
    scheme = _new_responses(fit, not wild or cluster is None)
    data = scheme.compact()
    at, source = (
        fit._at_estimate(data),
        np.arange(len(scheme.used)) if scheme.source_rows is None else scheme.source_rows,
    )
    labels = (None if codes is None else codes[source][scheme.used] for codes in (cluster, strata))
    units, white = Units.of(len(at.eta), None, *labels), _whitened_design(fit, at.data.X)
    if wild:
        noise, size = Sampler(units.signs, units.n, entropy, np.int8), wild_residuals(fit, at, white, units)
    elif not fit.df_resid > 0:
        raise DataError("kind='residual' needs residual degrees of freedom, and the fit has none")
    else:
        size = _product(at.eta, data.weights) ** -0.5
        pool, has_spent_stratum = pooled_residuals(fit, at, white, units)
        scheme = scheme._replace(has_spent_stratum=has_spent_stratum)
        noise = Sampler(lambda rng, count: pool[units.picks(rng, count)], units.n, entropy)
    scheme = scheme._replace(draw=lambda replicates: at.eta + noise(replicates) * size)
    if data.ridge is not None:
        return scheme
    # The coefficients are linear in the response.
    steps = _row_steps(fit, white, at.rows.weight * size)

    def changes(replicates: np.ndarray) -> Array:
        drawn = noise(replicates)
        tiles = spans(units.n, block_elements() // len(drawn))
        return recentre(sum(drawn[:, at].astype(steps.dtype).dot(steps[at]) for at in tiles), -fit._solution.shift)

    return scheme._replace(changes=changes)


def _new_responses(fit: Fit, every_repeat: bool) -> Scheme:
    data, used, source = fit._data, fit._rows_in_use, None
    if data.freq is not None and every_repeat:
        if (data.freq[used] % 1).any():
            raise DataError("this kind of bootstrap draws each repeat of a row, so freq must be whole")
        total = int(data.freq[used].sum())
        refuse_oversized(24 * total * (len(fit.names) + 4), f"{total:,} repeated rows", "Use kind='pairs'")
        source = np.repeat(np.flatnonzero(used), data.freq[used].astype(int))
        data, used = data.rows(source)._replace(freq=None), np.ones(len(source), bool)
    return Scheme(data, used, "y", np.asarray, source_rows=source)


def _from_distribution(
    family: GLMFamily, mean: Any, weight: Array, dispersion: float, size: Array, rng: np.random.Generator, count: int
) -> np.ndarray:
    return family.distribution.sample(rng, mean, weight, dispersion, count) * size


def _from_users_sampler(family: CustomFamily, eta: Array, rng: np.random.Generator, count: int) -> np.ndarray:
    keys = rng.integers(1 << 32, size=(2, count, len(eta)), dtype=np.uint32)
    return run_compiled(_sample_kernel, family.unbound, keys, eta, family.parameters, dtype=eta.dtype)


def _sample_kernel(family: CustomFamily, keys: Array, eta: Array, parameters: tuple[Array, ...]) -> Array:
    return family.call("sample", (*keys, eta), parameters)


def _product(like: np.ndarray, *factors: Array) -> np.ndarray:
    return np.prod([np.ones(len(like)), *(factor for factor in factors if factor is not None)], axis=0)


def _starts_from_fit(fit: Fit) -> bool:
    """Elsewhere a step from the fit may be needless, leave the link's domain, or reach another local maximum."""
    family: RowFamily = fit._static.settings.family
    return family.is_concave and not (family.is_least_squares or family.extra) and fit.status <= Status.RANK_DEFICIENT


def _whitened_design(fit: Fit, X: Array) -> np.ndarray:
    return whitened(X, fit._solution.root, fit._solution.shift, fit._static.settings.intercept)


def _row_steps(fit: Fit, white: np.ndarray, scores: Array) -> np.ndarray:
    """`(n, p)`: how far each row's score would move the centred coefficients. It overwrites `white`."""
    white *= scores
    return white.T @ fit._solution.root.T


def _one_step(fit: Fit, X: Array, effect: Array, centre: Array) -> Callable[[np.ndarray], np.ndarray]:
    """One Newton step from the fit, with its Hessian. `effect` is each row's score per unit of `draw - centre`."""
    steps = _row_steps(fit, _whitened_design(fit, X), effect)
    origin, narrow, back = fit._solution.coef - centre @ steps, steps.astype(np.float32), -fit._solution.shift
    return lambda values: recentre(origin + values @ (steps if values.dtype == np.float64 else narrow), back)

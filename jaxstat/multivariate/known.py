"""Rules from known densities and from a binomial GLM, and the least error that two normal classes allow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, is_traced, join, namespace, special
from jaxstat.data.matching import entries_by_label, labels_of
from jaxstat.data.spelling import sorted_labels
from jaxstat.data.variables import read_moments, read_table
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.products import vecmat
from jaxstat.engine.solve import solve
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError
from jaxstat.families.staging import Staged, stage
from jaxstat.models.options import read_dtype, read_precision
from jaxstat.multivariate.rules import Rule, TrainedRule, check_order, decide, normalise, read_costs, read_priors
from jaxstat.resampling.validation import cross_validate
from jaxstat.results.base import derived
from jaxstat.results.generalized import GLMFit
from jaxstat.results.members import Model
from jaxstat.results.tables import Summary, number
from jaxstat.results.units import row_units, weights_count_trials
from jaxstat.snapshots import snapshot


def bayes_rule(log_densities: Any, *, priors: Any = None, costs: Any = None) -> "BayesRule":
    """The rule of least expected cost for known classes.

    Args:
        log_densities: A function for each class, as a list or a dict by label. Each takes one row and is written in
            `jax.numpy`, or takes all the rows, as SciPy's `logpdf` does.
        priors: By default equal.
        costs: At `[i, k]`, the cost of calling class `i` class `k`.
    """
    functions = [log_densities] if callable(log_densities) else log_densities
    functions = functions if labels_of(functions) else list(functions)
    listed = labels_of(functions) or range(len(functions))
    classes, dtype = sorted_labels(listed), read_dtype(None)
    functions = tuple(entries_by_label(functions, classes, "log_densities"))
    if len(functions) < 2 or not all(map(callable, functions)):
        raise DataError("log_densities must have a function for each of two or more classes")
    check_order(listed, classes, priors, costs)
    priors = read_priors(np.full(len(classes), 1 / len(classes)) if priors is None else priors, classes, dtype)
    return BayesRule((classes, snapshot(functions)), (priors, read_costs(costs, classes, dtype)))


def classifier(binomial_fit: GLMFit, *, costs: Any = None) -> "Classifier":
    """The rule of least expected cost, with a binomial GLM's fitted chance as the second class's posterior."""
    if not (isinstance(binomial_fit, GLMFit) and binomial_fit._static.settings.family.is_binomial):
        raise DataError("classifier takes the result of glm with a binomial family")
    if binomial_fit.groups is not None:
        raise DataError("classifier takes one group of a by= fit: fit.group(label)")
    classes = binomial_fit._static.labels.levels or (0, 1)
    costs = read_costs(costs, classes, binomial_fit._static.settings.dtype)
    lead = binomial_fit._solution.status.shape
    return Classifier(
        classes, (binomial_fit, namespace(costs).broadcast_to(costs, (*lead, 2, 2))), binomial_fit._single
    )


def optimum_error_rate(mean1: Any, mean2: Any, cov: Any, *, priors: Any = None) -> Array:
    """The error rate of the best rule for two normal classes with one covariance. `priors` are equal by default."""
    dtype, form = read_precision(None, mean1, mean2, cov, priors)
    cov, (first, second), _ = read_moments(cov, dtype, mean1=mean1, mean2=mean2)
    shares = read_priors([0.5, 0.5] if priors is None else priors, (1, 2), dtype)
    with np.errstate(all="ignore"):
        scale, root, singular = balanced_root(cov)
        if not is_traced(singular) and singular.ndim == 0 and singular:
            raise DataError("the covariance matrix is singular")
        square = (vecmat((first - second) / scale, root) ** 2).sum(-1)
        xp = namespace(square, shares)
        distance, tail = xp.sqrt(xp.where(square > 0, square, 1)), special(xp).ndtr
        shift = xp.log(shares[1] / shares[0]) / distance
        rate = shares[0] * tail(shift - distance / 2) + shares[1] * tail(-shift - distance / 2)
        rate = withhold(xp.where(square > 0, rate, shares.min()), singular)[()]
    return form.deliver(rate)


class _Plain:
    def _describe(self: Any) -> Summary:
        names, (priors, costs) = (
            list(map(str, self._labels)),
            (np.reshape(a, (-1, len(self._labels))) for a in (self.priors, self.costs)),
        )
        rows = [(name, number(priors[0, i], 4), *map(number, costs[i])) for i, name in enumerate(names)]
        notes = ["The columns after the prior are the costs of each decision"]
        return Summary(self._title(), ["", "prior", *names], rows, notes)


class BayesRule(_Plain, Rule):
    """The result of `bayes_rule`."""

    @property
    def _labels(self) -> tuple:
        return self._static[0]

    @derived
    def priors(self) -> Array:
        return self._arrays[0]

    @derived
    def costs(self) -> Array:
        return self._arrays[1]

    def _posterior(self, new: Any) -> Array:
        if new is None:
            raise DataError("a rule from known densities has no rows of its own; pass new ones")
        rows = read_table(new)[0].astype(self.priors.dtype)
        if np.ndim(new) == 1 and len(rows) > 1 and _count(self._static[1][0], rows[:, 0])[0] == 1:
            raise DataError("new could be one row, or rows of one variable; give it the shape (rows, variables)")
        flat = rows.reshape(-1, rows.shape[-1])
        terms = [_log_density(function, flat).reshape(rows.shape[:-1]) for function in self._static[1]]
        xp = namespace(rows, *terms, self.priors)
        return withhold(normalise(xp.stack(terms, -1) + xp.log(self.priors)), xp.isnan(rows).any(-1, keepdims=True))

    def _title(self) -> str:
        return "Bayes rule for known densities"


def _count(function: Callable[[Any], Any], argument: Array) -> tuple[int, Array]:
    """How many values it gives, and those; none if it cannot take this shape."""
    try:
        values = function(argument)
    except (TypeError, ValueError, IndexError):
        return 0, None
    return np.size(values), values if is_traced(values) else np.asarray(values)


def _log_density(function: Callable[[Any], Any], rows: Array) -> Array:
    row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    try:
        program, captured = stage("a log-density", partial(_as_scalar, function), row)
    except (TypeError, ValueError, IndexError):
        # It takes all the rows at once, or cannot be traced.
        # With more rows than columns, a value for each row cannot be taken for one for each column.
        xp, (n, p) = namespace(rows), rows.shape
        padded = rows if n > p else xp.concatenate([rows, xp.repeat(rows[:1], p + 1 - n, 0)])
        size, values = _count(function, padded)
        values = values.reshape(-1)[:n] if size == len(padded) else xp.array([function(row) for row in rows])
    else:
        values = (
            _for_each(partial(program, captured), rows) if captured or is_traced(rows) else _in_blocks(program, rows)
        )
    if np.size(values) != len(rows):
        raise DataError(f"a log-density must give one number a row, but gives {np.size(values)} for {len(rows)} rows")
    return values if is_traced(values) else np.asarray(values, rows.dtype)


def _as_scalar(function: Callable[[Any], Any], row: Array) -> Array:
    return jnp.reshape(function(row), ())


def _for_each(function: Callable[[Array], Array], rows: Array) -> Array:
    return jax.vmap(function)(rows)


def _in_blocks(program: Staged, rows: np.ndarray) -> np.ndarray:
    """Of two lengths only, so that other rows compile nothing."""
    n, p = rows.shape
    length = 256 if n <= 1024 else max(floor_power(block_elements() // p), 256)

    def of_block(at: slice) -> np.ndarray:
        return program.on_host(_for_each, np.resize(rows[at], (length, p)))[: at.stop - at.start]

    return join(run_blocks(of_block, spans(n, length), "evaluating"))


class Classifier(_Plain, TrainedRule):
    """The result of `classifier`. Its priors are the classes' shares of the trials that the fit's rows stand for."""

    _arrays: tuple[GLMFit, Array]

    @property
    def fit(self) -> GLMFit:
        return self._arrays[0]

    @property
    def _labels(self) -> tuple:
        return self._static

    @derived
    def costs(self) -> Array:
        return self._arrays[1]

    @derived
    def priors(self) -> Array:
        totals = self._outcomes.sum(-2)
        return totals / totals.sum(-1, keepdims=True)

    @derived
    def _outcomes(self) -> Array:
        """`(n, 2)`: how many of each class each row holds."""
        data, fitted = self.fit._data, self.fit.residuals()
        xp = namespace(fitted)
        used = ~xp.isnan(fitted)
        share = data.y if data.trials is None else data.y / xp.where(data.trials > 0, data.trials, 1)
        return xp.where(used[..., None], _both(share) * row_units(data, used, True)[..., None], 0)

    def _posterior(self, new: Any) -> Array:
        return _both(self.fit.predict(new))

    def _confusion(self, left_out: bool) -> Array:
        outcomes, chance = self._left_out() if left_out else (self._outcomes, self.fit.fitted)
        xp, used = namespace(chance), outcomes.sum(-1) > 0
        codes = decide(_both(chance), self.costs)
        counts = outcomes.mT @ (codes[..., None] == np.arange(2)).astype(outcomes.dtype)
        lost = (used & (codes < 0)).any(-1) | ~used.any(-1)
        whole = xp is np and not lost.any() and np.allclose(counts, counts.round(), 0, 1e-9)
        return counts.round().astype(int) if whole else withhold(counts, lost[..., None, None])

    def _left_out(self) -> tuple[Array, Array]:
        """Rows of one class each, with their outcomes, and each one's chance when one of its trials is left out."""
        fit, outcomes, data = self.fit, self._outcomes, self.fit._data
        if namespace(outcomes) is not np:
            raise DataError("method='loo' cannot be traced")
        used = outcomes.sum(-1) > 0
        in_weights = weights_count_trials(data, used)
        if data.trials is not None or np.any(in_weights) or (used & (data.y % 1 != 0)).any():
            if not np.allclose(outcomes, outcomes.round(), 0, 1e-6):
                raise DataError("method='loo' leaves out one trial at a time, so it needs whole numbers of them")
            n = used.shape[-1]
            twice = data._replace(weights=None if data.weights is None else np.where(in_weights, 1, data.weights))
            y, freq = np.repeat([0.0, 1.0], n), outcomes.round().mT.reshape(*used.shape[:-1], 2 * n)
            data = twice.rows(np.tile(np.arange(n), 2))._replace(y=y, freq=freq, trials=None)
            model, outcomes = Model(fit._static.settings, fit._static.labels), _both(y) * freq[..., None]
            fit = GLMFit._of(model, solve(model.settings, data), data)
        loss = cross_validate(fit, "loo").row_loss / (1 if data.weights is None else data.weights)
        return outcomes, np.where(data.y == 1, np.exp(-loss / 2), -np.expm1(-loss / 2))

    def _title(self) -> str:
        return f"Classifier from {self.fit._title()}"


def _both(chance: Array) -> Array:
    return namespace(chance).stack([1 - chance, chance], -1)

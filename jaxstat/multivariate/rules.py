"""The decision rule that every classifier shares: choose the class of least expected cost."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.matching import entries_by_label, labels_of, numbers_by_label, square_by_label
from jaxstat.data.spelling import label_key
from jaxstat.engine.blocks import spans
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.models.seeds import settle_seed
from jaxstat.results.base import Result, computed
from jaxstat.results.tables import Summary, number


def check_order(listed: Any, classes: Sequence[Any], priors: Any, costs: Any) -> None:
    """Values without labels could follow the order in which the classes were `listed`, or the rule's own."""
    unlabelled = any(values is not None and labels_of(values, classes) is None for values in (priors, costs))
    if not unlabelled or listed is None or isinstance(listed, (set, frozenset)):
        return
    if list(map(label_key, listed)) != list(map(label_key, classes)):
        raise DataError(f"priors and costs follow the sorted classes, {list(classes)}; list the classes in that order")


def read_priors(priors: Any, classes: Sequence[Any], dtype: np.dtype) -> Array:
    values = numbers_by_label(priors, classes, "priors").astype(dtype)
    if values.shape != (len(classes),):
        raise DataError(f"priors has shape {values.shape}, but needs a value for each of the classes {list(classes)}")
    if not is_traced(values) and not ((values >= 0).all() and abs(values.sum() - 1) < 1e-5):
        raise DataError(f"priors must be zero or more and add up to 1; got {values.tolist()}")
    return values / values.sum()


def read_costs(costs: Any, classes: Sequence[Any], dtype: np.dtype) -> Array:
    if costs is None:
        return 1 - np.eye(len(classes), dtype=dtype)
    values = square_by_label(costs, classes, "costs").astype(dtype)
    if values.shape != (len(classes),) * 2:
        raise DataError(
            f"costs has shape {values.shape}, but needs a row and a column for each of the classes {list(classes)}"
        )
    if not is_traced(values) and not np.isfinite(values).all():
        raise DataError("costs must be finite")
    return values


def normalise(log_joint: Array) -> Array:
    """Posteriors, from the logarithms of prior times density. NaN where no class is possible."""
    xp = namespace(log_joint)
    top = log_joint[..., 0]
    for k in range(1, log_joint.shape[-1]):
        top = xp.maximum(top, log_joint[..., k])
    known = xp.isfinite(top)[..., None]
    joint = xp.exp(xp.where(known, log_joint - top[..., None], 0))
    return withhold(joint / (joint @ xp.ones((joint.shape[-1], 1), joint.dtype)), ~known)


def decide(posterior: Array, costs: Array) -> Array:
    """Each row's class, the first of any that tie; -1 where the posterior is unknown."""
    xp = namespace(posterior, costs)
    return xp.where(xp.isnan(posterior[..., 0]), -1, xp.argmin(posterior @ costs, -1))


class Rule(Result):
    @property
    def _labels(self) -> tuple:
        raise NotImplementedError

    @property
    def priors(self) -> Array:
        """The classes' chances before a row is seen."""
        raise NotImplementedError

    @property
    def costs(self) -> Array:
        """At `[i, k]`, the cost of calling class `i` class `k`."""
        raise NotImplementedError

    def _posterior(self, new: Any) -> Array:
        raise NotImplementedError

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `priors`, `costs` and the posteriors."""
        return _as_array(self._labels)

    @computed
    def posterior(self, new: Any = None) -> Array:
        """`(k, g)`: each class's chance at new rows, or at the fit's own. NaN in a row with a missing value."""
        return self._posterior(new)

    def predict(self, new: Any = None) -> Array:
        """The class of least expected cost, in your own labels. A row with a missing value gets NaN or None."""
        posterior, classes = self.posterior(new), self.classes
        codes = decide(posterior, self.costs)
        if is_traced(codes):
            if not _fits(classes, posterior.dtype):
                raise DataError(
                    "predict cannot return text or very large numbers inside jit, vmap or grad; use posterior"
                )
            return jax.numpy.append(classes.astype(posterior.dtype), np.nan)[codes]
        labels = classes
        if (codes < 0).any():
            has_nan = classes.dtype != bool and _fits(classes, np.dtype(float))
            labels = np.r_[classes, np.nan] if has_nan else np.fromiter((*self._labels, None), object)
        found = labels[np.asarray(codes)]
        on_device = (
            namespace(codes) is not np
            and labels.dtype.kind in "biuf"
            and _fits(classes, jax.dtypes.canonicalize_dtype(labels.dtype))
        )
        return jax.device_put(found) if on_device else found

    def misclassification(
        self, samplers: Any, seed: Any = None, *, size: int = 200_000, priors: Any = None
    ) -> "Misclassification":
        """How the rule fares in given populations, by simulating `size` rows of each.

        Args:
            samplers: For each class `sampler(key, n)` for `n` rows, `sampler(key)` for one, or a SciPy distribution.
            priors: The populations' shares; by default the rule's own.
        """
        rule, labels = self._on_host, self._labels
        samplers = entries_by_label(samplers, labels, "samplers") if isinstance(samplers, Iterable) else []
        if len(samplers) != len(labels) or not all(callable(getattr(s, "rvs", s)) for s in samplers):
            raise DataError(f"samplers must have a function for each of the classes {list(labels)}")
        if not is_whole(size, 1):
            raise DataError(f"size must be a whole number, 1 or more; got {size!r}")
        seed, entropy = settle_seed(seed)
        keys = jax.random.split(jax.random.wrap_key_data(jax.numpy.array(entropy[-2:], np.uint32)), len(labels))
        chances = []
        for sampler, key in zip(samplers, keys, strict=True):
            rows, members = _draw(sampler, key, size), rule.costs[..., 0, 0].size
            blocks = [rows[at] for at in spans(size, 2**20 // members)] if isinstance(rows, np.ndarray) else [rows]
            chances.append(sum(map(rule._tally, blocks)) / size)
        shares = rule.priors if priors is None else read_priors(priors, labels, np.dtype(float))
        return Misclassification(Simulated(labels, seed, size), (np.stack(chances, -2), shares, rule.costs))

    def _tally(self, rows: Any) -> Array:
        codes = decide(np.asarray(self.posterior(rows)), self.costs)
        counts = np.stack([(codes == k).sum(-1) for k in range(len(self._labels))], -1)
        return np.where((codes < 0).any(-1)[..., None], np.nan, counts)


def _as_array(labels: tuple) -> np.ndarray:
    """Of a NumPy type if one holds them as they are, and else of objects."""
    if all(getattr(label, "unit", None) == "ns" and getattr(label, "tz", None) is None for label in labels):
        # Compared with objects, an array of nanoseconds would turn into integers.
        return np.array([label.to_numpy() for label in labels])
    types = set(map(type, labels))
    if len(types) == 1 and types <= {bool, int, float} and np.array(labels).tolist() == list(labels):
        return np.array(labels)
    return np.fromiter(labels, object)


def _fits(classes: np.ndarray, dtype: Any) -> bool:
    return classes.dtype.kind in "biuf" and classes.astype(dtype).tolist() == classes.tolist()


def _draw(sampler: Callable[..., Any], key: Array, size: int) -> Any:
    """`(size, p)`, or a frame."""
    if hasattr(sampler, "rvs"):
        rows = sampler.rvs(size=size, random_state=np.random.default_rng(jax.random.key_data(key).tolist()))
        return np.reshape(rows, (size, -1))
    try:
        inspect.signature(sampler).bind(key)
    except TypeError:
        rows = jax.device_get(sampler(key, size))
        return rows[:, None] if isinstance(rows, np.ndarray) and rows.ndim == 1 else rows
    # A sampler whose count has a default gives that many rows at each call.
    each = np.atleast_2d(sampler(key)).shape
    return jax.device_get(jax.vmap(sampler)(jax.random.split(key, -(-size // each[0])))).reshape(-1, each[1])[:size]


class TrainedRule(Rule):
    """A rule that was learnt from labelled rows."""

    def _confusion(self, left_out: bool) -> Array:
        raise NotImplementedError

    @computed
    def confusion(self, method: str = "apparent") -> Array:
        """Counts of rows by true class and then by decision: `"apparent"`, or with each left out, `"loo"`."""
        check_choice("method", method, ("apparent", "loo"))
        return self._confusion(method == "loo")

    @computed
    def error_rate(self, method: str = "apparent") -> Array:
        """The share of the rows that are misclassified."""
        counts = self.confusion(method)
        return 1 - namespace(counts).trace(counts, axis1=-2, axis2=-1) / counts.sum((-2, -1))

    @computed
    def expected_cost(self, method: str = "apparent") -> Array:
        """The mean cost in each class, weighted by the priors."""
        counts = self.confusion(method)
        return _expected(counts / counts.sum(-1, keepdims=True), self.priors, self.costs)


def _expected(chances: Array, priors: Array, costs: Array) -> Array:
    return (priors * (chances * costs).sum(-1)).sum(-1)


class Simulated(NamedTuple):
    classes: tuple
    seed: Any
    size: int


class Misclassification(Result):
    """A rule's actual performance in given populations."""

    _static: Simulated

    @property
    def confusion(self) -> Array:
        """At `[i, k]`, the chance that a member of class `i` is called class `k`."""
        return self._arrays[0]

    @property
    def error_rate(self) -> Array:
        """The chance of a wrong decision, over the populations."""
        return _expected(self.confusion, self._arrays[1], 1 - np.eye(len(self._static.classes)))

    @property
    def expected_cost(self) -> Array:
        """The mean cost of a decision, over the populations."""
        return _expected(*self._arrays)

    @property
    def se(self) -> Array:
        """The Monte Carlo error of `error_rate`."""
        right = np.diagonal(self.confusion, axis1=-2, axis2=-1)
        return np.sqrt((self._arrays[1] ** 2 * right * (1 - right)).sum(-1) / self._static.size)

    @property
    def seed(self) -> Any:
        """It gives the same draws again."""
        return self._static.seed

    def _describe(self) -> Summary:
        names, first = list(map(str, self._static.classes)), (0,) * (self.confusion.ndim - 2)
        rows = [(name, *(number(v, 4) for v in row)) for name, row in zip(names, self.confusion[first], strict=True)]
        error, se, cost = (number(np.asarray(v)[first], 4) for v in (self.error_rate, self.se, self.expected_cost))
        notes = [f"Error rate {error} (Monte Carlo error {se}); expected cost {cost}"]
        title = "Chance of each decision (columns) for each class (rows)"
        return Summary(title, ["", *names], rows, notes + ["The first member is shown"] * bool(first))

"""`simulate`."""

import itertools
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, host_device, take
from jaxstat.code_cache import refuse_if_forked
from jaxstat.engine.devices import is_one_cpu, using
from jaxstat.engine.hosts import across_hosts
from jaxstat.engine.memory import memory_budget, refuse_oversized, without_budget
from jaxstat.errors import DataError, FitWarning, Status, is_whole
from jaxstat.inference.estimate import check_level
from jaxstat.models.seeds import settle_seed
from jaxstat.results.tables import status_counts
from jaxstat.simulation.checkpoints import Checkpoint, Progress, environment
from jaxstat.simulation.outcomes import Outcome
from jaxstat.simulation.programs import Program, trace_setting
from jaxstat.simulation.result import Simulation, Study


def simulate(
    generate: Callable[..., Any],
    estimate: Any,
    reps: int = 1000,
    *,
    grid: Mapping[str, Any] | None = None,
    seed: Any = None,
    truth: Any = None,
    level: float = 0.95,
    checkpoint: Any = None,
) -> Simulation:
    """Generate `reps` data sets and estimate from each, in one compiled program, on every core or device.

    Args:
        generate: `generate(key, **setting)` returns one data set, as any pytree. Write it with `jax.random`.
        estimate: `estimate(data)` returns a fit, an array or a pytree of them. In a dict of estimators, all see the
            same data.
        grid: Maps names to lists of values, which are crossed to make the settings.
        seed: An integer or a JAX key. Left out, it is the checkpoint's, or a fresh one; it is kept as `.seed`.
        truth: The true values, shaped like `coef` or as a dict by name; or a function of the setting's keywords.
        level: Of the Wald limits whose coverage and power are reported.
        checkpoint: A file that progress is saved to, and that an interrupted study resumes from.
    """
    if not (is_whole(reps, 1) and reps < 1 << 31):
        raise DataError(f"reps must be a whole number from 1 to 2**31 - 1; got {reps!r}")
    check_level(level)
    refuse_if_forked()
    several = isinstance(estimate, Mapping)
    estimators = dict(estimate) if several else {"estimate": estimate}
    if not (callable(generate) and estimators and all(map(callable, estimators.values()))):
        raise DataError("generate must be a function, and estimate a function or a dict of them")
    settings = _read_grid(grid)
    file = None if checkpoint is None else Checkpoint(checkpoint)
    stored = None if file is None else file.read()
    seed, key = _read_seed(seed, stored)
    titled = {f"the estimator {name!r}" if several else name: function for name, function in estimators.items()}
    programs = [trace_setting(generate, titled, key, setting) for setting in settings]
    # A file knows the code as it is traced on a CPU with no budget, so that it can be resumed with either changed.
    known_by = programs
    if file is not None and not (is_one_cpu() and memory_budget() is None):
        with using([host_device()]), without_budget():
            known_by = [trace_setting(generate, titled, key, setting) for setting in settings]
    codes = [program.key.digest for program in known_by]
    study = Study(settings, grid is not None, list(estimators), several, [p.namings for p in programs], seed, level)
    true_values = study.read_truth(truth)
    run = _Run(programs, key, int(reps), file)
    run.start(study, true_values, codes, stored)
    result = Simulation._of(study, run.outcomes, true_values)
    if result.status.any():
        warnings.warn(f"not every replicate fitted cleanly: {status_counts(result.status)}. See table()", FitWarning, 2)
    return result


def _read_grid(grid: Any) -> list[dict[str, Any]]:
    """The settings, with the last name changing fastest."""
    if not isinstance(grid or {}, Mapping) or not all(isinstance(name, str) for name in grid or {}):
        raise DataError("grid must map names to lists of values")
    axes = {}
    for name, values in (grid or {}).items():
        if isinstance(values, (str, Mapping, set)) or not np.iterable(values) or not (listed := list(values)):
            raise DataError(f"grid[{name!r}] must be a list of one or more values; got {values!r}")
        axes[name] = [value.item() if getattr(value, "shape", None) == () else value for value in listed]
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _read_seed(seed: Any, stored: Progress | None) -> tuple[Any, Array]:
    chosen, words = settle_seed(seed, shared=True)
    if seed is None and stored is not None:
        whole = stored.header["seed"]
        chosen, words = settle_seed(np.array(stored.header["key"], np.uint32) if whole is None else whole)
    # Other generators draw differently under `vmap`, so their results would depend on the blocks.
    fitting = len(words) == 2 and max(words) < 1 << 32
    data = jnp.array(words if fitting else np.random.SeedSequence(words).generate_state(2), np.uint32)
    return chosen, jax.random.wrap_key_data(data, impl="threefry2x32")


class _Run:
    """The replicates of every setting, filled in as their blocks finish."""

    def __init__(self, programs: list[Program], key: Array, reps: int, file: Checkpoint | None) -> None:
        self.programs, self.key, self.reps, self.file = programs, key, reps, file
        shapes = [program.shapes for program in programs]
        size = 3 * reps * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        refuse_oversized(size, f"the results of {reps:,} replicates", "Return fewer numbers, or lower reps")
        self.outcomes = jax.tree.map(lambda leaf: np.zeros((reps, *leaf.shape), leaf.dtype), shapes)
        self.done = [0] * len(programs)
        self.header: dict[str, Any] = {}
        self._ahead: dict[int, int] = {}
        self._lock = threading.Lock()

    def start(self, study: Study, truth: np.ndarray, codes: list[str], stored: Progress | None) -> None:
        self.header = {
            "seed": study.seed if isinstance(study.seed, int) else None,
            "key": jax.random.key_data(self.key).tolist(),
            "study": {
                "reps": self.reps,
                "settings": [{name: _written(value) for name, value in s.items()} for s in study.settings],
                "methods": list(map(_written, study.methods)),
                "terms": [[list(naming.names) for naming in program.namings] for program in self.programs],
                "level": float(study.level),
                "truth": list(map(_written, truth.ravel().tolist())),
            },
            "code": codes,
            "environment": self.file and environment(),
        }
        if stored is not None:
            self._resume(stored)
        with across_hosts(self.header["key"], self.reps, codes, self.done):
            if sum(self.done) == self.reps * len(self.done):
                return
            self._save()
            try:
                for s, program in enumerate(self.programs):
                    label = "simulating" + f" {s + 1}/{len(self.done)}" * (len(self.done) > 1)
                    program.run(self.key, range(self.done[s], self.reps), self.reps, partial(self._store, s), label)
            finally:
                self._save()

    def _store(self, s: int, at: slice, found: list[Outcome]) -> None:
        jax.tree.map(lambda whole, part: whole.__setitem__(at, part), self.outcomes[s], found)
        with self._lock:
            # Blocks finish in any order, and only those with no gap before them count as done.
            self._ahead[at.start] = at.stop
            while self.done[s] in self._ahead:
                self.done[s] = self._ahead.pop(self.done[s])
            if self.file is not None and self.file.is_due:
                self._save()

    def _save(self) -> None:
        if self.file is not None:
            outcomes = [take(own, slice(done)) for own, done in zip(self.outcomes, self.done, strict=True)]
            self.file.write(Progress({**self.header, "done": self.done}, outcomes))

    def _resume(self, stored: Progress) -> None:
        assert self.file is not None
        old, new = stored.header, self.header
        changed = ["seed"] * (old["key"] != new["key"]) + [
            a for a in new["study"] if old["study"].get(a) != new["study"][a]
        ]
        if (
            not changed
            and old["code"] != new["code"]
            and (old["environment"] == new["environment"] or not self._repeats(stored))
        ):
            changed = ["code of generate or estimate"]
        if changed:
            raise self.file.refuse(f"belongs to another study: it differs in its {' and '.join(changed)}")
        self.done = list(old["done"])
        for own, found, done in zip(self.outcomes, stored.outcomes, self.done, strict=True):
            jax.tree.map(lambda whole, part, done=done: whole.__setitem__(slice(done), part), own, found)

    def _repeats(self, stored: Progress) -> bool:
        """Another release or device traces the same code differently, so some replicates are made again instead."""
        agrees = []

        def compare(known: list[Outcome], at: slice, found: list[Outcome]) -> None:
            for old, new in zip(take(known, at), found, strict=True):
                eps, finite = float(np.finfo(old.coef.dtype).eps), np.where(np.isfinite(old.coef), old.coef, 0)
                slack = eps**0.4 * np.where(np.isfinite(old.se), old.se, finite.std(0)) + 8 * eps * abs(finite)
                close = np.isclose(np.stack(old[:2]), np.stack(new[:2]), 0, slack, equal_nan=True).all((0, 2))
                # A later release may settle a replicate that an earlier one could not.
                agrees.extend(close[old.status != Status.NOT_CONVERGED])

        for program, known, done in zip(self.programs, stored.outcomes, stored.header["done"], strict=True):
            program.run(self.key, range(min(done, 1000)), self.reps, partial(compare, known), "checking")
        return all(agrees)


def _written(value: Any) -> Any:
    """For the header. What this leaves out of an array or a function is in the code's digest."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    is_plain = isinstance(value, (str, type(None))) or (type(value) in (int, float, bool) and np.isfinite(value))
    return value if is_plain else re.sub(r" at 0x[0-9a-f]+", "", str(value))

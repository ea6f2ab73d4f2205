"""The result of `simulate`."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.errors import DataError, Status
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import check_level
from jaxstat.results.base import Result, derived
from jaxstat.results.tables import Summary, entry_names, number, status_counts
from jaxstat.simulation.outcomes import Naming, Outcome, labelled_leaves

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_ROWS = 60


@dataclass(frozen=True, eq=False)
class Study:
    settings: list[dict[str, Any]]
    has_grid: bool
    methods: list[Any]
    has_methods: bool
    namings: list[tuple[Naming, ...]]
    """For each setting and method."""
    seed: Any
    level: float

    @cached_property
    def names(self) -> dict[str, int]:
        """Every estimate's name, with its position."""
        found = dict.fromkeys(name for setting in self.namings for naming in setting for name in naming.names)
        return {name: position for position, name in enumerate(found)}

    @property
    def shape(self) -> tuple[int, ...]:
        distinct = {naming for setting in self.namings for naming in setting}
        return distinct.pop().shape if len(distinct) == 1 else (len(self.names),)

    def places(self, s: int, m: int) -> list[int]:
        return [self.names[name] for name in self.namings[s][m].names]

    def read_truth(self, truth: Any) -> np.ndarray:
        """For each setting, method and name; NaN where it is not known."""
        table = np.full((len(self.settings), len(self.methods), len(self.names)), np.nan)
        for s, setting in enumerate(self.settings if truth is not None else ()):
            given = _at_setting(truth, setting) if callable(truth) else truth
            by_method = isinstance(given, Mapping) and self.has_methods and set(given) <= set(self.methods)
            for m, method in enumerate(self.methods):
                own = given.get(method) if by_method else given
                if own is not None:
                    table[s, m, self.places(s, m)] = self._true_values(own, self.namings[s][m], s)
        return table

    def _true_values(self, given: Any, naming: Naming, s: int) -> np.ndarray:
        given = given.to_dict() if is_pandas(given) and set(given.index) <= set(self.names) else given
        if (
            isinstance(given, Mapping)
            or hasattr(given, "_fields")
            or (isinstance(given, tuple) and any(map(np.ndim, given)))
        ):
            known: dict[str, float] = {}
            for path, leaf in zip(*labelled_leaves(given, lists=True), strict=True):
                values = as_numbers(leaf, "truth")
                of_fit = [name for name in naming.names if name.startswith(f"{path}.")]
                names = of_fit if len(of_fit) == values.size else entry_names(path, values.shape)
                known.update(zip(names, values.ravel().tolist(), strict=True))
            for name in known.keys() - self.names.keys():
                raise DataError(f"truth names {name!r}, but the estimates are {', '.join(list(self.names)[:12])}")
            return np.array([known.get(name, np.nan) for name in naming.names])
        values, size = as_numbers(given, "truth"), len(naming.names)
        if values.shape in ((), naming.shape, (size,)):
            return values.ravel()
        # Methods that estimate part of another's model find their values by name.
        wider = [
            other for other in self.namings[s] if values.shape == other.shape and set(naming.names) < set(other.names)
        ]
        if not wider:
            raise DataError(
                f"truth has shape {values.shape}, but coef has shape {naming.shape}: {', '.join(naming.names[:12])}"
            )
        return values.ravel()[[wider[0].names.index(name) for name in naming.names]]


def _at_setting(truth: Any, setting: dict[str, Any]) -> Any:
    """A function may take just the keywords that it needs, or the setting as one dict."""
    parameters = inspect.signature(truth).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return truth(**setting)
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    if len(required) == 1 and parameters.keys().isdisjoint(setting):
        return truth(setting)
    return truth(**{name: value for name, value in setting.items() if name in parameters})


def _same(first: Any, second: Any) -> bool:
    return np.array_equal(first, second) if hasattr(first, "shape") or hasattr(second, "shape") else first == second


def _summary(name: str, text: str) -> Any:
    return property(lambda self: self._shaped(self._summaries[name]), doc=text)


class Simulation(Result):
    """A study's replicates and their summaries, which are over each estimate's finite replicates.

    With a grid, every array leads with an axis of settings; with a dict of estimators, with one of methods after it.
    """

    _static: Study
    _arrays: tuple[Outcome, np.ndarray]

    @classmethod
    def _of(cls, study: Study, outcomes: list[list[Outcome]], truth: np.ndarray) -> "Simulation":
        first, dtype = outcomes[0][0], np.result_type(*(outcome.coef for own in outcomes for outcome in own))
        if len(outcomes) == len(outcomes[0]) == 1:
            return cls(study, (Outcome(*(field[None, None] for field in first)), truth))
        fields = np.full((3, *truth.shape[:2], len(first.status), truth.shape[2]), np.nan, dtype)
        for s, m in np.ndindex(truth.shape[:2]):
            for whole, part in zip(fields, outcomes[s][m], strict=False):
                whole[s, m][:, study.places(s, m)] = part
        return cls(study, (Outcome._make([*fields, np.array([[o.status for o in own] for own in outcomes])]), truth))

    def _shaped(self, values: Array, named: bool = True) -> Array:
        study = self._static
        values = values[slice(None) if study.has_grid else 0, slice(None) if study.has_methods else 0]
        values = values.reshape(values.shape[:-1] + study.shape) if named else values
        if isinstance(values, np.ndarray):
            values.flags.writeable = False
        return values[()]

    @property
    def coef(self) -> Array:
        """`(reps, p)`. NaN or infinite where a replicate has no estimate."""
        return self._shaped(self._arrays[0].coef)

    @property
    def se(self) -> Array:
        """`(reps, p)`. NaN for plain numbers."""
        return self._shaped(self._arrays[0].se)

    @property
    def status(self) -> Array:
        """`(reps,)`. Plain numbers are `INVALID` if any is not finite."""
        return self._shaped(self._arrays[0].status, False)

    @property
    def truth(self) -> Array:
        """NaN where it was not given."""
        return self._shaped(self._arrays[1])

    n_used = _summary("n_used", "The number of finite replicates.")
    mean = _summary("mean", "Of the estimates.")
    bias = _summary("bias", "The mean less the truth.")
    rmse = _summary("rmse", "The root mean square distance from the truth.")
    empirical_se = _summary("empirical_se", "The estimates' standard deviation.")
    model_se = _summary("model_se", "The root mean square of the standard errors.")
    coverage = _summary("coverage", "The share of the Wald limits that hold the truth.")
    power = _summary("power", "The share of the Wald limits that leave out zero.")

    @property
    def names(self) -> list[str]:
        """Of the estimates."""
        return list(self._static.names)

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The grid's points, with the last name changing fastest."""
        return [dict(setting) for setting in self._static.settings]

    @property
    def methods(self) -> list[Any]:
        """The estimators' names."""
        return list(self._static.methods)

    @property
    def seed(self) -> Any:
        """It gives the same replicates again."""
        return self._static.seed

    @property
    def level(self) -> float:
        """Of the limits behind `coverage` and `power`."""
        return self._static.level

    def against(self, truth: Any = None, *, level: float | None = None) -> "Simulation":
        """The same replicates, summarised against another truth or at another level."""
        study = self._static if level is None else replace(self._static, level=level)
        check_level(study.level)
        return Simulation(study, (self._arrays[0], self._arrays[1] if truth is None else study.read_truth(truth)))

    def select(self, method: Any = None, /, **setting: Any) -> "Simulation":
        """The part of the study with this method, or with these values of the grid, or both."""
        study, (outcomes, truth) = self._static, self._on_host._arrays
        rows = [
            s
            for s, own in enumerate(study.settings)
            if all(name in own and _same(own[name], value) for name, value in setting.items())
        ]
        columns = [m for m, name in enumerate(study.methods) if method in (None, name)]
        if not (rows and columns):
            raise KeyError(
                f"the study has no {'setting with ' + str(setting) if columns else 'method ' + repr(method)}"
            )
        part = replace(
            study,
            settings=[study.settings[s] for s in rows],
            has_grid=study.has_grid and not (setting and len(rows) == 1),
            methods=[study.methods[m] for m in columns],
            has_methods=study.has_methods and method is None,
            namings=[tuple(study.namings[s][m] for m in columns) for s in rows],
        )
        at, kept = np.ix_(rows, columns), [study.names[name] for name in part.names]
        return Simulation(
            part,
            (Outcome._make([*(a[at][..., kept] for a in outcomes[:3]), outcomes.status[at]]), truth[at][..., kept]),
        )

    @derived
    def _summaries(self) -> dict[str, np.ndarray]:
        """Each is by setting, method and name."""
        outcomes, truth = self._arrays
        cells = [
            _summarise([a[s, m, :, j].astype(float) for a in outcomes[:3]], float(truth[s, m, j]), self.level)
            for s, m, j in np.ndindex(truth.shape)
        ]
        return {name: np.reshape([cell[name] for cell in cells], truth.shape) for name in cells[0]}

    def table(self) -> "pd.DataFrame":
        """A row for each setting, method and term. A column that ends in `_mcse` is a Monte Carlo standard error."""
        import pandas as pd

        study, (outcomes, truth) = self._static, self._on_host._arrays
        s, m, j = at = tuple(
            np.array([(s, m, j) for s, m in np.ndindex(truth.shape[:2]) for j in study.places(s, m)]).T
        )
        columns = {
            "method": [study.methods[i] for i in m],
            "term": np.array(self.names, object)[j],
            "truth": truth[at],
            **{name: values[at] for name, values in self._on_host._summaries.items()},
            **{f"n_{code.name.lower()}": (outcomes.status == code).sum(-1)[s, m] for code in Status},
        }
        grid = {
            f"setting_{name}" if name in columns else name: [study.settings[i][name] for i in s]
            for name in study.settings[0]
        }
        return pd.DataFrame(grid | columns)

    def _describe(self) -> Summary:
        study, table = self._static, self.table()
        labels = [*table.columns[: len(study.settings[0])], *["method"] * study.has_methods, "term"]
        fields = ["truth", "mean", "bias", "rmse", "empirical_se", "model_se", "coverage", "power"]
        fields = [name for name in fields if table[name].notna().any()]
        rows = [
            (
                *(str(getattr(row[name], "__name__", row[name])) for name in labels),
                *(number(row[name], 4) for name in fields),
                f"{row['n_used']:,}",
            )
            for row in table[:_PRINTED_ROWS].to_dict("records")
        ]
        notes = [
            f"Fits: {status_counts(self.status)}",
            "Summaries are over the finite replicates; table() adds Monte Carlo errors",
        ]
        notes += [f"Coverage and power are those of {100 * self.level:g}% Wald limits"] * ("power" in fields)
        notes += [f"The first {_PRINTED_ROWS} of {len(table):,} rows are shown"] * (len(table) > _PRINTED_ROWS)
        return Summary(
            f"Simulation ({self.status.shape[-1]:,} replicates)", [*labels, *fields, "n_used"], rows, notes, len(labels)
        )


def _summarise(replicates: list[np.ndarray], truth: float, level: float) -> dict[str, Any]:
    """The Monte Carlo errors are the delta method's, and assume nothing of the estimates' distribution."""
    coef, se, df = (values[np.isfinite(replicates[0])] for values in replicates)
    bounded = np.isfinite(se)
    distinct, which = np.unique(df[bounded], return_inverse=True)
    half = se[bounded] * np.sqrt([f_critical(1 - level, 1, one) for one in distinct])[which]

    def average(values: np.ndarray) -> tuple[float, float]:
        n = len(values)
        return values.mean() if n else np.nan, values.std(ddof=1) / n**0.5 if n > 1 else np.nan

    def root_mean(squares: np.ndarray) -> tuple[float, float]:
        mean, error = average(squares)
        return mean**0.5, error / (2 * mean**0.5) if mean else 0.0

    def share(events: np.ndarray) -> tuple[float, float]:
        chance = average(events)[0]
        return chance, (chance * (1 - chance) / max(len(events), 1)) ** 0.5

    n, (mean, error) = len(coef), average(coef)
    measures = {
        "bias": (mean - truth, error),
        "rmse": root_mean((coef - truth) ** 2),
        "empirical_se": root_mean((coef - mean) ** 2 * (n / (n - 1) if n > 1 else np.nan)),
        "model_se": root_mean(se[bounded] ** 2),
        "coverage": share(abs(coef[bounded] - truth) <= half) if truth == truth else (np.nan, np.nan),
        "power": share(abs(coef[bounded]) > half),
    }
    columns = {"mean": mean}
    for name, (value, error) in measures.items():
        columns |= {name: value, f"{name}_mcse": error}
    return columns | {"n_used": n, "n_limits": len(half)}

"""The fits of `lm`, `glm`, `quantreg` and `mlm`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxstat.data.inputs import Labels
from jaxstat.data.kept import UNSEALED, Seal
from jaxstat.engine.groups import Groups
from jaxstat.engine.problem import ROW_FIELDS, Gaps, Problem, Settings, Solution
from jaxstat.errors import DataError
from jaxstat.results.fit import Fit
from jaxstat.results.generalized import GLMFit
from jaxstat.results.linear import LinearFit
from jaxstat.results.members import Constants, Model, Origin
from jaxstat.results.multiple import MultivariateFit, Responses
from jaxstat.results.quantile import QuantileFit
from jaxstat.storage.kinds import Fields, Kind, Record, fields_of, pictured, put_together, result_shape, same_names
from jaxstat.storage.tables.families import check_reproduces, lacks_functions, trial_values
from jaxstat.storage.tables.totals import LEFT_OUT, Sources, Totals, blank, pass_on, recall, recalled, share, work_out

_PROBLEM = same_names(
    Problem, "weights freq trials offset cluster copies start ridge parameters", X="design", y="response"
)
_CONSTANTS = Record(Constants, fields="shared")

_TOTALS: Sources = {
    "loglik": "loglik",
    "deviance": "_deviance",
    "has_constant": "_has_constant",
    "variation": "_variation",
    "rounding": "_rounding",
    "vif": "vif",
    "meat": "_meat",
}
_OWN_TOTALS: dict[type, Sources] = {
    LinearFit: {"f_test": "f_test"},
    GLMFit: {"null_deviance": "null_deviance"},
    QuantileFit: {"objective": "objective", "scale": "scale"},
}


class Rows(NamedTuple):
    """All that a fit holds for each row, and the few fields that lie among those."""

    own: Problem
    constants: Constants | None
    seal: Seal
    groups: Groups | None
    origin: Origin | None

    @property
    def whole(self) -> Problem:
        shared = self.own if self.constants is None else self.constants.fields
        return Problem(*(fixed if own is None else own for fixed, own in zip(shared, self.own, strict=True)))

    def detached(self) -> "Rows":
        """With copies of the arrays that the caller shares, while those are as they were."""
        if not self.seal.watched or not all(watched.is_intact() for _, watched in self.seal.watched):
            return self

        def copied(problem: Problem) -> Problem:
            return Problem(*(field.copy("K") if isinstance(field, np.ndarray) else field for field in problem))

        constants = self.constants and Constants(copied(self.constants.fields))
        return self._replace(own=copied(self.own), constants=constants, seal=self.seal._replace(watched=()))


class GroupsAlone(Groups):
    """Of a fit without rows. Its members can be taken, and each gets none."""

    def rows(self, i: int) -> np.ndarray:
        raise DataError(LEFT_OUT)

    def subset(self, index: Any) -> tuple[np.ndarray, Groups | None]:
        none = np.zeros(0, int)
        return none, GroupsAlone([self.labels[i] for i in index], none) if np.ndim(index) else None


def check_seal(seal: Seal, problem: Problem) -> bool:
    """Raise if the rows have changed since the fit. True if they were left out of a file."""
    if seal.refusal != LEFT_OUT:
        seal.check(problem)
    return seal.refusal == LEFT_OUT


def read_seal(left_out: bool, changed: str | None = None) -> Seal:
    """Only an old pickle can hold an array that was `changed` after the fit."""
    if changed is not None:
        return Seal(refusal=f"{changed} was changed between the fit and the pickle, and this result needs it as it was")
    return Seal(refusal=LEFT_OUT) if left_out else UNSEALED


def without_rows(problem: Problem) -> Problem:
    return problem._replace(**{name: blank(getattr(problem, name)) for name in ("X", *ROW_FIELDS)})


def _write_rows(rows: Rows) -> Fields:
    shared = {} if rows.constants is None else fields_of(_PROBLEM, rows.constants.fields)
    return {
        "problem": rows.whole,
        "shared": rows.constants and tuple(name for name, field in shared.items() if field is not None),
        "groups": rows.groups,
        "origin": rows.origin,
        "left_out": check_seal(rows.seal, rows.whole),
    }


def _leave_out_rows(rows: Rows, keeps_rows: bool) -> Fields:
    if keeps_rows:
        return {}
    groups = rows.groups
    if groups is not None:
        # The summary counts the rows that had no group.
        groups = Groups(groups.labels, groups.codes[groups.codes < 0])
    return {"problem": without_rows(rows.whole), "groups": groups, "origin": None, "left_out": True}


def _read_rows(problem: Problem, shared: tuple[str, ...] | None, groups: Any, origin: Any, **absence: Any) -> Rows:
    seal, fields = read_seal(**absence), fields_of(_PROBLEM, problem)
    if groups is not None and seal.refusal == LEFT_OUT:
        groups = GroupsAlone(groups.labels, groups.codes)
    if shared is None:
        return Rows(problem, None, seal, groups, origin)
    own = put_together(_PROBLEM, fields | dict.fromkeys(shared))
    common = put_together(_PROBLEM, fields | dict.fromkeys(fields.keys() - set(shared)))
    return Rows(own, put_together(_CONSTANTS, {"shared": common}), seal, groups, origin)


def _sources(fit: Fit) -> Sources:
    sources = {**_TOTALS, **_OWN_TOTALS[type(fit)]}
    return {name: source for name, source in sources.items() if name != "meat" or fit._static.sandwich}


def _fit_kind(name: str, cls: type) -> Kind:
    model = same_names(Model, "settings labels groups pinned constants seal sandwich origin")
    shape = result_shape(cls, model, ("solution", "own"))

    def write(fit: Fit) -> Fields:
        fields = fields_of(shape, fit)
        rows = Rows(*map(fields.pop, Rows._fields))
        return fields | {"rows": rows, "totals": recalled(fit), "trials": vars(fit).get("_trials")}

    def for_file(fit: Fit, keeps_rows: bool) -> Fields:
        host = fit._on_host
        is_custom = host._static.settings.family.is_custom
        if keeps_rows and not is_custom:
            return {}
        trials = is_custom and vars(fit).get("_trials", {}) | trial_values(host._family, host._solution.coef)
        return {"totals": work_out(fit, _sources(fit)), "trials": trials or None}

    def read(rows: Rows, totals: Totals | None, trials: dict[str, np.ndarray] | None, **fields: Any) -> Fit:
        fit = put_together(shape, fields | rows._asdict())
        family, is_whole = fit._static.settings.family, rows.seal.refusal is None
        if trials is not None:
            vars(fit)["_trials"] = trials
            _check_functions(fit._on_host, trials, totals if is_whole else None)
        return fit if is_whole and not lacks_functions(family) else recall(fit, _sources(fit), totals)

    return Kind(name, cls, write, read, for_file, is_result=True)


def _check_functions(fit: Fit, trials: dict[str, np.ndarray], totals: Totals | None) -> None:
    """With `totals`, the fit has its rows, and its log-likelihood is judged on those."""
    coef = fit._solution.coef
    found = trial_values(fit._family, coef)
    if "loglik" in found and totals is not None and "loglik" in totals:
        found, trials = found | {"loglik": fit.loglik}, trials | {"loglik": totals["loglik"]}
    for role in found.keys() & trials.keys():
        check_reproduces(role, found[role], trials[role], coef.dtype)


_SEVERAL = result_shape(
    MultivariateFit, "responses", ("design", Record(Responses, y="values", coef="coef", error="error_products"))
)


def _write_several(fit: MultivariateFit) -> Fields:
    each = vars(vars(fit).get("_on_host", fit)).get("_each")
    return fields_of(_SEVERAL, fit) | {"totals": None if each is None else recalled(each)}


def _leave_out_responses(fit: MultivariateFit, keeps_rows: bool) -> Fields:
    if keeps_rows:
        return {}
    each = fit._on_host._each
    return {"values": blank(fields_of(_SEVERAL, fit)["values"]), "totals": work_out(each, _sources(each))}


def _read_several(totals: Totals | None, **fields: Any) -> MultivariateFit:
    fit = put_together(_SEVERAL, fields)
    if totals is not None:
        host = pass_on(fit, lambda outer: outer._design)._on_host
        recall(host._each, _sources(host._each), totals)
        vars(host)["response"] = partial(_response, host, totals)
        vars(fit)["response"] = partial(_response, fit, totals)
    return fit


def _response(fit: MultivariateFit, totals: Totals, name: Any) -> LinearFit:
    one = MultivariateFit.response(fit, name)
    position = fit.responses.index(name) if isinstance(name, str) else name
    return recall(one, _sources(one), share(totals, position, np.ndim(fit.status)))


KINDS = (
    _fit_kind("linear_fit", LinearFit),
    _fit_kind("generalized_fit", GLMFit),
    _fit_kind("quantile_fit", QuantileFit),
    Kind("multivariate_fit", MultivariateFit, _write_several, _read_several, _leave_out_responses, is_result=True),
    Kind("rows", Rows, _write_rows, _read_rows, _leave_out_rows, is_shared=True),
    pictured("problem", _PROBLEM),
    pictured("groups", same_names(Groups, "labels codes"), has_subclasses=True),
    pictured("origin", same_names(Origin, "frame rows")),
    pictured(
        "settings",
        same_names(
            Settings,
            "family intercept dtype tol max_iter firth",
            expected="expected_information",
            covariance="has_covariance",
            quantile="is_quantile",
            single="single_kernels",
        ),
    ),
    pictured(
        "labels",
        same_names(
            Labels,
            "names intercept response formula coding members events",
            options="columns",
            levels="response_levels",
        ),
    ),
    pictured(
        "solution",
        same_names(
            Solution, "coef shift root pearson nobs n_missing status n_iter expected_root extra extra_root gaps"
        ),
    ),
    pictured("gaps", same_names(Gaps, "aliased null slack direction limits")),
)

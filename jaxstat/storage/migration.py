"""Opening the pickles of jaxstat 0.3.1, which name its classes by path and hold their fields by position.

Each old result is turned into the fields of the format's version 1, so nothing here follows today's classes.
This is imported with jaxstat, so it imports the rest of it only when a pickle is opened.
"""

import zlib
from functools import partial
from typing import Any

import numpy as np

from jaxstat.storage.old_paths import CALL, STATE, TUPLE, Old


def _build(kind: str, /, **fields: Any) -> Any:
    from jaxstat.storage.tables import kind_named

    return kind_named(kind).read(**fields)


def _old(value: Any, path: str, **renamed: str) -> dict[str, Any]:
    """The fields of a value whose class was at `path`. `renamed` has the format's name for any that differs."""
    module, _, name = f"jaxstat.{path}".rpartition(".")
    old = PATHS[module][name]
    fields = old.named(value) if isinstance(value, tuple) else vars(value)
    return {renamed.get(field, field): fields[field] for field in old.fields.split()}


def _same(kind: str, value: Any, path: str, **renamed: str) -> Any:
    """For a record that the format has field for field."""
    return None if value is None else _build(kind, **_old(value, path, **renamed))


def _named(names: str, values: Any) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def _result(kind: str, fields: Any) -> Old:
    """`fields(static, arrays)` gives all but `rounded`."""

    def convert(static: Any, arrays: Any, single: bool) -> Any:
        return _build(kind, **fields(static, arrays), rounded=single)

    return Old(CALL, "static arrays single", convert)


# Users' functions.


def _unpickle(content: bytes) -> tuple[Any, bool]:
    """The value, and whether its functions were compiled by another Python."""
    from jaxstat.storage.bytecode import Unpickler, is_well_formed

    adapters = ("families.custom._with_extras", "families.custom._from_seed", "models.general._of_flat")
    unpickler = Unpickler(content, is_well_formed, {f"jaxstat.{path}": _adapter for path in adapters})
    return unpickler.load(), unpickler.is_foreign


def _adapter() -> None:
    """Stands for the functions that gave a user's their arguments."""


def _recipe(stored: bytes) -> dict[str, Any]:
    (_, adapted, _, types, _), is_foreign = _unpickle(stored)
    function = adapted
    while isinstance(function, partial) and function.func is _adapter:
        function = function.args[0]
    return {"function": None if is_foreign else function, "arguments": adapted.args[1:], "types": types}


def _function(recipe: dict[str, Any], role: str) -> Any:
    from jaxstat.storage.functions import Absent

    return Absent(role, None, is_foreign=True) if recipe["function"] is None else recipe["function"]


def _custom_family(programs: dict[str, Any], starts: dict[str, float]) -> Any:
    roles = ("loglik", "mean", "variance", "sample")
    functions = {role: _function(programs[role], role) if role in programs else None for role in roles}
    dtype = np.dtype(np.float64 if "rough loglik" in programs else np.float32)
    return _build("fitted_family", **functions, extra=starts, dtype=dtype)


def _scope(values: bytes, modules: dict[str, str]) -> dict[str, Any]:
    from jaxstat.storage.functions import Absent

    scope, is_foreign = _unpickle(values)
    if is_foreign:
        scope |= {name: Absent(name, None, is_foreign=True) for name, value in scope.items() if callable(value)}
    return scope | {key: _build("module", name=name) for key, name in modules.items()}


# Frames and rows.


def _coding(coding: Any) -> Any:
    if coding is None:
        return None
    from jaxstat.storage.old_codings import coding_from_pickled

    return coding_from_pickled(_old(coding, "data.coding.Coding"))


def _origin(origin: Any) -> Any:
    if origin is None:
        return None
    fields = _old(origin, "results.members.Origin")
    frame = _old(fields["frame"], "data.frames.Frame")
    columns = (_build("column", **_old(c, "data.columns.Column"), originals=()) for c in frame["_columns"].values())
    return _build("origin", frame=_build("frame", columns=tuple(columns), length=frame["_length"]), rows=fields["rows"])


def _checksum(array: np.ndarray) -> int:
    """Of each 16 MiB of rows: sums of its words by their position modulo 1021, and the bytes that are left over."""
    array, crc = array.T if array.flags.f_contiguous else array, 0
    length = max((1 << 24) // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(array), length):
        data = np.ascontiguousarray(array[start : start + length]).reshape(-1).view(np.uint8)
        whole = len(data) - len(data) % (8 * 1021)
        sums = data[:whole].view(np.uint64).reshape(-1, 1021).sum(0)
        crc = zlib.crc32(sums.tobytes() + data[whole:].tobytes(), crc)
    return crc


def _changed(seal: Any, held: Any) -> str | None:
    """The name of any of the `held` arrays that the caller wrote to between the fit and the pickle."""
    entries = _old(seal, "data.arrays.Seal")["_entries"]
    guarded = (entry for entry in entries if any(entry[1] is array for array in held))
    return next((name for name, array, checksum in guarded if _checksum(array) != checksum), None)


def _problem_fields(problem: Any) -> dict[str, Any]:
    return _old(problem, "engine.problem.Problem", X="design", y="response")


# Fits.


def _settings(settings: Any) -> Any:
    names = dict(
        expected="expected_information", covariance="has_covariance", quantile="is_quantile", single="single_kernels"
    )
    return _same("settings", settings, "engine.problem.Settings", **names)


def _fit(static: Any, arrays: Any) -> dict[str, Any]:
    model = _old(static, "results.members.Model")
    labels = _old(model["labels"], "data.inputs.Labels", options="columns", levels="response_levels")
    solution = _old(arrays[0], "engine.problem.Solution")
    problem, shared = _problem_fields(arrays[1]), None
    if model["constants"] is not None:
        constants = _problem_fields(_old(model["constants"], "results.members.Constants")["fields"])
        shared = tuple(name for name, field in constants.items() if field is not None)
        problem |= {name: constants[name] for name in shared}
    rows = _build(
        "rows",
        problem=_build("problem", **problem),
        shared=shared,
        groups=_same("groups", model["groups"], "engine.groups.Groups"),
        origin=_origin(model["origin"]),
        left_out=False,
        changed=_changed(model["seal"], problem.values()),
    )
    return dict(
        settings=_settings(model["settings"]),
        labels=_build("labels", **labels | {"coding": _coding(labels["coding"])}),
        solution=_build("solution", **solution | {"gaps": _same("gaps", solution["gaps"], "engine.problem.Gaps")}),
        rows=rows,
        pinned=model["pinned"],
        sandwich=model["sandwich"],
        totals=None,
        trials=None,
    )


def _several_responses(static: Any, arrays: Any) -> dict[str, Any]:
    responses = _old(arrays[1], "results.multiple.Responses", y="values", error="error_products")
    return dict(responses=static, design=arrays[0], **responses, totals=None)


def _structure(treedef: Any, role: str) -> Any:
    example = treedef.unflatten([np.zeros(())] * treedef.num_leaves)
    return _build("structure", outline=example, role=role, example=None)


def _likelihood_fit(static: Any, arrays: Any) -> dict[str, Any]:
    about = _old(static, "results.general.Likelihood")
    spec, layout = _old(about["spec"], "engine.general.Specification"), _old(about["layout"], "results.general.Layout")
    recipe, structure = spec["loglik"], _structure(layout["structure"], "init")
    loglik = _build(
        "loglik",
        function=_function(recipe, "loglik"),
        structure=structure,
        shapes=layout["shapes"],
        row=_structure(recipe["arguments"][1], "row"),
        types=recipe["types"],
    )
    return spec | dict(
        loglik=loglik,
        constraints=tuple(("free", "positive", "unit")[kind] for kind in spec["constraints"]),
        structure=structure,
        shapes=layout["shapes"],
        names=about["names"],
        sandwich=about["sandwich"],
        origin=_origin(about["origin"]),
        maximum=_same("maximum", arrays[0], "engine.general.Maximum"),
        sample=_same("sample", arrays[1], "engine.general.Sample"),
        totals=None,
    )


def _estimates(static: Any, arrays: Any) -> dict[str, Any]:
    return _old(static, "results.inference.Heading") | _old(arrays, "inference.estimate.Estimate")


def _manova(_: None, arrays: Any) -> dict[str, Any]:
    criteria = [_same("multivariate_test", test, "inference.manova.MultivariateTest") for test in arrays[:4]]
    bartlett = _same("test", arrays[4], "inference.estimate.Test")
    return _named("wilks pillai hotelling roy bartlett", [*criteria, bartlett])


# Resampling and selection.


def _value(deferred: Any) -> Any:
    return None if deferred is None else _old(deferred, "results.base.Deferred")["value"]


def _replicates(about: dict[str, Any], arrays: Any) -> dict[str, Any]:
    counts = None
    if about["counts"] is not None:
        sampler, used = _old(about["counts"][0], "resampling.draws.Sampler"), about["counts"][1]
        units = _old(sampler["draw"].__self__, "resampling.units.Units")
        counts = _build("counts", scheme=about["kind"], entropy=sampler["entropy"], used=used, rescaled=False, **units)
    fields = dict(scheme=about["kind"], seed=about["seed"], names=about["names"], counts=counts)
    return fields | _named("estimate draws status", arrays)


def _bootstrap(static: Any, arrays: Any) -> dict[str, Any]:
    about = _old(static, "resampling.result.Resampling")
    pivots, errors = _value(about["pivots"]) or (None, None)
    corrections = _build("corrections", acceleration=_value(about["acceleration"]), pivots=pivots, errors=errors)
    plain_limits = dict(limits="percentile", df=np.inf, least_se=None, doubts=None, single_fits=False)
    return _replicates(about, arrays) | plain_limits | {"corrections": corrections}


def _selection_bootstrap(static: Any, arrays: Any) -> dict[str, Any]:
    return _replicates(_old(static, "selection.bootstrap.Searches"), arrays)


def _cross_validation(static: Any, arrays: Any) -> dict[str, Any]:
    return _old(static, "resampling.validation.Validation") | _named("loss se status row_loss folds", arrays)


def _candidates(space: Any) -> Any:
    fields = _old(space, "selection.space.Space")
    return _build(
        "candidates",
        settings=_settings(fields["settings"]),
        problem=_build("problem", **_problem_fields(fields["problem"])),
        terms=_same("terms", fields["terms"], "data.terms.Terms"),
        keep=fields["keep"],
    )


def _stepwise(static: Any, fit: Any) -> dict[str, Any]:
    record = _old(static, "selection.stepwise.Record")
    return dict(
        **_old(record["rule"], "selection.steps.Rule"),
        **_named("first_score first_status", record["first"]),
        space=_candidates(record["space"]),
        chosen=record["chosen"],
        steps=tuple(_same("step", step, "selection.steps.Step") for step in record["steps"]),
        last_score=record["last_score"],
        fit=fit,
    )


def _subsets(static: Any, fit: Any) -> dict[str, Any]:
    record = _old(static, "selection.subsets.Record")
    return record | dict(space=_candidates(record["space"]), by_size=vars(static).get("by_size"), fit=fit, table=None)


def _screen(static: Any, arrays: Any) -> dict[str, Any]:
    about = _old(static, "selection.screen.Screening")
    wald = _value(about["estimates"])
    estimates = wald and _build("wald_estimates", **_named("coef se", wald))
    return about | {"estimates": estimates} | _named("coef se stat pvalue status", arrays)


def _simulation(static: Any, arrays: Any) -> dict[str, Any]:
    study = _old(static, "simulation.result.Study")
    namings = [tuple(_same("naming", one, "simulation.outcomes.Naming") for one in own) for own in study["namings"]]
    return study | _old(arrays[0], "simulation.outcomes.Outcome") | {"namings": namings, "truth": arrays[1]}


# Multivariate results.


def _variables(variables: Any) -> Any:
    fields = _old(variables, "data.variables.Variables", given="names")
    return _build("variables", **fields | {"coding": _coding(fields["coding"])})


def _analysis(setup: dict[str, Any], own: tuple) -> dict[str, Any]:
    kept = _old(setup.pop("kept"), "multivariate.base.Kept")
    pairs = list(zip(kept["fields"], own, strict=False))
    arrays = tuple(shared if field is None else field for shared, field in pairs)
    shared = tuple(field is None for _, field in pairs)
    rows = _build("observations", arrays=arrays, shared=shared, left_out=False, changed=_changed(kept["seal"], arrays))
    return setup | dict(variables=_variables(setup["variables"]), rows=rows, totals=None)


def _components(static: Any, arrays: Any) -> dict[str, Any]:
    spectrum = _old(arrays[0], "multivariate.spectrum.Spectrum", values="eigenvalues", vectors="eigenvectors")
    return _analysis(_old(static, "multivariate.components.Setup"), arrays[1]) | spectrum


def _discriminant(static: Any, arrays: Any) -> dict[str, Any]:
    classes = _old(arrays[0], "multivariate.normal.Classes")
    return _analysis(_old(static, "multivariate.normal.Setup"), arrays[1]) | classes


def _kmeans(static: Any, arrays: Any) -> dict[str, Any]:
    setup, clusters = _old(static, "multivariate.kmeans.Setup"), _old(arrays[0], "multivariate.kmeans.Clusters")
    return dict(variables=_variables(setup["variables"]), seed=setup["seed"], **clusters, totals=None)


def _misclassification(static: Any, arrays: Any) -> dict[str, Any]:
    return _old(static, "multivariate.rules.Simulated") | _named("confusion priors costs", arrays)


def _linear_predictor(static: Any, arrays: Any) -> dict[str, Any]:
    labels = dict(responses=static[0], variables=_variables(static[1]), names=static[2])
    return labels | _named("intercept coef response_cov explained_cov singular", arrays)


_PATHS: dict[str, dict[str, Old]] = {
    "comparison.compare": {"Manova": _result("manova", _manova)},
    "data.arrays": {"Seal": Old(STATE, "_entries")},
    "data.coding": {
        "Coding": Old(STATE, "names intercept columns spec context in_days times"),
        "_restore_scope": Old(CALL, "values modules", _scope),
    },
    "data.columns": {"Column": Old(TUPLE, "name values missing is_text")},
    "data.frames": {"Frame": Old(STATE, "_columns _length")},
    "data.inputs": {"Labels": Old(TUPLE, "names intercept response formula coding members options events levels")},
    "data.terms": {"Terms": Old(TUPLE, "names widths intercept margins")},
    "data.variables": {"Variables": Old(TUPLE, "count given coding")},
    "engine.general": {
        "Maximum": Old(TUPLE, "point root flat edge loglik nobs n_missing status n_iter"),
        "Sample": Old(TUPLE, "values captured weights freq cluster copies"),
        "Specification": Old(TUPLE, "loglik constraints optimizer tol max_iter"),
    },
    "engine.groups": {"Groups": Old(STATE, "labels codes")},
    "engine.problem": {
        "Gaps": Old(TUPLE, "aliased null slack direction limits"),
        "Problem": Old(TUPLE, "X y weights freq trials offset cluster copies start ridge parameters"),
        "Rows": Old(TUPLE, "y weight offset ridge parameters"),
        "Settings": Old(TUPLE, "family intercept dtype tol max_iter firth expected covariance quantile single"),
        "Solution": Old(
            TUPLE, "coef shift root pearson nobs n_missing status n_iter expected_root extra extra_root gaps"
        ),
    },
    "families.custom": {
        "CustomFamily": Old(CALL, "programs starts", _custom_family),
        "Family": Old(STATE, "loglik extra mean variance sample", partial(_build, "family")),
    },
    "families.family": {"_interned": Old(CALL, "name link estimates_theta", partial(_build, "builtin_family"))},
    "families.staging": {"_restage": Old(CALL, "stored", _recipe)},
    "inference.estimate": {
        "Estimate": Old(TUPLE, "value root df no_value fill no_error meat span"),
        "Test": Old(TUPLE, "stat df pvalue", partial(_build, "test")),
    },
    "inference.manova": {"MultivariateTest": Old(TUPLE, "value stat df pvalue", partial(_build, "multivariate_test"))},
    "models.predictor": {"LinearPredictor": _result("linear_predictor", _linear_predictor)},
    "multivariate.base": {"Kept": Old(STATE, "fields seal")},
    "multivariate.bootstrap": {"ComponentBootstrap": _result("component_bootstrap", _bootstrap)},
    "multivariate.components": {
        "PCA": _result("components", _components),
        "Setup": Old(TUPLE, "variables kept n_components standardize has_mean has_nobs"),
    },
    "multivariate.hclust": {
        "Tree": _result("tree", lambda static, merges: _named("linkage metric labels merges", (*static, merges)))
    },
    "multivariate.kmeans": {
        "Clusters": Old(TUPLE, "centers labels within total n_iter status"),
        "KMeans": _result("kmeans", _kmeans),
        "Setup": Old(STATE, "variables seed"),
    },
    "multivariate.known": {
        "BayesRule": _result(
            "bayes_rule", lambda static, arrays: _named("classes log_densities priors costs", (*static, *arrays))
        ),
        "Classifier": _result(
            "classifier", lambda classes, arrays: _named("classes fit costs totals", (classes, *arrays, None))
        ),
    },
    "multivariate.normal": {
        "Classes": Old(TUPLE, "means counts cov root priors costs n_missing status"),
        "LDA": _result("linear_discriminant", _discriminant),
        "QDA": _result("quadratic_discriminant", _discriminant),
        "Setup": Old(TUPLE, "variables kept classes response"),
    },
    "multivariate.rules": {
        "Misclassification": _result("misclassification", _misclassification),
        "Simulated": Old(TUPLE, "classes seed size"),
    },
    "multivariate.spectrum": {"Spectrum": Old(TUPLE, "values vectors rounding mean scale nobs status")},
    "resampling.draws": {"Sampler": Old(STATE, "draw entropy")},
    "resampling.result": {
        "Bootstrap": _result("bootstrap", _bootstrap),
        "Resampling": Old(STATE, "kind seed names counts acceleration pivots"),
    },
    "resampling.units": {"Units": Old(TUPLE, "n freq cluster strata", methods="pairs many_pairs bayesian")},
    "resampling.validation": {
        "CrossValidation": _result("cross_validation", _cross_validation),
        "Validation": Old(STATE, "plan seed members"),
    },
    "results.base": {"Deferred": Old(STATE, "value")},
    "results.general": {
        "Layout": Old(TUPLE, "structure shapes"),
        "Likelihood": Old(TUPLE, "spec layout names sandwich origin"),
        "MLEFit": _result("likelihood_fit", _likelihood_fit),
    },
    "results.generalized": {"GLMFit": _result("generalized_fit", _fit)},
    "results.inference": {"Estimates": _result("estimates", _estimates), "Heading": Old(TUPLE, "title names members")},
    "results.linear": {"LinearFit": _result("linear_fit", _fit)},
    "results.members": {
        "Constants": Old(STATE, "fields"),
        "Model": Old(TUPLE, "settings labels groups pinned constants seal sandwich origin"),
        "Origin": Old(STATE, "frame rows"),
    },
    "results.multiple": {
        "MultivariateFit": _result("multivariate_fit", _several_responses),
        "Responses": Old(TUPLE, "y coef error"),
    },
    "results.quantile": {"QuantileFit": _result("quantile_fit", _fit)},
    "results.region": {
        "Region": _result(
            "region", lambda names, arrays: _named("names center from_ball to_ball undetermined", (names, *arrays))
        )
    },
    "selection.bootstrap": {
        "Searches": Old(STATE, "kind seed names counts"),
        "SelectionBootstrap": _result("selection_bootstrap", _selection_bootstrap),
    },
    "selection.screen": {
        "Screen": _result("screen", _screen),
        "Screening": Old(STATE, "test names members model estimates"),
    },
    "selection.space": {"Space": Old(STATE, "settings problem terms keep")},
    "selection.steps": {
        "Rule": Old(TUPLE, "criterion direction from_full alpha_in alpha_out"),
        "Step": Old(TUPLE, "owner term adds df score stat status chosen"),
    },
    "selection.stepwise": {
        "Record": Old(STATE, "space rule chosen first steps last_score"),
        "Stepwise": _result("stepwise", _stepwise),
    },
    "selection.subsets": {
        "Record": Old(STATE, "space criterion max_size max_seconds chosen"),
        "Subsets": _result("subsets", _subsets),
    },
    "simulation.outcomes": {"Naming": Old(TUPLE, "names shape"), "Outcome": Old(TUPLE, "coef se df status")},
    "simulation.result": {
        "Simulation": _result("simulation", _simulation),
        "Study": Old(STATE, "settings has_grid methods has_methods namings seed level"),
    },
}
PATHS = {f"jaxstat.{module}": names for module, names in _PATHS.items()}

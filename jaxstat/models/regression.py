"""`lm`, `quantreg` and `glm`."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import as_numbers
from jaxstat.data.input_labels import check_spelling, with_members_matched
from jaxstat.data.inputs import Inputs, Labels, read_inputs
from jaxstat.data.matching import numbers_by_label, rows_by_label, shares_labels
from jaxstat.engine.problem import Settings
from jaxstat.errors import DataError
from jaxstat.families import CustomFamily, Family, RowFamily, get_family
from jaxstat.families.custom import stage_family
from jaxstat.families.family import POISSON_LOG_THETA
from jaxstat.inference.sandwich import SANDWICHES
from jaxstat.models.fitting import fit_model
from jaxstat.models.options import given, read_covariance, read_dtype, read_stopping
from jaxstat.results.generalized import GLMFit
from jaxstat.results.linear import LinearFit
from jaxstat.results.quantile import QuantileFit

_COVARIANCES = ("observed", "expected", *SANDWICHES)


class Options(NamedTuple):
    """The options of `glm` that have no value for each row."""

    family: Any
    link: str | None = None
    cov: str = "observed"
    theta: Any = None
    ridge: Any = None
    firth: bool = False
    start: Any = None
    tol: float | None = None
    max_iter: int = 1000
    dtype: Any = None


class Request(NamedTuple):
    """A call's arguments, checked."""

    settings: Settings
    inputs: Inputs
    sandwich: str | None
    members: dict[str, Array]


def lm(
    design: Any,
    source: Any = None,
    /,
    *,
    data: Any = None,
    y: Any = None,
    intercept: bool | None = None,
    weights: Any = None,
    freq: Any = None,
    offset: Any = None,
    by: Any = None,
    cov: str = "observed",
    cluster: Any = None,
    dtype: Any = None,
) -> LinearFit:
    """Fit a linear model by least squares: `lm(formula, frame)` or `lm(X, y)`.

    Leading axes of `X`, `y` and the row options are a batch. The arguments are those of `glm`.
    """
    dtype, sandwich = read_dtype(dtype), read_covariance(cov, cluster, _COVARIANCES, "HC1")
    options = given(weights=weights, freq=freq, offset=offset, by=by, cluster=cluster)
    inputs = _read_inputs((design, source, data, y, intercept), options, False, callers_scope(design))
    settings = Settings(get_family("gaussian"), inputs.labels.intercept, dtype, *read_stopping(None, 1, dtype))
    return fit_model(LinearFit, settings, inputs, sandwich)


def quantreg(
    design: Any,
    source: Any = None,
    /,
    *,
    quantile: Any = 0.5,
    data: Any = None,
    y: Any = None,
    intercept: bool | None = None,
    weights: Any = None,
    freq: Any = None,
    offset: Any = None,
    by: Any = None,
    cluster: Any = None,
    dtype: Any = None,
) -> QuantileFit:
    """Fit a regression quantile, by default least absolute deviations: `quantreg(formula, frame)` or `(X, y)`.

    `quantile` lies between 0 and 1; several make a batch. `weights` multiply the objective's terms. The other
    arguments are those of `glm`.
    """
    dtype, options = read_dtype(dtype), given(weights=weights, freq=freq, offset=offset, by=by, cluster=cluster)
    inputs = _read_inputs((design, source, data, y, intercept), options, False, callers_scope(design))
    tau = _per_member(quantile, "quantile", True, inputs.labels)
    if not is_traced(tau) and not (tau < 1).all():
        raise DataError(f"quantile must lie between 0 and 1, such as 0.5; got {quantile!r}")
    stopping = read_stopping(None, 1, dtype)
    settings = Settings(get_family("gaussian"), inputs.labels.intercept, dtype, *stopping, quantile=True)
    if tau.ndim > 1 and inputs.groups is not None:
        raise DataError("with by=, quantile must be one number")
    if tau.ndim > 1 and inputs.problem.size is None and not is_traced(tau):
        inputs = inputs._replace(labels=inputs.labels._replace(members=tuple(tau[:, 0].tolist())))
    tau = namespace(tau).where((tau > 0) & (tau < 1), tau, np.nan)
    return fit_model(QuantileFit, settings, inputs, "kernel", parameters=tau)


def glm(
    design: Any,
    source: Any = None,
    /,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    data: Any = None,
    y: Any = None,
    intercept: bool | None = None,
    trials: Any = None,
    weights: Any = None,
    freq: Any = None,
    offset: Any = None,
    by: Any = None,
    cov: str = "observed",
    cluster: Any = None,
    theta: Any = None,
    ridge: Any = None,
    firth: bool = False,
    start: Any = None,
    tol: float | None = None,
    max_iter: int = 1000,
    dtype: Any = None,
) -> GLMFit:
    """Fit a generalized linear model by maximum likelihood: `glm(formula, frame)` or `glm(X, y)`.

    Leading axes of `X`, `y` and the row options are a batch. With a frame, a row option may name a column.

    Args:
        family: "gaussian", "binomial", "poisson", "gamma", "negative_binomial", "quasibinomial", "quasipoisson",
            or a `Family`.
        link: "logit", "probit", "cloglog", "log", "identity", "inverse" or "sqrt"; by default R's for the family.
        data: The frame, if it is not the second argument.
        y: The response, if it is not the second argument or on the formula's left.
        intercept: With arrays, whether a column of ones is put first. It is by default.
        trials: The number of trials behind each binomial row; the response then counts successes.
        weights: Precision weights, as in R.
        freq: How many times each row occurs.
        offset: Added to the linear predictor.
        by: Labels that split the rows into groups, each with its own fit.
        cov: "observed" inverts the Hessian; "expected" inverts its expectation, as R does; "HC0" to "HC3" are
            sandwich forms.
        cluster: Labels for a clustered covariance.
        theta: Fixes the negative binomial's theta: one number, or one for each member.
        ridge: Takes `ridge / 2` times the slopes' sum of squares off the log-likelihood; one number or one a member.
        firth: Whether to add Firth's penalty, for the logit and the log-link Poisson.
        start: Coefficients to start from, `(p,)` or `(B, p)`, or labelled with their names.
        tol: Stop when a Newton step changes the linear predictor by less; 1e-8 by default.
        max_iter: The most Newton steps.
        dtype: "float64", the default, or "float32".
    """
    rows = given(weights=weights, freq=freq, trials=trials, offset=offset, by=by, cluster=cluster)
    options = Options(family, link, cov, theta, ridge, firth, start, tol, max_iter, dtype)
    request = read_request((design, source, data, y, intercept), rows, options, callers_scope(design))
    return fit_model(GLMFit, *request[:3], **request.members)


def read_request(
    source: tuple[Any, ...], rows: dict[str, Any], options: Options, scope: Any, with_clusters: str = "HC0"
) -> Request:
    """`source` is the design, the second argument, `data`, `y` and `intercept`. `rows` has the given row options."""
    family, link, cov, theta, ridge, firth, start, tol, max_iter, dtype = options
    dtype, sandwich = read_dtype(dtype), read_covariance(cov, rows.get("cluster"), _COVARIANCES, with_clusters)
    model, parameters = _read_family(family, link, theta, dtype)
    if "trials" in rows and not model.is_binomial:
        raise DataError(f"trials= is for the binomial families, not {model.name!r}")
    if firth not in (False, True):
        raise DataError(f"firth must be True or False; got {firth!r}")
    if firth and (not model.allows_firth or ridge is not None):
        raise DataError("firth=True is for the binomial's logit link and the Poisson's log link, without ridge")
    expected = (cov == "expected" or (sandwich is not None and not model.is_custom)) and not model.is_canonical
    if expected and isinstance(model, CustomFamily):
        for function in ("mean", "variance"):
            model.require(function, "cov='expected'")
    inputs = _read_inputs(source, rows, model.is_binomial, scope, stacklevel=4)
    settings = Settings(
        model, inputs.labels.intercept, dtype, *read_stopping(tol, max_iter, dtype), bool(firth), expected
    )
    names = inputs.labels.names
    if theta is not None:
        theta = _per_member(theta, "theta", True, inputs.labels)
        parameters = namespace(theta).minimum(namespace(theta).log(1.0 * theta), POISSON_LOG_THETA)
    if start is not None:
        start = _read_start(start, inputs.labels, inputs.problem.size is not None)
    if ridge is not None:
        ridge = _per_member(ridge, "ridge", False, inputs.labels) * np.array(
            [name != "Intercept" for name in names], dtype
        )
    return Request(settings, inputs, sandwich, given(start=start, ridge=ridge, parameters=parameters))


def _read_inputs(
    source: tuple[Any, ...], rows: dict[str, Any], binary: bool, scope: Any, stacklevel: int = 3
) -> Inputs:
    design, second, data, y, intercept = source
    inputs = read_inputs(design, second, data, y, intercept, rows, binary, scope)
    check_spelling(inputs, rows.get("cluster"), stacklevel)
    return with_members_matched(inputs, rows)


def _read_family(family: Any, link: str | None, theta: Any, dtype: np.dtype) -> tuple[RowFamily, Array]:
    """The family for the engine, and the values that a `Family` has captured."""
    if theta is not None and family != "negative_binomial":
        raise DataError("theta= is for family='negative_binomial'")
    if isinstance(family, Family):
        if link is not None:
            raise DataError("link= does not apply to a js.Family, whose loglik takes the linear predictor")
        return stage_family(family, dtype)
    return get_family(family, link, family == "negative_binomial" and theta is None), None


def _per_member(given: Any, name: str, positive: bool, labels: Labels) -> Array:
    """As `(1,)` or `(B, 1)`. In a batch, a member whose value is NaN is invalid."""
    if labels.members is None and (isinstance(given, Mapping) or shares_labels(given, labels.names)):
        raise DataError(f"{name} is one number, or one for each member, and this fit's members have no labels to match")
    values = as_numbers(given, name) if labels.members is None else numbers_by_label(given, labels.members, name)
    if values.ndim > 1:
        raise DataError(f"{name} has shape {values.shape}, but must be one number or one for each member")
    if not is_traced(values):
        allowed = values > 0 if positive else (values >= 0) & np.isfinite(values)
        if not (allowed | (np.isnan(values) & bool(values.ndim))).all():
            raise DataError(f"{name} must be {'positive' if positive else 'finite and not negative'}")
    return values[..., None]


def _read_start(given: Any, labels: Labels, batch: bool) -> Array:
    start = rows_by_label(numbers_by_label(given, labels.names, "start"), given, labels.members, "start")
    p = len(labels.names)
    if start.shape[-1:] != (p,) or start.ndim > 1 + batch:
        raise DataError(f"start has shape {start.shape}, but needs a value for each of the {p} coefficients")
    if not is_traced(start) and not np.isfinite(start).all():
        raise DataError("start must be finite")
    return start


def callers_scope(design: Any) -> Any:
    """A formula may use the functions and constants that its caller can see."""
    if not isinstance(design, str):
        return None
    caller = sys._getframe(2)
    return ChainMap(caller.f_locals, caller.f_globals)

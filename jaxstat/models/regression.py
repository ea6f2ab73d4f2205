"""`lm` and `glm`."""

import sys
from collections import ChainMap
from typing import Any

from jaxstat.data.inputs import read_inputs
from jaxstat.errors import DataError, check_choice
from jaxstat.families import get_family
from jaxstat.models.fitting import fit_model, make_settings
from jaxstat.results.generalized import GLMFit
from jaxstat.results.linear import LinearFit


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
    dtype: Any = None,
) -> LinearFit:
    """Fit a linear model by least squares: `lm(formula, frame)` or `lm(X, y)`.

    Leading axes of `X`, `y` and the row options are a batch. The arguments are those of `glm`.
    """
    check_choice("cov", cov, ("observed", "expected"))
    options = _given(weights=weights, freq=freq, offset=offset, by=by)
    inputs = read_inputs(design, source, data, y, intercept, options, False, _callers_scope(design))
    return fit_model(LinearFit, make_settings(get_family("gaussian"), inputs.labels.intercept, dtype), inputs, None)


def glm(
    design: Any,
    source: Any = None,
    /,
    *,
    family: str = "gaussian",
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
    firth: bool = False,
    start: Any = None,
    tol: float | None = None,
    max_iter: int = 100,
    dtype: Any = None,
) -> GLMFit:
    """Fit a generalized linear model by maximum likelihood: `glm(formula, frame)` or `glm(X, y)`.

    Leading axes of `X`, `y` and the row options are a batch. With a frame, a row option may name a column.

    Args:
        family: "gaussian", "binomial", "poisson", "gamma", "quasibinomial" or "quasipoisson".
        link: "logit", "probit", "cloglog", "log", "identity", "inverse" or "sqrt"; by default R's for the family.
        data: The frame, if it is not the second argument.
        y: The response, if it is not the second argument or on the formula's left.
        intercept: With arrays, whether a column of ones is put first. It is by default.
        trials: The number of trials behind each binomial row; the response then counts successes.
        weights: Precision weights, as in R.
        freq: How many times each row occurs.
        offset: Added to the linear predictor.
        by: Labels that split the rows into groups, each with its own fit.
        cov: "observed" inverts the Hessian; "expected" inverts its expectation, as R does.
        firth: Whether to add Firth's penalty, for the logit and the log-link Poisson.
        start: Coefficients to start from, `(p,)` or `(B, p)`.
        tol: Stop when a Newton step changes the linear predictor by less; 1e-8 by default.
        max_iter: The most Newton steps.
        dtype: "float64", the default, or "float32".
    """
    model = get_family(family, link)
    check_choice("cov", cov, ("observed", "expected"))
    if trials is not None and not model.is_binomial:
        raise DataError(f"trials= is for the binomial families, not {family!r}")
    if firth not in (False, True) or (firth and not model.allows_firth):
        raise DataError("firth=True is for the binomial family with the logit link and the Poisson with the log link")
    options = _given(weights=weights, freq=freq, trials=trials, offset=offset, by=by)
    inputs = read_inputs(design, source, data, y, intercept, options, model.is_binomial, _callers_scope(design))
    expected = cov == "expected" and not model.is_canonical
    settings = make_settings(model, inputs.labels.intercept, dtype, tol, max_iter, bool(firth), expected)
    return fit_model(GLMFit, settings, inputs, start)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _callers_scope(design: Any) -> Any:
    """A formula may use the functions and constants that its caller can see."""
    if not isinstance(design, str):
        return None
    caller = sys._getframe(2)
    return ChainMap(caller.f_locals, caller.f_globals)

"""The arguments that both searches share with `glm`."""

from typing import Any

from jaxstat.errors import DataError
from jaxstat.models.options import given
from jaxstat.models.regression import Options, Request, read_request

_ROW_OPTIONS = ("weights", "freq", "trials", "offset", "cluster")
_REFUSED = {
    "ridge": "a penalised fit has no AIC or likelihood-ratio test",
    "firth": "a penalised fit has no AIC or likelihood-ratio test",
    "by": "search each group's rows in turn",
}


def read_search(design: Any, source: Any, family: Any, criterion: str, options: dict[str, Any], scope: Any) -> Request:
    options = given(**options)
    for name in _REFUSED.keys() & options.keys():
        raise DataError(f"{name}= does not apply to a search: {_REFUSED[name]}")
    arguments = (design, source, *(options.pop(name, None) for name in ("data", "y", "intercept")))
    rows = {name: options.pop(name) for name in _ROW_OPTIONS if name in options}
    for name in options.keys() - {"link", "cov", "theta", "tol", "max_iter", "dtype"}:
        raise TypeError(f"a search has no option {name!r}")
    if family is None:
        for name in options.keys() - {"cov", "dtype"}:
            raise DataError(f"{name}= does not apply to least squares; give a family")
    settings = Options("gaussian" if family is None else family, **options)
    request = read_request(arguments, rows, settings, scope, "HC1" if family is None else "HC0")
    model = request.settings.family
    if model.is_quasi and criterion != "test":
        raise DataError(f"family={model.name!r} has no likelihood, so it selects only by stepwise's criterion='test'")
    if criterion in ("cp", "adj_r2") and not model.is_least_squares:
        raise DataError(f"criterion={criterion!r} is for least squares; use 'aic' or 'bic'")
    if criterion == "test" and request.sandwich is not None:
        raise DataError("criterion='test' trusts the likelihood, and a sandwich covariance says not to")
    return request

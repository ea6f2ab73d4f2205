"""What every public member of a result gives, as plain values."""

import inspect
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import pandas as pd
from stored.cases import TABLES, D, X

import jaxstat as js

REFUSED = "refused"


def new_rows(name):
    """What the case of this name predicts from."""
    if name in ("pca_batch", "pca_device"):
        return TABLES[0, :4]
    arrays = "lm_arrays lm_batch lm_member lm_device lm_jit lm_vmap mlm_batch lda_arrays bayes_rule stepwise_tests"
    return X[:4] if name in arrays.split() else D[:4]


def calls(result, new):
    """The arguments to try with each method that takes any."""
    several_limits = [(0.9, method) for method in ("percentile", "basic", "bca", "studentized")]
    return dict(
        confint=several_limits if isinstance(result, js.Bootstrap) else [(0.9,)],
        predict=[(new,)],
        interval=[(new,)],
        posterior=[(new,)],
        transform=[(new,)],
        prediction_region=[(new[:1],)],
        contrast=[(np.ones(len(getattr(result, "names", ()))),)],
        unravel=[(np.arange(len(getattr(result, "names", ()))),)],
        residuals=[("response",), ("pearson",)],
        confusion=[("apparent",)],
        group=[(label,) for label in (getattr(result, "groups", None) or ())[:1]],
        response=[(1,)],
        freq=[(0,), (7,)],
        selected=[(3,)],
        contains=[([1.0, -0.5],)],
        inverse_transform=[(np.ones((1, 2)),)],
        choose=[("kaiser",)],
        cut=[(3,)],
        against=[(1.0,)],
        # These run a function that they are given, or belong to `tuple`.
        **{name: [] for name in ("delta", "misclassification", "count", "index", "loglik", "mean")},
    )


def observe(result, new, only=None):
    """By member: its plain value, or `REFUSED`."""
    if isinstance(result, js.Family):
        return {name: plain(value) for name, value in vars(result).items()}
    found, arguments = {}, calls(result, new)
    for name in (name for name in dir(type(result)) if name[0] != "_" and (only is None or name in only)):
        is_method = inspect.isroutine(getattr(type(result), name)) and callable(getattr(type(result), name))
        for i, given in enumerate(arguments.get(name, [()]) if is_method else [None]):
            if given == () and needs_arguments(getattr(result, name)):
                continue
            try:
                with warnings.catch_warnings(action="ignore", category=js.FitWarning):
                    member = getattr(result, name)
                    found[f"{name}:{i}" if i else name] = plain(member(*given) if is_method else member)
            except js.DataError:
                found[f"{name}:{i}" if i else name] = REFUSED
    return found


def needs_arguments(method):
    parameters = inspect.signature(method).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def plain(value):
    if isinstance(value, pd.Series):
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        return {"index": list(map(str, value.index)), **{str(name): plain(value[name].to_numpy()) for name in value}}
    if hasattr(value, "summary"):
        return plain(value.table()) if hasattr(value, "table") else str(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return plain(jax.random.key_data(value))
    if isinstance(value, (np.ndarray, np.generic, jax.Array)):
        return plain(np.asarray(value).tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, float):
        return float(f"{value:.10g}")
    if value is None or isinstance(value, (int, str)):
        return value
    return value.__name__ if callable(value) else str(value)


def differences(found, expected, tolerance, path=""):
    """Where `found` departs from `expected`. It may have gained members and columns."""
    if isinstance(expected, dict) and isinstance(found, dict):
        parts = [(found.get(key, "absent"), value, f"{path}/{key}") for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        parts = [(a, b, path) for a, b in zip(found, expected, strict=True)]
    elif isinstance(expected, (int, float)) and isinstance(found, (int, float)):
        is_same = found == expected or abs(found - expected) <= tolerance * (1e-3 + abs(found)) < np.inf
        return {} if is_same or (found != found and expected != expected) else {path: (found, expected)}
    else:
        return {} if found == expected else {path: (found, expected)}
    return {key: pair for a, b, at in parts for key, pair in differences(a, b, tolerance, at).items()}

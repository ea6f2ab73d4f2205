"""The transforms that a formula may call without defining them.

One that learns takes `freq`, which is zero for a row that is not in use, and a `state`. It fills an empty state and
applies a full one. The bases and their names are formulaic's, whose own learning knows no frequencies.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS as FORMULAIC
from formulaic.transforms.hashed import md5_to_int

from jaxstat.data.columns import days
from jaxstat.data.limits import check_width
from jaxstat.data.operands import as_floats, blanked, kind_of
from jaxstat.errors import DataError

State = dict[Any, Any]


def _scale(x: np.ndarray, freq: Any, state: State, center: Any = True, scale: Any = True, ddof: float = 1) -> Any:
    if not state:
        counted, freq = x[freq > 0], freq[freq > 0]
        mean = np.average(counted, 0, freq) if center is True else None if center is False else np.array(center)
        if scale is True and freq.sum() <= ddof:
            raise DataError(f"a standard deviation needs more than {ddof} row, but there are {freq.sum():g}")
        if scale is True:
            scale = np.sqrt(freq @ (counted if mean is None else counted - mean) ** 2 / (freq.sum() - ddof))
        state.update(center=mean, scale=None if scale is False else np.array(scale))
    x = x if state["center"] is None else x - state["center"]
    return x if state["scale"] is None else x / state["scale"]


def _center(x: np.ndarray, freq: Any, state: State) -> Any:
    return _scale(x, freq, state, scale=False)


def _standardize(x: np.ndarray, freq: Any, state: State, center: Any = True, rescale: Any = True, ddof: int = 0) -> Any:
    return _scale(x, freq, state, center, rescale, ddof)


def _poly(x: np.ndarray, freq: Any, state: State, degree: int = 1, raw: bool = False) -> Any:
    check_width(degree)
    if not (state or raw):
        counted, freq = x[freq > 0], freq[freq > 0]
        if len(np.unique(counted[:1000])) <= degree and (distinct := len(np.unique(counted))) <= degree:
            raise DataError(f"a polynomial of degree {degree} needs {degree + 1} distinct values, not {distinct}")
        # The three-term recurrence of the monic orthogonal polynomials.
        alpha, norms = {}, {}
        previous, current = np.zeros(len(counted)), np.ones(len(counted))
        for k in range(degree + 1):
            squares = freq * current**2
            norms[k] = squares.sum()
            alpha[k] = squares @ counted / norms[k]
            beta = norms[k] / norms[k - 1] if k else 0
            previous, current = current, (counted - alpha[k]) * current - beta * previous
        state.update(alpha=alpha, norms2=norms)
    return FORMULAIC["poly"](x, degree, raw, _state=state)


def _bs(
    x: np.ndarray,
    freq: Any,
    state: State,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "na",
) -> Any:
    check_width(df or 0)
    if not state:
        if df is not None and knots is not None:
            raise DataError("bs() takes df or knots, not both")
        lower = x[freq > 0].min() if lower_bound is None else lower_bound
        upper = x[freq > 0].max() if upper_bound is None else upper_bound
        inner = [] if knots is None else sorted(knots)
        if df:
            count = df - degree - include_intercept
            counted = (freq > 0) & ((extrapolation == "extend") | ((lower <= x) & (x <= upper)))
            if count < 0 or not counted.any():
                raise DataError(f"bs() needs df of {degree + include_intercept} or more, and rows within its bounds")
            inner = _quantiles(x[counted], freq[counted], np.linspace(0, 1, count + 2)[1:-1]).tolist()
        padded = np.pad(np.array([lower, *inner, upper], float), degree, "edge")
        state.update(lower_bound=float(lower), upper_bound=float(upper), knots=padded.tolist())
    outside = (x < state["lower_bound"]) | (x > state["upper_bound"])
    if extrapolation == "raise" and freq is not None:
        x = np.where(outside & (freq == 0), np.nan, x)
    options = {"degree": degree, "include_intercept": include_intercept, "extrapolation": extrapolation}
    basis = FORMULAIC["bs"](x, **options, _state=state)
    # Formulaic's basis of degree 0 is zero at a missing value.
    missing = np.isnan(x) | (outside & (extrapolation == "na"))
    for column in basis.values():
        column[missing] = np.nan
    return basis


def _quantiles(x: np.ndarray, freq: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """NumPy's quantiles of the rows repeated `freq` times. Where a frequency is below one, the least is the unit."""
    if (freq == 1).all():
        return np.quantile(x, probabilities)
    order = np.argsort(x)
    ends = np.cumsum(freq[order] / min(freq.min(), 1))
    position = (ends[-1] - 1) * probabilities
    before = np.floor(position)
    low, high = (x[order[np.searchsorted(ends, at, "right").clip(max=len(x) - 1)]] for at in (before, before + 1))
    return low + (position - before) * (high - low)


def _cubic_spline(name: str) -> Callable[..., Any]:
    spline = FORMULAIC[name]

    def transform(x: np.ndarray, freq: Any, state: State, *args: Any, **options: Any) -> Any:
        check_width((args[0] if args else options.get("df")) or 0)
        if not state:
            counted = x[freq > 0]
            # The knots are quantiles of the distinct values, so only a centring constraint depends on frequencies.
            spline(np.unique(counted), *args, **options, _state=state)
            if isinstance(args[4] if len(args) > 4 else options.get("constraints"), str):
                free = spline(counted, *args, **options, _state={**state, "constraints": None})
                means = [np.ma.average(np.ma.masked_invalid(v), weights=freq[freq > 0]) for v in free.values()]
                state["constraints"] = np.array([means])
        return spline(x, *args, **options, _state=state)

    return transform


class Learner:
    """A transform that learns. Called as a plain function, it learns from the values that it is given."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform = transform

    def __call__(self, values: Any, *args: Any, **options: Any) -> Any:
        return self.apply(values, np.ones(len(values)), {}, args, options)

    def apply(self, values: Any, freq: np.ndarray | None, state: State, args: Any, options: dict[str, Any]) -> Any:
        if isinstance(values, dict):
            return {key: self.apply(v, freq, state.setdefault(key, {}), args, options) for key, v in values.items()}
        x = np.asarray(as_floats(in_days(values)), np.float64)
        if freq is not None:
            freq = np.where(np.isfinite(x).reshape(len(x), -1).all(1), freq, 0)
            if not (state or freq.any()):
                raise DataError("there are no rows to fit: every row has a missing or infinite value, or weight zero")
        result = self._transform(x, freq, state, *args, **options)
        if isinstance(result, dict) or result.ndim > 1:
            return result
        return pd.Series(result, getattr(values, "index", None) if kind_of(values) else None, copy=False)


class CallersLearner(Learner):
    """A caller's `formulaic.stateful_transform`, which learns from the rows in use, repeated."""

    def apply(self, values: Any, freq: np.ndarray | None, state: State, args: Any, options: dict[str, Any]) -> Any:
        if freq is not None and not state:
            if (freq % 1).any():
                raise DataError("a stateful transform of your own cannot learn from fractional freq")
            counts = np.where(np.asarray(pd.isna(values)).reshape(len(freq), -1).any(1), 0, freq).astype(np.intp)
            self._transform(values.take(np.repeat(np.arange(len(freq)), counts), 0), *args, **options, _state=state)
        return self._transform(values.copy(), *args, **options, _state=deepcopy(state))


def in_days(values: Any) -> Any:
    return days(values) if kind_of(values) in ("m", "M") else values


def lag(values: Any, offset: int = 1) -> Any:
    return (pd.DataFrame(values) if isinstance(values, dict) or values.ndim > 1 else pd.Series(values)).shift(offset)


def exp10(values: Any) -> Any:
    return 10.0**values


def hashed(
    values: Any, levels: int, contrasts: Any = None, *, hash_func: Any = md5_to_int, spans_intercept: bool = False
) -> FactorValues:
    codes, found = pd.factorize(values)
    buckets = np.array([*(hash_func(str(value)) % levels for value in found.tolist()), 0])[codes]
    return FORMULAIC["C"](blanked(buckets, codes < 0), contrasts, levels=range(levels), spans_intercept=spans_intercept)


TRANSFORMS: dict[str, Any] = {
    **FORMULAIC,
    "center": Learner(_center),
    "scale": Learner(_scale),
    "standardize": Learner(_standardize),
    "poly": Learner(_poly),
    "bs": Learner(_bs),
    **{name: Learner(_cubic_spline(name)) for name in ("cr", "cs", "cc")},
    "lag": lag,
    "exp10": exp10,
    "hashed": hashed,
}
NAMESPACES = ("np", "contr")


def is_built_in(name: str, value: Any) -> bool:
    """Whether the caller has only imported what the formula has anyway."""
    return name in FORMULAIC and value is FORMULAIC[name]

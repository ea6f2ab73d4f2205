"""The kinds of pandas' values. This is imported only for a result that holds one."""

from typing import Any

import numpy as np
import pandas as pd

from jaxstat.storage.kinds import Fields, Kind
from jaxstat.storage.tables.values import read_zone, write_zone


def _in_utc(moments: Any) -> Any:
    return (moments if moments.tz is None else moments.tz_convert(None)).to_numpy()


def _in_zone(moments: Any, zone: Any) -> Any:
    return moments if zone is None else moments.tz_localize("UTC").tz_convert(read_zone(zone))


def _plain(values: pd.Index | pd.Series) -> Any:
    """Its values, as an array of a kind that is stored."""
    if isinstance(values.dtype, np.dtype):
        return values.to_numpy()
    return (
        values.array if isinstance(values.dtype, (pd.CategoricalDtype, pd.DatetimeTZDtype)) else values.to_numpy(object)
    )


_EXTENSIONS = {
    str(dtype): dtype for dtype in map(pd.api.types.pandas_dtype, ["string", "boolean", "Float32", "Float64"])
} | {f"{sign}Int{bits}": f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
"""The types that are not found again from the values. Others that a file names are not looked up."""


def _write_index(index: pd.Index) -> Fields:
    if isinstance(index, pd.MultiIndex):
        return {"values": index.to_numpy(), "dtype": "levels", "name": tuple(index.names)}
    return {"values": _plain(index), "dtype": str(index.dtype), "name": index.name}


def _read_index(values: Any, dtype: str, name: Any) -> pd.Index:
    if dtype == "levels":
        return pd.MultiIndex.from_tuples(values, names=name)
    known = object if dtype == "object" else _EXTENSIONS.get(dtype)
    is_inferred = known is None and values.dtype == object
    return pd.Index(list(values) if is_inferred else values, known, name=name, tupleize_cols=False)


def _as_index(series: pd.Series) -> pd.Index:
    return pd.Index(series, series.dtype, tupleize_cols=False)


KINDS = (
    Kind("index", pd.Index, _write_index, _read_index, has_subclasses=True),
    Kind("na", type(pd.NA), lambda _: {}, lambda: pd.NA),
    Kind("nat", type(pd.NaT), lambda _: {}, lambda: pd.NaT),
    Kind(
        "timestamp",
        pd.Timestamp,
        lambda moment: {"utc": _in_utc(moment), "zone": write_zone(moment.tz)},
        lambda utc, zone: _in_zone(pd.Timestamp(utc), zone),
    ),
    Kind(
        "timestamps",
        pd.arrays.DatetimeArray,
        lambda moments: {"utc": _in_utc(moments), "zone": write_zone(moments.tz)},
        lambda utc, zone: _in_zone(pd.DatetimeIndex(utc), zone).array,
    ),
    Kind("duration", pd.Timedelta, lambda span: {"length": span.to_numpy()}, lambda length: pd.Timedelta(length)),
    Kind(
        "durations",
        pd.arrays.TimedeltaArray,
        lambda spans: {"lengths": spans.to_numpy()},
        lambda lengths: pd.TimedeltaIndex(lengths).array,
    ),
    Kind(
        "period",
        pd.Period,
        lambda period: {"ordinal": period.ordinal, "frequency": period.freqstr},
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    Kind(
        "interval",
        pd.Interval,
        lambda interval: {"left": interval.left, "right": interval.right, "closed": interval.closed},
        lambda left, right, closed: pd.Interval(left, right, closed),
    ),
    Kind(
        "categorical",
        pd.Categorical,
        lambda values: {"codes": values.codes, "levels": values.categories, "ordered": bool(values.ordered)},
        lambda codes, levels, ordered: pd.Categorical.from_codes(codes, levels, ordered),
    ),
    Kind(
        "series",
        pd.Series,
        lambda series: {"values": _as_index(series), "index": series.index},
        lambda values, index: pd.Series(values, index),
    ),
)

"""The kinds of Python's and NumPy's own values that JSON lacks. Labels may be any of them."""

from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from jaxstat.errors import DataError
from jaxstat.storage.functions import Absent, Supplied
from jaxstat.storage.kinds import Fields, Kind


def write_zone(zone: tzinfo | None) -> str | float | None:
    """Its IANA name, or its offset from UTC in seconds."""
    if zone is None:
        return None
    # zoneinfo, pytz and dateutil each keep the name in their own way.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name is None and hasattr(zone, "_filename"):
        name = Path(zone._filename).as_posix().rpartition("zoneinfo/")[2]
    if name is not None and not Path(name).is_absolute():
        return name
    offset = zone.utcoffset(None)
    if offset is None:
        raise DataError(f"the time zone {zone!r} has neither a name nor a fixed offset; convert it to a named one")
    return offset.total_seconds()


def read_zone(zone: str | float | None) -> tzinfo | None:
    if zone is None:
        return None
    return ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))


def _clock(name: str, cls: Any) -> Kind:
    def write(value: Any) -> Fields:
        return {"local": value.replace(tzinfo=None).isoformat(), "zone": write_zone(value.tzinfo), "fold": value.fold}

    def read(local: str, zone: Any, fold: int) -> Any:
        return cls.fromisoformat(local).replace(tzinfo=read_zone(zone), fold=fold)

    return Kind(name, cls, write, read)


def _as_text(name: str, cls: type) -> Kind:
    return Kind(name, cls, lambda value: {"text": str(value)}, lambda text: cls(text))


def _collection(name: str, cls: type) -> Kind:
    return Kind(name, cls, lambda value: {"items": tuple(value)}, lambda items: cls(items))


def _write_scalar(value: np.generic) -> Fields:
    if value.dtype.kind in "mM":
        return {"dtype": value.dtype.name, "value": int(value.astype(np.int64))}
    item = value.item()
    # Python has no number as long as `longdouble`.
    text = str(value) if isinstance(item, np.generic) else item
    return {"dtype": {"U": "str", "S": "bytes"}.get(value.dtype.kind, value.dtype.name), "value": text}


def _read_objects(items: tuple, shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


_ENUM_BASES: dict[str | None, type | None] = {"str": str, "int": int, None: None}
_STAND_INS: dict[str, Any] = {}
"""The members of one enum must come back in one class."""


def _write_enum(member: Enum) -> Fields:
    cls = type(member)
    return {
        "member": member.name,
        "type": Supplied(cls.__name__, cls),
        "base": "str" if isinstance(member, str) else "int" if isinstance(member, int) else None,
        "members": tuple((other.name, other.value) for other in cls),
    }


def _read_enum(member: str, type: Any, base: str | None, members: tuple) -> Enum:
    if not isinstance(type, Absent):
        return type[member]
    key = repr((type.role, base, members))
    if key not in _STAND_INS:
        _STAND_INS[key] = Enum(str(type.role), members, type=_ENUM_BASES[base])
    return _STAND_INS[key][member]


KINDS = (
    Kind("enum", Enum, _write_enum, _read_enum, has_subclasses=True),
    Kind("scalar", np.generic, _write_scalar, lambda dtype, value: np.array(value, dtype)[()], has_subclasses=True),
    Kind("objects", np.ndarray, lambda array: {"items": tuple(array.flat), "shape": array.shape}, _read_objects),
    Kind("dtype", np.dtype, lambda dtype: {"name": dtype.name}, lambda name: np.dtype(name), has_subclasses=True),
    _as_text("float", float),
    _as_text("complex", complex),
    _as_text("decimal", Decimal),
    _as_text("fraction", Fraction),
    _as_text("uuid", UUID),
    _collection("list", list),
    _collection("set", set),
    _collection("frozenset", frozenset),
    Kind("dict", dict, lambda value: {"items": tuple(value.items())}, lambda items: dict(items)),
    Kind("range", range, lambda span: {"bounds": (span.start, span.stop, span.step)}, lambda bounds: range(*bounds)),
    Kind("bytes", bytes, lambda value: {"hex": value.hex()}, lambda hex: bytes.fromhex(hex)),
    Kind("date", date, lambda value: {"text": value.isoformat()}, lambda text: date.fromisoformat(text)),
    _clock("datetime", datetime),
    _clock("time", time),
    Kind(
        "timedelta",
        timedelta,
        lambda value: {"microseconds": value // timedelta(microseconds=1)},
        lambda microseconds: timedelta(microseconds=microseconds),
    ),
)

"""A result's state: a document of JSON values, the arrays that it names, and what cannot be written down."""

import math
import sys
from enum import Enum, auto
from typing import Any

import jax
import numpy as np

from jaxstat.backend import fetch, is_traced
from jaxstat.data.kept import hashing_once
from jaxstat.errors import DataError
from jaxstat.results.base import TRACED, Result
from jaxstat.storage import restore
from jaxstat.storage.archive import FORMAT, VERSION
from jaxstat.storage.functions import Label, PlainOrSupplied, Supplied, describe_functions, name_of, pickle_functions
from jaxstat.storage.tables import kind_named, kind_of

_IS_TRACED = "a traced result cannot be stored: return it from the traced function first"
_JSON_TYPES = frozenset({type(None), bool, int, str})
_PLAIN_TYPES: dict[type, Any] = {str: str.__str__, int: int, float: float, tuple: tuple}
_OBJECT_KINDS = "OT"
"""Of the arrays that `.npy` would hold as a pickle."""


class Purpose(Enum):
    FILE = auto()
    PICKLE = auto()
    COPY = auto()


class Writer:
    def __init__(self, purpose: Purpose, keeps_rows: bool = True, keeps_classes: bool = False) -> None:
        """Unless it `keeps_classes`, a subclass of a plain type, such as a named tuple, is written as that type."""
        self.purpose, self.keeps_rows, self._keeps_classes = purpose, keeps_rows, keeps_classes
        self.arrays: dict[str, np.ndarray] = {}
        self.supplied: list[Supplied] = []
        self._names: dict[Any, str] = {}
        self._indexes: dict[Any, int] = {}

    @hashing_once
    def document(self, result: Any) -> dict[str, Any]:
        if isinstance(result, Result) and result._place == TRACED:
            raise DataError(_IS_TRACED)
        node = self.write(result, "")
        return {
            "format": FORMAT,
            "version": VERSION,
            "jaxstat": sys.modules["jaxstat"].__version__,
            "arrays": list(self.arrays),
            "functions": describe_functions(self.supplied),
            "result": node,
        }

    def write(self, value: Any, place: str) -> Any:
        """`place` lists the fields that lead to the value, and names it if it is an array."""
        if type(value) in _JSON_TYPES or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is tuple:
            return [item if type(item) is str else self.write(item, f"{place}.{i}") for i, item in enumerate(value)]
        if isinstance(value, Supplied):
            return self._supplied(value)
        if isinstance(value, PlainOrSupplied):
            return self._plain_or(Supplied(*value), value.value, place)
        if isinstance(value, Label):
            (label,) = value
            substitute = Supplied(None, label) if name_of(label) else str(getattr(label, "__name__", label))
            return self._plain_or(substitute, label, place)
        if isinstance(value, jax.Array):
            return self._jax_array(value, place)
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in _OBJECT_KINDS:
            return self._foreign(value, place) if value.dtype.kind == "V" else self._array(value, place)
        cls: Any = type(value)
        kind = kind_of(cls)
        if kind is None or (kind.is_shared and self.purpose is Purpose.COPY):
            return self._foreign(value, place)
        fields = kind.write(value)
        if kind.for_file is not None and self.purpose is Purpose.FILE:
            fields |= kind.for_file(value, self.keeps_rows)
        prefix = f"{place}." if place else ""
        return {"kind": kind.name, **{name: self.write(field, prefix + name) for name, field in fields.items()}}

    def _foreign(self, value: Any, place: str) -> Any:
        if self.purpose is not Purpose.FILE:
            return self._supplied(Supplied(None, value))
        for plain, convert in _PLAIN_TYPES.items():
            if isinstance(value, plain) and not self._keeps_classes:
                return self.write(convert(value), place)
        raise DataError(
            f"a file cannot hold {value!r}, a {type(value).__name__}, which the result has in '{place}'. "
            "Use text, numbers or dates as labels, or pickle the result"
        )

    def _plain_or(self, substitute: Any, value: Any, place: str) -> Any:
        # A trial with a writer of its own leaves no part of a failure in the file.
        trial = Writer(Purpose.FILE, keeps_classes=True)
        try:
            trial.write(value, place)
        except DataError:
            return self.write(substitute, place)
        return self.write(value, place)

    def _supplied(self, supplied: Supplied) -> Any:
        index = self._indexes.setdefault((supplied.role, id(supplied.value)), len(self.supplied))
        if index == len(self.supplied):
            self.supplied.append(supplied)
        return {"kind": "function", "index": index}

    def _jax_array(self, array: jax.Array, place: str) -> Any:
        if self.purpose is Purpose.COPY:
            return self._foreign(array, place)
        if is_traced(array):
            raise DataError(_IS_TRACED)
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            words = self._array(np.asarray(jax.random.key_data(array)), place)
            return {"kind": "key", "words": words, "generator": str(jax.random.key_impl(array))}
        return self._array(fetch(array), place) | {"device": True}

    def _array(self, array: np.ndarray, place: str) -> dict[str, Any]:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)] if array.ndim else array
        # The arrays stay alive in `self.arrays`, so that no other can take their addresses.
        memory = (distinct.ctypes.data, distinct.shape, distinct.strides, distinct.dtype)
        if memory not in self._names:
            self._names[memory] = place
            self.arrays[place] = np.asarray(distinct)
        node: dict[str, Any] = {"kind": "array", "name": self._names[memory]}
        return node if distinct.shape == array.shape else node | {"broadcast": list(array.shape)}


class Reader:
    def __init__(self, arrays: dict[str, np.ndarray], supplied: list[Any]) -> None:
        self._arrays = {name: array.view() for name, array in arrays.items()}
        self._supplied = supplied
        for array in self._arrays.values():
            array.flags.writeable = False

    def read(self, node: Any) -> Any:
        if type(node) is list:
            return tuple(map(self.read, node))
        if type(node) is not dict:
            return node
        fields = {name: self.read(field) for name, field in node.items()}
        name = fields.pop("kind")
        own: dict[str, Any] = {"array": self._array, "key": _key, "function": self._function}
        return (own.get(name) or kind_named(name).read)(**fields)

    def _array(self, name: str, broadcast: tuple[int, ...] | None = None, device: bool = False) -> Any:
        array = self._arrays[name] if broadcast is None else np.broadcast_to(self._arrays[name], broadcast)
        # With 64-bit mode off, a device would round it.
        if not device or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array
        with jax.ensure_compile_time_eval():
            return jax.device_put(array)

    def _function(self, index: int) -> Any:
        return self._supplied[index]


def _key(words: np.ndarray, generator: str) -> jax.Array:
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl=generator)


def reduce(result: Any) -> tuple[Any, ...]:
    """For `pickle`."""
    writer = Writer(Purpose.PICKLE)
    return restore, (writer.document(result), writer.arrays, pickle_functions(writer.supplied))


def copy(result: Any, deep: bool) -> Any:
    """What a file could not hold is shared, since nothing changes it. Only a deep copy has arrays of its own."""
    writer = Writer(Purpose.COPY)
    node = writer.write(result, "")
    arrays, shared = writer.arrays, [supplied.value for supplied in writer.supplied]
    if deep:
        arrays = {name: array.copy("K") for name, array in arrays.items()}
        shared = [value.detached() if hasattr(type(value), "detached") else value for value in shared]
    return Reader(arrays, shared).read(node)

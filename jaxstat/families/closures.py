"""A key for a user's function and all that it reads, so that it is traced again only if something has changed."""

import builtins
import dis
import sys
from collections.abc import Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.snapshots import global_names

_LIBRARIES = frozenset({"jax", "jaxstat", "math", "numpy"})
_KINDS_OF_LIBRARIES = _LIBRARIES | {"builtins", "jaxlib"}
_PURE_BUILTINS = (abs, dict, enumerate, float, int, len, list, max, min, pow, range, sum, tuple, zip)
_OWN_TRACES = {"checkpoint", "cond", "fori_loop", "jit", "map", "remat", "scan", "switch", "while_loop"}
"""JAX keeps the trace of a function that these are given, even if what it reads has changed."""
_IMPURE_NAMES = frozenset({*dir(np)} - {*dir(jnp)} | {"config", "fromfile", "load"} | _OWN_TRACES)
"""What NumPy has beyond `jax.numpy` includes its random numbers and its readers of files."""
_IMPURE_STEPS = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL")
_MOST_VALUES, _MOST_BYTES = 500, 1 << 16
"""Beyond these, reading takes as long as tracing."""


class _Opaque(Exception):
    """Something could change without the key showing it."""


def content_key(value: Any) -> Hashable | None:
    """None unless it is made of plain functions, numbers, small arrays, containers, and JAX, NumPy and `math`."""
    try:
        return _Reader().read(value)
    except (_Opaque, RuntimeError):  # It refers to itself, or to an array that was deleted.
        return None


class _Reader:
    def __init__(self) -> None:
        self.count = 0

    def read(self, value: Any) -> Any:
        kind, self.count = type(value), self.count + 1
        if self.count > _MOST_VALUES or is_traced(value):
            raise _Opaque
        if kind in (NoneType, bool, int, float, str) or isinstance(value, np.dtype):
            return kind, value.hex() if kind is float else value
        if kind in (tuple, list) or (isinstance(value, tuple) and _is_library(kind)):
            return kind, *map(self.read, value)
        if kind is dict:
            return kind, *map(self.read, value.items())
        if kind is partial:
            return kind, self.read((value.func, value.args, value.keywords))
        if kind is jax.tree_util.PyTreeDef:
            node = value.node_data()
            return kind, self.read((node and node[0] is not NoneType and node, value.children()))
        if kind is np.ndarray or isinstance(value, (np.generic, jax.Array)):
            if getattr(value.dtype, "kind", "") not in tuple("biuf") or value.nbytes > _MOST_BYTES:
                raise _Opaque
            return kind, value.shape, value.dtype, getattr(value, "weak_type", False), np.asarray(value).tobytes()
        if _is_library(value):
            return id(value), value.__name__
        if kind is FunctionType and not value.__dict__:
            return value.__code__, self.read(_read_by(value))
        raise _Opaque


def _is_library(value: Any) -> bool:
    """One of their modules, or what one defines. What they make from a user's function is neither."""
    if type(value).__module__.partition(".")[0] not in _KINDS_OF_LIBRARIES:  # Its attributes may run the user's code.
        return False
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or name in _IMPURE_NAMES:
        return False
    home = name if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
    if home.partition(".")[0] not in _LIBRARIES or "random" in home.split("."):
        return any(value is function for function in _PURE_BUILTINS)
    return isinstance(value, ModuleType) or getattr(sys.modules.get(home), name, None) is value


def _read_by(function: FunctionType) -> list[Any]:
    if not _is_pure(function.__code__):
        raise _Opaque
    names = global_names(function.__code__)
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        values += [function.__globals__[n] if n in function.__globals__ else getattr(builtins, n) for n in names]
    except (ValueError, AttributeError) as error:  # A variable that is not set yet.
        raise _Opaque from error
    return [function.__defaults__, function.__kwdefaults__, *values]


@lru_cache(maxsize=256)
def _is_pure(code: CodeType) -> bool:
    """Whether it, and each function inside it, reads nothing but its variables."""
    steps = {step.opname for step in dis.get_instructions(code)}
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return steps.isdisjoint(_IMPURE_STEPS) and _IMPURE_NAMES.isdisjoint(code.co_names) and all(map(_is_pure, inner))

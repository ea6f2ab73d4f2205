"""Private copies of a caller's values and functions, for a result that will use them after the call has returned."""

import dis
import sys
import sysconfig
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from pickle import PicklingError
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax

_IMMUTABLE_PACKAGES = frozenset({"jax", "jaxlib", "jaxstat"})
_WRAPPED_KINDS = (FunctionType, jax.custom_jvp, jax.custom_vjp)
_MODULE_FIELDS = ("__builtins__", "__name__", "__package__", "__file__")


def snapshot[T](value: T) -> T:
    """A deep copy of a value, or of a function with the globals, closure and defaults that it reads.

    Modules, classes, installed functions and what cannot be copied (a lock, an open file) stay shared. A change to
    one of those still reaches the copy, so whoever keeps a snapshot checks that it gives the answers that it gave.
    """
    return _copy(value, {})


def imported(value: Any) -> Any:
    """A name that `lazy import` bound holds only a placeholder, until some code reads it as a variable."""
    return value.resolve() if type(value).__name__ == "lazy_import" else value


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind in (jax.custom_jvp, jax.custom_vjp) and not _is_exported(value):
        twin = copies[id(value)] = object.__new__(kind)
        twin.__dict__.update(_copy(value.__dict__, copies))
        return twin
    if isinstance(value, (ModuleType, type)) or kind.__module__.partition(".")[0] in _IMMUTABLE_PACKAGES:
        return value
    if kind is FunctionType:
        return (_copy_wrapper if _is_installed(value.__code__.co_filename) else _copy_function)(value, copies)
    if kind is MethodType:
        return MethodType(_copy(value.__func__, copies), _copy(value.__self__, copies))
    if kind is partial:
        return partial(_copy(value.func, copies), *_copy(value.args, copies), **_copy(value.keywords, copies))
    # `deepcopy` would share the functions in a container.
    if kind is tuple:
        return tuple(_copy(item, copies) for item in value)
    if kind is list:
        items = copies[id(value)] = []
        items.extend(_copy(item, copies) for item in value)
        return items
    if kind is dict:
        entries = copies[id(value)] = {}
        entries.update((key, _copy(item, copies)) for key, item in value.items())
        return entries
    try:
        copies[id(value)] = deepcopy(value)
    except (TypeError, PicklingError):
        return value
    return copies[id(value)]


def _is_exported(function: Any) -> bool:
    """Whether it is the library's own, and not a user's wrapper that has taken on its name."""
    home = getattr(function, "__module__", None) or ""
    found = getattr(sys.modules.get(home), getattr(function, "__name__", ""), None)
    return home.partition(".")[0] in _IMMUTABLE_PACKAGES and found is function


def _copy_wrapper(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """A library's function is shared, unless it wraps some of the user's, as those that `jax.vmap` returns do."""
    copies[id(function)] = function
    cells, wraps_own = list(function.__closure__ or ()), False
    for position, cell in enumerate(cells):
        with suppress(ValueError):  # The variable is not set.
            held = cell.cell_contents
            parts = held if type(held) is tuple else (held,)
            twins = tuple(_copy(part, copies) if type(part) in _WRAPPED_KINDS else part for part in parts)
            if any(twin is not part for twin, part in zip(twins, parts, strict=True)):
                cells[position], wraps_own = CellType(twins if type(held) is tuple else twins[0]), True
    if not wraps_own:
        return function
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    twin.__dict__.update(function.__dict__)
    copies[id(function)] = twin
    return twin


def _copy_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    scope = {name: function.__globals__[name] for name in _MODULE_FIELDS if name in function.__globals__}
    cells = tuple(CellType() for _ in function.__closure__ or ())
    # It is registered before it is filled, since it may call itself.
    twin = copies[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, cells)
    twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
    twin.__defaults__ = _copy(function.__defaults__, copies)
    twin.__kwdefaults__ = _copy(function.__kwdefaults__, copies)
    twin.__dict__.update(_copy(function.__dict__, copies))
    for name in global_names(function.__code__):
        if name in function.__globals__:
            scope[name] = _copy(imported(function.__globals__[name]), copies)
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            cell.cell_contents = _copy(original.cell_contents, copies)
    return twin


@lru_cache(maxsize=256)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals and builtins that it reads, and that the functions inside it read."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in global_names(part)]
    return tuple(dict.fromkeys(own + inner))


@lru_cache(maxsize=256)
def _is_installed(filename: str) -> bool:
    homes = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent)]
    path = Path(filename)
    return "site-packages" in path.parts or any(path.is_relative_to(home) for home in homes)

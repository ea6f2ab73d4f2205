"""What a traced program computes, as a short key. Names, addresses and what was only printed play no part."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_INCIDENTAL = frozenset({"name", "debug_info", "ctx_mesh", "inline"})


class Fingerprint(NamedTuple):
    digest: str
    """The same in every process."""
    callbacks: tuple[Any, ...]
    """The Python functions that the program calls as it runs, which no digest can stand for."""


_known: WeakKeyDictionary[Any, Fingerprint] = WeakKeyDictionary()


def fingerprint(jaxpr: Any, constants: Sequence[Any] = ()) -> Fingerprint:
    own = _of_program(jaxpr)
    return own._replace(digest=_digest([own.digest, *map(_of_array, constants)]))


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _of_array(value: Any) -> Any:
    if value is None:
        return None
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value, order="C")
    return array.shape, array.dtype.str, hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()


def _of_program(jaxpr: Any) -> Fingerprint:
    if jaxpr not in _known:
        callbacks: list[Any] = []
        numbers = {id(var): i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

        def operand(var: Any) -> Any:
            return (np.asarray(var.val).tobytes(), str(var.aval.dtype)) if hasattr(var, "val") else numbers[id(var)]

        parts: list[Any] = [str(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        for equation in jaxpr.eqns:
            callbacks += [value for name, value in equation.params.items() if name in ("callback", "fmt")]
            if equation.outvars:
                options = {name: value for name, value in equation.params.items() if name not in _INCIDENTAL}
                described = [(name, _describe(options[name], callbacks.extend)) for name in sorted(options)]
                parts.append((equation.primitive.name, *map(operand, equation.invars), described))
                for var in equation.outvars:
                    numbers[id(var)] = len(numbers)
        _known[jaxpr] = Fingerprint(_digest([*parts, *map(operand, jaxpr.outvars)]), tuple(callbacks))
    return _known[jaxpr]


def _describe(option: Any, note: Callable[[tuple[Any, ...]], None]) -> Any:
    if hasattr(option, "eqns"):
        inner = getattr(option, "jaxpr", option)
        found = fingerprint(inner, getattr(option, "consts", ()))
        note(found.callbacks)
        return found.digest
    if isinstance(option, (tuple, list)):
        return [_describe(part, note) for part in option]
    if isinstance(option, np.ndarray):
        return _of_array(option)
    if callable(option) and not isinstance(option, type):
        return getattr(option, "__name__", type(option).__name__)
    return option if option is None or type(option) in (int, bool, str) else _ADDRESS.sub("", repr(option))

"""Opening what cloudpickle wrote, without building another Python's bytecode, which would crash this one."""

import dis
import io
import pickle
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any


class Unpickler(pickle.Unpickler):
    """If it finds code that it cannot run, it `is_foreign`, and none of the functions that it gave may be used."""

    def __init__(self, content: bytes, can_run: Callable[[bytes], bool], substitutes: Mapping[str, Any] = {}) -> None:
        """`substitutes` stand for what the pickle names by these paths."""
        super().__init__(io.BytesIO(content))
        self._can_run, self._substitutes, self.is_foreign = can_run, substitutes, False

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self._substitutes:
            return self._substitutes[f"{module}.{name}"]
        found = super().find_class(module, name)
        if name == "_builtin_type" and "cloudpickle" in module:
            return lambda kind: self._code if kind == "CodeType" else found(kind)
        return found

    def _code(self, *parts: Any) -> CodeType:
        if self._can_run(next(part for part in parts if isinstance(part, bytes))):
            return CodeType(*parts)
        self.is_foreign = True
        *_, free_variables, _ = parts
        return _nothing.__code__.replace(co_freevars=free_variables)


def _nothing(*args: Any, **options: Any) -> None:
    pass


def is_well_formed(code: bytes) -> bool:
    """For bytecode of unknown origin: whether it has this Python's instructions, each with this Python's cache.

    Versions differ in one or the other for any call, global or attribute.
    """
    caches = dis._inline_cache_entries  # type: ignore[attr-defined]
    steps, expected = code[::2], bytearray()
    for step in filter(None, steps):
        name = dis.opname[step]
        if name not in dis.opmap:
            return False
        expected += bytes([step]) + bytes(caches.get(name, 0) if isinstance(caches, Mapping) else caches[step])
    return steps == expected and dis.opmap["RESUME"] in steps

"""A user's functions. A file names them and gets them back from the caller; a pickle carries them."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxstat.errors import DataError
from jaxstat.storage.bytecode import Unpickler


class Supplied(NamedTuple):
    """Among a kind's fields, a value that is not written to a file. It is read back as itself, or as `Absent`."""

    role: str | None
    value: Any
    check: Callable[[Any], None] | None = None
    """Before it is pickled, this is given what the pickle will give back, and raises if that will not do."""


class PlainOrSupplied(NamedTuple):
    """Among a kind's fields, a value of the caller's that is written if it can be, and else `Supplied`."""

    role: str
    value: Any


class Label(NamedTuple):
    """Among a kind's fields, a value for which its text will do, if a file cannot hold it."""

    value: Any


class Absent:
    """Stands for a function that a loaded result was not given, and for the program that it would be traced into."""

    captured_types = ()
    arguments: dict[str, Any]
    """Of a likelihood: what it would be traced for."""

    def __init__(self, role: str | None, name: str | None, is_foreign: bool = False) -> None:
        """It `is_foreign` if a pickle had it, but in another Python's bytecode."""
        self.role, self.name, self.is_foreign = role, name, is_foreign
        self.__name__ = name or role or "function"

    def refuse(self) -> DataError:
        key = self.role or self.name
        if self.is_foreign:
            return DataError(
                f"this needs your function {key!r}, which was pickled by another version of Python. Write the result "
                f"with js.save, and read it with js.load(path, functions={{{key!r}: ...}})"
            )
        also = f", or name it {self.name!r}" if self.name and self.name != key else ""
        return DataError(
            f"this needs your function {key!r}, which a file does not hold. "
            f"Pass it as js.load(path, functions={{{key!r}: ...}}){also}"
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        raise self.refuse()

    def __repr__(self) -> str:
        return self.__name__


def name_of(function: Any) -> str | None:
    if isinstance(function, Absent):
        return function.name
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else None


def describe_functions(supplied: list[Supplied]) -> list[dict[str, str | None]]:
    """A name that two different functions share would not say which is meant, and is left out."""
    owners: dict[str | None, set[int]] = {}
    for _, value, _ in supplied:
        owners.setdefault(name_of(value), set()).add(0 if isinstance(value, Absent) else id(value))
    return [
        {"role": role, "name": name_of(value) if len(owners[name_of(value)]) == 1 else None}
        for role, value, _ in supplied
    ]


def match_functions(wanted: list[dict[str, Any]], given: Mapping[str, Any]) -> list[Any]:
    """For each function that a file lists, the one given for its role, or else for its name."""
    roles = {entry["role"] for entry in wanted}
    keys = [[entry["role"], *([] if entry["name"] in roles else [entry["name"]])] for entry in wanted]
    chosen = [next((key for key in own if key is not None and key in given), None) for own in keys]
    if given and wanted and not any(chosen):
        names = ", ".join(" or ".join(repr(key) for key in own if key) for own in keys)
        raise DataError(f"functions has {list(given)[:8]}, but the result holds {names}")
    return [
        Absent(entry["role"], entry["name"]) if key is None else given[key]
        for entry, key in zip(wanted, chosen, strict=True)
    ]


def pickle_functions(supplied: list[Supplied]) -> list[tuple[str, bytes] | None]:
    """Each with the interpreter that its bytecode is for."""
    return [None if isinstance(entry.value, Absent) else _pickle(entry) for entry in supplied]


def _pickle(entry: Supplied) -> tuple[str, bytes]:
    import cloudpickle

    stored = cloudpickle.dumps(entry.value)
    if entry.check is not None:
        entry.check(cloudpickle.loads(stored))
    return sys.implementation.cache_tag, stored


def unpickle_functions(wanted: list[dict[str, Any]], pickled: list[tuple[str, bytes] | None]) -> list[Any]:
    return [_unpickle(stored, **entry) for entry, stored in zip(wanted, pickled, strict=True)]


def _unpickle(stored: tuple[str, bytes] | None, role: str | None, name: str | None) -> Any:
    if stored is None:
        return Absent(role, name)
    interpreter, content = stored
    unpickler = Unpickler(content, lambda _: interpreter == sys.implementation.cache_tag)
    value = unpickler.load()
    return Absent(role, name, is_foreign=True) if unpickler.is_foreign else value

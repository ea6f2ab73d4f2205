"""How a result keeps the caller's arrays: a copy of a small one, and a reference and a hash of a large one."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.digests import block_length, digests
from jaxstat.engine.problem import ROW_FIELDS, Problem
from jaxstat.errors import DataError

COPY_MAX_BYTES = 1 << 24

_verified: ContextVar[set["Watched"] | None] = ContextVar("verified", default=None)


def hashing_once[**P, T](call: Callable[P, T]) -> Callable[P, T]:
    """For a public call: the caller cannot write to an array while it runs, so each is hashed once at most."""

    @wraps(call)
    def within(*args: P.args, **options: P.kwargs) -> T:
        if _verified.get() is not None:
            return call(*args, **options)
        token = _verified.set(set())
        try:
            return call(*args, **options)
        finally:
            _verified.reset(token)

    return within


class Watched:
    """An array that the caller can still write to, and the hashes of what it held."""

    def __init__(self, array: np.ndarray, by_first_axis: bool = False) -> None:
        """A column-major array is read as it lies, unless parts of it will be checked `by_first_axis`."""
        self.array = array
        self._is_transposed = array.ndim > 1 and array.flags.f_contiguous and not by_first_axis
        self._digests = digests(self._as_read)

    @property
    def _as_read(self) -> np.ndarray:
        return self.array.T if self._is_transposed else self.array

    def backs(self, values: Array) -> bool:
        return isinstance(values, np.ndarray) and np.may_share_memory(values, self.array)

    def is_intact(self, index: Array = None) -> bool:
        """In all its values, or in those at `index` along its first axis."""
        verified = _verified.get()
        if verified is not None and self in verified:
            return True
        if index is not None and not self._is_transposed:
            blocks = np.unique(np.asarray(index) // block_length(self.array))
            return np.array_equal(digests(self.array, blocks), self._digests[blocks])
        intact = np.array_equal(digests(self._as_read), self._digests)
        if intact and verified is not None:
            verified.add(self)
        return intact


class Seal(NamedTuple):
    """What stands between a result and its rows."""

    watched: tuple[tuple[str, Watched], ...] = ()
    """The fields that are shared with the caller, by name."""
    refusal: str | None = None
    """Why the rows are not to be had at all: they have changed, or were left out of a file."""

    def __eq__(self, other: object) -> bool:
        """Which arrays are watched plays no part in a pytree's identity."""
        return isinstance(other, Seal) and self.refusal == other.refusal

    def __hash__(self) -> int:
        return hash(self.refusal)

    def check(self, data: Problem, title: str | None = None) -> None:
        """Raise unless `data` are as the fit saw them. `title` is the caller's name for their one array."""
        if self.refusal is not None:
            raise DataError(self.refusal)
        for name, watched in self.watched:
            if watched.backs(getattr(data, name)) and not watched.is_intact():
                raise DataError(_was_changed(title or name))

    def take(self, whole: Problem, part: Problem, index: Array) -> tuple[Problem, "Seal"]:
        """Keep a `part` of the data, which has `index` along the first axis of each field that is not the whole's own.

        Only that part is hashed, so that going through a batch's members costs one pass over its data.
        """
        kept, refusal = [], self.refusal
        for name, watched in self.watched:
            source, taken = getattr(whole, name), getattr(part, name)
            if not watched.backs(source):
                continue
            if taken is source:
                kept.append((name, watched))
                continue
            if not watched.is_intact(index if source is watched.array and len(source) > 1 else None):
                refusal = _was_changed(name)
            elif watched.backs(taken):
                own, seal = retain(Problem(None, None)._replace(**{name: taken}))
                part = part._replace(**{name: getattr(own, name)})
                kept += seal.watched
        return part, Seal(tuple(kept), refusal)


UNSEALED = Seal()


def _was_changed(name: str) -> str:
    return (
        f"{name} was changed after the fit, and this result needs it as it was. An array over "
        f"{COPY_MAX_BYTES >> 20} MiB is not copied: pass {name}.copy() if you will write to it"
    )


def retain(problem: Problem, owned: tuple[str, ...] = ()) -> tuple[Problem, Seal]:
    """The data as a result keeps them. The fields named in `owned` are not the caller's."""
    fields, watched = [], []
    for name, field in zip(Problem._fields, problem, strict=True):
        if isinstance(field, np.ndarray) and name not in owned:
            if field.nbytes > COPY_MAX_BYTES and name in ("X", *ROW_FIELDS):
                has_members = field.ndim > (2 if name == "X" else 1)
                watched.append((name, Watched(field, by_first_axis=has_members)))
            else:
                field = field.copy("K")
        fields.append(field)
    return Problem(*fields), Seal(tuple(watched)) if watched else UNSEALED

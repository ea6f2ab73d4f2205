"""How much is held at once: the memory budget, and the block sizes that follow from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Real

from jaxstat.errors import DataError

_CACHE_ELEMENTS = 1 << 16
_LEAST_BUDGET = 1 << 24
_budget: int | None = None
_lifted = ContextVar("lifted", default=False)


def set_memory_budget(size: float | None) -> None:
    """Keep the blocks of later work within about `size` bytes, on the host and on each device.

    The input, the output and the compiler are not counted. `None` restores the default, which suits a CPU's cache and
    takes up to a quarter of an accelerator's memory.
    """
    global _budget
    if size is not None and not (isinstance(size, Real) and _LEAST_BUDGET <= float(size) < float("inf")):
        raise DataError(f"the budget must be a number of bytes, 2**24 (16 MiB) or more, or None; got {size!r}")
    _budget = None if size is None else int(size)


def memory_budget() -> int | None:
    return None if _lifted.get() else _budget


@contextmanager
def without_budget() -> Iterator[None]:
    token = _lifted.set(True)
    try:
        yield
    finally:
        _lifted.reset(token)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def floor_power(count: int) -> int:
    """The largest power of two that is at most `count`, or 1."""
    return 1 << max(count, 1).bit_length() - 1


def block_elements() -> int:
    """The unit of all work on a CPU, in members times rows. Each thread holds some dozens of arrays of this size."""
    if (budget := memory_budget()) is None:
        return _CACHE_ELEMENTS
    return min(floor_power(max(budget // (3072 + 512 * core_count()), 1024)), _CACHE_ELEMENTS)


@cache
def total_memory() -> int:
    import psutil

    return psutil.virtual_memory().total


def refuse_oversized(size: int, what: str, advice: str = "Ask for less at a time") -> None:
    """Before anything is allocated. `what`, in the plural, would take `size` bytes."""
    limit = total_memory() // 2
    if size > limit:
        raise DataError(f"{what} need {size / 2**30:,.1f} GiB, and half the memory is {limit / 2**30:,.1f}. {advice}")

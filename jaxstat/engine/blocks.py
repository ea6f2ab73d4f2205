"""The block runner: long work in bounded pieces, on every core, with progress and a clean stop on Ctrl-C."""

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

PROGRESS_DELAY = 2.0
"""Seconds of work before a progress bar appears."""

_in_worker = contextvars.ContextVar("in_worker", default=False)
_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


def block_elements() -> int:
    """How many members times rows a kernel takes at once: cache-sized on a CPU, large on an accelerator."""
    return 1 << 16 if jax.default_backend() == "cpu" else 1 << 25


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spans(total: int, length: int) -> list[slice]:
    length = max(length, 1)
    return [slice(start, min(start + length, total)) for start in range(0, total, length)]


def floor_power(count: int) -> int:
    """The largest power of two that is at most `count`, or 1."""
    return 1 << max(count, 1).bit_length() - 1


def padded_length(length: int, steps: int) -> int:
    """Round up to one of `steps` sizes in each doubling, so that nearby sizes share their compiled code."""
    unit = max(floor_power(length - 1) // steps, 1)
    return -(-length // unit) * unit


def run_blocks(work: Callable[[T], R], blocks: Sequence[T], label: str, *, parallel: bool = True) -> list[R]:
    """`[work(block) for block in blocks]`. A run inside another's worker thread is serial and silent."""
    if len(blocks) < 2 or _in_worker.get():
        return [work(block) for block in blocks]
    with host_arithmetic():
        if not parallel:
            return list(with_progress(map(work, blocks), len(blocks), label))
        return _in_threads(work, blocks, label)


def _in_threads(work: Callable[[T], R], blocks: Sequence[T], label: str) -> list[R]:
    # Not `ThreadPoolExecutor`: Ctrl-C can catch the main thread holding one of its locks, and then it never stops.
    waiting, results = enumerate(blocks), {}
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    gate: SimpleQueue[None] = SimpleQueue()
    stopped = False

    def serve() -> None:
        _in_worker.set(True)
        try:
            # A thread that set to work at once could keep the others from being started for milliseconds.
            gate.get()
            for index, block in waiting:
                if stopped:
                    return
                results[index] = work(block)
                outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    # The extra thread has a block ready whenever a core falls idle.
    count = min(core_count() + 1, len(blocks))
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(serve,), daemon=True) for _ in range(count)
    ]
    started = []
    try:
        for thread in threads:
            thread.start()
            started.append(thread)
        for _ in threads:
            gate.put(None)
        for error in with_progress((outcomes.get() for _ in blocks), len(blocks), label):
            if error is not None:
                raise error
    finally:
        stopped = True
        for _ in threads:
            gate.put(None)
        for thread in started:
            thread.join()
    return [results[index] for index in range(len(blocks))]


@contextmanager
def host_arithmetic() -> Iterator[None]:
    """NumPy as the engine needs it: silent about NaN, and with one BLAS thread.

    The blocks have the cores, and BLAS's own threads would spin on them for 0.1 s after each product.
    """
    with _blas_lock:
        _blas_limits.append(
            None if _blas_limits else _thread_pools("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
        )
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with _blas_lock:
            if (limit := _blas_limits.pop()) is not None:
                limit.restore_original_limits()


@cache
def _thread_pools(with_scipy: bool) -> "ThreadpoolController":
    """Looked up again once SciPy, which XLA's factorisations call, has loaded a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def with_progress(results: Iterable[R], total: int | None, label: str, unit: str = "block") -> Iterator[R]:
    began = time.monotonic()
    remaining = iter(results)
    for done, result in enumerate(remaining, 1):
        yield result
        # The first block may include a compilation, so the clock starts after it.
        began = time.monotonic() if done == 1 else began
        if done != total and time.monotonic() - began >= PROGRESS_DELAY:
            from tqdm import tqdm

            yield from tqdm(remaining, desc=label, total=total, initial=done, unit=unit, leave=False)

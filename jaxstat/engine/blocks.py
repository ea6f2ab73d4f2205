"""The block runner: long work in bounded pieces, on every core, with progress and a clean stop on Ctrl-C."""

import contextvars
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce
from queue import SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstat.backend import Array
from jaxstat.engine.memory import core_count, floor_power

PROGRESS_DELAY = 2.0
"""Seconds of work before a progress bar appears."""

_in_worker = contextvars.ContextVar("in_worker", default=False)
_blas_lock = threading.Lock()
_idle_workers: list[SimpleQueue] = []


def in_worker() -> bool:
    return _in_worker.get()


def spans(total: int, length: int) -> list[slice]:
    length = max(length, 1)
    return [slice(start, min(start + length, total)) for start in range(0, total, length)]


def padded_length(length: int, steps: int) -> int:
    """Round up to one of `steps` sizes in each doubling, so that nearby sizes share their compiled code."""
    unit = max(floor_power(length - 1) // steps, 1)
    return -(-length // unit) * unit


def run_blocks[T, R](
    work: Callable[[T], R], blocks: Sequence[T], label: str, *, parallel: bool = True, threads: int | None = None
) -> list[R]:
    """`[work(block) for block in blocks]`. A run inside another's worker thread is serial and silent."""
    if len(blocks) < 2 or _in_worker.get():
        return [work(block) for block in blocks]
    with host_arithmetic():
        if not parallel:
            return list(with_progress(map(work, blocks), len(blocks), label))
        # The extra thread has a block ready whenever a core falls idle.
        return _in_threads(work, blocks, label, min(threads or core_count() + 1, len(blocks)))


def add[T](first: T, second: T) -> T:
    return jax.tree.map(operator.add, first, second)


def sum_blocks[T, R](work: Callable[[T], R], blocks: Sequence[T], label: str, merge: Callable[[R, R], R] = add) -> R:
    """The total of `work` over the blocks, of which few are held at once."""
    if len(blocks) == 1:
        return work(blocks[0])
    runs = spans(len(blocks), -(-len(blocks) // (4 * core_count())))
    return reduce(merge, run_blocks(lambda run: reduce(merge, map(work, blocks[run])), runs, label))


def sum_tiles[R](part: Callable[[Callable[..., Array], Array], R], n: int, length: int) -> R:
    """Traced: the total of `part(cut, fresh)` over tiles of `n` rows. `cut(array, axis)` takes a tile's rows.

    The last tile overlaps the one before it, and `fresh` is false in the rows that they share.
    """
    if n <= length:
        return part(lambda array, axis=-1: array, True)

    def of_tile(index: Array) -> R:
        start = jnp.minimum(index * length, n - length)
        fresh = True if n % length == 0 else start + jnp.arange(length) >= index * length
        return part(lambda array, axis=-1: lax.dynamic_slice_in_dim(array, start, length, axis), fresh)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, 0))
    return lax.scan(lambda total, index: (add(total, of_tile(index)), None), zeros, jnp.arange(-(-n // length)))[0]


def _in_threads[T, R](work: Callable[[T], R], blocks: Sequence[T], label: str, count: int) -> list[R]:
    # Not `ThreadPoolExecutor`: Ctrl-C can catch the main thread holding one of its locks, and then it never stops.
    waiting, results = enumerate(blocks), {}
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    finished: SimpleQueue[None] = SimpleQueue()
    stopped, started = False, 0

    def serve() -> None:
        _in_worker.set(True)
        try:
            for index, block in waiting:
                if stopped:
                    return
                results[index] = work(block)
                outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    try:
        # A thread that set to work at once could keep the others from being started for milliseconds.
        for inbox in [_idle_worker() for _ in range(count)]:
            inbox.put((partial(contextvars.copy_context().run, serve), finished))
            started += 1
        for error in with_progress((outcomes.get() for _ in blocks), len(blocks), label):
            if error is not None:
                raise error
    finally:
        stopped = True
        for _ in range(started):
            finished.get()
    return [results[index] for index in range(len(blocks))]


def _idle_worker() -> SimpleQueue:
    """Its inbox. Workers are kept, because starting them takes as long as a pass over a million numbers."""
    with suppress(IndexError):
        return _idle_workers.pop()
    inbox: SimpleQueue = SimpleQueue()

    def run_one(task: Callable[[], None], finished: SimpleQueue) -> SimpleQueue:
        task()
        _idle_workers.append(inbox)
        return finished

    def serve() -> None:
        while True:
            run_one(*inbox.get()).put(None)

    threading.Thread(target=serve, name="jaxstat", daemon=True).start()
    return inbox


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


@contextmanager
def host_arithmetic() -> Iterator[None]:
    """NumPy as the engine needs it: silent about NaN, and with one BLAS thread.

    The blocks have the cores, and BLAS's own threads would spin on them for 0.1 s after each product.
    """
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        # The setting is the process's, and only the thread that has changed it can put it back.
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_blas_libraries("scipy.linalg" in sys.modules).limit(limits=1))
        yield


@cache
def _blas_libraries(with_scipy: bool) -> Any:
    """Looked up again once SciPy, which XLA's factorisations call, has loaded a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def with_progress[R](results: Iterable[R], total: int | None, label: str, unit: str = "block") -> Iterator[R]:
    began = time.monotonic()
    remaining = iter(results)
    for done, result in enumerate(remaining, 1):
        yield result
        # The first block may include a compilation, so the clock starts after it.
        began = time.monotonic() if done == 1 else began
        if done != total and time.monotonic() - began >= PROGRESS_DELAY:
            yield from progress_bar(remaining, desc=label, total=total, initial=done, unit=unit)


def progress_bar(*iterable: Iterable, **options: Any) -> Any:
    """Shown in a terminal or a notebook, and not where the output goes to a file or a pipe."""
    from tqdm import tqdm

    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    # Left unsaid, `disable` is read from TQDM_DISABLE.
    return tqdm(*iterable, leave=False, **options, **({} if is_watched else {"disable": True}))

"""The process's compiled code: bounded in size, and out of reach in a forked child.

Each of XLA's CPU kernels holds three memory mappings, and Linux ends a process that has 65,530 of them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

_is_forked = False


class CodeCache:
    """Drops the programs that were used longest ago, once all have more than `capacity` kernels between them."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._kernels = capacity, 0
        self._programs: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, key: Hashable, build: Callable[[], tuple[Any, int] | None]) -> Any:
        """`build` gives a program and its number of kernels, or None if it is not worth making yet."""
        refuse_if_forked()
        # Threads that need the same program wait for one compilation.
        with self._lock:
            found = self._programs.get(key)
            if found is not None:
                self._programs.move_to_end(key)
                return found[0]
            if (found := build()) is None:
                return None
            self._programs[key] = found
            self._kernels += found[1]
            while self._kernels > self.capacity and len(self._programs) > 1:
                self._kernels -= self._programs.popitem(last=False)[1][1]
            return found[0]


def is_forked() -> bool:
    return _is_forked


def refuse_if_forked() -> None:
    if _is_forked:
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX would hang in it, since a fork copies none of its "
            "threads. Use multiprocessing.get_context('spawn') or 'forkserver', or make the fits one batch"
        )


def _note_fork() -> None:
    # JAX has no public way to ask this that would not start it.
    from jax._src import xla_bridge

    global _is_forked
    _is_forked = bool(xla_bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

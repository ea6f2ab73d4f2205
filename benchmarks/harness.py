"""Timing one workload: first call, warm calls, peak memory, and agreement with each peer."""

import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil

Call = Callable[[], Any]


class Timed(NamedTuple):
    """From a peer in another language, which times itself so that its start is not counted."""

    answer: Any
    seconds: float


@dataclass
class Workload:
    ours: Call
    peers: dict[str, Callable[[], Call]]
    """Each entry sets a peer up, outside the timing, and returns its call."""
    check: Callable[[Any, Any], None] = field(default=lambda ours, theirs: agree(ours, theirs))
    earlier_calls: int = 0
    """Made between the first call and the warm ones."""


def agree(ours: Any, theirs: Any, tolerance: float = 2e-3) -> None:
    """Answers are `(coef, se)`; a peer may give no errors. Peers stop earlier than we do, hence the tolerance."""
    np.testing.assert_allclose((np.asarray(theirs[0]) - ours[0]) / ours[1], 0, atol=tolerance)
    if theirs[1] is not None:
        np.testing.assert_allclose(theirs[1], ours[1], rtol=tolerance)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def first_call(call: Call) -> tuple[Any, float, float]:
    """The answer, the seconds taken, and the most memory in use beyond what was held before, in MiB."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    began = time.perf_counter()
    try:
        answer = call()
    finally:
        seconds = time.perf_counter() - began
        done.set()
        watcher.join()
    return answer, seconds, (max(*samples, process.memory_info().rss) - samples[0]) / 2**20


def warm_seconds(call: Call, budget: float = 1.5) -> float:
    """The median of the calls that fill `budget` seconds, which are three or more unless they are very long."""
    times: list[float] = []
    while sum(times) < budget * (1 if len(times) > 2 else 4):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(workload: Workload, budget: float = 1.5) -> dict[str, Any]:
    answer, first, memory = first_call(workload.ours)
    for _ in range(workload.earlier_calls):
        workload.ours()
    result: dict[str, Any] = {"first": first, "memory": memory, "warm": warm_seconds(workload.ours, budget)}
    result.update(peers={}, peers_first={}, absent=[])
    for name, prepare in workload.peers.items():
        try:
            call = prepare()
        except ImportError:
            result["absent"].append(name)
            continue
        theirs, seconds, _ = first_call(call)
        result["peers_first"][name] = theirs.seconds if isinstance(theirs, Timed) else seconds
        workload.check(answer, theirs.answer if isinstance(theirs, Timed) else theirs)
        if isinstance(theirs, Timed):
            result["peers"][name] = min(theirs.seconds, call().seconds) if theirs.seconds < 5 else theirs.seconds
        else:
            result["peers"][name] = warm_seconds(call, budget)
    return result

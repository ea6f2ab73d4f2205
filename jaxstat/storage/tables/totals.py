"""What a result works out from its rows or from a user's function, stored for when it is loaded without them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array
from jaxstat.errors import DataError
from jaxstat.results.base import Result
from jaxstat.storage.kinds import Kind

LEFT_OUT = "this needs the result's rows, which were left out of its file by js.save(..., data=False)"


class LeftOut:
    """Stands for an object that holds rows."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else DataError(LEFT_OUT)


class Call(NamedTuple):
    method: str
    arguments: tuple = ()


Sources = Mapping[str, str | Call]
"""For each total, the attribute or the call that gives it."""


class Totals(dict):
    """By the format's names. With a batch, each has the members' axes first."""


KINDS = (Kind("totals", Totals, dict, Totals), Kind("left_out", LeftOut, lambda _: {}, LeftOut))


def work_out(result: Result, sources: Sources) -> Totals:
    host, totals = result._on_host, Totals()
    for name, source in sources.items():
        try:
            is_call = isinstance(source, Call)
            totals[name] = getattr(host, source[0])(*source[1]) if is_call else getattr(host, str(source))
        except DataError:
            # This result has no such total, and the loaded one will refuse it too.
            continue
    return totals


def recall(result: Any, sources: Sources, totals: Totals | None) -> Any:
    """Put `totals` where the result caches what it has worked out. Its members get their shares of them."""
    if totals is None:
        return result
    host = result._on_host
    cache = vars(host)
    for name, value in totals.items():
        source = sources[name]
        if isinstance(source, Call):
            cache[source.method] = partial(_answer, source.arguments, value, getattr(host, source.method))
        else:
            cache[source] = value
    cache["_recalled"] = sources, totals
    if hasattr(type(host), "_take"):
        cache["_take"] = partial(_take, host._take, sources, totals)
    return result


def recalled(result: Result) -> Totals | None:
    """What `recall` gave it."""
    host = vars(result).get("_on_host")
    return None if host is None else vars(host).get("_recalled", (None, None))[1]


def pass_on(outer: Any, inner: Callable[[Any], Result]) -> Any:
    """A result that is on a device has a twin on the host, with a new twin of the result inside it."""
    if recalled(inner(outer)) is not None and recalled(inner(outer._on_host)) is None:
        recall(inner(outer._on_host), *vars(inner(outer)._on_host)["_recalled"])
    return outer


def share(totals: Totals, index: Array, axis: int = 0) -> Totals:
    def of_members(values: Any) -> Any:
        return np.take(values, index, axis) if np.ndim(values) > axis else values

    return Totals(jax.tree.map(of_members, dict(totals)))


def blank(values: Array) -> Array:
    """What stands for an array that is left out: its shape, with one NaN for all its values."""
    return None if values is None else np.broadcast_to(np.full((), np.nan), values.shape)


def _answer(known: tuple, value: Any, method: Callable[..., Any], *arguments: Any) -> Any:
    return value.copy() if arguments == known else method(*arguments)


def _take(take: Callable[[Any], Result], sources: Sources, totals: Totals, index: Any) -> Result:
    return recall(take(index), sources, share(totals, index))

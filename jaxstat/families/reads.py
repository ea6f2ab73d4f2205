"""Which entries of its arguments a traced program's result depends on."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

Sources = np.ndarray | frozenset[int]
"""Of a value that only rearranges the arguments, each entry's number among theirs; of any other, all that it used."""

_CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint"})


def _sliced(entries: np.ndarray, options: dict[str, Any]) -> list[np.ndarray]:
    strides = options["strides"] or [1] * entries.ndim
    return [entries[tuple(map(slice, options["start_indices"], options["limit_indices"], strides))]]


_REARRANGEMENTS: dict[str, Callable[[np.ndarray, dict[str, Any]], Sequence[np.ndarray]]] = {
    "slice": _sliced,
    "squeeze": lambda entries, options: [entries.squeeze(tuple(options["dimensions"]))],
    "split": lambda entries, options: np.split(entries, np.cumsum(options["sizes"])[:-1], options["axis"]),
    "unstack": lambda entries, options: list(np.moveaxis(entries, options["axis"], 0)),
    "convert_element_type": lambda entries, _: [entries],
}


@lru_cache(maxsize=128)
def entries_read(jaxpr: Any) -> list[np.ndarray]:
    """A mask for each argument. Where the program's use of one is not plain, all of it counts as read."""
    numbers, total = [], 0
    for argument in jaxpr.invars:
        numbers.append(np.arange(total, total + argument.aval.size).reshape(argument.aval.shape))
        total += argument.aval.size
    read = np.zeros(total, bool)
    read[list(_union(_follow(jaxpr, numbers)))] = True
    return [np.asarray(read[entries]) for entries in numbers]


def _follow(program: Any, arguments: Sequence[Sources]) -> list[Sources]:
    jaxpr = getattr(program, "jaxpr", program)
    known: dict[int, Sources] = dict(zip(map(id, jaxpr.invars), arguments, strict=True))

    def sources(variables: Sequence[Any]) -> list[Sources]:
        return [known.get(id(variable), frozenset()) for variable in variables]

    for equation in jaxpr.eqns:
        name, options, inputs = equation.primitive.name, equation.params, sources(equation.invars)
        outputs: Sequence[Sources]
        if name in _REARRANGEMENTS and isinstance(inputs[0], np.ndarray):
            outputs = [np.asarray(part) for part in _REARRANGEMENTS[name](inputs[0], options)]
        elif name in _CALLS:
            outputs = _follow(options.get("jaxpr") or options["call_jaxpr"], inputs)
        elif name == "cond":
            by_branch = [_follow(branch, inputs[1:]) for branch in options["branches"]]
            outputs = [_union([inputs[0], *either]) for either in zip(*by_branch, strict=True)]
        else:
            outputs = [_union(inputs)] * len(equation.outvars)
        known.update(zip(map(id, equation.outvars), outputs, strict=True))
    return sources(jaxpr.outvars)


def _union(parts: Sequence[Sources]) -> frozenset[int]:
    sets = (frozenset(part.ravel().tolist()) if isinstance(part, np.ndarray) else part for part in parts)
    return reduce(frozenset.union, sets, frozenset())

"""The format's kinds and fields, each against the class and attribute that holds it today.

When a class is renamed, moved or reshaped, only these tables change. `docs/storage.md` lists every kind.
"""

from functools import cache
from typing import Any

from jaxstat.storage.kinds import Kind
from jaxstat.storage.tables import (
    estimates,
    families,
    likelihoods,
    multivariate,
    regression,
    resampling,
    selection,
    simulation,
    structures,
    totals,
    values,
)

_MODULES = (estimates, families, likelihoods, multivariate, regression, resampling, selection, simulation)
_KINDS = tuple(kind for module in (*_MODULES, structures, totals, values) for kind in module.KINDS)


@cache
def all_kinds() -> tuple[Kind, ...]:
    """With those that import pandas and formulaic, which a result from arrays does without."""
    from jaxstat.storage.tables import frames, pandas_values

    return (*_KINDS, *frames.KINDS, *pandas_values.KINDS)


def _by_class(kinds: tuple[Kind, ...], cls: type) -> Kind | None:
    return next(
        (kind for kind in kinds if kind.cls is cls or (kind.has_subclasses and issubclass(cls, kind.cls))), None
    )


@cache
def kind_of(cls: type) -> Kind | None:
    return _by_class(_KINDS, cls) or _by_class(all_kinds(), cls)


@cache
def kind_named(name: str) -> Kind:
    known = {kind.name: kind for kind in _KINDS}
    return known[name] if name in known else {kind.name: kind for kind in all_kinds()}[name]


def is_result(value: Any) -> bool:
    kind = _by_class(_KINDS, type(value))
    return kind is not None and kind.is_result

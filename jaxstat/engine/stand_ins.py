"""A cheaper stand-in for a streamed source, on which the first steps are taken."""

import numpy as np

from jaxstat.backend import namespace
from jaxstat.engine.designs import WIDE_FROM
from jaxstat.engine.memory import block_elements
from jaxstat.engine.problem import Settings
from jaxstat.engine.quick import Cheap
from jaxstat.engine.sources import Streamed

_SUBSAMPLE_STRIDES = (17, 67, 257, 1031, 4099, 16411, 65537)
"""Prime, so that a subsample of rows in a regular order still meets every level of a factor."""


def cheaper(source: Streamed, settings: Settings) -> Cheap | None:
    """A subsample's fit gives a start and a Hessian, which let most passes over the data form a gradient alone.

    With too many columns for that, the early Hessians are formed in single precision.
    """
    n, q = source.X.shape
    least = max(2000, 100 * (q + 1))
    strides = [stride for stride in _SUBSAMPLE_STRIDES if n >= stride * least]
    if settings.family.is_least_squares:
        return None
    if not strides:
        rough = source._replace(rows=source.rows.penalised(), rough=True)
        return Cheap(rough, 1e-5, 1e-3) if q >= WIDE_FROM and namespace(source.X) is np else None
    part = source.every(next((s for s in strides if n * (q + 4) <= 64 * s * block_elements()), strides[-1]))
    whole, own = (each.without_columns.total(lambda _, rows: rows.weight.sum()) for each in (source, part))
    rows = part.rows._replace(weight=part.rows.weight * (whole / own))
    return Cheap(part._replace(rows=rows.penalised()), 3e-3, 0.05, True)

"""How a formula's design changes with each of its variables."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstat.data.coding import Coding
from jaxstat.data.columns import Column
from jaxstat.data.frames import Frame
from jaxstat.errors import DataError


class Change(NamedTuple):
    """For a numeric variable, the design's derivative. For a level, the designs at it and at the reference."""

    name: str
    design: np.ndarray
    reference: np.ndarray | None = None


def design_changes(coding: Coding, part: Frame) -> Iterator[Change]:
    """`part` holds complete rows only."""
    assert coding.spec is not None

    def design(column: Column) -> np.ndarray:
        return coding.design(part.replacing(column))

    for name in coding.columns:
        column = part[name]
        expr = coding.factor_of(name)
        if not coding.is_factor(column):
            yield Change(name, _derivative(design, column))
            continue
        levels = (
            list(coding.spec.encoder_state[expr][1]["categories"])
            if expr is not None
            else pd.factorize(column.values, sort=True)[1].tolist()
        )
        titles = [name if expr is None and level is True else f"{expr or name}[T.{level}]" for level in levels]
        unnamed = [i for i, title in enumerate(titles) if title not in coding.names]
        base = unnamed[0] if len(unnamed) == 1 else 0

        def at(level: object, column: Column = column) -> np.ndarray:
            values = pd.Categorical([level]) if column.is_categorical else np.array([level])
            return design(Column(column.name, values.repeat(len(column.missing)), column.missing))

        reference = at(levels[base])
        yield from (Change(titles[i], at(level), reference) for i, level in enumerate(levels) if i != base)


def _derivative(design: Callable[[Column], np.ndarray], column: Column) -> np.ndarray:
    """By differences that step toward the middle of the data, since a spline is not defined beyond their range."""
    values = column.numbers()
    spread = values.std() or 1.0
    reach = np.minimum(values, spread) if values.min() > 0 else np.full(len(values), spread)
    step = np.where(values > values.mean(), -1, 1) * 2 ** np.floor(
        np.log2(np.maximum(1e-5 * reach, 4 * np.spacing(abs(values))))
    )
    start, one, two = (design(Column(column.name, values + i * step, column.missing)) for i in range(3))
    near, far = one - start, two - one
    if not (np.abs(far - near).sum(0) <= 0.01 * np.abs(near).sum(0) + 1e-14 * np.abs(start).sum(0)).all():
        raise DataError(f"the formula is not smooth in '{column.name}' at the data, so it has no marginal effect")
    return (3 * near - far) / (2 * step[:, None])

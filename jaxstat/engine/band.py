"""Portnoy and Koenker's shortcut for regression quantiles: only rows near a first fit can change sides."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.engine.designs import Shared, row_totals
from jaxstat.engine.interior import Program, solve_program

_MAX_STEPS = 40
"""A band that is too narrow may have no solution."""


class Band(NamedTuple):
    whole: Shared
    residual: Array
    side: Array
    """-1 or 1 for a row below or above the band, and 0 inside it."""
    inside: Array
    design: Shared
    scale: Array

    @classmethod
    def of(cls, columns: np.ndarray, residual: np.ndarray, used: np.ndarray, count: int, many: bool) -> "Band":
        """The `count` rows nearest the fit, in units of its standard error there. `many` members will use it."""
        distance = np.where(used, np.abs(residual) / np.sqrt(np.einsum("pn,pn->n", columns, columns)), np.inf)
        inside = np.sort(np.argpartition(distance, min(count, len(used)) - 1)[:count])
        side = np.where(residual > 0, 1, -1).astype(residual.dtype)
        side[inside] = 0
        own = columns.take(inside, 1)
        scale = np.abs(residual[inside][used[inside]]).mean(keepdims=True)
        return cls(Shared(columns, None), residual, side, inside, Shared.of(own) if many else Shared(own, None), scale)

    def solve(self, weight: Array, tau: Array, tol: float) -> tuple[Array, Array, Array]:
        """As `solve_program`. A member whose other rows do not keep their sides has not succeeded."""
        xp = namespace(weight)
        program = Program(self.design, weight[:, self.inside], self.whole.score(weight * (1 - tau - (self.side > 0))))
        scale = xp.broadcast_to(self.scale, (len(weight),))
        change, steps, solved = solve_program(program, self.residual[self.inside], scale, tol, _MAX_STEPS)
        after = self.residual - self.whole.predict(change)
        wrong = row_totals(xp.where(self.side * after < 0, weight, 0))
        return change, steps, solved & (wrong == 0)

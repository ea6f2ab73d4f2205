"""How a regression result holds its solution and its data, and how members are taken from a batch."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxstat.backend import is_traced, namespace
from jaxstat.data.inputs import Labels
from jaxstat.data.kept import UNSEALED, Seal
from jaxstat.engine.groups import Groups
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.families import RowFamily
from jaxstat.results.base import HOST
from jaxstat.results.model import ModelFit
from jaxstat.results.rows import take_members


@dataclass(frozen=True, eq=False)
class Constants:
    """Data that all members share. As leaves they would be repeated for every member by `jax.vmap`."""

    fields: Problem

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and all(map(operator.is_, self.fields, other.fields))

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.fields)))


@dataclass(frozen=True, eq=False)
class Origin:
    """The frame that a fit came from, and which of its rows are the fit's; None for all."""

    frame: Any
    rows: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "Origin":
        return Origin(self.frame, index if self.rows is None else self.rows[index])


class Model(NamedTuple):
    """The part of a fit that is not an array."""

    settings: Settings
    labels: Labels
    groups: Groups | None = None
    pinned: tuple[bool, ...] | None = None
    """In a group or a resample, the columns that the whole data identify. Losing one changes what others mean."""
    constants: Constants | None = None
    seal: Seal = UNSEALED
    sandwich: str | None = None
    origin: Origin | None = None


class FitMembers(ModelFit):
    """A solution and its data, for one fit or a batch."""

    _static: Model
    _arrays: tuple[Solution, Problem]

    @classmethod
    def _of(cls, model: Model, solution: Solution, data: Problem) -> Self:
        batch = solution.coef.ndim > 1
        if not batch and type(solution.coef) is np.ndarray:
            fit = cls(model, (solution, data))
            fit.__dict__["_place"] = HOST
            return fit
        constants, leaves = [], []
        for field, own in zip(data, data.batched, strict=True):
            constant = not own and not is_traced(field)
            constants.append(field if constant else None)
            leaves.append(None if constant else field[None] if batch and not own else field)
        return cls(model._replace(constants=Constants(Problem(*constants))), (solution, Problem(*leaves)))

    def _unrounded(self) -> Self:
        settings = self._static.settings
        if self._solution.coef.dtype == settings.dtype:
            return super()._unrounded()
        # With 64-bit mode off, the host's numbers were rounded on their way into a trace.
        return type(self)(
            self._static._replace(settings=settings._replace(dtype=self._solution.coef.dtype)), self._arrays
        )

    @property
    def _family(self) -> RowFamily:
        """Given its parameters."""
        return self._static.settings.family.given(self._fixed.parameters, self._solution.extra)

    @property
    def names(self) -> list[str]:
        """Of the coefficients, the intercept first."""
        return list(self._static.labels.names)

    @property
    def _member_labels(self) -> tuple | None:
        groups = self._static.groups
        return self._static.labels.members if groups is None else tuple(groups.labels)

    @property
    def _held_data(self) -> Problem:
        """For their shapes, and for which fields there are. Only `_data` vouches for their values."""
        constants, leaves = self._static.constants, self._arrays[1]
        if constants is None:
            return leaves
        return Problem(*(fixed if leaf is None else leaf for fixed, leaf in zip(constants.fields, leaves, strict=True)))

    @property
    def _data(self) -> Problem:
        """The one way to the rows: it raises if they are not as the fit saw them."""
        data = self._held_data
        self._static.seal.check(data)
        return data if namespace(*data) is np else self._at_hand(data)

    @property
    def _fixed(self) -> Problem:
        """The fields that have no rows. They are always the result's own."""
        data = self._held_data
        return self._at_hand(Problem(None, None, start=data.start, ridge=data.ridge, parameters=data.parameters))

    def _check_shared(self) -> None:
        self._static.seal._replace(refusal=None).check(self._held_data)

    @property
    def groups(self) -> list | None:
        """The labels of a `by=` fit's members, in sorted order."""
        return None if self._static.groups is None else list(self._static.groups.labels)

    def _take(self, index: Any) -> Self:
        model = self._static
        data, groups, labels, seal = self._held_data, model.groups, model.labels, model.seal
        if groups is None:
            part, seal = seal.take(data, take_members(data, index), index)
        else:
            rows, groups = groups.subset(index)
            part, seal = seal.take(data, self._at_hand(data).rows(rows), rows)
            model = model._replace(origin=model.origin and model.origin.take(rows))
        if labels.members is not None:
            members = np.array(labels.members, object)[index]
            labels = (
                labels._replace(members=tuple(members))
                if np.ndim(index)
                else labels._replace(members=None, response=members if isinstance(members, str) else labels.response)
            )
        solution = jax.tree.map(lambda field: field[index], self._solution)
        model = model._replace(labels=labels, groups=groups, constants=None, seal=seal)
        return self._of(model, solution, part)

    @property
    def _codes(self) -> np.ndarray | None:
        return None if self._static.groups is None else self._static.groups.codes

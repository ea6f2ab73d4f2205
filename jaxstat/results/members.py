"""How a regression result holds its solution and its data, and how members are taken from a batch."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.data.arrays import UNSEALED, Seal
from jaxstat.data.inputs import Labels
from jaxstat.engine.groups import Groups
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.results.base import HOST, Result
from jaxstat.results.rows import take_members


@dataclass(frozen=True, eq=False)
class Constants:
    """Data that all members share. As leaves they would be repeated for every member by `jax.vmap`."""

    fields: Problem

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and all(map(operator.is_, self.fields, other.fields))

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.fields)))


class Model(NamedTuple):
    """The part of a fit that is not an array."""

    settings: Settings
    labels: Labels
    groups: Groups | None = None
    pinned: tuple[bool, ...] | None = None
    """In a group or a resample, the columns that the whole data identify. Losing one changes what others mean."""
    constants: Constants | None = None
    seal: Seal = UNSEALED


class FitMembers(Result):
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

    @property
    def _solution(self) -> Solution:
        return self._arrays[0]

    @property
    def _unchecked_data(self) -> Problem:
        constants, leaves = self._static.constants, self._arrays[1]
        if constants is None:
            return leaves
        return Problem(*(fixed if leaf is None else leaf for fixed, leaf in zip(constants.fields, leaves, strict=True)))

    @property
    def _data(self) -> Problem:
        data = self._unchecked_data
        self._static.seal.check(data)
        return data

    @property
    def groups(self) -> list | None:
        """The labels of a `by=` fit's members, in sorted order."""
        return None if self._static.groups is None else list(self._static.groups.labels)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._solution.coef.ndim == 1:
            raise TypeError("a single fit has no members")
        return len(self._solution.coef)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """A member by position; with a slice, positions or a mask, a smaller batch."""
        if isinstance(index, str):
            raise TypeError("members are indexed by position; for one by its label, use fit.group(label)")
        size, model = len(self), self._static
        index = range(size)[index] if isinstance(index, (int, np.integer)) else np.arange(size)[index]
        data, groups, labels = self._unchecked_data, model.groups, model.labels
        if groups is not None:
            self._static.seal.check(data)
            rows, groups = groups.subset(index)
            data = data.rows(rows)
        if labels.members is not None:
            members = np.array(labels.members, object)[index]
            labels = (
                labels._replace(members=tuple(members))
                if np.ndim(index)
                else labels._replace(members=None, response=members)
            )
        solution = jax.tree.map(lambda field: field[index], self._solution)
        model = model._replace(labels=labels, groups=groups, constants=None)
        return self._of(model, solution, take_members(data, index))

    def group(self, label: Any) -> Self:
        """The member for one group of a `by=` fit, or for one named response."""
        groups, members = self._static.groups, self._static.labels.members
        positions = groups.positions if groups is not None else {name: i for i, name in enumerate(members or ())}
        if label not in positions:
            raise KeyError(f"the fit has no member labelled {label!r}")
        return self[positions[label]]

    @property
    def _codes(self) -> np.ndarray | None:
        return None if self._static.groups is None else self._static.groups.codes

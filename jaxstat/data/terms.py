"""A model's terms as candidates for selection, and the input of a model that has only some of them."""

import difflib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstat.data.arrays import rows_of_any_member
from jaxstat.data.coding import Coding
from jaxstat.data.expressions import written
from jaxstat.data.formula import Side, Term
from jaxstat.data.formula_inputs import row_counts
from jaxstat.data.inputs import Inputs, Labels
from jaxstat.data.learning import learn_coding
from jaxstat.data.materialize import build, lay_out, level_codes
from jaxstat.data.rows_in_use import complete_rows
from jaxstat.data.values import Values
from jaxstat.engine.problem import Problem, design_row_sizes
from jaxstat.errors import DataError


class Terms(NamedTuple):
    """A set of terms is a mask over them. Their columns are in order, after any intercept."""

    names: tuple[str, ...]
    widths: np.ndarray
    intercept: bool
    margins: np.ndarray | None
    """1 at `[i, j]` if term `i` needs term `j`; None if no term needs another."""

    @property
    def starts(self) -> np.ndarray:
        return self.intercept + self.widths.cumsum() - self.widths

    def columns(self, sets: np.ndarray) -> np.ndarray:
        constant = np.ones((*sets.shape[:-1], int(self.intercept)), bool)
        return np.concatenate([constant, np.repeat(sets, self.widths, -1)], -1)

    def needed_by(self, sets: np.ndarray) -> np.ndarray:
        return np.zeros_like(sets) if self.margins is None else sets @ self.margins > 0

    def lacking_margins(self, sets: np.ndarray) -> np.ndarray:
        """The terms that need one that is not in the set."""
        return np.zeros_like(sets) if self.margins is None else ~sets @ self.margins.T > 0

    def named(self, chosen: np.ndarray) -> list[str]:
        return [self.names[i] for i in np.flatnonzero(chosen)]

    def read_keep(self, keep: Any) -> np.ndarray:
        """The terms that `keep` names, and those that they need."""
        # A frame's own column of ones is no candidate.
        kept = np.array([name == "Intercept" for name in self.names])
        for name in [] if keep is None else [keep] if isinstance(keep, str) or not hasattr(keep, "__iter__") else keep:
            if name not in ("Intercept", "1") or not self.intercept:
                kept[self._position(name)] = True
        return kept | self.needed_by(kept)

    def _position(self, name: Any) -> int:
        if name in self.names:
            return self.names.index(name)

        def spelling(text: str) -> list[str]:
            return sorted("".join(text.replace("`", "").split()).split(":"))

        for i, other in enumerate(self.names):
            if spelling(other) == spelling(str(name)):
                return i
        near = difflib.get_close_matches(str(name), self.names, 3) or self.names[:8]
        raise DataError(f"keep names {name!r}, which is not a term; the terms include {', '.join(map(repr, near))}")


def terms_of_fit(
    labels: Labels, problem: Problem, frame: Any, rows: Any, sum_coded: bool, groups: np.ndarray | None = None
) -> tuple[Terms, np.ndarray]:
    """The terms, and a design in which the columns of any set of them that has its margins span that set's own model.

    The fit is to some `rows` of a frame, or to all. If `sum_coded`, the design is the whole model's with sum-to-zero
    contrasts.
    """
    X, coding = problem.X, labels.coding
    if X.shape[-1] == 0 and not (coding and coding.blocks):
        raise DataError("the model has no terms but the intercept")
    if coding is None or coding.blocks is None:
        return Terms(labels.names[labels.intercept :], np.ones(X.shape[-1], int), labels.intercept, None), X
    terms = [block.term for block in coding.blocks]
    variables = [set(term.variables) for term in terms]
    margins = np.array([[low < high for low in variables] for high in variables], np.float32)
    own = np.split(X, np.cumsum([block.width for block in coding.blocks])[:-1], axis=1)
    blocks = list(own)

    # A term whose margin is not in the formula takes in that margin's columns, and other terms then lack them.
    parts = (part for block in coding.blocks for parts in block.products for part in parts)
    if sum_coded or any(len(part.positions) == len(coding.levels.get(part.variable, ())) for part in parts):
        values, in_use = _values_of_fit(coding, frame, rows, groups), rows_of_any_member(problem)
        if sum_coded:
            blocks = _recode(coding, values, terms, in_use, True)
        for i in (i for i, used in enumerate(variables) if not (sum_coded or used.isdisjoint(coding.levels))):
            family = [terms[j] for j in (*np.flatnonzero(margins[i]), i)]
            blocks[i] = _recode(coding, values, family, in_use, False)[-1]
    # A factor with one level has no column, and counts as aliased.
    blocks = [block if block.shape[1] else np.zeros((len(X), 1)) for block in blocks]
    widths = np.array([block.shape[1] for block in blocks])
    found = Terms(tuple(term.name for term in terms), widths, labels.intercept, margins if margins.any() else None)
    return found, X if all(map(operator.is_, blocks, own)) else np.concatenate([block.T for block in blocks]).T


def read_terms(labels: Labels, problem: Problem, frame: Any) -> tuple[Terms, np.ndarray]:
    """`terms_of_fit`, for all of a frame's rows and the formula's own contrasts."""
    return terms_of_fit(labels, problem, frame, None, False)


def with_terms(inputs: Inputs, chosen: np.ndarray) -> Inputs:
    """The input of the model with the `chosen` terms, on the rows that are complete in all terms."""
    problem, labels, coding = *inputs[:2], inputs.labels.coding
    positions = np.flatnonzero(chosen)
    if not (len(positions) or labels.intercept):
        raise DataError("no term was selected and the model has no intercept, so there is nothing to fit")
    with np.errstate(all="ignore"):
        incomplete = np.isnan(design_row_sizes(problem.X))
    if coding is not None and coding.blocks is not None:
        assert inputs.frame is not None
        side = Side.of([coding.blocks[i].term for i in positions], coding.variables, coding.intercept)
        usable = ~np.any([incomplete, *map(np.isnan, problem.vectors.values())], 0)
        coding, X = learn_coding(side, inputs.frame, coding.context, usable, row_counts(problem.vectors, len(usable)))
        names, spelt = coding.names, [_spelling(term, side) for term in side.terms]
    else:
        kept = tuple(labels.names[labels.intercept + i] for i in positions)
        names, X, spelt = labels.names[: labels.intercept] + kept, problem.X[:, positions], list(map(written, kept))
        if coding is not None:
            coding = Coding.plain(kept, labels.intercept, [name for name in coding.times if name in kept])
    formula = labels.formula
    if formula is not None:
        right = " + ".join(["0"] * (not labels.intercept) + spelt) or "1"
        formula = f"{formula.partition('~')[0].strip() * ('~' in formula)} ~ {right}".strip()
    problem = problem._replace(X=X, y=np.where(incomplete, np.nan, problem.y))
    labels = labels._replace(names=names, formula=formula, coding=coding)
    return inputs._replace(problem=problem, labels=labels, owned=("X", "y"))


def _values_of_fit(coding: Coding, frame: Any, rows: Any, groups: np.ndarray | None) -> dict[str, Values]:
    if rows is None:
        return coding.values(frame, groups)
    # Whole groups keep their own lags. Any other choice of rows was made after the terms had their values.
    if coding.grouped and not coding.pooled:
        return coding.values(frame.rows(rows, coding.columns), groups)
    return {name: values.take(rows) for name, values in coding.values(frame).items()}


def _spelling(term: Term, side: Side) -> str:
    names = [written(name) if name in side.lookups else name for name in term.variables]
    return ":".join([f"{term.scale:g}"] * (term.scale != 1) + names)


def _recode(
    coding: Coding, values: Mapping[str, Values], terms: Sequence[Any], in_use: np.ndarray, sum_coded: bool
) -> list[np.ndarray]:
    """Each term's columns in a model of these `terms` alone. Transforms keep what they learnt, and factors do not."""
    if sum_coded:
        values = {n: v._replace(columns=(2 * v.columns[0] - 1,)) if v.kind == "b" else v for n, v in values.items()}
    complete = complete_rows(values, in_use)
    blocks, _, levels = lay_out(terms, coding.intercept, values, complete, sum_coded)
    codes = level_codes(values, levels)
    return [build([block], values, codes, complete) for block in blocks]

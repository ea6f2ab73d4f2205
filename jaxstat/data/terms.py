"""A model's terms as candidates for selection, and the input of a model that has only some of them."""

import difflib
import operator
from typing import Any, NamedTuple

import numpy as np
from formulaic import SimpleFormula

from jaxstat.data.arrays import rows_of_any_member
from jaxstat.data.coding import Coding, learn_coding, recode
from jaxstat.data.formula import parse, side_of
from jaxstat.data.inputs import Inputs, Labels, weightless_rows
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


def terms_of_fit(labels: Labels, problem: Problem, frame: Any, rows: Any, sum_coded: bool) -> tuple[Terms, np.ndarray]:
    """`read_terms`, for a fit to some `rows` of a frame, or to all."""
    if rows is not None and labels.coding is not None:
        frame = frame.rows(rows, labels.coding.columns)
    return read_terms(labels, problem, frame, sum_coded)


def read_terms(labels: Labels, problem: Problem, frame: Any, sum_coded: bool = False) -> tuple[Terms, np.ndarray]:
    """The terms, and a design in which the columns of any set of them that has its margins span that set's own model.

    If `sum_coded`, it is the whole model's design with sum-to-zero contrasts.
    """
    X = problem.X
    if X.shape[-1] == 0 and not _formula_terms(labels.coding):
        raise DataError("the model has no terms but the intercept")
    if labels.coding is None or labels.coding.spec is None:
        return Terms(labels.names[labels.intercept :], np.ones(X.shape[-1], int), labels.intercept, None), X
    spec, terms = labels.coding.spec, _formula_terms(labels.coding)
    factors = [{factor.expr for factor in term.factors} for term in terms]
    margins = np.array([[low < high for low in factors] for high in factors], np.float32)
    own = [X[:, _columns(spec.term_indices[term], labels.intercept)] for term in terms]
    blocks = list(own)

    def is_factor(expr: str) -> bool:
        return "categories" in spec.encoder_state.get(expr, (None, {}))[1]

    # A term whose margin is not in the formula takes in that margin's columns, and other terms then lack them.
    parts = (part for entry in spec.structure or () for scoped in entry.scoped_terms for part in scoped.factors)
    usable = rows_of_any_member(problem)
    if sum_coded:
        blocks = recode(labels.coding, frame, terms, usable, True)
    elif any(not part.reduced and is_factor(part.factor.expr) for part in parts):
        for i in (i for i, used in enumerate(factors) if any(map(is_factor, used))):
            family = [terms[j] for j in (*np.flatnonzero(margins[i]), i)]
            blocks[i] = recode(labels.coding, frame, family, usable, False)[-1]
    # A factor with one level has no column, and counts as aliased.
    blocks = [block if block.shape[1] else np.zeros((len(X), 1)) for block in blocks]
    widths = np.array([block.shape[1] for block in blocks])
    found = Terms(tuple(map(str, terms)), widths, labels.intercept, margins if margins.any() else None)
    return found, X if all(map(operator.is_, blocks, own)) else np.concatenate([block.T for block in blocks]).T


def with_terms(inputs: Inputs, chosen: np.ndarray) -> Inputs:
    """The input of the model with the `chosen` terms, on the rows that are complete in all terms."""
    problem, labels, coding = *inputs[:2], inputs.labels.coding
    positions = np.flatnonzero(chosen)
    if not (len(positions) or labels.intercept):
        raise DataError("no term was selected and the model has no intercept, so there is nothing to fit")
    if coding is not None and coding.spec is not None:
        terms = [_formula_terms(coding)[i] for i in positions]
        coding, X = _learn(inputs, terms)
        names, written = coding.names, [":".join(map(_written, term.factors)) for term in terms]
    else:
        kept = tuple(labels.names[labels.intercept + i] for i in positions)
        names, X, written = labels.names[: labels.intercept] + kept, problem.X[:, positions], list(map(_quoted, kept))
        if coding is not None:
            coding = Coding.plain(kept, labels.intercept, [name for name in coding.times if name in kept])
    formula = labels.formula
    if formula is not None:
        right = " + ".join(["0"] * (not labels.intercept) + written) or "1"
        formula = f"{formula.partition('~')[0].strip() * ('~' in formula)} ~ {right}".strip()
    with np.errstate(all="ignore"):
        sizes = design_row_sizes(problem.X)
    problem = problem._replace(X=X, y=np.where(np.isnan(sizes), np.nan, problem.y))
    labels = labels._replace(names=names, formula=formula, coding=coding)
    return inputs._replace(problem=problem, labels=labels, owned=("X", "y"))


def _columns(indices: list[int], intercept: bool) -> slice:
    return slice(indices[0] - intercept, indices[-1] + 1 - intercept) if indices else slice(0)


def _formula_terms(coding: Coding | None) -> list[Any]:
    terms: Any = () if coding is None or coding.spec is None else coding.spec.formula
    return [term for term in terms if term.degree]


def _learn(inputs: Inputs, terms: list[Any]) -> tuple[Coding, np.ndarray]:
    """Code some of the terms on the rows that all were coded on."""
    problem, coding, frame = inputs.problem, inputs.labels.coding, inputs.frame
    assert coding is not None and frame is not None
    missing = [*(frame[name].missing for name in coding.columns), *map(np.isnan, problem.vectors.values())]
    constant = list(parse("1", [])[1].terms) * coding.intercept
    side = side_of(SimpleFormula([*constant, *terms]))
    return learn_coding(side, frame, coding.context, ~np.any(missing, 0), weightless_rows(problem.vectors, len(frame)))


def _written(factor: Any) -> str:
    return _quoted(factor.expr) if factor.eval_method.name == "LOOKUP" else factor.expr


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"

"""A formula's variables on some rows, and the design that their products make.

A variable is what formulaic calls a factor: a column, or an expression such as `log(x)` or `C(g)`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import EvaluatedFactor
from formulaic.parser.types import Factor
from formulaic.parser.types import Term as ParsedTerm
from formulaic.transforms.contrasts import Contrasts, SumContrasts, TreatmentContrasts

from jaxstat.data.formula import Term
from jaxstat.data.limits import MAX_COLUMNS, check_design_size, check_width
from jaxstat.data.operands import level_positions, unseen_level_error
from jaxstat.data.values import Values
from jaxstat.errors import DataError

_NUMPY_OUTPUT = ModelSpec([], output="numpy")


class Part(NamedTuple):
    """The columns that one variable brings to a product."""

    variable: str
    positions: tuple[int, ...]
    """Among a numeric variable's columns; or, for a factor without `contrasts`, the levels that get a 0/1 column."""
    contrasts: np.ndarray | None = None
    """A row for each level, and a column for each contrast."""


class Block(NamedTuple):
    """A term's columns in the design: each product has every combination of its parts' columns."""

    term: Term
    products: tuple[tuple[Part, ...], ...]

    @property
    def width(self) -> int:
        return sum(math.prod(len(part.positions) for part in parts) for parts in self.products)


class Layout(NamedTuple):
    blocks: tuple[Block, ...]
    names: tuple[str, ...]
    levels: dict[str, tuple]


def lay_out(
    terms: Sequence[Term], intercept: bool, values: Mapping[str, Values], in_use: np.ndarray, sum_coded: bool = False
) -> Layout:
    """The columns of a model of these terms, with the levels that occur in the rows `in_use`."""
    used = {name: values[name] for term in terms for name in term.variables}
    levels = {name: _levels_in(found, in_use) for name, found in used.items() if found.is_factor}
    least = {name: max(len(levels[name]) - 1, 1) if name in levels else len(v.columns) for name, v in used.items()}
    check_design_size(len(in_use), {term.name: math.prod(map(least.__getitem__, term.variables)) for term in terms})
    contrasts: dict[str, Contrasts] = {}
    for name in levels:
        levels[name], contrasts[name] = (
            (levels[name], SumContrasts()) if sum_coded else _declared(used[name], levels[name])
        )
    spanning = frozenset(name for name, v in used.items() if v.spans_intercept or (sum_coded and v.is_factor))

    @cache
    def part_of(name: str, reduced: bool) -> tuple[Part, list[str]]:
        if name in levels:
            return factor_part(name, levels[name], contrasts[name], reduced)
        # A reduced basis leaves out its first column.
        return Part(name, tuple(range(reduced, len(used[name].columns)))), list(used[name].labels[reduced:])

    blocks, labels = [], []
    for term, products in zip(terms, _full_rank_products(tuple(terms), intercept, spanning), strict=True):
        blocks.append(Block(term, tuple(tuple(part_of(*scoped)[0] for scoped in parts) for parts in products)))
        labels += [[part_of(*scoped)[1] for scoped in parts] for parts in products]
    check_design_size(len(in_use), {block.term.name: block.width for block in blocks})
    names = [":".join(combination) or "Intercept" for parts in labels for combination in _combinations(parts)]
    return Layout(tuple(blocks), ("Intercept",) * intercept + tuple(names), levels)


def _levels_in(values: Values, rows: np.ndarray) -> tuple:
    occurs = np.bincount(values.columns[0][rows], minlength=len(values.found)) > 0
    return tuple(level for level, kept in zip(values.found, occurs, strict=True) if kept)


def _declared(values: Values, levels: tuple) -> tuple[tuple, Contrasts]:
    """The levels and contrasts that `C(...)` asks for. Formulaic tells them only by encoding, so it gets no rows."""
    if values.encoder is None:
        return levels, TreatmentContrasts()
    state: dict[str, Any] = {}
    nothing = pd.Series(pd.Categorical([], pd.Index(levels, object, tupleize_cols=False)))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constructing a Categorical")  # Levels are checked below.
            values.encoder(nothing, reduced_rank=True, drop_rows=[], encoder_state=state, model_spec=_NUMPY_OUTPUT)
    except (ValueError, TypeError) as error:
        raise DataError(f"'{values.name}' cannot be coded: {error}") from error
    declared = tuple(pd.Index(state["categories"], object, tupleize_cols=False).tolist())
    places = level_positions(list(levels), declared)
    if (places < 0).any():
        raise unseen_level_error(values.name, [levels[i] for i in np.flatnonzero(places < 0)], declared)
    return declared, state["contrasts"].contrasts


def factor_part(name: str, levels: tuple, contrasts: Contrasts, reduced: bool) -> tuple[Part, list[str]]:
    """With the names of its columns. A `reduced` factor leaves out what the terms before it span."""
    if reduced and len(levels) == 1:
        return Part(name, ()), []
    fields = contrasts.get_coding_column_names(list(levels), reduced_rank=reduced)
    pattern = contrasts.get_factor_format(levels, reduced_rank=reduced)
    labels = [pattern.format(name=name, field=field) for field in fields]
    if isinstance(contrasts, TreatmentContrasts):
        return Part(name, tuple(level_positions(list(fields), levels).tolist())), labels
    matrix = np.array(contrasts.get_coding_matrix(list(levels), reduced_rank=reduced), np.float64)
    return Part(name, tuple(range(len(labels))), matrix), labels


@lru_cache(maxsize=256)
def _full_rank_products(
    terms: tuple[Term, ...], intercept: bool, spanning: frozenset[str]
) -> list[list[list[tuple[str, bool]]]]:
    """Formulaic's choice, for each term, of products in which each variable is reduced or whole."""
    for term in terms:
        factors = len(spanning.intersection(term.variables))
        if 2**factors > MAX_COLUMNS:
            check_width(2**factors, f": the term '{term.name}' crosses {factors} factors")
    materializer = PandasMaterializer(pd.DataFrame())
    constant = FactorValues(1, kind="constant")
    materializer.factor_cache["1"] = EvaluatedFactor(Factor("1"), constant)
    for name in {name for term in terms for name in term.variables}:
        placeholder = FactorValues(0, kind="numerical", spans_intercept=name in spanning)
        materializer.factor_cache[name] = EvaluatedFactor(Factor(name), placeholder)
    parsed = [ParsedTerm(map(Factor, names)) for names in [("1",)] * intercept + [term.variables for term in terms]]
    return [
        [[(part.factor.expr, part.reduced) for part in scoped.factors] for scoped in products]
        for _, products in materializer._get_scoped_terms(parsed)
    ][intercept:]


def _combinations(parts: Sequence[Sequence[Any]]) -> list[tuple]:
    """The first part varies fastest."""
    return [combination[::-1] for combination in product(*parts[::-1])]


def level_codes(values: Mapping[str, Values], levels: Mapping[str, tuple]) -> dict[str, np.ndarray]:
    """Each row's position among each factor's levels; -1 if its value is missing or is none of them."""
    places = {name: np.append(level_positions(values[name].found, known), -1) for name, known in levels.items()}
    return {name: places[name][values[name].columns[0]] for name in levels}


@np.errstate(all="ignore")
def build(
    blocks: Sequence[Block], values: Mapping[str, Values], codes: Mapping[str, np.ndarray], complete: np.ndarray
) -> np.ndarray:
    """`(n, q)`, with NaN in the rows that are not `complete`."""

    def columns_of(part: Part) -> list[np.ndarray]:
        if part.variable not in codes:
            return [values[part.variable].columns[position] for position in part.positions]
        if part.contrasts is None:
            return [codes[part.variable] == position for position in part.positions]
        return [contrast[codes[part.variable]] for contrast in part.contrasts.T]

    # Whole columns are written far faster than rows.
    matrix = np.empty((sum(block.width for block in blocks), len(complete)))
    targets = iter(matrix)
    for block in blocks:
        for parts in block.products:
            for columns in _combinations(list(map(columns_of, parts))):
                column = reduce(np.multiply, columns) if columns else 1
                next(targets)[:] = column if block.term.scale == 1 else block.term.scale * column
    if not complete.all():
        matrix[:, ~complete] = np.nan
    return matrix.T

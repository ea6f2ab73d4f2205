"""A model function's arguments, as a `Problem` and the names that go with it.

pandas and formulaic are imported only for input that needs them.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.data.arrays import align_batches, as_numbers, check_rows, for_each_row, is_pandas
from jaxstat.data.limits import check_width
from jaxstat.engine.groups import Groups
from jaxstat.engine.problem import Problem
from jaxstat.errors import DataError

if TYPE_CHECKING:
    from jaxstat.data.coding import Coding
    from jaxstat.data.columns import Column
    from jaxstat.data.frames import Frame

ROW_OPTIONS = ("weights", "freq", "trials", "offset")


class Labels(NamedTuple):
    """What the user calls things."""

    names: tuple[str, ...]
    intercept: bool
    response: str = "y"
    formula: str | None = None
    coding: "Coding | None" = None
    """None where `X` was an array."""
    members: tuple | None = None
    options: tuple[tuple[str, str], ...] = ()
    """The options that named a column, each with that column."""
    events: tuple[tuple[str, str], ...] = ()
    """Each text response, with the value that counts as the event."""
    levels: tuple = ()
    """The two values of a binomial response, as the caller has them; empty for plain numbers."""


class Inputs(NamedTuple):
    problem: Problem
    labels: Labels
    groups: Groups | None
    owned: tuple[str, ...]
    """The fields that were built here and so cannot be changed by the caller."""
    given: tuple[Any, ...]
    """The arguments that may be JAX arrays."""
    frame: "Frame | None"


def open_frame(data: Any) -> "Frame | None":
    if isinstance(data, (jax.Array, list, tuple, range)) or (isinstance(data, np.ndarray) and not data.dtype.names):
        return None
    from jaxstat.data.frames import Frame

    return Frame.open(data)


def read_inputs(
    design: Any,
    second: Any,
    data: Any,
    y: Any,
    intercept: bool | None,
    options: dict[str, Any],
    binary: bool,
    scope: Mapping[str, Any],
    several: bool = False,
) -> Inputs:
    """`options` holds the row options and `by` that were given. `binary` allows a two-valued text response.

    A formula's responses are a batch, unless they are `several` of one model: a row must then have them all.
    """
    is_formula = isinstance(design, str)
    if second is not None:
        if (data if is_formula else y) is not None:
            raise DataError(f"{'data' if is_formula else 'y'} was given twice")
        data, y = (second, y) if is_formula else (data, second)
    if is_formula and intercept is not None:
        raise DataError("intercept= is for arrays; in a formula, write '0 +' to leave the intercept out")
    if not is_formula and data is not None:
        raise DataError("data= goes with a formula, but the first argument is not a string")
    frame = open_frame(data if is_formula else design)
    if is_formula and frame is None:
        raise DataError("a formula needs data: a pandas, Polars or PyArrow frame, or a dict of columns")
    named = tuple((option, value) for option, value in options.items() if isinstance(value, str))
    if named and frame is None:
        raise DataError(f"{named[0][0]}={named[0][1]!r} names a column, but X is not a frame; pass an array")
    fields = {
        option: row_option(options[option], option, frame, not is_formula)
        for option in ROW_OPTIONS
        if option in options
    }
    if "cluster" in options:
        fields["cluster"] = cluster_codes(options["cluster"], frame)

    groups = _read_groups(options["by"], frame) if "by" in options else None

    if is_formula:
        from jaxstat.data.formula_inputs import read_formula

        assert frame is not None
        X, response, labels = read_formula(design, frame, y, named, fields, groups, binary, scope, several)
    else:
        response, labels = given_response(y, binary)
        X, labels = _given_design(design, frame, intercept, named, labels)
    n = X.shape[-2]
    if n == 0:
        raise DataError("there are no rows to fit")
    if not labels.names:
        raise DataError("the model has no columns, not even an intercept")
    check_width(len(labels.names))
    if response.shape[-1:] != (n,) and X.shape[-1:] == response.shape[-1:] and response.ndim == 1:
        raise DataError(f"X has shape {X.shape} and y has {len(response)} rows: X needs a row for each; transpose it")
    check_rows(response, "y", n)
    fields = {option: for_each_row(values, option, n) for option, values in fields.items()}
    if "cluster" in fields and (is_traced(fields["cluster"]) or np.isnan(fields["cluster"]).any()):
        response = response + 0 * fields["cluster"]
    problem = Problem(X, response, **fields) if several else align_batches(Problem(X, response, **fields))
    if groups is not None:
        if problem.size is not None or is_traced(*problem):
            raise DataError("by= cannot be combined with another batch axis, or with jit, vmap or grad")
        check_labels(groups.codes, n)
    check_alignment(frame, {"X": None if frame is not None else design, "y": y, **options})
    if labels.members is not None and not several and len(labels.members) != problem.size:
        labels = labels._replace(members=None)
    labels = labels._replace(options=named) if named else labels
    return Inputs(problem, labels, groups, ("X",) if frame is not None else (), (design, y, *options.values()), frame)


def row_option(value: Any, option: str, frame: "Frame | None", resident: bool = False) -> Array:
    if isinstance(value, str) and frame is not None:
        return frame[value].numbers()
    columns = open_frame(value)
    if columns is None:
        return as_numbers(value, option, resident)
    matrix = columns.matrix(columns.names)
    return matrix[0] if len(matrix) == 1 else matrix


def check_alignment(frame: "Frame | None", arguments: dict[str, Any]) -> None:
    indexes = {} if frame is None else frame.indexes()
    for name, values in arguments.items():
        if values is None or type(values) is np.ndarray:
            continue
        indexes.update({name: values.index} if is_pandas(values) else {})
        if isinstance(values, Mapping) or (isinstance(values, (list, tuple)) and any(map(is_pandas, values[:1]))):
            parts = values.items() if isinstance(values, Mapping) else enumerate(values)
            indexes.update((f"{name}[{key!r}]", part.index) for key, part in parts if is_pandas(part))
    if len(indexes) > 1:
        from jaxstat.data.frames import check_indexes

        check_indexes(indexes)


_UNNAMED = Labels((), False)
_BOOLEAN = Labels((), False, levels=(False, True))


def given_response(y: Any, binary: bool) -> tuple[Array, Labels]:
    if y is None:
        raise DataError("the response y is missing")
    if isinstance(y, str):
        raise DataError(f"y={y!r} must be an array; to name a column, write it left of the '~' in a formula")
    if isinstance(y, jax.Array) or (isinstance(y, np.ndarray) and y.dtype.kind in "fiub"):
        return as_numbers(y, "y", True), _BOOLEAN if binary and y.dtype.kind == "b" and not is_traced(y) else _UNNAMED
    frame = open_frame(y)
    if frame is None and (
        is_traced(*jax.tree.leaves(y)) or np.ndim(np.asarray(y, object) if isinstance(y, (list, tuple)) else y) != 1
    ):
        return as_numbers(y, "y"), _UNNAMED
    from jaxstat.data.columns import read_column
    from jaxstat.data.responses import read_responses

    if frame is not None:
        return read_responses([frame[name] for name in frame.names], binary)
    name = getattr(y, "name", None)
    return read_responses([read_column(y, "y" if name in (None, "") else str(name))], binary)


def _given_design(
    X: Any, frame: "Frame | None", intercept: bool | None, named: tuple[tuple[str, str], ...], labels: Labels
) -> tuple[Array, Labels]:
    if intercept not in (None, True, False):
        raise DataError(f"intercept must be True or False; got {intercept!r}")
    if frame is None:
        matrix = design_array(X, "X", True)
        intercept = intercept is None or bool(intercept)
        name = getattr(X, "name", None)
        names = _array_names(matrix.shape[-1], intercept) if not name else ("Intercept",) * intercept + (str(name),)
        return matrix, Labels(names, intercept, *labels[2:])
    from jaxstat.data.coding import Coding

    columns = tuple(name for name in frame.names if all(name != column for _, column in named))
    intercept = (intercept is None or bool(intercept)) and "Intercept" not in columns
    coding = Coding.plain(columns, intercept, [name for name in columns if frame[name].is_time])
    return coding.design(frame), labels._replace(names=coding.names, intercept=intercept, coding=coding)


def design_array(X: Any, name: str, resident: bool = False) -> Array:
    matrix = as_numbers(X, name, resident)
    if not 1 <= matrix.ndim <= 3:
        raise DataError(f"{name} has shape {matrix.shape}, but must be (n,), (n, p) or (B, n, p)")
    return matrix[:, None] if matrix.ndim == 1 else matrix


@lru_cache(maxsize=64)
def _array_names(q: int, intercept: bool) -> tuple[str, ...]:
    return ("Intercept",) * intercept + tuple(f"x{j}" for j in range(q))


def group_column(by: Any, frame: "Frame | None", option: str = "by") -> "Column":
    from jaxstat.data.columns import read_column

    if is_traced(by):
        raise DataError(f"{option}= cannot be traced")
    return (
        frame[by]
        if isinstance(by, str) and frame is not None
        else read_column(np.asarray(by) if isinstance(by, jax.Array) else by, option)
    )


def integer_codes(labels: Any) -> tuple[list, np.ndarray] | None:
    """`group_codes` by counting, for an array of integers that lie close together; else None."""
    if not (
        type(labels) is np.ndarray and labels.dtype.kind in "iu" and np.can_cast(labels.dtype, np.intp) and labels.size
    ):
        return None
    least = int(labels.min())
    if int(labels.max()) - least > max(labels.size, 1 << 16):
        return None
    places = labels.astype(np.intp, copy=False) - least
    present = np.bincount(places.ravel()) > 0
    return (np.flatnonzero(present) + least).tolist(), places if present.all() else (present.cumsum() - 1)[places]


def cluster_codes(cluster: Any, frame: "Frame | None", option: str = "cluster") -> Array:
    """Codes from 0, as floats, with NaN where the label is missing."""
    if is_traced(cluster):
        labels = jax.lax.stop_gradient(cluster)
        return jnp.where(jnp.isnan(labels), jnp.nan, jnp.unique(labels, return_inverse=True, size=len(labels))[1])
    if (found := integer_codes(cluster)) is not None and cluster.ndim == 1:
        return found[1].astype(float)
    from jaxstat.data.frames import group_codes

    codes = group_codes(group_column(cluster, frame, option))[1]
    return np.where(codes < 0, np.nan, codes)


def _read_groups(by: Any, frame: "Frame | None") -> Groups:
    from jaxstat.data.frames import group_codes

    labels, codes = group_codes(group_column(by, frame))
    if len(codes) and not labels:
        raise DataError("by is missing in every row")
    return Groups(labels, codes)


def check_labels(codes: np.ndarray, n: int) -> None:
    if len(codes) != n:
        raise DataError(
            f"by has {len(codes)} labels for {n} rows; it takes one column name or one array, so join several into one"
        )

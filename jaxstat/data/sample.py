"""The arguments of `mle`: pytrees of parameters and of data."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import as_numbers, for_each_row, is_pandas
from jaxstat.data.inputs import check_alignment, cluster_codes, open_frame, row_option
from jaxstat.data.limits import MAX_COLUMNS
from jaxstat.data.matching import labels_of
from jaxstat.engine.general import FREE, POSITIVE, UNIT, UNREAD, Sample
from jaxstat.errors import DataError, check_choice

_CONSTRAINTS = {"positive": POSITIVE, "unit": UNIT}


def _is_column(node: Any) -> bool:
    """A list of numbers is an array, not a pytree of scalars."""
    return (
        isinstance(node, list) and all(value is None or isinstance(value, Number) for value in node[:1]) and bool(node)
    )


def named_leaves(tree: Any, is_leaf: Any = None) -> tuple[list[str], list[Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf)
    return (
        [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs],
        [leaf for _, leaf in pairs],
        structure,
    )


def read_parameters(
    init: Any, constraints: Any, dtype: np.dtype
) -> tuple[Array, tuple[str, ...], tuple[int, ...], Any, tuple]:
    """The flat start, its names and constraints, and the pytree's structure and shapes."""
    init = init.to_dict() if is_pandas(init) and init.ndim == 1 and labels_of(init) else init
    paths, leaves, structure = named_leaves(init, _is_column)
    leaves = [as_numbers(leaf, "init") for leaf in leaves]
    if not sum(leaf.size for leaf in leaves):
        raise DataError("init has no parameters")
    if (size := sum(leaf.size for leaf in leaves)) > MAX_COLUMNS:
        raise DataError(f"init has {size:,} parameters, and the limit is {MAX_COLUMNS:,}")
    if not isinstance(constraints or {}, Mapping):
        raise DataError("constraints must map parameter names to 'positive' or 'unit'")
    paths = [path if path and not path[0].isdigit() else f"param{path}" for path in paths]
    names = [
        path + (str(list(at)) if at else "")
        for path, leaf in zip(paths, leaves, strict=True)
        for at in np.ndindex(leaf.shape)
    ]
    kinds = [FREE] * len(names)
    for key, kind in zip(*named_leaves(dict(constraints or {}))[:2], strict=True):
        check_choice(f"constraints[{key!r}]", kind, _CONSTRAINTS)
        chosen = [i for i, name in enumerate(names) if name == key or name.startswith((f"{key}[", f"{key}."))]
        if not chosen:
            raise DataError(f"constraints names {key!r}, but init has {', '.join(map(repr, paths))}")
        for i in chosen:
            kinds[i] = _CONSTRAINTS[kind]
    start = namespace(*leaves).concatenate([leaf.reshape(-1).astype(dtype) for leaf in leaves])
    for name, kind, value in () if is_traced(start) else zip(names, kinds, start, strict=True):
        if not (np.isfinite(value) and (kind == FREE or 0 < value < (1 if kind == UNIT else np.inf))):
            raise DataError(f"init has {name} = {value:g}, which must be finite and strictly inside any constraint")
    return start, tuple(names), tuple(kinds), structure, tuple(leaf.shape for leaf in leaves)


def read_sample(data: Any, options: dict[str, Any], dtype: np.dtype) -> tuple[Sample, Any, Any, dict[str, DataError]]:
    """The data, still the caller's; the structure of one row; the frame, if they are one; and the columns left out."""
    names_columns = any(isinstance(value, str) for value in options.values())
    frame = open_frame(data) if names_columns or not isinstance(data, Mapping) else None
    data, left_out = _numeric_columns(data, frame)
    paths, leaves, structure = named_leaves(data, _is_column)
    check_alignment(
        frame,
        {
            **{f"data {path}".strip(): leaf for path, leaf in zip(paths, leaves, strict=True) if is_pandas(leaf)},
            **options,
        },
    )
    values = [
        as_numbers(
            leaf.to_numpy() if is_pandas(leaf) and leaf.ndim == 1 and isinstance(leaf.dtype, np.dtype) else leaf,
            f"data {path}".strip(),
            resident=True,
        )
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    lengths = {path: value.shape[:1] for path, value in zip(paths, values, strict=True)}
    if len(set(lengths.values())) != 1 or () in lengths.values() or (0,) in lengths.values():
        shapes = ", ".join(f"{path or 'data'} {value.shape}" for path, value in zip(paths, values, strict=True))
        raise DataError(
            f"every array in data must have the same rows, at least one, along its first axis; got {shapes}"
        )
    n, fields = len(values[0]), {}
    for name, given in options.items():
        if isinstance(given, str) and frame is None:
            raise DataError(f"{name}={given!r} names a column, but data has none; pass an array")
        field = cluster_codes(given, frame) if name == "cluster" else row_option(given, name, frame)
        field = for_each_row(field, name, n)
        if field.ndim > 1:
            raise DataError(f"{name} has shape {field.shape}; mle takes one value a row, and batches through jax.vmap")
        fields[name] = field.astype(dtype)
    return Sample(tuple(values), (), **fields), structure, frame, left_out


def _numeric_columns(data: Any, frame: Any) -> tuple[Any, dict[str, DataError]]:
    """Text cannot reach a likelihood. It does no harm beside the numbers, and may hold the clusters."""
    columns, left_out = {}, {}
    if isinstance(data, Mapping):
        for name, values in data.items():
            try:
                columns[name] = as_numbers(values, str(name)) if _may_be_text(values) else values
            except DataError as error:
                left_out[name] = error
        return {name: data[name] for name in columns} if left_out else data, left_out
    if frame is None:
        return data, left_out
    for name in frame.names:
        try:
            column = frame.peek(name)
            is_whole = column.values.dtype.kind in "iu" and not column.missing.any()
            columns[name] = column.values if is_whole else column.numbers()
        except DataError as error:
            left_out[name] = error
    return columns, left_out


def _may_be_text(values: Any) -> bool:
    if isinstance(values, list):
        return any(isinstance(value, str) for value in values)
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    return hasattr(values, "dtype") and kind in "OUST"


def working_type(values: Array, dtype: np.dtype) -> np.dtype:
    """Narrow integers would wrap in the likelihood's arithmetic, and unsigned ones in a subtraction."""
    if values.dtype.kind == "b":
        return values.dtype
    widest = jax.dtypes.canonicalize_dtype(np.int64)
    if values.dtype.kind not in "iu":
        return dtype
    may_overflow = not np.can_cast(values.dtype, widest) and not is_traced(values)
    fits = not may_overflow or (values.max() <= np.iinfo(widest).max and values.min() >= np.iinfo(widest).min)
    return widest if fits else dtype


def keep_read(values: tuple[Array, ...], masks: list[np.ndarray], dtype: np.dtype) -> tuple[Array, ...]:
    """Copies, with zeros for what the likelihood does not read, so that a gap there drops no row."""

    def kept(column: Array, is_read: np.ndarray) -> Array:
        if not is_read.any():
            return np.zeros(column.shape, UNREAD)
        column = column.astype(working_type(column, dtype))
        return column if is_read.all() else namespace(column).where(is_read, column, np.zeros((), column.dtype))

    return tuple(map(kept, values, masks))

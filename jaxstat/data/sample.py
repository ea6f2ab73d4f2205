"""The arguments of `mle`: pytrees of parameters and of data."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.arrays import as_numbers, for_each_row, is_pandas
from jaxstat.data.inputs import check_alignment, cluster_codes, open_frame, row_option
from jaxstat.engine.general import FREE, POSITIVE, UNIT, Sample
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
    paths, leaves, structure = named_leaves(init, _is_column)
    leaves = [as_numbers(leaf, "init") for leaf in leaves]
    if not sum(leaf.size for leaf in leaves):
        raise DataError("init has no parameters")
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


def read_sample(data: Any, options: dict[str, Any], dtype: np.dtype) -> tuple[Sample, Any, Any]:
    """The data, without anything captured yet; the structure of one row; and the frame, if they are one."""
    frame = (
        open_frame(data) if not isinstance(data, Mapping) or any(isinstance(v, str) for v in options.values()) else None
    )
    if frame is not None and not isinstance(data, Mapping):
        # Text cannot reach a likelihood, but may hold the clusters.
        columns = (frame[name] for name in frame.names)
        data = {
            c.name: c.values if c.values.dtype.kind in "iu" and not c.missing.any() else c.numbers()
            for c in columns
            if not c.is_categorical
        }
    elif frame is not None:
        data = {
            name: values
            for name, values in data.items()
            if name != options.get("cluster") or not frame[name].is_categorical
        }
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
    # `astype` copies, so the result keeps the data as they were.
    kept = (
        value.astype(dtype if value.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(value.dtype))
        for value in values
    )
    return Sample(tuple(kept), (), **fields), structure, frame

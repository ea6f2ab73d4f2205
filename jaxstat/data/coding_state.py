"""A `Coding` as plain data, and back. Nothing here evaluates a formula."""

import ast
import datetime as dt
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxstat.data.coding import Coding
from jaxstat.data.expressions import parse_python, source_of
from jaxstat.data.formula import Term, Variable, side_of
from jaxstat.data.materialize import Block, Part, factor_part
from jaxstat.data.operands import ColumnType


def coding_to_plain(coding: Coding) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state and the scope.

    The state is nested dicts with text keys and lists, of finite JSON values and numeric NumPy arrays. It holds no
    row of the data. The scope has what the formula took from its caller, by name: constants, containers, functions,
    modules, and values such as `"settings.knot"` that it read from a module. A level of a type that is not plain
    (an enum's member, say) is in it too.
    """
    # A module's function comes back with its module.
    scope = {name: v for name, v in coding.context.items() if not ("." in name and isinstance(v, FunctionType))}
    state = {
        "names": list(coding.names),
        "intercept": bool(coding.intercept),
        "columns": list(coding.columns),
        "in_days": list(coding.in_days),
        "times": list(coding.times),
    }
    if coding.blocks is None:
        return state, scope
    return state | {
        "terms": [_block_to_plain(block) for block in coding.blocks],
        "variables": {variable.name: variable.code for variable in coding.variables},
        "levels": {name: _to_plain(list(levels), scope) for name, levels in coding.levels.items()},
        "types": {
            name: {
                "kind": own.kind,
                "categories": _to_plain(list(own.categories), scope),
                "ordered": own.ordered,
                "zone": _zone_name(own.zone),
            }
            for name, own in coding.types.items()
        },
        "learnt": {code: _to_plain(learnt, scope) for code, learnt in coding.learnt.items()},
        "lagged": list(coding.lagged),
        "pooled": None if coding.pooled is None else list(coding.pooled),
        "grouped": coding.grouped,
    }, scope


def coding_from_plain(state: Mapping[str, Any], scope: Mapping[str, Any]) -> Coding:
    """From the two parts that `coding_to_plain` gives. The coding keeps the scope's values without copying them."""
    coding = _without_terms(state)
    if "terms" not in state:
        return coding
    return replace(
        coding,
        blocks=tuple(map(_block_from_plain, state["terms"])),
        variables=tuple(Variable(*pair) for pair in state["variables"].items()),
        levels={name: tuple(_from_plain(levels, scope)) for name, levels in state["levels"].items()},
        types={
            name: ColumnType(own["kind"], tuple(_from_plain(own["categories"], scope)), own["ordered"], own["zone"])
            for name, own in state["types"].items()
        },
        learnt={code: _from_plain(learnt, scope) for code, learnt in state["learnt"].items()},
        lagged=tuple(state["lagged"]),
        pooled=None if state["pooled"] is None else tuple(state["pooled"]),
        grouped=state["grouped"],
        context=dict(scope),
    )


def _without_terms(fields: Mapping[str, Any]) -> Coding:
    names, columns, in_days, times = (tuple(fields[key]) for key in ("names", "columns", "in_days", "times"))
    return Coding(names, fields["intercept"], columns, in_days, times)


def _block_to_plain(block: Block) -> dict[str, Any]:
    products = [
        [{"variable": p.variable, "positions": list(p.positions), "contrasts": p.contrasts} for p in parts]
        for parts in block.products
    ]
    name, variables, scale = block.term
    return {"name": name, "variables": list(variables), "scale": scale, "products": products}


def _block_from_plain(term: Mapping[str, Any]) -> Block:
    products = tuple(
        tuple(Part(p["variable"], tuple(p["positions"]), p["contrasts"]) for p in parts) for parts in term["products"]
    )
    return Block(Term(term["name"], tuple(term["variables"]), term["scale"]), products)


def _to_plain(value: Any, scope: dict[str, Any]) -> Any:
    """A level or a learnt value. What JSON lacks is a dict with one key, which names its type."""
    if isinstance(value, (np.number, np.bool_, np.str_)) and not isinstance(value, np.timedelta64):
        value = value.item()
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    match value:
        case np.ndarray() if value.dtype.kind in "biuf":
            return value
        case list():
            return [_to_plain(item, scope) for item in value]
        case tuple():
            return {"tuple": _to_plain(list(value), scope)}
        case dict():
            return {"dict": [_to_plain(list(pair), scope) for pair in value.items()]}
        case pd.Interval():
            return {"interval": _to_plain([value.left, value.right, value.closed], scope)}
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
        case dt.datetime():
            return {"timestamp": [value.isoformat(), _zone_name(value.tzinfo)]}
        case dt.timedelta():
            return {"duration": pd.Timedelta(value).isoformat()}
        case dt.date() | dt.time() | float() | Decimal():
            return {type(value).__name__.lower(): str(value)}
        case bytes():
            return {"bytes": value.hex()}
    name = next((name for name, own in scope.items() if own is value), f"{type(value).__name__} {len(scope)}")
    scope[name] = value
    return {"scope": name}


_READERS: dict[str, Any] = {
    "tuple": tuple,
    "dict": dict,
    "interval": lambda parts: pd.Interval(*parts),
    "period": lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    "timestamp": lambda parts: pd.Timestamp(parts[0]).tz_convert(parts[1]) if parts[1] else pd.Timestamp(parts[0]),
    "duration": pd.Timedelta,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "float": float,
    "decimal": Decimal,
    "bytes": bytes.fromhex,
}


def _from_plain(value: Any, scope: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_from_plain(item, scope) for item in value]
    if not isinstance(value, Mapping):
        return value
    ((kind, content),) = value.items()
    return scope[content] if kind == "scope" else _READERS[kind](_from_plain(content, scope))


def _zone_name(zone: Any) -> str | None:
    """As pandas reads it."""
    if zone is None or isinstance(zone, str):
        return zone
    if (offset := zone.utcoffset(None)) is not None:
        return str(dt.timezone(offset))
    return f"dateutil/{zone._filename}" if hasattr(zone, "_filename") else str(zone)


def coding_from_pickled(fields: Mapping[str, Any]) -> Coding:
    """From the `__dict__` of a `Coding` that version 0.3.1 pickled.

    `fields` has `names`, `intercept`, `columns`, `in_days`, `times`, the caller's values as `context`, and as `spec`
    formulaic's unpickled `ModelSpec`, or None.
    """
    spec, coding = fields["spec"], _without_terms(fields)
    if spec is None:
        return coding
    side = side_of(spec.formula)
    context = dict(fields["context"])
    factors = {v.name: found for v in side.variables if (found := _pickled_factor(v, spec, context)) is not None}
    learnt = {source_of(_as_written(code)): state for code, state in spec.transform_state.items()}

    def part_of(scoped: Any, columns: list[str]) -> Part:
        name = scoped.factor.expr
        if name in factors:
            return factor_part(name, *factors[name], scoped.reduced)[0]
        # Only the names of the term's columns tell how many this variable has.
        pieces = (f":{column}".partition(f":{name}[")[2].partition("]")[0] for column in columns)
        return Part(name, tuple(range(scoped.reduced, scoped.reduced + len(set(pieces) - {""} or {name}))))

    blocks = []
    for term, entry in zip(side.terms, (entry for entry in spec.structure if entry.term.degree), strict=True):
        products, start = [], 0
        for scoped in entry.scoped_terms:
            products.append(tuple(part_of(factor, entry.columns[start:]) for factor in scoped.factors))
            start += math.prod(len(part.positions) for part in products[-1])
        scale = entry.scoped_terms[0].scale if entry.scoped_terms else 1
        blocks.append(Block(term._replace(scale=scale), tuple(products)))
    trees = {name: _with_old_meaning(parse_python(code)) for name, code in side.variables if code}
    return replace(
        coding,
        blocks=tuple(blocks),
        variables=tuple(Variable(name, code and source_of(trees[name])) for name, code in side.variables),
        levels={name: levels for name, (levels, _) in factors.items()},
        learnt=learnt,
        lagged=tuple(name for name, tree in trees.items() if _calls(tree, "lag")),
        pooled=None,
        context=context,
    )


def _pickled_factor(variable: Variable, spec: Any, context: Mapping[str, Any]) -> tuple[tuple, Any] | None:
    """Its levels and contrasts, if it is a factor."""
    kind, state = spec.encoder_state.get(variable.name, (None, {}))
    if "categories" in state:
        return tuple(pd.Index(state["categories"], object, tupleize_cols=False).tolist()), state["contrasts"].contrasts
    if kind is None or kind.value != "categorical":
        return None
    # `hashed` kept no state.
    call = _calls(parse_python(variable.name), "hashed")[0]
    count = next((keyword.value for keyword in call.keywords if keyword.arg == "levels"), None) or call.args[1]
    return tuple(
        range(context[count.id] if isinstance(count, ast.Name) else ast.literal_eval(count))
    ), TreatmentContrasts()


def _calls(tree: ast.expr, name: str) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name]


def _as_written(code: str) -> ast.expr:
    """That version spelt names in hexadecimal, and wrapped operands in `_as_number`."""

    class Restore(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            match node:
                case ast.Call(ast.Name("_as_number"), [inner, *_]):
                    return self.visit(inner)
                case ast.Call(ast.Name() as function, args, keywords):
                    return ast.Call(function, list(map(self.visit, args)), list(map(self.visit, keywords)))
                case ast.Name(name) if re.fullmatch("_([0-9a-f]{2})+", name):
                    return ast.Name(bytes.fromhex(name[1:]).decode(), ast.Load())
            return self.generic_visit(node)

    return _with_old_meaning(Restore().visit(parse_python(code)))


def _with_old_meaning(tree: ast.expr) -> ast.expr:
    """Its coefficients belong to `exp10(x)` as that version computed it: the tenth power of `x`."""
    for call in _calls(tree, "exp10"):
        call.func = ast.Attribute(ast.Name("np", ast.Load()), "power", ast.Load())
        call.args.append(ast.Constant(10))
    return tree

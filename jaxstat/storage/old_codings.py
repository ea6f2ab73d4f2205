"""The formula's part of `migration`, kept apart because it imports formulaic."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxstat.data.coding import Coding
from jaxstat.data.expressions import parse_python, source_of
from jaxstat.data.formula import Variable, side_of
from jaxstat.data.materialize import Block, Part, factor_part


def coding_from_pickled(fields: Mapping[str, Any]) -> Coding:
    """From the `__dict__` of a `Coding` that version 0.3.1 pickled.

    `fields` has `names`, `intercept`, `columns`, `in_days`, `times`, the caller's values as `context`, and as `spec`
    formulaic's unpickled `ModelSpec`, or None.
    """
    names, columns, in_days, times = (tuple(fields[key]) for key in ("names", "columns", "in_days", "times"))
    spec, coding = fields["spec"], Coding(names, fields["intercept"], columns, in_days, times)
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

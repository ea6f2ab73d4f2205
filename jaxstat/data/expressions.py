"""The Python expressions in a formula: what they read, and a form of them that is safe to evaluate."""

import ast
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxstat.errors import DataError

AS_NUMBER = "_as_number"

_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Pow)


class Expression(NamedTuple):
    code: str
    """With an alias for each name that it reads."""
    aliases: dict[str, str]
    values: tuple[str, ...]
    functions: tuple[str, ...]
    factor_of: str | None
    """The name `x`, if this is `C(x, ...)`."""
    may_pool: bool
    """Whether it calls anything that might make a row's value depend on the other rows."""


def as_number(values: Any, keep_integers: bool, multiplied: bool) -> Any:
    """Integers would overflow in arithmetic, and booleans would add up to at most 1."""
    kind = getattr(getattr(values, "dtype", None), "kind", "")
    if multiplied and kind == "O":
        raise TypeError("text and categories cannot be multiplied")
    if kind == "b" or (kind in ("i", "u") and not keep_integers):
        return values.astype(np.int64 if keep_integers else np.float64) if np.ndim(values) else values
    return values


def _alias(name: str) -> str:
    # Formulaic's own aliases collide for names that differ only in punctuation.
    return "_" + name.encode().hex()


@lru_cache(maxsize=1024)
def read_expression(expr: str) -> Expression:
    quoted = {_alias(match[2]): match[2] for match in _QUOTED.finditer(expr) if match[2] is not None}
    tree = ast.parse(_QUOTED.sub(lambda match: match[1] or _alias(match[2]), expr).strip(), mode="eval")
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.BitXor) for node in nodes):
        raise DataError(f"in '{expr}', '^' would be Python's exclusive or; write ** for a power")
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    top = tree.body
    is_factor = isinstance(top, ast.Call) and ast.unparse(top.func) == "C" and bool(top.args)
    aliases: dict[str, str] = {}

    def name_of(node: ast.AST) -> str | None:
        match node:
            case ast.Name(name, ast.Load()) if name not in bound:
                return quoted.get(name, name)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return name
        return None

    def number(node: ast.expr, multiplied: bool = False) -> ast.expr:
        # A factor's levels keep their integer names.
        return (
            node
            if isinstance(node, ast.Constant)
            else ast.Call(ast.Name(AS_NUMBER), [node, ast.Constant(is_factor), ast.Constant(multiplied)], [])
        )

    class Rewrite(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if (name := name_of(node)) is not None:
                return ast.Name(aliases.setdefault(name, _alias(name)))
            if isinstance(node, ast.Call):
                function, takes_numbers = node.func, ast.unparse(node.func) not in ("C", "I")
                node.func = ast.Constant(None) if isinstance(function, ast.Name) else function
                self.generic_visit(node)
                node.func = function if isinstance(function, ast.Name) else node.func
                node.args[:1] = [
                    number(first) if takes_numbers and isinstance(first, ast.Name) else first for first in node.args[:1]
                ]
                return node
            self.generic_visit(node)
            if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
                node.left, node.right = (
                    number(side, isinstance(node.op, ast.Mult)) for side in (node.left, node.right)
                )
            return node

    factor_of = name_of(top.args[0]) if isinstance(top, ast.Call) and is_factor else None
    functions = tuple(call.func.id for call in calls if isinstance(call.func, ast.Name) and call.func.id not in bound)
    may_pool = not all(_is_rowwise(ast.unparse(call.func)) for call in calls)
    code = ast.unparse(Rewrite().visit(tree))
    return Expression(code, aliases, tuple(aliases), functions, factor_of, may_pool)


def _is_rowwise(function: str) -> bool:
    module, _, name = function.rpartition(".")
    return (
        function in TRANSFORMS
        or module == "contr"
        or (module == "np" and isinstance(getattr(np, name, None), np.ufunc))
    )

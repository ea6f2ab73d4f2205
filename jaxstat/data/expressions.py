"""The Python expressions in a formula: their syntax, and the names that they read."""

import ast
import re
from copy import deepcopy
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from jaxstat.data.spelling import one_encoding
from jaxstat.errors import DataError

_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")


class Expression(NamedTuple):
    tree: ast.expr
    """Each name in it is spelt as in the data, without backticks or `Q`."""
    values: tuple[str, ...]
    functions: tuple[str, ...]
    """The names that it calls."""
    attributes: tuple[tuple[str, str], ...]
    """Each `name.attribute` in it."""


@lru_cache(maxsize=1024)
def read_expression(code: str) -> Expression:
    tree = parse_python(code)
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.BitXor) for node in nodes):
        raise DataError(f"in '{code}', '^' would be Python's exclusive or; write ** for a power")
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    free = [node for node in nodes if isinstance(node, ast.Name) and node.id not in bound]
    free.sort(key=lambda node: (node.lineno, node.col_offset))
    return Expression(
        tree,
        tuple(dict.fromkeys(node.id for node in free if node not in called)),
        tuple(dict.fromkeys(node.id for node in free if node in called)),
        tuple(
            (node.value.id, node.attr)
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value in free
        ),
    )


def parse_python(code: str) -> ast.expr:
    quoted: dict[str, str] = {}

    def placeholder(match: re.Match) -> str:
        if match[2] is None:
            return match[1]
        identifier = "_" + match[2].encode().hex()
        quoted[identifier] = match[2]
        return identifier

    class Spell(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            match node:
                case ast.Name(identifier) if identifier in quoted:
                    return ast.copy_location(ast.Name(quoted[identifier], ast.Load()), node)
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    return ast.copy_location(ast.Name(name, ast.Load()), node)
                case ast.Constant(str(text)):
                    return ast.copy_location(ast.Constant(one_encoding(text)), node)
            return self.generic_visit(node)

    return Spell().visit(ast.parse(_QUOTED.sub(placeholder, code).strip(), mode="eval").body)


@lru_cache(maxsize=4096)
def source_of(node: ast.expr) -> str:
    """Its code in one spelling, with backticks around awkward names."""
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
    return ast.unparse(node if all(name.id.isidentifier() for name in names) else _Backticks().visit(deepcopy(node)))


class _Backticks(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(written(node.id), node.ctx)


def written(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


@lru_cache(maxsize=4096)
def names_in(node: ast.expr) -> frozenset[str]:
    """The names that it reads as values."""
    called = {part.func for part in ast.walk(node) if isinstance(part, ast.Call)}
    return frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part not in called)


@lru_cache(maxsize=1024)
def compiled(node: ast.expr) -> CodeType:
    """A function that it calls by name is looked up as `name()`, since a column may have the same name."""
    tree = deepcopy(node)
    bound = {part.arg for part in ast.walk(tree) if isinstance(part, ast.arg)}
    bound |= {part.id for part in ast.walk(tree) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    for part in ast.walk(tree):
        if isinstance(part, ast.Call) and isinstance(part.func, ast.Name) and part.func.id not in bound:
            part.func.id += "()"
    return compile(ast.Expression(tree), "<formula>", "eval")

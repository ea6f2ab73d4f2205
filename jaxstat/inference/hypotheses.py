"""Linear combinations and hypotheses written with coefficient names, such as "a = -2*b, c = 0"."""

import ast
import difflib
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jaxstat.errors import DataError

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def parse_rows(text: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each comma-separated part as `L @ coef + constant`, with its text. An equation gives left minus right."""
    # Names are matched literally, longest first, and never evaluated.
    choices = "|".join(
        re.escape(name) + r"(?!\w)" * name[-1:].isalnum() for name in sorted(names, key=len, reverse=True)
    )
    token = re.compile(rf"\s*(?:`?(?P<name>{choices})`?|(?P<number>{_NUMBER})|(?P<sign>==|[-+*/(),=]))\s*")
    parts: list[tuple[int, list[str]]] = [(0, [""])]
    at = 0
    while at < len(text):
        match = token.match(text, at)
        if match is None:
            raise _unknown(text[at:].strip(), names)
        at, sides = match.end(), parts[-1][1]
        if match["sign"] == ",":
            parts.append((at, [""]))
        elif match["sign"] in ("=", "=="):
            sides.append("")
        elif match["name"] is not None:
            sides[-1] += f" _{names.index(match['name'])}"
        else:
            sides[-1] += f" {match['sign'] or float(match['number'])}"

    rows: list[np.ndarray] = []
    titles = []
    for (start, sides), (stop, _) in pairwise([*parts, (len(text) + 1, [])]):
        title = text[start:stop].strip(" ,")
        try:
            forms = [_linear_form(ast.parse(side.strip(), mode="eval").body, len(names)) for side in sides]
        except (SyntaxError, ValueError) as error:
            raise DataError(f"{title!r} is not a linear expression in the coefficients") from error
        found = [left - right for left, right in pairwise(forms)] or forms
        rows += found
        titles += [title] * len(found)
    table = np.array(rows)
    return table[:, :-1], table[:, -1], titles


def _linear_form(node: ast.expr, p: int) -> np.ndarray:
    """The multiples of each coefficient, then the constant."""
    match node:
        case ast.Name(name):
            return np.eye(1, p + 1, int(name[1:]))[0]
        case ast.Constant(float(value)):
            return value * np.eye(1, p + 1, p)[0]
        case ast.UnaryOp(sign, operand):
            return _linear_form(operand, p) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, sign, right):
            a, b = _linear_form(left, p), _linear_form(right, p)
            if isinstance(sign, (ast.Add, ast.Sub)):
                return a + b if isinstance(sign, ast.Add) else a - b
            if isinstance(sign, ast.Mult) and not (a[:p].any() and b[:p].any()):
                return a * b[p] if a[:p].any() else a[p] * b
            if isinstance(sign, ast.Div) and not b[:p].any() and b[p]:
                return a / b[p]
    raise ValueError


def _unknown(rest: str, names: Sequence[str]) -> DataError:
    if rest[:1] in ("<", ">"):
        return DataError("write the hypothesis with '=', and pass alternative='greater' or 'less' for one side")
    word = re.split(r"\s|[-+*/=,]", rest)[0]
    near = [name for name in names if word and word.lower() in name.lower()][:4] or difflib.get_close_matches(
        word, names, 4
    )
    shown = ", ".join(map(repr, near or names[:8]))
    return DataError(
        f"there is no coefficient {word!r}; {'did you mean' if near else 'the first are'} {shown}{'?' * bool(near)}"
    )

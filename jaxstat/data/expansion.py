"""Formulaic's parser, with chains of methods, and with products that stop as soon as they have too many terms."""

from collections.abc import Iterable, MutableMapping
from typing import Any

from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Operator, OrderedSet, Term, Token

from jaxstat.data.limits import MAX_COLUMNS
from jaxstat.errors import DataError


def _interact(left: Iterable[Term], right: Iterable[Term]) -> OrderedSet:
    terms: dict[Term, None] = {}
    for first in left:
        terms.update(dict.fromkeys(first * second for second in right))
        if len(terms) > MAX_COLUMNS:
            raise DataError(f"the formula expands to more than {MAX_COLUMNS:,} terms, the limit on a design's columns")
    return OrderedSet(terms)


def _cross(left: OrderedSet, right: OrderedSet) -> OrderedSet:
    return OrderedSet([*left, *right, *_interact(left, right)])


def _power(base: OrderedSet, exponent: OrderedSet) -> OrderedSet:
    """One factor at a time: formulaic would list every ordering of each term's factors."""
    digits = "+".join(map(str, exponent))
    if not digits.isdecimal() or int(digits) < 1:
        raise DataError(f"a formula's terms can be raised only to a positive whole number, not {digits}")
    terms = base
    for _ in range(min(int(digits), len(base)) - 1):
        terms = _interact(terms, base)
    return terms


_BOUNDED: dict[str, Any] = {":": _interact, "*": _cross, "**": _power, "^": _power}


class _BoundedResolver(DefaultOperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        return [
            Operator(
                own.symbol,
                arity=own.arity,
                precedence=own.precedence,
                associativity=own.associativity,
                to_terms=_BOUNDED[own.symbol],
            )
            if own.symbol in _BOUNDED
            else own
            for own in super().operators
        ]


class _Parser(DefaultFormulaParser):
    def get_tokens_from_formula(self, formula: str, *, context: MutableMapping[str, Any]) -> Iterable[Token]:
        return super().get_tokens_from_formula(_with_chains_in_braces(formula), context=context)


def _with_chains_in_braces(formula: str) -> str:
    """Formulaic would end the expression `x.rolling(3).mean()` at its first closing parenthesis."""
    chains: dict[int, str] = {}
    start, code = 0, ""
    for token in tokenize(formula) if ")." in formula or "]." in formula else ():
        at = token.source_start or 0
        if code and at == start + len(code) and token.token.startswith("."):
            chains[start] = code = code + token.token
        else:
            is_bare_call = token.kind is Token.Kind.PYTHON and formula.startswith(token.token, at)
            start, code = at, token.token if is_bare_call else ""
    for start, code in reversed(chains.items()):
        formula = f"{formula[:start]}{{{code}}}{formula[start + len(code) :]}"
    return formula


PARSER = _Parser(operator_resolver=_BoundedResolver())

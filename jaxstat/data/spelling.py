"""When two labels are the same label."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from jaxstat.errors import FitWarning

_MOST_SHOWN = 5


def one_encoding(text: str) -> str:
    """Unicode can write a letter and its accent as one character or as two, which look alike."""
    return unicodedata.normalize("NFC", text)


def are_clean(labels: list) -> bool:
    """Whether all are text that is written as its own key. Most are, and this tells it without a step for each."""
    if set(map(type, labels)) != {str}:
        return False
    return unicodedata.is_normalized("NFC", "\n".join(labels)) and labels == list(map(str.strip, labels))


def label_key(label: Any) -> Any:
    """What is the same for every way to write one label."""
    if isinstance(label, str):
        return one_encoding(label.strip())
    if isinstance(label, tuple):
        return tuple(map(label_key, label))
    if isinstance(label, np.datetime64):
        return label.astype("M8[us]").item()
    if type(label) is date:
        return datetime.combine(label, time())
    return float(label) if isinstance(label, Decimal) else label


def label_order(labels: Sequence[Any]) -> list[int]:
    """The positions that sort them; by their text if they have no order, as enums and mixed types have none."""
    try:
        return sorted(range(len(labels)), key=lambda i: label_key(labels[i]))
    except TypeError:
        return sorted(range(len(labels)), key=lambda i: label_key(str(labels[i])))


def sorted_labels(labels: Iterable[Any]) -> tuple:
    """Each once, with Python's numbers and text for NumPy's."""
    plain = [label.item() if isinstance(label, (np.number, np.bool_, np.character)) else label for label in labels]
    distinct = list({label_key(label): label for label in plain}.values())
    return tuple(distinct[i] for i in label_order(distinct))


class Positions(dict):
    """Each label's position, which any way of writing the label finds."""

    def __init__(self, labels: Iterable[Any]) -> None:
        super().__init__((label, position) for position, label in enumerate(labels))

    @cached_property
    def _by_key(self) -> dict[Any, int]:
        return {label_key(label): position for label, position in self.items()}

    def __missing__(self, label: Any) -> int:
        return self._by_key[label_key(label)]

    def __contains__(self, label: Any) -> bool:
        return super().__contains__(label) or label_key(label) in self._by_key

    def get(self, label: Any, default: Any = None) -> Any:
        return super().get(label, self._by_key.get(label_key(label), default))


def warn_of_letter_case(levels: Mapping[str, Iterable[Any]], stacklevel: int) -> None:
    """'North' and 'north' are more often a slip than two regions, but 'Aa' and 'aa' are two genotypes."""
    findings = []
    for name, labels in levels.items():
        words = [label for label in labels if isinstance(label, str)]
        # Identifiers are many, and mostly of one case.
        joined = "".join(words)
        if joined in (joined.lower(), joined.upper()):
            continue
        folded = list(map(str.casefold, words))
        if len(set(folded)) == len(words):
            continue
        spellings = defaultdict(list)
        for key, word in zip(folded, words, strict=True):
            spellings[key].append(repr(word))
        alike = [" and ".join(found) for found in spellings.values() if len(found) > 1]
        more = [f"{len(alike) - _MOST_SHOWN:,} more"] if len(alike) > _MOST_SHOWN else []
        findings.append(f"'{name}' has {', '.join(alike[:_MOST_SHOWN] + more)}")
    if findings:
        message = f"levels that differ only in letter case are kept apart: {'; '.join(findings)}"
        warnings.warn(message, FitWarning, stacklevel + 1)

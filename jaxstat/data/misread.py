"""Text that is really numbers or dates, as a CSV reader leaves a column in which one value would not parse."""

import re
from collections.abc import Sequence

import numpy as np

from jaxstat.data.limits import MAX_COLUMNS
from jaxstat.errors import DataError

_NUMBER = re.compile(
    r"~?\s*\(?[-+\u2212]?\s*([A-Z]{0,2}[$£¥\u20a0-\u20bf])?\s*[-+\u2212]?(\d[\d.,'\u2019\s]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£¥]?\)?-?"
)
_BOUND = re.compile(rf"([<>]=?|[≤≥])\s*{_NUMBER.pattern}")
_RANGE = re.compile(r"\D{0,3}\d[\d.,]*\s*[%kKmM]?\s*((-|\u2013|\u2014|to)\s*\D{0,3}\d.*|\+|or more|and over)")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d.*)?")
_DIGITS = re.compile(r"\d+")
_MOST_TRIED = 1000
_FEW_LEVELS = 20


def refuse_misread(name: str, levels: Sequence[str], counts: np.ndarray) -> None:
    """As a factor, such a column would give a wrong model without a sign. `counts` has each level's rows."""
    step = len(levels) // _MOST_TRIED + 1
    tried, counts = np.array(levels[::step], object), counts[::step]

    def matching(pattern: re.Pattern) -> np.ndarray:
        return np.array([pattern.fullmatch(level) is not None for level in tried], bool)

    def refuse_if_most(kind: str, matches: np.ndarray) -> None:
        if matches.any() and (2 * matches.sum() >= len(tried) or 2 * counts[matches].sum() >= counts.sum()):
            raise _error(name, kind, [*tried[matches][:2], *tried[~matches][:2]], kind)

    refuse_if_most("dates", matching(_DATE))
    numbers = matching(_NUMBER)
    if numbers.any():
        bounds = matching(_BOUND)
        if not _are_bands(tried[numbers], tried[bounds], tried[matching(_RANGE) & ~numbers]):
            # Among measurements, '<5' is one below the limit of detection.
            refuse_if_most("numbers", numbers | bounds)
    # Measurements with units, times of day and dates in words have digits, and hardly repeat.
    hardly_repeat = max(_FEW_LEVELS, counts.sum() / 2) < len(tried) and len(levels) <= MAX_COLUMNS
    if hardly_repeat and all(_DIGITS.search(level) for level in tried[:_FEW_LEVELS]):
        raise _error(name, "a different value in most rows,", list(tried[:3]), "numbers or dates")


def _are_bands(numbers: np.ndarray, bounds: np.ndarray, ranges: np.ndarray) -> bool:
    """Whether the plain numbers are bands of one value, as in '<18', '18', '19-24' or in '0', '1', '2', '3+'."""
    if len(numbers) <= len(ranges):
        return True
    if len(numbers) > _FEW_LEVELS or not all(number.isdecimal() for number in numbers):
        return False
    counted = sorted(map(int, numbers))
    least, most = counted[0], counted[-1]
    above = [*ranges, *(bound for bound in bounds if bound[0] in ">≥")]
    is_continued = any(int(_DIGITS.findall(band)[0]) in (most, most + 1) for band in above)
    return is_continued and counted == list(range(least, most + 1))


def _error(name: str, kind: str, examples: list[str], target: str) -> DataError:
    written = name if name.isidentifier() else f"`{name}`"
    return DataError(
        f"column '{name}' holds {kind} as text ({', '.join(map(repr, examples))}). "
        f"Convert it to {target} (check the decimal and thousands marks and the missing-value codes when reading), "
        f"or write C({written}) if it is a factor"
    )

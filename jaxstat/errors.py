"""How a fit fails: a status code for each member, and what single fits raise."""

from collections.abc import Collection
from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """The outcome of one fit."""

    OK = 0
    RANK_DEFICIENT = 1
    SEPARATED = 2
    BOUNDARY = 3
    NOT_CONVERGED = 4
    INVALID = 5


class DataError(ValueError):
    """The input cannot be fitted. The message names the argument or column and the cause."""


class ConvergenceError(RuntimeError):
    """A single fit did not reach a maximum."""


class FitWarning(UserWarning):
    """A result lacks some of its estimates, or some members of a batch did not fit cleanly."""


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool) and bool(value >= least)


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise DataError(f"{argument}={value!r} is not known; choose from {', '.join(map(repr, choices))}")

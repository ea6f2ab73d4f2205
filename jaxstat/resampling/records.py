"""What a bootstrap result holds besides its estimate, draws and status."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxstat.data.kept import hashing_once
from jaxstat.resampling.draws import Sampler
from jaxstat.resampling.units import Units


class Counts(NamedTuple):
    """How the replicates' row frequencies are drawn, which is enough to draw any of them again."""

    kind: str
    """Either "pairs" or "bayesian"."""
    entropy: tuple[int, ...]
    units: Units
    used: np.ndarray
    """A mask of the rows that `units` describes."""
    rescaled: bool
    """Whether the counts vary enough to make up for small strata or few clusters."""

    @property
    def sampler(self) -> Sampler:
        """From replicates' numbers to the frequencies of the rows in use."""
        return self.units.sampler(self.kind, self.entropy, self.rescaled)


class Corrections(NamedTuple):
    """What BCa and studentized limits need of further fits. None where those limits are not to be had."""

    acceleration: np.ndarray | None
    pivots: np.ndarray | None
    """Each replicate's distance from the estimate, in its own standard errors."""
    errors: np.ndarray | None
    """The fit's own standard errors."""

    def settled(self) -> "Corrections":
        return self


class PendingCorrections:
    """The inputs of `Corrections`, with each of its fields as a property that does its fits on first use."""

    @property
    def acceleration(self) -> np.ndarray | None:
        raise NotImplementedError

    @property
    def pivots(self) -> np.ndarray | None:
        return None

    @property
    def errors(self) -> np.ndarray | None:
        return None

    @hashing_once
    def settled(self) -> Corrections:
        """The values, which need neither the data nor the user's statistic. They are what is stored."""
        return Corrections(self.acceleration, self.pivots, self.errors)


class Doubt(IntEnum):
    """Why an entry's draws say nothing of its variance."""

    NONE = 0
    LONE_UNIT = 1
    EXACT_FIT = 2
    NO_SPREAD = 3
    CONSTANT = 4
    """A statistic that is the same to the last digit, as a count of rows is."""
    LONE_ROW = 5


@dataclass(frozen=True, eq=False)
class Draws:
    kind: str
    seed: Any
    names: tuple[str, ...]
    counts: Counts | None
    """None where the rows stay as they are."""


@dataclass(frozen=True, eq=False)
class Resampling(Draws):
    corrections: Corrections | PendingCorrections
    method: str = "percentile"
    """Of the default limits."""
    df: float = np.inf
    """Of widened limits."""
    least_se: np.ndarray | None = None
    """The sandwich errors under which widened limits do not go."""
    doubts: np.ndarray | None = None
    """Each entry's `Doubt` code; None if all are `NONE`."""
    single: bool = False
    """Whether the replicates were fitted in single precision."""

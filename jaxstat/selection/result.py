"""What both searches return: the chosen terms and their fit."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxstat.results.base import Result
from jaxstat.results.fit import Fit
from jaxstat.results.tables import Summary

CAVEAT = "The p-values and limits take no account of the search, so they overstate the evidence"


class Selection(Result):
    """Its static part has `space`, `chosen` and `criterion`."""

    _static: Any
    _arrays: Fit

    @property
    def fit(self) -> Fit:
        """The chosen model, on the rows that are complete in every candidate."""
        return self._arrays

    @property
    def selected(self) -> list[str]:
        """The chosen terms in the formula's order, `keep` included."""
        return self._named(self._static.chosen)

    @property
    def criterion(self) -> str:
        """As it was given to the search."""
        return self._static.criterion

    def _named(self, chosen: np.ndarray) -> list[str]:
        return [name for name in self._static.space.terms.named(chosen) if name != "Intercept"]

    def _account(self) -> tuple[str, list[str]]:
        """The method, and lines about the search."""
        raise NotImplementedError

    def _describe(self) -> Summary:
        summary, (method, lines) = self.fit.summary(), self._account()
        title = f"{method}: {len(self.selected)} of {len(self._static.chosen)} terms\n{summary.title}"
        return replace(summary, title=title, notes=[*summary.notes, "", *lines, CAVEAT])


def listing(names: list[str], most: int = 10) -> str:
    return ", ".join(f"'{name}'" for name in names[:most]) + (f" and {len(names) - most:,} more") * (len(names) > most)

"""What a search works on: the candidate terms, the rows that all candidates share, and the fit of the winner."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, fetch, is_traced
from jaxstat.data.faults import raise_first_fault
from jaxstat.engine.problem import Problem, Rows, Settings, clean_rows, design_row_sizes
from jaxstat.errors import DataError
from jaxstat.models.fitting import fit_model
from jaxstat.models.regression import Request
from jaxstat.results.fit import Fit
from jaxstat.results.generalized import GLMFit
from jaxstat.results.linear import LinearFit

if TYPE_CHECKING:
    from jaxstat.data.terms import Terms


class Fits(NamedTuple):
    """Candidate models. Coefficients are of standardized columns."""

    loss: Array
    """The deviance, or minus twice the log-likelihood where there is none. NaN if the fit failed."""
    rank: Array
    pearson: Array
    status: Array
    coef: Array = None
    variance: Array = None
    cov: Array = None
    trust: Array = None
    """Dropping a column raises the loss by at least this share of `coef**2 / variance`."""
    ceiling: Array = None
    """Dropping any columns raises it by at least that share of the sum of their `coef**2 / ceiling`."""


@dataclass(frozen=True, eq=False)
class Space:
    settings: Settings
    problem: Problem
    """The rows in use, with the columns of all the terms."""
    terms: "Terms"
    keep: np.ndarray

    @classmethod
    def of(cls, request: Request, keep: Any) -> "Space":
        from jaxstat.data.terms import read_terms

        settings, inputs = request.settings, request.inputs
        inputs = inputs._replace(problem=fetch(inputs.problem))
        problem = inputs.problem._replace(parameters=request.members.get("parameters"))
        if is_traced(*problem) or problem.size is not None:
            raise DataError("a search takes one data set with one response, outside jit, vmap and grad")
        raise_first_fault(problem, inputs.labels, settings.family)
        terms, X = read_terms(inputs.labels, inputs.problem, inputs.frame)
        with np.errstate(all="ignore"):
            used = clean_rows(problem.astype(np.dtype(float)), settings.family, design_row_sizes(X))[0].weight > 0
        problem = problem._replace(X=X).for_engine().rows(np.flatnonzero(used)).astype(np.dtype(float))
        # Scores are small differences of large sums, which single precision would lose.
        settings = settings.widened()._replace(single=False)
        return cls(settings._replace(expected=False), problem, terms, terms.read_keep(keep))

    @cached_property
    def rows(self) -> Rows:
        """Each with a member axis of length 1, and with weights that leave out the frequencies."""
        problem = self.problem._replace(freq=None)
        rows = clean_rows(problem, self.settings.family, np.zeros(len(problem.y)))[0]
        return Rows(*(None if field is None else field[None] for field in rows))

    @property
    def freq(self) -> np.ndarray:
        return np.ones((1, len(self.problem.y))) if self.problem.freq is None else self.problem.freq[None]


def fit_terms(request: Request, chosen: np.ndarray, linear: bool) -> Fit:
    from jaxstat.data.terms import with_terms

    inputs, kind = (
        with_terms(request.inputs._replace(problem=fetch(request.inputs.problem)), chosen),
        LinearFit if linear else GLMFit,
    )
    return fit_model(kind, request.settings, inputs, request.sandwich, **request.members)

"""`stepwise`."""

import warnings
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.engine.blocks import host_arithmetic, with_progress
from jaxstat.errors import DataError, FitWarning, Status, check_choice
from jaxstat.models.regression import callers_scope
from jaxstat.results.tables import number
from jaxstat.selection.arguments import read_search
from jaxstat.selection.criteria import prepare
from jaxstat.selection.result import Selection, listing
from jaxstat.selection.space import Space, fit_terms
from jaxstat.selection.steps import Rule, Step, Walk

if TYPE_CHECKING:
    import pandas as pd


def stepwise(
    design: Any,
    source: Any = None,
    /,
    *,
    family: Any = None,
    criterion: str = "aic",
    direction: str = "both",
    start: str | None = None,
    keep: Any = None,
    alpha_in: float | None = None,
    alpha_out: float | None = None,
    **options: Any,
) -> "Stepwise":
    """Add and drop whole terms, one at a time: `stepwise(formula, frame)` or `stepwise(X, y)`.

    Args:
        family: As for `glm`. Left out, the models are fitted by least squares.
        criterion: "aic", "bic", or "test": F where a dispersion is estimated, else the likelihood ratio.
        direction: "both", "forward" or "backward".
        start: "empty", the default but for a backward search, or "full".
        keep: Terms that every model has.
        alpha_in: By tests, a term enters if its p-value is under this; 0.05 by default.
        alpha_out: By tests, a term leaves if its p-value is over this; 0.10 by default.
        options: Those of `glm`, but for `ridge`, `firth` and `by`.
    """
    rule = _read_rule(criterion, direction, start, alpha_in, alpha_out)
    request = read_search(design, source, family, criterion, options, callers_scope(design))
    with host_arithmetic():
        space = Space.of(request, keep)
        count = len(space.keep)
        walk = Walk(prepare(space, count**2 / 2, count)(space.freq), rule)
        first = walk.score[0], walk.status[0]
        if space.settings.family.has_dispersion and walk.start.rank[0] >= walk.candidates.nobs[0]:
            raise DataError("the first model leaves no residual degrees of freedom; start with fewer terms")
        steps = tuple(with_progress(walk, None, "searching", "step"))
    _warn_of_omissions(space, steps, walk.sets[0])
    fit = fit_terms(request, walk.sets[0], family is None)
    record = Record(space, rule, walk.sets[0], first, steps, walk.score[0])
    return Stepwise(record, fit)


def _read_rule(criterion: str, direction: str, start: str | None, alpha_in: Any, alpha_out: Any) -> Rule:
    check_choice("criterion", criterion, ("aic", "bic", "test"))
    check_choice("direction", direction, ("both", "forward", "backward"))
    start = ("full" if direction == "backward" else "empty") if start is None else start
    check_choice("start", start, ("empty", "full"))
    if (direction, start) in (("forward", "full"), ("backward", "empty")):
        raise DataError(f"a {direction} search has nowhere to go from start={start!r}")
    for name, alpha in (("alpha_in", alpha_in), ("alpha_out", alpha_out)):
        if alpha is not None and criterion != "test":
            raise DataError(f"{name}= is for criterion='test'")
        if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) <= 1):
            raise DataError(f"{name} must lie between 0 and 1; got {alpha!r}")
    rule = Rule(criterion, direction, start == "full", alpha_in or 0.05, alpha_out or 0.10)
    if rule.alpha_in > rule.alpha_out and (direction == "both" or (alpha_in and alpha_out)):
        raise DataError(
            f"alpha_in ({rule.alpha_in:g}) is above alpha_out ({rule.alpha_out:g}), so the search can cycle"
        )
    return rule


def _warn_of_omissions(space: Space, steps: tuple[Step, ...], chosen: np.ndarray) -> None:
    failed, aliased = np.zeros((2, len(chosen)), bool)
    for step in steps:
        lost = step.status >= Status.NOT_CONVERGED
        failed[step.term[lost]] = True
        aliased[step.term] = ~lost & (step.df == 0)
    causes = (
        (failed, "a fit did not converge, so a move was left out for"),
        (aliased & ~chosen, "aliased with other terms, and left out:"),
    )
    messages = [f"{cause} {listing(space.terms.named(mask))}" for mask, cause in causes if mask.any()]
    if messages:
        warnings.warn("; ".join(messages), FitWarning, stacklevel=3)


@dataclass(frozen=True, eq=False)
class Record:
    space: Space
    rule: Rule
    chosen: np.ndarray
    first: tuple[float, int]
    """The first model's score and status."""
    steps: tuple[Step, ...]
    last_score: float

    @property
    def criterion(self) -> str:
        return self.rule.criterion


class Stepwise(Selection):
    """The result of `stepwise`. `bootstrap` repeats the search on resamples."""

    _static: Record

    @property
    def path(self) -> "pd.DataFrame":
        """A row for the first model, and one for each candidate of each step. The last step may choose none."""
        import pandas as pd

        record = self._static
        first = Step(
            *(np.array([value]) for value in (0, -1, False, 0, record.first[0], np.nan, record.first[1], True))
        )
        steps = (first, *record.steps)
        _, term, adds, df, score, stat, status, chosen = map(np.concatenate, zip(*steps, strict=True))
        if self.criterion == "test":
            scores = {"stat": stat, "pvalue": np.exp(np.where(term < 0, np.nan, score))}
        else:
            # Scores lack the likelihood's constant, which the chosen model's fit supplies.
            constant = float(getattr(self.fit, self.criterion)) - record.last_score
            scores = {self.criterion: np.where(np.isinf(score), np.nan, score + constant)}
        return pd.DataFrame(
            {
                "step": np.repeat(np.arange(len(steps)), [len(step.term) for step in steps]),
                "action": np.where(term < 0, "start", np.where(adds, "add", "drop")),
                "term": np.array([*record.space.terms.names, ""], object)[term],
                "df": df.astype(int),
                **scores,
                "status": status.astype(np.int32),
                "chosen": chosen,
            }
        )

    def table(self) -> "pd.DataFrame":
        """The moves that were made, by step."""
        path = self.path
        return path[path.chosen].drop(columns="chosen").set_index("step")

    def _account(self) -> tuple[str, list[str]]:
        rule, moves = self._static.rule, self.table()
        by_test = rule.criterion == "test"
        title, column, digits = ("p =", "pvalue", 3) if by_test else (rule.criterion.upper(), rule.criterion, 6)
        lines = [
            f"Step {step}: {action} {term} ({title} {number(score, digits)})"
            for step, action, term, score in moves[["action", "term", column]][1:].itertuples()
        ]
        method = f"tests at {rule.alpha_in:g} in and {rule.alpha_out:g} out" if by_test else title
        return f"Stepwise selection ({rule.direction}) by {method}", lines

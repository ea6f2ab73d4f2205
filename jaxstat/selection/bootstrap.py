"""A stepwise search, repeated on each resample."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.blocks import host_arithmetic, run_blocks, spans
from jaxstat.engine.memory import block_elements
from jaxstat.errors import DataError, FitWarning, Status
from jaxstat.resampling.bootstrap import resample
from jaxstat.resampling.doubts import REASONS
from jaxstat.resampling.records import Doubt, Draws
from jaxstat.resampling.request import Request
from jaxstat.resampling.result import Replicates
from jaxstat.results.base import derived
from jaxstat.results.tables import Summary, status_counts
from jaxstat.selection.criteria import prepare
from jaxstat.selection.steps import Walk
from jaxstat.selection.stepwise import Stepwise

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Searches(Draws):
    """Stored results name this class."""


@resample.register(Stepwise)
def _repeat(search: Stepwise, request: Request) -> "SelectionBootstrap":
    request.only_reweighting("a search")
    if request.statistic is not None:
        raise DataError("statistic= does not apply to a search; pass its .fit to resample the chosen model")
    fit, reps = search.fit._on_host, request.reps
    with host_arithmetic():
        used = fit._rows_in_use
    counts = request.counts(request.units(fit, used)[0], used)
    assert counts is not None
    draw, about = counts.sampler, Searches(request.kind, request.seed, search._static.space.terms.names, counts)
    request.check_size(len(about.names), 1)
    space, rule, count = search._static.space, search._static.rule, len(about.names)
    (n, p), lost = space.problem.X.shape, np.zeros(count, bool)
    # Always several weightings, so that every block has the same compiled shape.
    length = max(min(16 * block_elements() // ((n + p) * (p + 2)), 256), 8 if n * p < 1 << 20 else 2)

    def repeat(at: slice) -> tuple[Array, Array]:
        walk = Walk(candidates(draw(np.arange(at.start, max(at.stop, at.start + 2)))), rule)
        for step in walk:
            lost[step.term[step.status >= Status.NOT_CONVERGED]] = True
        return walk.sets[: at.stop - at.start], walk.status[: at.stop - at.start].astype(np.int32)

    with host_arithmetic():
        candidates = prepare(space, reps * count**2 / 2, length * count)
        draws, status = map(np.concatenate, zip(*run_blocks(repeat, spans(reps, length), "bootstrap"), strict=True))
    problems = [f"not every chosen model fitted cleanly: {status_counts(status)}"] * bool(
        status.max() > search.fit.status
    )
    if lost.any():
        problems.append(f"some fits did not converge, so moves were left out for {', '.join(space.terms.named(lost))}")
    if counts.units.has_lone_unit:
        problems.append(REASONS[Doubt.LONE_UNIT])
    if problems:
        warnings.warn(". ".join(problems), FitWarning, stacklevel=5)
    draws.flags.writeable = status.flags.writeable = False
    return SelectionBootstrap(about, (search._static.chosen.copy(), draws, status))


class SelectionBootstrap(Replicates):
    """The terms that a search chose on each resample. `draws` is `(reps, terms)`, true where a term was chosen."""

    @derived
    def inclusion(self) -> Array:
        """The share of the replicates that chose each term, in the order of `names`."""
        return self.draws[self.status < Status.NOT_CONVERGED].mean(0)

    def selected(self, i: int) -> list[str]:
        """The terms that replicate `i` chose."""
        return [name for name, chosen in zip(self.names, self.draws[i], strict=True) if chosen]

    def table(self) -> "pd.DataFrame":
        """By term: its inclusion frequency, and whether the search chose it on the original data."""
        import pandas as pd

        return pd.DataFrame({"inclusion": self.inclusion, "selected": self.estimate}, pd.Index(self.names, name="term"))

    def models(self) -> "pd.Series":
        """The share of the replicates that chose each set of terms, commonest first."""
        import pandas as pd

        fitted = np.flatnonzero(self.status < Status.NOT_CONVERGED).tolist()
        return pd.Series([tuple(self.selected(i)) for i in fitted], name="terms").value_counts(normalize=True)

    def _describe(self) -> Summary:
        cells = zip(self.names, self.inclusion, self.estimate, strict=True)
        rows = [(name, f"{share:.3f}", "yes" if chosen else "no") for name, share, chosen in cells]
        same = (self.draws == self.estimate).all(1).mean()
        notes = [f"Replicates: {status_counts(self.status)}", f"{same:.1%} of them chose the same terms as the data"]
        title = f"Stepwise selection under the bootstrap ({self.kind}, {len(self):,} replicates)"
        return Summary(title, ["", "inclusion", "selected"], rows, notes)

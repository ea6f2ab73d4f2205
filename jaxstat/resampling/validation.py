"""`cross_validate`."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array
from jaxstat.data.kept import hashing_once
from jaxstat.engine.blocks import host_arithmetic, run_blocks
from jaxstat.engine.memory import refuse_oversized
from jaxstat.errors import DataError, FitWarning, Status, is_whole
from jaxstat.models.seeds import settle_seed
from jaxstat.resampling.folds import Folds
from jaxstat.resampling.held_out import held_out_loss
from jaxstat.resampling.schemes import row_labels
from jaxstat.results.base import TRACED, Result, derived
from jaxstat.results.model import ModelFit
from jaxstat.results.tables import MAX_PRINTED_MEMBERS, Summary, labelled_members, number, status_counts
from jaxstat.snapshots import snapshot

if TYPE_CHECKING:
    import pandas as pd


@hashing_once
def cross_validate(fit: ModelFit, folds: Any = 10, *, seed: Any = None) -> "CrossValidation":
    """Refit a model without each fold of its rows in turn, and measure its loss on them.

    Args:
        fit: An `lm`, `glm` or `mle` fit, or a batch of them. If it has clusters, they are held out whole.
        folds: A number of random folds, "loo" to leave out one at a time, or each row's label or a column's name.
        seed: For random folds, an integer or a JAX key. Left out, a fresh one is drawn and kept as `.seed`.
    """
    if not isinstance(fit, ModelFit):
        raise DataError(f"fit must be the result of lm, glm or mle; got {type(fit).__name__}")
    if fit._place == TRACED or fit._solution.status.ndim > 1:
        raise DataError("fit must be one fit or one batch, outside jit, vmap and grad")
    is_random = np.isscalar(folds) and not isinstance(folds, str)
    if is_random and not is_whole(folds, 2):
        raise DataError(f"folds must be a whole number, 2 or more, or 'loo' or labels; got {folds!r}")
    if seed is not None and not is_random:
        raise DataError("seed= is for a number of random folds; these folds involve no chance")
    seed, entropy = settle_seed(snapshot(seed)) if is_random else (None, ())
    form, fit = fit._form, fit._on_host
    batch, groups = fit._solution.status.ndim > 0, getattr(fit._static, "groups", None)
    n = fit._data.y.shape[-1] if hasattr(fit._data, "y") else fit._data.values[0].shape[batch]
    members = len(fit) if batch and groups is None else 1
    refuse_oversized(32 * members * n, f"the losses of {members:,} fits in {n:,} rows")
    labels = None if is_random or (isinstance(folds, str) and folds == "loo") else row_labels(fit, folds, "folds", n)

    def validate(i: int) -> tuple[Array, ...]:
        own = labels if labels is None or groups is None else labels[groups.rows(i)]
        return _validate(fit[i] if batch else fit, folds if is_random else own, entropy, batch)

    with host_arithmetic():
        parts = run_blocks(validate, range(len(fit) if batch else 1), "cross-validating", parallel=False)
    loss, se, row_loss, fold, fold_status = zip(*parts, strict=True)
    if groups is None:
        by_row = [np.array(field if batch else field[0]) for field in (row_loss, fold)]
    else:
        by_row = [np.full(n, np.nan), np.full(n, -1)]
        for whole, pieces in zip(by_row, (row_loss, fold), strict=True):
            whole[groups.order[groups.bounds[0] :]] = np.concatenate(pieces)
    status = np.array([codes.max() for codes in fold_status], np.int32)
    _warn(np.concatenate(fold_status), (status > fit.status).any(), np.array(loss))
    totals = (np.array(field) if batch else field[0] for field in (loss, se, status))
    about = Validation(
        "leave-one-out" if labels is None and not is_random else f"{len(fold_status[0]):,} folds",
        seed,
        fit._member_labels,
    )
    result = CrossValidation(about, (*totals, *by_row))
    return form.deliver(result)


def _validate(fit: ModelFit, plan: Any, entropy: tuple[int, ...], in_batch: bool) -> tuple[Array, ...]:
    """`plan` is a count, labels, or None to leave one out."""
    used = fit._rows_in_use
    row_loss, fold = np.full(len(used), np.nan), np.full(len(used), -1)
    if fit.status >= Status.NOT_CONVERGED:
        return np.nan, np.nan, row_loss, fold, np.array([fit.status], np.int32)
    freq = np.ones(used.sum()) if fit._data.freq is None else fit._data.freq[used].astype(np.float64)
    try:
        folds = _folds(plan, used, freq, None if fit._data.cluster is None else fit._data.cluster[used], entropy)
    except DataError:
        if not in_batch:
            raise
        return np.nan, np.nan, row_loss, fold, np.array([Status.INVALID], np.int32)
    loss, status = held_out_loss(fit, used, folds, freq)
    mean, sizes = folds.repeats @ loss / freq.sum(), np.bincount(folds.fold, folds.repeats)
    fold_means = np.bincount(folds.fold, folds.repeats * loss) / sizes
    count = freq.sum() if plan is None and fit._data.cluster is None else folds.size
    se = np.sqrt(sizes @ (fold_means - mean) ** 2 / freq.sum() / (count - 1))
    row_loss[used] = np.bincount(folds.row, folds.repeats * loss) / freq
    if len(folds.row) == len(freq):
        fold[np.flatnonzero(used)[folds.row]] = folds.fold
    return mean, se, row_loss, fold, status


def _folds(plan: Any, used: np.ndarray, freq: np.ndarray, cluster: Array, entropy: tuple[int, ...]) -> Folds:
    if plan is None:
        folds = Folds.singly(freq) if cluster is None else Folds.labelled(cluster, freq)
    elif np.ndim(plan) == 0:
        folds = Folds.random(int(plan), freq, cluster, np.random.default_rng(entropy))
    else:
        for row in np.flatnonzero(used & np.isnan(plan))[:1]:
            raise DataError(f"folds is missing in row {row}, which the fit used")
        if cluster is not None and len(np.unique(cluster + 1j * plan[used])) > len(np.unique(cluster)):
            raise DataError("the folds split one of the fit's clusters, so held-out rows would not be independent")
        folds = Folds.labelled(plan[used], freq)
    if folds.size < 2 and folds.amount.sum() == freq.sum():
        raise DataError("there is only one fold, which leaves no rows to fit")
    return folds


def _warn(status: np.ndarray, worse: bool, loss: np.ndarray) -> None:
    problems = [f"not every fold fitted cleanly: {status_counts(status)}"] * bool(worse)
    if np.isnan(loss).any():
        problems.append("the other folds do not determine some rows' predictions, so the loss is NaN; see .row_loss")
    if np.isinf(loss).any():
        problems.append("the other folds rule out some rows' responses, so the loss is infinite; see .row_loss")
    if problems:
        warnings.warn(". ".join(problems), FitWarning, stacklevel=4)


@dataclass(frozen=True, eq=False)
class Validation:
    plan: str
    seed: Any
    members: tuple | None


class CrossValidation(Result):
    """Held-out loss. With a batch of fits, each number has a leading member axis."""

    _static: Validation
    _arrays: tuple[Array, ...]

    @derived
    def loss(self) -> Array:
        """The mean over rows of the deviance, or of minus twice the log-likelihood for a user's own."""
        return self._arrays[0]

    @derived
    def se(self) -> Array:
        """The usual rough error of `loss`, from the spread of the folds' means."""
        return self._arrays[1]

    @derived
    def status(self) -> Array:
        """The worst of the folds' codes."""
        return self._arrays[2]

    @derived
    def row_loss(self) -> Array:
        """For each row of the fit's input; NaN in one that is no observation."""
        return self._arrays[3]

    @derived
    def folds(self) -> Array:
        """Each row's fold, from 0. It is -1 in a row that is no observation, and where repeats were dealt out."""
        return self._arrays[4]

    @property
    def seed(self) -> Any:
        """It gives the same random folds again."""
        return self._static.seed

    def table(self) -> "pd.DataFrame":
        """By `member`: `loss`, `se` and `status`."""
        import pandas as pd

        fields = {name: np.ravel(getattr(self, name)) for name in ("loss", "se", "status")}
        return pd.DataFrame(fields, labelled_members(self._static.members, np.size(self.loss)))

    def _describe(self) -> Summary:
        shown = self.table()[: 4 * MAX_PRINTED_MEMBERS]
        rows = [
            (str(i) * np.ndim(self.loss), number(loss, 6), number(se), Status(status).name)
            for i, loss, se, status in shown.itertuples()
        ]
        notes = ["The loss is the mean over held-out rows"]
        notes += [f"The first {len(rows)} members are shown; table() has them all"] * (np.size(self.loss) > len(rows))
        return Summary(f"Cross-validation ({self._static.plan})", ["", "loss", "se", "status"], rows, notes)

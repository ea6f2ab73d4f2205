"""What every regression result has."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.matching import as_rows, labels_of, numbers_by_label
from jaxstat.data.new_rows import NewRows, read_new_rows, read_new_weights
from jaxstat.data.spelling import Positions
from jaxstat.errors import DataError, Status, check_choice
from jaxstat.families import CustomFamily
from jaxstat.results.base import computed, derived
from jaxstat.results.diagnostics import FitRows
from jaxstat.results.effects import average_effects
from jaxstat.results.inference import Estimates
from jaxstat.results.intervals import row_limits
from jaxstat.results.predictions import predict_new
from jaxstat.results.tables import MAX_PRINTED_MEMBERS


class Fit(FitRows):
    """One fit or a batch of them. In a batch every number has a leading member axis."""

    def group(self, label: Any) -> Self:
        """The member for one group of a `by=` fit, or for one named response."""
        positions = self._member_positions
        if label not in positions:
            raise KeyError(f"the fit has no member labelled {label!r}; the first are {list(positions)[:5]}")
        return self[positions[label]]

    @cached_property
    def _member_positions(self) -> Positions:
        return Positions(self._member_labels or ())

    @computed
    def predict(self, new: Any = None, scale: str = "response", offset: Any = None, *, by: Any = None) -> Array:
        """The mean at new rows, or with `scale="link"` the linear predictor. Without `new`, at the fit's own rows."""
        check_choice("scale", scale, ("response", "link"))
        rows = self._new_rows(self._as_rows(new), offset, by)
        return self._fitted(scale == "link") if new is None else predict_new(self, rows, scale == "link")

    @computed
    def interval(
        self,
        new: Any = None,
        kind: str = "mean",
        level: float = 0.95,
        method: str = "wald",
        *,
        offset: Any = None,
        by: Any = None,
        weights: Any = None,
    ) -> Array:
        """`(k, 2)` limits at new rows, or at the fit's own, for the `"mean"` or for a new `"observation"`.

        `method` is `"wald"` for each row alone; `"bonferroni"` and `"scheffe"` hold for all together. `weights` are
        the new observations' precisions.
        """
        rows, precision = self._interval_rows(new, kind, offset, by, weights)
        eta = self._fitted(True) if new is None else predict_new(self, rows, True)
        return row_limits(self, rows, eta, precision, level, method)

    @computed
    def marginal_effects(self) -> Estimates:
        """The mean's average slope in each numeric variable, and its average change from a factor's reference level.

        The average is over the units that the rows stand for, by `freq` and a binomial's trials. A term that moves
        only by jumps, such as `I(x > 3)`, or that reads other rows, such as `lag(x)`, has an effect of its own.
        """
        family = self._static.settings.family
        if isinstance(family, CustomFamily):
            family.require("mean", "marginal_effects")
        names, (value, jacobian) = average_effects(self)
        lost = (self._solution.status == Status.SEPARATED)[..., None] | ~namespace(value).isfinite(value)
        return self._derive("Average marginal effects", names, self._combine(jacobian).at(value, lost))

    def _interval_rows(self, new: Any, kind: str, offset: Any, by: Any, weights: Any) -> tuple[NewRows, Array]:
        """The rows; and for observations, their precision."""
        check_choice("kind", kind, ("mean", "observation"))
        settings = self._static.settings
        if kind == "observation" and (not settings.family.is_least_squares or settings.quantile):
            raise DataError("kind='observation' needs normal errors, so it is for least squares")
        if kind == "mean" and weights is not None:
            raise DataError("weights= describes new observations, so it is for kind='observation'")
        new = self._as_rows(new)
        rows, precision = self._new_rows(new, offset, by), None
        if kind == "observation":
            own = (self._data if new is None else self._held_data).weights
            precision = read_new_weights(new, weights, own, self._static.labels, rows.X.shape[-2])
        return rows, precision

    def _as_rows(self, new: Any) -> Any:
        """A labelled Series is one row, and labelled columns are put in the fit's order."""
        if new is None or type(new) is np.ndarray:
            return new
        labels = self._static.labels
        if labels.coding is not None:
            return as_rows(new, labels.coding.columns, True)
        names = labels.names[labels.intercept :]
        # A Series that was fitted as the one predictor gave it a name.
        if len(names) == 1 and names != ("x0",) and np.ndim(new) != 1 and labels_of(new) is not None:
            return numbers_by_label(new, names, "new", more=True).reshape(-1, 1)
        return as_rows(new, names, False)

    def _new_rows(self, new: Any, offset: Any, by: Any) -> NewRows:
        model, data = self._static, self._data if new is None else self._held_data
        if new is None:
            if offset is not None or by is not None:
                raise DataError("offset= and by= describe new rows, and none were given")
            return NewRows(data.X, data.offset, self._codes)
        self._codes_rowwise  # noqa: B018
        groups = None if model.groups is None else self._member_positions
        return read_new_rows(new, offset, by, model.labels, data.offset is not None, groups)

    @derived
    def _codes_rowwise(self) -> bool:
        """True, or an error if the formula would mean something else on new rows."""
        coding, origin = self._static.labels.coding, self._static.origin
        # A coding that knows which of its terms pool the rows checks for itself.
        if coding is not None and coding.pooled is None and origin is not None:
            from jaxstat.data.coding import check_rowwise

            check_rowwise(coding, origin.frame)
        return True

    def _title(self) -> str:
        labels = self._static.labels
        return f"{self._kind()}: {labels.formula or labels.response}"

    def _kind(self) -> str:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        labels, single, notes = self._static.labels, self.coef.ndim == 1, super()._notes()
        if self._codes is not None and (self._codes < 0).any():
            notes.append(f"{(self._codes < 0).sum():,} rows dropped for a missing group")
        events = [
            f"The event is {name} = {event!r}" for name, event in labels.events if not single or name == labels.response
        ]
        in_days = labels.coding.in_days if labels.coding else ()
        return (
            notes
            + events[:MAX_PRINTED_MEMBERS]
            + [f"{name} is in days (dates count from 1970-01-01)" for name in in_days]
        )

    def _explain_status(self) -> str:
        gaps, family, parts = self._solution.gaps, self._static.settings.family, []
        if self.status >= Status.NOT_CONVERGED:
            return super()._explain_status()
        if gaps is not None and self.status == Status.SEPARATED:
            advice = "; firth=True gives finite estimates" if family.allows_firth and self._fixed.ridge is None else ""
            parts.append(
                f"the data are separated, so there is no finite estimate for {self._named(gaps.limits != 0)}{advice}"
            )
        if self.status == Status.BOUNDARY and self._solution.root.any():
            parts.append("the counts are not overdispersed, so 'theta' is infinite and the fit is the Poisson's")
        elif self.status == Status.BOUNDARY:
            parts.append(
                f"the maximum puts a mean on the edge of its range, "
                f"so {self._named(self.estimated)} have no standard errors"
            )
        if gaps is not None and gaps.aliased.any():
            parts.append(f"aliased with earlier columns, and not estimated: {self._named(gaps.aliased > 0)}")
        return "; ".join(parts)

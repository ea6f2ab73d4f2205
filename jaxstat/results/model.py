"""What every fitted model has, whether it is a regression or a user's likelihood."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.inputs import check_alignment
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, Status
from jaxstat.inference.estimate import Estimate, check_level
from jaxstat.inference.sandwich import Meat
from jaxstat.results.base import HOST, TRACED, WithData, derived
from jaxstat.results.inference import Inference
from jaxstat.results.tables import count, number, status_counts


class ModelFit(Inference, WithData):
    """One fit or a batch of them. Its arrays are a solution and then its data."""

    @property
    def _solution(self) -> Any:
        return self._arrays[0]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._solution.status.ndim == 0:
            raise TypeError("a single fit has no members")
        return len(self._solution.status)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """A member by position; with a slice, positions or a mask, a smaller batch."""
        if isinstance(index, str):
            raise TypeError("members are indexed by position; for one by its label, use fit.group(label)")
        size = len(self)
        index = range(size)[index] if isinstance(index, (int, np.integer)) else np.arange(size)[index]
        return self._form.deliver((self if self._place == TRACED else self._on_host)._take(index))

    def _take(self, index: Any) -> Self:
        raise NotImplementedError

    @derived
    def status(self) -> Any:
        """A `Status`, or an array of its codes."""
        status = self._solution.status
        return Status(int(status)) if self._place == HOST and status.ndim == 0 else status.astype(np.int32)

    @derived
    def n_iter(self) -> Array:
        """The solver's steps."""
        return self._solution.n_iter.astype(np.int32)

    @derived
    def nobs(self) -> Array:
        """The rows of positive weight, each counted `freq` times."""
        return _whole(self._solution.nobs)

    @derived
    def n_missing(self) -> Array:
        """The rows dropped for a missing value."""
        return self._solution.n_missing.astype(int)

    @derived
    def rank(self) -> Array:
        """The number of coefficients, less those that are aliased or lie along a flat direction."""
        raise NotImplementedError

    @derived
    def df_resid(self) -> Array:
        """`nobs` less `rank`."""
        return _whole(withhold(self._solution.nobs - self.rank, self._failed))

    @derived
    def loglik(self) -> Array:
        raise NotImplementedError

    @property
    def _other_parameters(self) -> int:
        return 0

    @derived
    def aic(self) -> Array:
        """As R's `AIC`, which counts a dispersion or other extra as a parameter."""
        return 2 * (self.rank + self._other_parameters) - 2 * self.loglik

    @derived
    def bic(self) -> Array:
        """As `aic`, with the logarithm of `nobs` for each parameter."""
        nobs = self._solution.nobs
        xp = namespace(nobs)
        return xp.log(xp.where(nobs > 0, nobs, 1)) * (self.rank + self._other_parameters) - 2 * self.loglik

    @derived
    def _failed(self) -> Array:
        """The members with no estimates; None if it is known that there are none."""
        failed = self._solution.status >= Status.NOT_CONVERGED.value
        return None if self._place == HOST and not np.count_nonzero(failed) else failed

    @derived
    def _meat(self) -> Meat:
        raise NotImplementedError

    @derived
    def _by_likelihood(self) -> Estimate:
        """With the errors that the model gives, whatever the sandwich."""
        raise NotImplementedError

    @derived
    def _estimate(self) -> Estimate:
        return self._sandwiched(self._by_likelihood)

    @derived
    def coef(self) -> Array:
        """The estimates, in the order of `names`. NaN if aliased, and infinite under separation."""
        # A sandwich takes a pass over the rows, which the estimates alone do not need.
        return (self._by_likelihood if self._static.sandwich else self._marginal).coef()

    def _sandwiched(self, estimate: Estimate) -> Estimate:
        if self._static.sandwich is None:
            return estimate
        matrix, undefined, noise, clusters, blind = self._meat
        xp = namespace(undefined)
        no_error = xp.broadcast_to(undefined[..., None], estimate.value.shape)
        no_error = no_error if estimate.no_error is None else estimate.no_error | no_error
        df = estimate.df if clusters is None else xp.where(undefined, 1, clusters - 1).astype(matrix.dtype)
        return estimate._replace(meat=matrix, noise=noise, blind=blind, no_error=no_error, df=df)

    @derived
    def n_clusters(self) -> Array:
        """The clusters that have rows in use; None without `cluster=`. Tests have one fewer degrees of freedom."""
        clusters = self._meat.clusters if self._static.sandwich else None
        return None if clusters is None else _whole(clusters)

    def _sandwich_note(self) -> str:
        kind = self._static.sandwich
        if self.n_clusters is None:
            return f"Sandwich errors ({kind})"
        clusters, df = _range_of(self.n_clusters), _range_of(np.maximum(self.n_clusters - 1, 0))
        return f"Sandwich errors ({kind}, clustered): {clusters} clusters, and tests on {df} degrees of freedom"

    def _check_profile(self, level: float) -> None:
        check_level(level)
        if self._static.sandwich is not None:
            raise DataError("method='profile' trusts the likelihood, and a sandwich covariance says not to; use 'wald'")

    @property
    def _rows_in_use(self) -> np.ndarray:
        """Of one fit: the rows that are observations."""
        raise NotImplementedError

    def _check_index(self, **arguments: Any) -> None:
        """Pandas arguments with a value for each row must have the index of the fit's frame."""
        origin = self._static.origin
        check_alignment(origin.frame if origin and origin.rows is None else None, arguments)

    def _statistics(self) -> list[str]:
        return []

    def _explain_status(self) -> str:
        """What is wrong with a single fit."""
        if self.status == Status.INVALID:
            return "the data have no usable rows, or a value that the model does not allow"
        return f"no maximum was reached in {self.n_iter} steps"

    def _named(self, mask: np.ndarray) -> str:
        names = [f"'{name}'" for name, chosen in zip(self.names, mask, strict=True) if chosen]
        return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")

    def _notes(self) -> list[str]:
        rows = int(self.n_missing.sum())
        dropped = f"; {rows:,} {'row' if rows == 1 else 'rows'} dropped for missing values" if rows else ""
        errors = [] if self._static.sandwich is None else [self._sandwich_note()]
        if self._solution.status.ndim:
            each = f"{_range_of(self.nobs)} observations each{dropped}"
            return [f"{self.status.size:,} members: {status_counts(self.status)}", each, *errors]
        notes = [
            f"{count(self.nobs)} observations, {count(self.df_resid)} residual degrees of freedom{dropped}",
            *errors,
        ]
        notes += self._statistics()
        if not np.isnan(self.loglik):
            notes.append(
                f"Log-likelihood {number(self.loglik, 6)}; AIC {number(self.aic, 6)}; BIC {number(self.bic, 6)}"
            )
        return notes if self.status == Status.OK else [*notes, f"Status {self.status.name}: {self._explain_status()}"]

    @property
    def _held_data(self) -> Any:
        return self._arrays[1]

    @property
    def _data(self) -> Any:
        return self._at_hand(self._arrays[1])


def _range_of(counts: np.ndarray) -> str:
    least, most = (count(extreme(counts) if counts.size else 0) for extreme in (np.min, np.max))
    return least if least == most else f"{least} to {most}"


def _whole(values: Array) -> Array:
    """As integers, where that is known to lose nothing."""
    return values.astype(int) if not isinstance(values, jax.Array) and (values % 1 == 0).all() else values

"""Tables of numeric variables, and their moments, as the multivariate methods take them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, every, is_traced, namespace
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.inputs import design_array, open_frame
from jaxstat.data.matching import as_rows, labels_of, numbers_by_label, row_labels_of, square_by_label
from jaxstat.engine.linalg import is_definite
from jaxstat.errors import DataError

if TYPE_CHECKING:
    from jaxstat.data.coding import Coding


class Variables(NamedTuple):
    """What the columns are called, and how new rows are matched to them."""

    count: int  # type: ignore[assignment]
    given: tuple[str, ...] | None = None
    coding: "Coding | None" = None
    """For columns that a formula made."""

    @property
    def names(self) -> list[str]:
        return list(self.given or (f"x{j}" for j in range(self.count)))

    def read(self, new: Any, name: str = "new") -> Array:
        """`(..., k, p)`. A frame, or a Series for one row, is read by name if the original had names."""
        has_formula = self.coding is not None and not self.coding.is_plain
        if isinstance(new, (list, tuple)):
            new = numbers_by_label(new, self.names, name, more=True)
        new = as_rows(new, self.names if self.coding is None else self.coding.columns, self.given is not None)
        frame = open_frame(new)
        if frame is not None and self.coding is not None:
            return self.coding.design(frame)
        if frame is not None:
            values = frame.matrix(self.given or frame.names).T
        elif has_formula:
            raise DataError("the fit came from a formula, so new rows must be a frame or a dict of columns")
        else:
            values = design_array(new, name)
            values = values.mT if np.ndim(new) == 1 and self.count > 1 else values
        if values.shape[-1] != self.count:
            raise DataError(f"{name} has shape {np.shape(new)}, but needs a column for each of {self.count} variables")
        return values

    def read_finite(self, new: Any, name: str = "new") -> Array:
        """As `read`, but an infinite value in one table is an error."""
        values = self.read(new, name)
        if not is_traced(values) and values.ndim == 2 and np.isinf(values).any():
            self.refuse_not_finite(values, False)
        return values

    def refuse_not_finite(self, values: np.ndarray, missing_too: bool = True) -> None:
        """Name the first value of one table that is not finite, if there is one."""
        bad = ~np.isfinite(values) if missing_too else np.isinf(values)
        for row, column in np.argwhere(bad)[:1]:
            cause = "infinite" if np.isinf(values[row, column]) else "missing"
            raise DataError(f"column '{self.names[column]}' is {cause} in row {row}")


def read_table(X: Any, resident: bool = False) -> tuple[Array, Variables]:
    """`(n, p)` or `(B, n, p)`, in its own type if it is an array."""
    frame = open_frame(X)
    values = design_array(X, "X", resident) if frame is None else frame.matrix(frame.names).T
    if not values.size:
        raise DataError(f"X is empty: it has shape {values.shape}")
    return values, Variables(values.shape[-1], None if frame is None else tuple(frame.names))


def read_moments(cov: Any, dtype: np.dtype, **means: Any) -> tuple[Array, list[Array], Variables]:
    """A covariance matrix and some vectors that go with it, each with any leading axes."""
    given = _variable_names(cov, means)
    if given is not None and not (labels_of(cov) or row_labels_of(cov)):
        # The matrix could follow the order of any of the vectors.
        orders = {tuple(map(str, labels)) for labels in map(labels_of, means.values()) if labels}
        if len(orders) > 1 and len(set(map(frozenset, orders))) == 1:
            raise DataError(f"{' and '.join(means)} name the variables in different orders, and cov names none")
    cov = as_numbers(cov, "cov") if given is None else square_by_label(cov, given, "cov")
    rounding, cov = float(np.finfo(np.float32 if cov.dtype == np.float32 else dtype).eps), cov.astype(dtype)
    cov = cov.reshape(1, 1) if cov.ndim == 0 else cov
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2] or not cov.size:
        raise DataError(f"the covariance matrix must be square, but has shape {cov.shape}")
    vectors = []
    for name, values in means.items():
        vector = None if values is None else numbers_by_label(values, given or range(cov.shape[-1]), name).astype(dtype)
        vector = vector[None] if vector is not None and vector.ndim == 0 else vector
        if vector is not None and (
            vector.shape[-1] != cov.shape[-1] or not (is_traced(vector) or np.isfinite(vector).all())
        ):
            raise DataError(f"{name} must be finite, with a value for each of the {cov.shape[-1]} variables")
        vectors.append(vector)
    sizes = {name: len(v) for name, v in zip(means, vectors, strict=True) if v is not None and v.ndim > 1}
    sizes |= {"the covariance": len(cov)} if cov.ndim > 2 else {}
    if len(set(sizes.values()) - {1}) > 1:
        raise DataError(f"the batch sizes differ: {', '.join(f'{name} has {size}' for name, size in sizes.items())}")
    return _checked(cov, max(1e-6, 100 * rounding)), vectors, Variables(cov.shape[-1], given)


def _variable_names(cov: Any, means: dict[str, Any]) -> tuple[str, ...] | None:
    """The covariance matrix's own labels, or else those of a vector."""
    if is_pandas(cov) and cov.ndim == 2 and sorted(map(str, cov.index)) == sorted(map(str, cov.columns)):
        has_labels = labels_of(cov) or row_labels_of(cov) or not any(map(labels_of, means.values()))
        if has_labels:
            return tuple(map(str, cov.columns))
    found = next(filter(None, (labels_of(cov), row_labels_of(cov), *map(labels_of, means.values()))), None)
    return None if found is None else tuple(map(str, found))


@np.errstate(all="ignore")
def _checked(cov: Array, slack: float) -> Array:
    """One matrix that is no covariance is an error; a member of a batch, or a traced one, becomes NaN."""
    xp = namespace(cov)
    finite = xp.isfinite(cov).all((-2, -1))
    known = cov if xp is np else xp.where(finite[..., None, None], jax.lax.stop_gradient(cov), 0)
    variance = abs(xp.diagonal(known, axis1=-2, axis2=-1))[..., None]
    scale = xp.where(variance == 0, 1, variance) ** -0.5
    balanced = known * scale * scale.mT
    faults = {
        "the covariance matrix must be finite": ~finite,
        "the covariance matrix must be symmetric": ((balanced - balanced.mT).max((-2, -1)) > slack) & (xp is np),
        "this is no covariance matrix: it gives some combination a negative variance": ~is_definite(
            balanced + slack * np.eye(cov.shape[-1], dtype=cov.dtype)
        ),
    }
    for message, fault in faults.items():
        if xp is np and every(fault):
            raise DataError(message)
        cov = xp.where(fault[..., None, None], xp.nan, cov) if xp is not np or fault.any() else cov
    return cov

"""Tables of numeric variables, and their moments, as the multivariate methods take them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, every, is_traced, namespace
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.inputs import design_array, open_frame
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
        """`(..., k, p)`. A frame is read by name if the original was one, and else by position."""
        frame = open_frame(new)
        if frame is not None and self.coding is not None:
            return self.coding.design(frame)
        if frame is not None:
            values = frame.matrix(self.given or frame.names).T
        elif self.coding is not None and self.coding.spec is not None:
            raise DataError("the fit came from a formula, so new rows must be a frame or a dict of columns")
        elif is_pandas(new) and self.count > 1 and set(self.names) <= set(map(str, new.index)):
            values = self.read({str(key): [value] for key, value in new.items()})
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
    frame, labelled = open_frame(cov), [values.index for values in means.values() if is_pandas(values)]
    given = frame.names if frame is not None else list(map(str, labelled[0])) if labelled else None
    if is_pandas(cov) and set(cov.index) == set(cov.columns):
        labelled.append(cov.index)
    if any(list(map(str, index)) != given for index in labelled):
        raise DataError(f"the covariance matrix and {' and '.join(means)} must name the same variables in one order")
    cov = as_numbers(cov, "cov") if frame is None else frame.matrix(frame.names).T
    rounding, cov = float(np.finfo(np.float32 if cov.dtype == np.float32 else dtype).eps), cov.astype(dtype)
    cov = cov.reshape(1, 1) if cov.ndim == 0 else cov
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2] or not cov.size:
        raise DataError(f"the covariance matrix must be square, but has shape {cov.shape}")
    vectors = []
    for name, values in means.items():
        vector = None if values is None else as_numbers(values, name).astype(dtype)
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
    return _checked(cov, max(1e-6, 100 * rounding)), vectors, Variables(cov.shape[-1], given and tuple(given))  # type: ignore[arg-type]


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

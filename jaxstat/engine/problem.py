"""What the engine is given and what it returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, branch, every, namespace
from jaxstat.engine.designs import row_totals
from jaxstat.engine.products import is_unit, unit_weights
from jaxstat.errors import Status
from jaxstat.families import RowFamily

HARMLESS_RESPONSE = 0.5
ROW_FIELDS = ("y", "weights", "freq", "trials", "offset", "cluster", "copies")
"""The fields of a `Problem`, besides `X`, whose last axis is the rows."""


class Settings(NamedTuple):
    """The options that shape the compiled code."""

    family: RowFamily
    intercept: bool
    dtype: np.dtype
    tol: float
    max_iter: int
    firth: bool = False
    expected: bool = False
    """Whether to factor the expected information as well as the observed."""
    covariance: bool = True
    """Whether anything but the coefficients is wanted."""
    quantile: bool = False
    """Whether a least-squares fit goes on to the regression quantile that `Problem.parameters` gives."""
    single: bool = False
    """Whether kernels work in single precision on data that the host holds in double."""

    def widened(self) -> "Settings":
        """For a single-precision fit whose host can do better. A user's family is traced in one precision."""
        if self.dtype == np.float64 or self.family.is_custom:
            return self
        return self._replace(dtype=np.dtype(np.float64), tol=min(self.tol, 1e-8), single=True)

    def for_kernels(self) -> "Settings":
        return self._replace(dtype=np.dtype(np.float32), tol=max(self.tol, 1e-4)) if self.single else self


class Problem(NamedTuple):
    """Raw data, missing values included. Any field may lead with a member axis; `X` has no intercept column."""

    X: Array
    y: Array
    weights: Array = None
    freq: Array = None
    trials: Array = None
    offset: Array = None
    cluster: Array = None
    """Codes from 0. Results use them, and the engine does not."""
    copies: Array = None
    """In a resample of clusters, how many separate clusters each row's stands for."""
    start: Array = None
    ridge: Array = None
    """The penalty on each coefficient."""
    parameters: Array = None
    """The family's fixed parameters."""

    @property
    def vectors(self) -> dict[str, Array]:
        return {name: field for name, field in zip(ROW_FIELDS, self[1:], strict=False) if field is not None}

    @property
    def has_own_weights(self) -> bool:
        return any(factor is not None and factor.ndim > 1 for factor in (self.weights, self.freq, self.trials))

    @property
    def largest_ridge(self) -> Array:
        if self.ridge is None:
            return None
        xp = namespace(self.ridge)
        return xp.atleast_2d(xp.where(xp.isfinite(self.ridge), self.ridge, 0)).max(0)

    def for_engine(self) -> "Problem":
        return self if self.cluster is None else self._replace(cluster=None, copies=None)

    @property
    def batched(self) -> tuple[bool, ...]:
        """For each field, whether it has the member axis."""
        return (self.X is not None and self.X.ndim > 2, *[field is not None and field.ndim > 1 for field in self[1:]])

    @property
    def size(self) -> int | None:
        """The number of members, or None for a single fit."""
        batched = self.batched
        return len(self[batched.index(True)]) if True in batched else None

    def split(self) -> tuple["Problem", "Problem"]:
        """The batched fields, and the others."""
        pairs = list(zip(self, self.batched, strict=True))
        return Problem(*(a if own else None for a, own in pairs)), Problem(*(None if own else a for a, own in pairs))

    def members(self, index: Array) -> "Problem":
        return Problem(*(field[index] if batched else field for field, batched in zip(self, self.batched, strict=True)))

    def rows(self, index: Array) -> "Problem":
        X = self.X
        if isinstance(index, slice) and index == slice(None):
            return self
        if isinstance(index, np.ndarray) and index.dtype.kind == "i" and isinstance(X, np.ndarray) and X.ndim == 2:
            # Several times faster than indexing, along either memory order.
            X = np.moveaxis(X.T.take(index, 1), 0, -1) if X.flags.f_contiguous else X.take(index, 0)
        else:
            X = X[..., index, :]
        return self._replace(X=X, **{name: field[..., index] for name, field in self.vectors.items()})

    def astype(self, dtype: np.dtype) -> "Problem":
        def cast(field: Array) -> Array:
            return field.astype(dtype if namespace(field) is np else jax.dtypes.canonicalize_dtype(dtype), copy=False)

        return Problem._make([None if field is None else cast(field) for field in self])

    def within(self, xp: Any, dtype: np.dtype) -> "Problem":
        """With every field an array of this namespace and type."""
        return (self if xp is np else jax.tree.map(xp.asarray, self)).astype(dtype)


class Rows(NamedTuple):
    """Clean row data. A row that is left out has weight zero and harmless values."""

    y: Array
    weight: Array
    offset: Array
    ridge: Array = None
    """A vector as cleaned; in a source, the penalty's matrix in that source's coordinates."""
    parameters: Array = None

    @property
    def used(self) -> Array:
        return np.ones(self.weight.shape, bool) if is_unit(self.weight) else self.weight > 0

    def changed(self, change: Callable[[Array], Array]) -> "Rows":
        """With `change` applied to the fields that have a value for each row."""
        return Rows._make((*(None if field is None else change(field) for field in self[:3]), *self[3:]))

    def penalised(self, transform: Array = None) -> "Rows":
        """For a source whose column `k` has the coefficients `transform[k]`, or is the design's own."""
        if self.ridge is None:
            return self
        if transform is None:
            transform = namespace(self.ridge).eye(self.ridge.shape[-1], dtype=self.ridge.dtype)
        return self._replace(ridge=(transform * self.ridge[:, None]) @ transform.mT)

    def family(self, family: RowFamily, extra: Array = None) -> RowFamily:
        """`family`, given these rows' fixed parameters and the `extra` ones."""
        return family.given(self.parameters, extra)


class Census(NamedTuple):
    nobs: Array
    n_missing: Array
    """Infinite if a row has an invalid value, which saves a second pass over the rows."""

    @property
    def valid(self) -> Array:
        return (self.n_missing < np.inf) & (self.nobs > 0)


class Gaps(NamedTuple):
    """What the data leave undetermined, in the coordinates of `Solution.coef`."""

    aliased: Array
    """1 for a column that is a combination of earlier ones."""
    null: Array
    """Row `k` is a change of the coefficients that leaves the finite rows' predictors alone, or zero."""
    slack: Array
    """How far from zero rounding may take a row's product with each null vector."""
    direction: Array
    """Moves each separated row's predictor by at least 1 toward its limit, and no other row's."""
    limits: Array
    """The limit of each raw coefficient that separation leaves undetermined: +inf, -inf or NaN. Else 0."""

    @classmethod
    def none(cls, like: Array) -> "Gaps":
        xp = namespace(like)
        zeros = [xp.zeros(like.shape, like.dtype) for _ in range(4)]
        return cls(zeros[0], xp.zeros((*like.shape, like.shape[-1]), like.dtype), *zeros[1:])


class Solution(NamedTuple):
    """Fits in centred coordinates, `eta = (x - shift) @ coef`. Every number is a finite float but for `gaps.limits`."""

    coef: Array
    shift: Array
    root: Array
    """`root @ root.T` is the inverse of the observed information at unit dispersion."""
    pearson: Array
    nobs: Array
    n_missing: Array
    status: Array
    n_iter: Array
    expected_root: Array = None
    extra: Array = None
    extra_root: Array = None
    """With `root` above zeros on its left, `(p + k, k)`: the root for the coefficients and the extras together."""
    gaps: Gaps | None = None


def unfitted(settings: Settings, size: int, p: int, xp: Any) -> Solution:
    def zeros(*shape: int, wanted: bool = True) -> Array:
        return xp.zeros((size, *shape), settings.dtype) if wanted else None

    root, pearson = zeros(p, p, wanted=settings.covariance), zeros(wanted=settings.covariance)
    status = xp.full(size, Status.NOT_CONVERGED.value, settings.dtype)
    k = len(settings.family.extra)
    optional = (zeros(p, p, wanted=settings.expected), zeros(k, wanted=k > 0), zeros(p + k, k, wanted=k > 0))
    return Solution(zeros(p), zeros(p), root, pearson, zeros(), zeros(), status, zeros(), *optional)


def joint_root(solution: Solution) -> Array:
    """The root of the inverse observed information of the coefficients and then the extras."""
    if solution.extra is None:
        return solution.root
    xp = namespace(solution.root)
    below = xp.zeros((*solution.extra.shape, solution.coef.shape[-1]), solution.root.dtype)
    return xp.concatenate([xp.concatenate([solution.root, below], axis=-2), solution.extra_root], axis=-1)


def design_row_sizes(X: Array) -> Array:
    """For each row: NaN if it has a missing value, else infinite if it has an infinite one, else finite."""
    ones = np.ones(X.shape[-1], X.dtype)
    sizes = X.dot(ones) if isinstance(X, np.ndarray) and X.ndim == 2 and X.flags.forc else X @ ones
    if not isinstance(X, np.ndarray):
        return branch(namespace(X).isfinite(sizes).all(), lambda: sizes, lambda: abs(X).sum(-1))
    if not every(finite := np.isfinite(sizes)):
        sizes[~finite] = np.abs(X[~finite]).sum(-1)
    return sizes


def clean_rows(problem: Problem, family: RowFamily, row_sizes: Array) -> tuple[Rows, Census]:
    """Give missing and invalid rows weight zero, and count each member's rows."""
    y, weights, freq, trials, offset = problem[1:6]
    xp = namespace(row_sizes, *problem)
    factors = [factor for factor in (weights, freq, trials) if factor is not None]
    if xp is np and _is_clean(problem, family, row_sizes):
        weight = unit_weights(np.broadcast(row_sizes, y, 0 if offset is None else offset).shape, y.dtype)
        weight = math.prod(factors, start=weight)
        nobs = weight.shape[-1] if freq is None else freq.sum(-1, y.dtype)
        zero = np.zeros(weight.shape[:-1], y.dtype)
        return Rows(y, weight, offset, problem.ridge, problem.parameters), Census(nobs + zero, zero)
    combined = xp.abs(row_sizes) + xp.abs(y)
    for values in (*factors, offset):
        combined = combined if values is None else combined + xp.abs(values)
    present = ~xp.isnan(combined)
    sound = xp.isfinite(combined)
    counted, faulty = present, xp.zeros((), bool)
    for factor in factors:
        counted = counted & (factor != 0)
        sound = sound & (factor >= 0)
    for values in (problem.ridge, problem.parameters):
        sound = sound if values is None else sound & xp.isfinite(values).all(-1, keepdims=True)
    if problem.ridge is not None:
        sound = sound & (problem.ridge >= 0).all(-1, keepdims=True)
    if trials is not None:
        faulty = present & (trials == 0) & (y != 0)
        y = y / xp.where(trials > 0, trials, 1)
    # The response is judged by itself, so that one shared by all members stays shared.
    admitted = xp.isfinite(y) & family.admits(y)
    sound = sound & admitted
    faulty = faulty | (counted & ~sound)

    weight = sound.astype(y.dtype)
    for factor in (weights, trials):
        weight = weight if factor is None else weight * xp.where(sound, factor, 0)
    repeats = xp.where(weight > 0, xp.ones((), y.dtype) if freq is None else freq, 0)
    weight = weight if freq is None else weight * xp.where(sound, freq, 0)
    offset = None if offset is None else xp.where(xp.isfinite(offset), offset, 0)
    rows = Rows(xp.where(admitted, y, HARMLESS_RESPONSE), weight, offset, problem.ridge, problem.parameters)
    return rows, Census(row_totals(repeats), row_totals(xp.where(faulty, xp.inf, (~present).astype(y.dtype))))


def _is_clean(problem: Problem, family: RowFamily, row_sizes: np.ndarray) -> bool:
    """Whether every row counts as it stands, as in most data. Asking costs a tenth of what cleaning does."""
    y, weights, freq, trials, offset = problem[1:6]
    ridge, parameters = problem.ridge, problem.parameters
    if trials is not None or y.dtype.kind != "f":
        return False
    for values in (row_sizes, y, weights, freq, offset, ridge, parameters):
        if values is not None and not every(np.isfinite(values)):
            return False
    return (
        all(factor is None or every(factor > 0) for factor in (weights, freq))
        and (ridge is None or (ridge.ndim == 1 and every(ridge >= 0)))
        and (parameters is None or parameters.ndim == 1)
        and (family.is_least_squares or every(family.admits(y)))
    )


def recentre(values: Array, change: Array) -> Array:
    """Coefficients (along the last axis) for columns whose shift grows by `change`. Only the intercept moves."""
    xp = namespace(values, change)
    first = values[..., 0] + xp.vecdot(values, change)
    if xp is not np:
        return xp.where(np.arange(values.shape[-1]) == 0, first[..., None], values)
    moved = np.empty((*first.shape, values.shape[-1]), first.dtype)
    moved[...], moved[..., 0] = values, first
    return moved

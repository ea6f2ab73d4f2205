"""Checking that two fits are of the same rows, and that one's model lies inside the other's."""

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.general import UNREAD
from jaxstat.engine.problem import Settings, design_row_sizes
from jaxstat.errors import DataError, Status
from jaxstat.families import GLMFamily, get_family
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.rows import finite_part


def check_comparable(small: Fit, big: Fit) -> None:
    """What needs no data, and so is checked in traced calls too."""
    families = [fit._static.settings.family for fit in (small, big)]
    kinds = [(f.name, f.link.name if isinstance(f, GLMFamily) else None) for f in families]
    if kinds[0] != kinds[1] or small._static.settings.quantile != big._static.settings.quantile:
        raise DataError(f"the models are not nested: one is {small._kind()} and the other {big._kind()}")
    for fit in (small, big):
        refuse_penalised(fit)
    rows = [fit._held_data.X.shape[-2] for fit in (small, big)]
    if rows[0] != rows[1]:
        raise DataError(f"the models were fitted to different rows: {rows[0]:,} and {rows[1]:,} of them")


def refuse_penalised(fit: Fit) -> None:
    if fit._static.settings.firth or fit._fixed.ridge is not None:
        raise DataError("nested models are compared by their likelihoods, and this fit's is penalised; use fit.test")


def check_same_rows(small: Fit, big: Fit, responses: tuple[Array, Array] | None = None) -> None:
    codes = small._codes, big._codes
    if (codes[0] is None) != (codes[1] is None) or not np.array_equal(*codes):  # type: ignore[arg-type]
        raise DataError("the models were fitted to different groups of rows")
    first, second = _observations(small), _observations(big)
    used = first[0] > 0
    if (used != (second[0] > 0)).any():
        raise DataError(
            "the models were fitted to different rows: one drops rows that the other uses, for missing values or "
            "weights of zero. Fit both to the rows that are complete in all the columns"
        )
    titles = ("weights", "frequencies", "numbers of trials", "responses")
    pairs = list(zip(first[1:], second[1:], strict=True))
    if responses is not None:
        if responses[0].shape[-2] != responses[1].shape[-2]:
            raise DataError("the models have different responses")
        pairs[-1] = np.moveaxis(responses[0], -2, 0), np.moveaxis(responses[1], -2, 0)
    for title, (a, b) in zip(titles, pairs, strict=True):
        if (used & (a != b)).any():
            raise DataError(f"the models were fitted to different rows: their {title} differ")


def _observations(fit: Fit) -> tuple[Array, ...]:
    data = fit._data
    factors = [np.ones(1) if field is None else field for field in (data.weights, data.freq, data.trials)]
    present = ~np.isnan(design_row_sizes(data.X.astype(float, copy=False)) + data.y)
    present = present if data.offset is None else present & ~np.isnan(data.offset)
    return present * factors[0] * factors[1] * factors[2], *factors, data.y


def check_nested(small: Fit, big: Fit) -> None:
    fixed = small._fixed.parameters, big._fixed.parameters
    if fixed[1] is not None and (fixed[0] is None or (fixed[0] != fixed[1]).any()):
        raise DataError("the models are not nested: they differ in a parameter that the second one holds fixed")
    if not _spans(big, small):
        order = "; the smaller model comes first" if _spans(small, big) else ""
        raise DataError(f"the models are not nested: the first has a column or an offset that the second lacks{order}")


def _spans(big: Fit, small: Fit) -> bool:
    """Whether `big` can fit one arbitrary combination of the columns of `small`, which then holds for them all."""
    inner, outer, settings = small._data, big._data, big._static.settings
    offsets = [
        np.zeros(inner.X.shape[-2]) if data.offset is None else np.nan_to_num(data.offset) for data in (inner, outer)
    ]
    same_offset = (offsets[0] == offsets[1]).all()
    lead, names = small._static.settings.intercept, big.names[settings.intercept :]
    if same_offset and lead <= settings.intercept and set(small.names[lead:]) <= set(names):
        columns = outer.X[..., [names.index(name) for name in small.names[lead:]]]
        if ((columns == inner.X) | np.isnan(inner.X) | np.isnan(columns)).all():
            return True
    X = finite_part(inner.X.astype(np.float64))[0]
    rng, target, rounding = np.random.default_rng(0), float(lead), 0.0
    for column, size in (*((X[..., j], 0) for j in range(X.shape[-1])), (offsets[0] - offsets[1], 1)):
        # Each column counts alike, whatever its units and origin.
        centred = column - (lead or settings.intercept) * column.mean(-1, keepdims=True)
        spread = np.maximum(np.sqrt((centred**2).mean(-1, keepdims=True)), max(size * 1e-3, 1e-300))
        target = target + rng.uniform(1, 2) * centred / spread
        rounding = rounding + (np.abs(column).max(-1, keepdims=True) / spread * (spread > 1e-300)).max()
    plain = Settings(get_family("gaussian"), settings.intercept, settings.dtype, settings.tol, 1)
    y = np.where(_observations(big)[0] > 0, target, np.nan)
    left = big._refit(plain, y=y, weights=None, freq=None, trials=None, offset=None, parameters=None)._solution
    eps = float(np.finfo(settings.dtype).eps)
    return bool(
        np.all((left.pearson <= (eps**0.45 + 64 * eps * rounding) ** 2 * left.nobs) | (left.status == Status.INVALID))
    )


def check_same_sample(small: MLEFit, big: MLEFit) -> None:
    """Their data may differ in columns, but must have one in common, as the response is."""
    samples = small._data, big._data
    axis = small._solution.status.ndim
    if samples[0].values[0].shape[: axis + 1] != samples[1].values[0].shape[: axis + 1]:
        raise DataError("the models were fitted to different rows: their numbers differ")

    def fingerprints(values: tuple[Array, ...]) -> set[bytes]:
        tables = (np.asarray(field, float).reshape(int(np.prod(field.shape[: axis + 1])), -1) for field in values)
        return {column.tobytes() for table in tables for column in table.T if np.nanmin(column) < np.nanmax(column)}

    weights = [np.nan_to_num(1.0 if a is None else a) for sample in samples for a in (sample.weights, sample.freq)]
    same_rows = np.array_equal(small.nobs, big.nobs) if axis else np.array_equal(small._rows_in_use, big._rows_in_use)
    if not same_rows or np.any(weights[0] * weights[1] != weights[2] * weights[3]):
        raise DataError("the models were fitted to different rows: their missing values or weights differ")
    for first, second in zip(*(sample.values for sample in samples), strict=False):
        alike = len(samples[0].values) == len(samples[1].values) and first.ndim == second.ndim == axis + 1
        if alike and UNREAD not in (first.dtype, second.dtype) and not np.array_equal(first, second, equal_nan=True):
            raise DataError("the models were fitted to different rows: a column of their data differs")
    if fingerprints(samples[0].values).isdisjoint(fingerprints(samples[1].values)):
        raise DataError("the models were fitted to different rows: their data have no column in common")

"""`pca`, `pca_from_cov` and `equicorrelation_test`."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, fetch, is_traced, namespace
from jaxstat.data.arrays import as_numbers
from jaxstat.data.variables import Variables, read_moments, read_table
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.engine.scatter import is_constant, scatter
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, is_whole
from jaxstat.inference.distributions import f_tail
from jaxstat.inference.estimate import Test
from jaxstat.models.options import read_precision
from jaxstat.multivariate.base import Kept, concluded, keep
from jaxstat.multivariate.components import PCA, Setup
from jaxstat.multivariate.spectrum import of_covariance, of_data
from jaxstat.results.multiple import correlation


def pca(X: Any, *, n_components: int | None = None, standardize: bool = False, dtype: Any = None) -> PCA:
    """Principal components of the columns of `X`: a frame, `(n, p)`, or a batch `(B, n, p)`.

    Args:
        n_components: How many to keep; by default all, which is the smaller of `p` and `n - 1`.
        standardize: Whether to use the correlation matrix.
    """
    (values, variables), (dtype, form) = read_table(X, True), read_precision(dtype, X)
    n, p = values.shape[-2:]
    if n < 2:
        raise DataError("principal components need two rows or more")
    count, standardize = _read_options(n_components, min(p, n - 1), standardize)
    kept, own = keep(values, None, variables.given is not None)
    with form.working(), host_arithmetic(), jax.default_matmul_precision("highest"):
        spectrum = of_data(values, standardize, dtype)
    result = PCA(Setup(variables, kept, count, standardize), (spectrum, own))
    return concluded(result, form, partial(_explain_data, values, variables, dtype))


def pca_from_cov(
    S: Any, *, nobs: Any = None, mean: Any = None, standardize: bool = False, n_components: int | None = None
) -> PCA:
    """Principal components of a covariance matrix, or of a batch of them. Limits need `nobs`, and scores `mean`."""
    dtype, form = read_precision(None, S, mean, nobs)
    cov, (centre,), variables = read_moments(S, dtype, mean=mean)
    count, standardize = _read_options(n_components, variables.count, standardize)
    size = as_numbers(2 if nobs is None else nobs, "nobs")
    if size.shape not in ((), cov.shape[:-2]) or not (is_traced(size) or ((size > 1) & np.isfinite(size)).all()):
        raise DataError(f"nobs must be a number above 1, or one for each member; got {nobs!r}")
    variance = namespace(cov).diagonal(cov, axis1=-2, axis2=-1)
    with host_arithmetic(), jax.default_matmul_precision("highest"):
        spectrum = of_covariance(cov, 0 * variance, size, standardize)
    spectrum = spectrum if centre is None else spectrum._replace(mean=spectrum.mean + centre)
    result = PCA(Setup(variables, Kept(), count, standardize, mean is not None, nobs is not None), (spectrum, ()))
    return concluded(result, form, lambda: _refuse_constant(variance == 0, variables))


def equicorrelation_test(X: Any) -> Test:
    """Lawley's large-sample test that all the correlations among three or more columns are equal."""
    (values, variables), (dtype, form) = read_table(X, True), read_precision(None, X)
    n, p = values.shape[-2:]
    if p < 3 or n < 3:
        raise DataError(f"the test needs three or more rows and columns; X has shape {values.shape}")
    with host_arithmetic(), jax.default_matmul_precision("highest"):
        _, mean, products = scatter(values, None, 1, True, dtype)
        xp, products = namespace(products), products[..., 0, :, :]
        variance = xp.diagonal(products, axis1=-2, axis2=-1) / n
        invalid = (~xp.isfinite(variance) | is_constant(variance, mean[..., 0, :])).any(-1)
        if not is_traced(invalid) and invalid.ndim == 0 and invalid:
            _explain_data(values, variables, variance.dtype)
        others = 1 - np.eye(p, dtype=products.dtype)
        r = correlation(xp.where(invalid[..., None, None], 1 - others, products)) * others
        by_row = r.sum(-1) / (p - 1)
        average = by_row.mean(-1)
        gap = (1 - average) ** 2
        invalid = invalid | (gap < float(np.finfo(gap.dtype).eps) ** 1.5)
        gap = xp.where(invalid, 1, gap)
        gamma = (p - 1) ** 2 * (1 - gap) / (p - (p - 2) * gap)
        spread = (others * (r - average[..., None, None]) ** 2).sum((-2, -1)) / 2
        stat = xp.maximum((n - 1) / gap * (spread - gamma * ((by_row - average[..., None]) ** 2).sum(-1)), 0)
        df = (p + 1) * (p - 2) // 2
        test = Test(withhold(stat, invalid)[()], df, withhold(f_tail(stat / df, df, np.inf), invalid)[()])
    return form.deliver(test)


def _read_options(n_components: Any, most: int, standardize: Any) -> tuple[int, bool]:
    if n_components is not None and not (is_whole(n_components, 1) and n_components <= most):
        raise DataError(
            f"n_components must be a whole number from 1 to {most}; got {n_components!r}. For a share, see choose"
        )
    if standardize not in (False, True):
        raise DataError(f"standardize must be True or False; got {standardize!r}")
    return int(n_components or most), bool(standardize)


@np.errstate(all="ignore")
def _explain_data(values: np.ndarray, variables: Variables, dtype: np.dtype) -> None:
    values = fetch(values)
    variables.refuse_not_finite(values)
    variance = values.var(0, float).astype(dtype)
    constant = np.isfinite(variance) & is_constant(variance, values.mean(0, float))
    for j in np.flatnonzero(constant & (values != values[0]).any(0))[:1]:
        raise DataError(f"column '{variables.names[j]}' is constant to the precision of {dtype}; centre and scale it")
    _refuse_constant(constant, variables)


def _refuse_constant(constant: Array, variables: Variables) -> None:
    if constant.all():
        raise DataError("every column is constant")
    for j in np.flatnonzero(constant)[:1]:
        raise DataError(f"column '{variables.names[j]}' is constant, so it has no correlations")

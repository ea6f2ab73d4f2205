"""`lda` and `qda`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.data.labelled import Labelled, read_labelled
from jaxstat.data.limits import check_width
from jaxstat.engine.blocks import host_arithmetic
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.problem import design_row_sizes
from jaxstat.engine.scatter import is_constant, scatter
from jaxstat.errors import DataError, Status
from jaxstat.models.options import read_precision
from jaxstat.models.regression import callers_scope
from jaxstat.multivariate.base import concluded, keep
from jaxstat.multivariate.normal import LDA, QDA, Classes, Discriminant, Setup
from jaxstat.multivariate.rules import check_order, read_costs, read_priors


def lda(
    design: Any,
    source: Any = None,
    /,
    *,
    data: Any = None,
    priors: Any = None,
    costs: Any = None,
    classes: Any = None,
    dtype: Any = None,
) -> LDA:
    """Linear discriminant analysis: `lda("label ~ a + b", frame)` or `lda(X, labels)`. Leading axes are a batch.

    Args:
        priors: The classes' chances, in sorted order or as a dict; by default their shares of the rows.
        costs: At `[i, k]`, the cost of calling class `i` class `k`.
        classes: The labels that there are. Traced labels need it.
    """
    return _analyse(LDA, (design, source, data, classes, callers_scope(design)), priors, costs, dtype)


def qda(
    design: Any,
    source: Any = None,
    /,
    *,
    data: Any = None,
    priors: Any = None,
    costs: Any = None,
    classes: Any = None,
    dtype: Any = None,
) -> QDA:
    """Quadratic discriminant analysis, in which each class has its own covariance. The arguments are those of `lda`."""
    return _analyse(QDA, (design, source, data, classes, callers_scope(design)), priors, costs, dtype)


def _analyse[D: Discriminant](kind: type[D], source: tuple[Any, ...], priors: Any, costs: Any, dtype: Any) -> D:
    labelled = read_labelled(*source)
    check_order(source[3], labelled.classes, priors, costs)
    dtype, form = read_precision(dtype, *source[:2], priors, costs)
    with form.working():
        result = _fit(kind, labelled, priors, costs, dtype)
    return concluded(result, form, partial(_explain, result), 4)


@host_arithmetic()
def _fit[D: Discriminant](kind: type[D], labelled: Labelled, priors: Any, costs: Any, dtype: np.dtype) -> D:
    X, codes, variables, labels, response = labelled
    xp, g, p = jnp if is_traced(X, codes) else np, len(labels), X.shape[-1]
    check_width(p)
    given, costs = None if priors is None else read_priors(priors, labels, dtype), read_costs(costs, labels, dtype)
    with jax.default_matmul_precision("highest"):
        found = scatter(X, codes, g, kind is LDA, dtype) if xp is np else None
        # Most data are complete, which their sums show.
        if found is None or not np.isfinite(found.mean).all():
            codes = xp.where(xp.isnan(design_row_sizes(X if X.dtype.kind == "f" else X.astype(dtype))), -1, codes)
            found = scatter(X, codes, g, kind is LDA, dtype)
        counts, means, products = found
        nobs = counts.sum(-1, keepdims=True)
        df = nobs - g if kind is LDA else counts - 1
        cov, size = (
            products / xp.maximum(df, 1)[..., None, None],
            abs(means).max(-2, keepdims=True) if kind is LDA else means,
        )
        constant = is_constant(xp.diagonal(cov, axis1=-2, axis2=-1), size).any(-1)
        scale, root, singular = balanced_root(cov, constant | (df < p))
    invalid = singular.any(-1) | (counts == 0).any(-1) | (codes == -2).any(-1)
    shares = (
        xp.where(invalid[..., None], 1 / g, counts / xp.maximum(nobs, 1)).astype(dtype)
        if given is None
        else given + 0 * counts
    )
    estimates = Classes(
        xp.where(xp.isfinite(means), means, 0),
        counts,
        xp.where(xp.isfinite(cov), cov, 0),
        root / scale[..., None],
        shares,
        costs + xp.zeros((*invalid.shape, 1, 1), dtype),
        X.shape[-2] - nobs[..., 0],
        xp.asarray(invalid * Status.INVALID.value, dtype),
    )
    kept, own = keep(X, codes, variables.given is not None)
    return kind(Setup(variables, kept, labels, response), (estimates, own))


@np.errstate(all="ignore")
def _explain(fit: Discriminant) -> None:
    (X, codes), classes, labels, p = fit._own_data(""), fit._arrays[0], fit._labels, len(fit.names)
    fit._static.variables.refuse_not_finite(np.where(codes[:, None] >= 0, X, 0), False)
    for k in np.flatnonzero(classes.counts == 0)[:1]:
        raise DataError(f"class {labels[k]!r} has no complete rows")
    pooled = isinstance(fit, LDA)
    for label, count, means, cov in zip(labels, fit.counts, classes.means, classes.cov, strict=False):
        title = "the pooled covariance" if pooled else f"the covariance of class {label!r}"
        rows, least = (fit.nobs, p + len(labels)) if pooled else (count, p + 1)
        if rows < least:
            raise DataError(f"{title} is singular: it has {rows} rows, and {p} variables need {least}")
        constant = is_constant(cov.diagonal(), abs(classes.means).max(0) if pooled else means)
        for j in range(p) if constant.any() or balanced_root(cov)[2] else ():
            if constant[j] or balanced_root(cov[: j + 1, : j + 1])[2]:
                cause = "constant" if constant[j] else "collinear with the columns before it"
                raise DataError(
                    f"{title} is singular: '{fit.names[j]}' is {cause} within {'each' if pooled else 'the'} class"
                )

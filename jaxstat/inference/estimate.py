"""An estimated vector with its covariance, and the Wald inference that follows from them."""

from typing import NamedTuple

import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.engine.basis import gram_schmidt
from jaxstat.engine.linalg import balanced_root, is_false, trusted_root
from jaxstat.engine.products import matvec, vecmat
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, check_choice
from jaxstat.inference.distributions import f_critical, f_tail


class Test(NamedTuple):
    """A test's statistic, its degrees of freedom (a pair for F) and its p-value."""

    stat: Array
    df: Array
    pvalue: Array

    def __str__(self) -> str:
        if is_traced(self.stat):
            return repr(self)
        parts = (self.stat, self.pvalue, *(self.df if isinstance(self.df, tuple) else (self.df,)))
        stat, pvalue, *df = (
            np.array2string(np.asarray(a, float), threshold=6, formatter={"float": "{:.5g}".format}) for a in parts
        )
        return (
            f"{'F' if len(df) == 2 else 'Chi-squared'} = {stat} on {' and '.join(df)} degrees of freedom, p = {pvalue}"
        )


def check_level(level: float) -> None:
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise DataError(f"level must lie between 0 and 1, such as 0.95; got {level!r}")


def whiten(root: Array, meat: Array, excused: Array) -> tuple[Array, Array, Array]:
    """Square roots of the covariance `root @ meat @ root.T` and of its inverse, and whether it is singular.

    Unless it is well conditioned the covariance itself is not formed, which would lose twice the digits.
    """
    xp, q = namespace(root, meat), root.shape[-2]
    lead = np.broadcast_shapes(root.shape[:-2], np.shape(excused), () if meat is None else meat.shape[:-2])
    if (
        xp is np
        and not lead
        and is_false(excused)
        and (whitener := trusted_root(gram := root.dot(root.T), 0.12)) is not None
    ):
        factor, lost = gram @ whitener, np.False_
    else:
        factor, whitener, lost = _orthogonalised(xp.broadcast_to(root, lead + root.shape[-2:]), excused)
    if meat is None:
        return factor, whitener, lost
    # Few clusters, or a row with a column to itself, make a sandwich singular. Balancing would hide that along an axis.
    basis = whitener.mT @ root
    inner = basis @ meat @ basis.mT
    variance = xp.diagonal(inner, axis1=-2, axis2=-1)
    lost = lost | (variance.min(-1) < 16 * float(np.finfo(inner.dtype).eps) * variance.max(-1))
    scale, second, lost = balanced_root(inner, lost)
    second, inner = second / scale[..., None], xp.where(lost[..., None, None], xp.eye(q, dtype=root.dtype), inner)
    return factor @ inner @ second, whitener @ second, lost


def _orthogonalised(root: Array, excused: Array) -> tuple[Array, Array, Array]:
    """`whiten` without a meat."""
    xp, lead = namespace(root), root.shape[:-2]
    stand_in = xp.eye(*root.shape[-2:], dtype=root.dtype)

    def orthogonalise(lost: Array) -> list[Array]:
        rows = xp.where(lost[..., None, None], stand_in, root).reshape(-1, *root.shape[-2:])
        rounding = float(np.finfo(rows.dtype).eps) ** 0.85 * xp.sqrt((rows * rows).sum(-1))
        return [a.reshape(lead + a.shape[1:]) for a in gram_schmidt(rows, rounding, xp.ones(rounding.shape, bool))]

    lost = excused | ~xp.isfinite(root).all((-2, -1))
    found = orthogonalise(lost)
    lost = lost | ~found[3].all(-1)
    relations, factor, length, kept = found if xp is np and found[3].all() else orthogonalise(lost)
    return factor, (relations / xp.where(kept, length, 1)[..., None]).mT, lost


def _either(first: Array, second: Array) -> Array:
    """Of two masks, each of which may be None."""
    return second if first is None else first if second is None else first | second


class Estimate(NamedTuple):
    """All numbers here are finite. The masks, None where nothing is missing, say which ones mean nothing."""

    value: Array
    root: Array
    """The covariance is `root @ meat @ root.T`, and `meat` is the identity unless it is given."""
    df: Array
    """Of the t distribution, for each member; None for z."""
    no_value: Array = None
    fill: Array = None
    """What stands for a missing value, where that is not NaN."""
    no_error: Array = None
    meat: Array = None
    span: Array = None
    """The dimension that Scheffé's limits cover, if this is derived from a larger estimate."""
    noise: Array = None
    """With a `meat`: along each of its axes, the variance that rounding alone could give."""
    exact: Array = None
    """The members that fit their data exactly. Their errors are rounding, and support no test or limit."""
    blind: Array = None
    """With a `meat`: projects on the directions in which one cluster or row can move the estimate unseen."""

    def coef(self) -> Array:
        return withhold(self.value, self.no_value, np.nan if self.fill is None else self.fill)

    def se(self) -> Array:
        missing = self.lacks_error()
        return withhold(self._error(missing), missing)

    def cov(self) -> Array:
        missing = self.lacks_error()
        return withhold(self.finite_cov(), None if missing is None else missing[..., None] | missing[..., None, :])

    def finite_cov(self) -> Array:
        return self._weighted_root() @ self.root.mT

    def vanishes(self) -> Array:
        """The entries whose sandwich variance is zero but for rounding, as with one cluster in each arm."""
        if self.noise is None:
            return None
        return namespace(self.root, self.noise).vecdot(self._weighted_root(), self.root) < matvec(
            self.root**2, self.noise
        )

    def rests_on_one_unit(self) -> Array:
        """The entries whose variance leaves out the error of a cluster or a row that has a column to itself."""
        if self.blind is None:
            return None
        xp = namespace(self.root, self.blind)
        rounding = float(np.finfo(self.root.dtype).eps) ** 0.5 * xp.vecdot(self.root, self.root)
        return xp.vecdot(self.root @ self.blind, self.root) > rounding

    def tested_se(self) -> Array:
        """The errors that support a test."""
        missing = self.lacks_test()
        return withhold(self._error(missing), missing)

    def lacks_error(self) -> Array:
        return _either(self.no_error, self.vanishes())

    def lacks_test(self) -> Array:
        """The entries that have no test and no limits; None if it is known that there are none."""
        exact = (
            None if self.exact is None else namespace(self.exact).broadcast_to(self.exact[..., None], self.value.shape)
        )
        return _either(_either(self.lacks_error(), self.rests_on_one_unit()), exact)

    def lacks_any(self) -> Array:
        missing = self.lacks_test()
        return False if missing is None else missing.any(-1)

    def stat(self) -> Array:
        missing = self.lacks_test()
        return withhold(self.value / self._error(missing), missing)

    def pvalue(self) -> Array:
        missing = self.lacks_test()
        return withhold(f_tail((self.value / self._error(missing)) ** 2, 1, self._denominator()[..., None]), missing)

    def limits(self, level: float, method: str) -> Array:
        xp, missing = namespace(self.value, level), self.lacks_test()
        half = self.multiple(level, method, self._count(), self.dimension())[..., None] * self._error(missing)
        limits = xp.stack([self.value - half, self.value + half], axis=-1)
        return withhold(limits, None if missing is None else missing[..., None])

    def multiple(self, level: float, method: str, count: Array, dimension: Array) -> Array:
        """Limits' half-width in standard errors: for one, for `count` of them, or for all in `dimension` directions."""
        check_level(level)
        check_choice("method", method, ("wald", "bonferroni", "scheffe"))
        if method == "scheffe":
            square = dimension * f_critical(1 - level, dimension, self._denominator())
        else:
            square = f_critical((1 - level) / (count if method == "bonferroni" else 1), 1, self._denominator())
        return namespace(square).sqrt(square).astype(self.value.dtype)

    def dimension(self) -> Array:
        return self._count() if self.span is None else self.span

    def combine(self, rows: Array) -> "Estimate":
        """The estimate of `rows @ value`, missing wherever it involves what is missing."""

        def involves(mask: Array) -> Array:
            return None if mask is None else ((rows != 0) & mask[..., None, :]).any(-1)

        value, no_value, no_error = matvec(rows, self.value), involves(self.no_value), involves(self.no_error)
        return self._replace(
            value=value, root=rows @ self.root, no_value=no_value, fill=None, no_error=no_error, span=self.dimension()
        )

    def at(self, value: Array, lost: Array) -> "Estimate":
        """A function's linear approximation, moved to the function's own value; missing also where `lost`."""
        no_value, no_error = _either(self.no_value, lost), _either(self.no_error, lost)
        return self._replace(value=value, no_value=no_value, fill=None, no_error=no_error)

    def test(self, value: Array, alternative: str) -> Test:
        """That every entry equals `value`."""
        check_choice("alternative", alternative, ("two-sided", "greater", "less"))
        xp, q = namespace(self.value, value), self.value.shape[-1]
        if alternative != "two-sided" and q != 1:
            raise DataError(f"alternative={alternative!r} needs a hypothesis of one row, and this has {q}")
        _, whitener, missing = whiten(self.root, self.meat, self.lacks_any())
        distance = self.value - value
        square = (vecmat(distance, whitener) ** 2).sum(-1)
        pvalue = f_tail(square / q, q, self._denominator())
        if alternative != "two-sided":
            pvalue = xp.where((distance[..., 0] > 0) == (alternative == "greater"), pvalue / 2, 1 - pvalue / 2)
        stat, df = (square, q) if self.df is None else (square / q, (q, withhold(self.df, missing)[()]))
        return Test(withhold(stat, missing)[()], df, withhold(pvalue, missing)[()])

    def _denominator(self) -> Array:
        return np.asarray(np.inf, self.value.dtype) if self.df is None else self.df

    def _count(self) -> Array:
        return (
            np.asarray(self.value.shape[-1])
            if self.no_value is None
            else namespace(self.no_value).maximum((~self.no_value).sum(-1), 1)
        )

    def _weighted_root(self) -> Array:
        return self.root if self.meat is None else self.root @ self.meat

    def _error(self, missing: Array) -> Array:
        """Harmless where it is `missing`."""
        xp = namespace(self.root)
        variance = xp.vecdot(self._weighted_root(), self.root)
        variance = variance if self.meat is None else xp.maximum(variance, 0)
        return xp.sqrt(variance if missing is None else xp.where(missing, 1, variance))

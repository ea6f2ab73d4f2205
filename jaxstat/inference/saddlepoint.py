"""Saddlepoint tails of a score, `S = sum a_i (Y_i - E Y_i)`, of independent binomial or Poisson counts.

With `K` the cumulant function of `S` and `K'(t) = s`, Barndorff-Nielsen's formula is `P(S > s) = Phi(-w - log(v / w) /
w)`, where `w = sqrt(2 (t s - K(t)))` and `v = t sqrt(K''(t))`. Its relative error stays small far into the tail.

`K` is a sum over the rows. Those with small `t a_i`, which are nearly all, are summed once into a polynomial in `t`.
Only the others are evaluated at each step toward `t`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import polynomial

from jaxstat.backend import Array, run_compiled, special
from jaxstat.engine.blocks import spans

Cumulant = Callable[[Array, Array], Array]

_REACH = 2.5
"""A row's polynomial holds for `|t a_i|` up to this."""
_NODES = _REACH * np.sin(np.pi * np.arange(-3, 4) / 7)
"""Chebyshev's. One is zero, so that the variance is exact."""
_POWERS = np.arange(2, 2 + len(_NODES))
_CHUNK = 8192
"""The one length that is compiled."""
_ROUNDING = 1e-5
"""Of factors in single precision. It must not carry a score at the end of its range past that end."""
_MAX_STEPS = 60
_TOLERANCE = 0.01
"""Of `t`, in units of `K''(t) ** -0.5`."""
_UNDERFLOW = 750
"""An exponent at which a tail is zero in double precision."""
_NEGLIGIBLE = 1e-3
"""The share of a p-value under which its second tail is not worth finding."""


def bernoulli_cumulant(u: Array, mean: Array) -> Array:
    """`log E exp(u (Y - mean))`."""
    largest = jax.lax.stop_gradient(jnp.maximum(u, 0))
    return largest + jnp.log((1 - mean) * jnp.exp(-largest) + mean * jnp.exp(u - largest)) - mean * u


def poisson_cumulant(u: Array, mean: Array) -> Array:
    return mean * (jnp.exp(u) - 1 - u)


def _with_derivatives(cumulant: Cumulant, chunk: Array) -> Array:
    u, mean = chunk

    def with_slope(u: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda u: cumulant(u, mean), (u,), (jnp.ones_like(u),))

    (value, slope), (_, bend) = jax.jvp(with_slope, (u,), (jnp.ones_like(u),))
    return jnp.stack([value, slope, bend])


def _evaluate(cumulant: Cumulant, u: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """`(3, len(u))`: the cumulant function and its first two derivatives."""
    values = np.empty((3, len(u)))
    for at in spans(len(u), _CHUNK):
        chunk, used = np.zeros((2, _CHUNK)), at.stop - at.start
        chunk[:, :used] = u[at], mean[at]
        values[:, at] = run_compiled(_with_derivatives, cumulant, chunk, dtype=chunk.dtype)[:, :used]
    return values


class Responses(NamedTuple):
    """Each row's count is the sum of `size` draws with this `mean`."""

    cumulant: Cumulant
    mean: np.ndarray
    size: np.ndarray
    series: np.ndarray
    """`(powers, n)`: the coefficients of each row's polynomial, from the square up."""

    @classmethod
    def of(cls, cumulant: Cumulant, mean: np.ndarray, size: np.ndarray) -> "Responses":
        """The polynomial interpolates the second derivative, and is integrated twice."""
        bends = _evaluate(cumulant, np.repeat(_NODES, len(mean)), np.tile(mean, len(_NODES)))[2]
        to_series = np.linalg.inv(polynomial.polyvander(_NODES, len(_NODES) - 1)) / (_POWERS * (_POWERS - 1))[:, None]
        return cls(cumulant, mean, size, (to_series @ bends.reshape(len(_NODES), -1) * size).astype(np.float32))


class Scores(NamedTuple):
    """Some scores, each with what its cumulant function needs."""

    observed: np.ndarray
    series: np.ndarray
    """`(scores, powers)`: the polynomial of the small terms."""
    largest_small: np.ndarray
    """The largest `|a_i|` among those."""
    n_large: np.ndarray
    rows: np.ndarray
    factors: np.ndarray
    """The other terms' `i` and `a_i`, score by score."""

    @classmethod
    def of(cls, responses: Responses, factors: np.ndarray, observed: np.ndarray, cut: float) -> "Scores":
        """`factors`, which is overwritten, is `(scores, n)`. It is scaled so that a normal score would have `t = 1`.

        The terms in which `t a_i` is likely to be over `cut` in size are kept apart.
        """
        count, n = factors.shape
        power = np.square(factors)
        largest = np.sqrt(power.max(1))
        limit = np.full(count, cut, factors.dtype)
        if (largest > limit).any():
            typical_jump = 6 * (power * factors).dot(responses.series[1]) / observed
            limit /= _first_guess(typical_jump)
        large, large_factors = np.empty(0, np.intp), np.empty(0)
        if (largest > limit).any():
            large = np.flatnonzero(power > limit[:, None] ** 2)
            large_factors = factors.ravel()[large].astype(np.float64)
            factors.ravel()[large] = power.ravel()[large] = 0
            largest = np.sqrt(power.max(1))
        series = np.empty((count, len(_POWERS)))
        for k, coefficients in enumerate(responses.series):
            if k:
                power *= factors
            series[:, k] = power.dot(coefficients)
        owners, rows = np.divmod(large, n)
        n_large = np.bincount(owners, minlength=count)
        return cls(abs(observed) * (1 - _ROUNDING), series, largest.astype(np.float64), n_large, rows, large_factors)

    def take(self, chosen: np.ndarray) -> "Scores":
        if chosen.all():
            return self
        terms = np.repeat(chosen, self.n_large)
        return Scores._make([field[chosen] for field in self[:4]] + [field[terms] for field in self[4:]])

    def mirrored(self) -> "Scores":
        return self._replace(series=self.series * (-1.0) ** _POWERS, factors=-self.factors)

    def cumulants(self, responses: Responses, t: np.ndarray) -> np.ndarray:
        """`K`, `K'` and `K''`."""
        terms = self.series * np.vander(t, len(_POWERS) + 2, increasing=True)[:, 2:]
        values = np.stack([terms.sum(1), terms @ _POWERS / t, terms @ (_POWERS * (_POWERS - 1)) / t**2])
        if len(self.rows):
            large = _evaluate(responses.cumulant, np.repeat(t, self.n_large) * self.factors, responses.mean[self.rows])
            large *= responses.size[self.rows]
            large[1:] *= self.factors
            large[2] *= self.factors
            values += self._over_large(np.add, large)
        return values

    def start(self) -> np.ndarray:
        """Of the search for `t`."""
        largest = np.maximum(self.largest_small, self._over_large(np.maximum, self.factors))
        return np.minimum(_first_guess(largest), _REACH / self.largest_small)

    def _over_large(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        result, some = np.zeros((*values.shape[:-1], len(self.n_large))), self.n_large > 0
        if some.any():
            result[..., some] = operation.reduceat(values, (self.n_large.cumsum() - self.n_large)[some], axis=-1)
        return result


def _first_guess(jump: np.ndarray) -> np.ndarray:
    """`t`, if the counts were Poisson and every factor were `jump`."""
    jump = jump.clip(1e-9)
    return np.log1p(jump) / jump


def two_sided(responses: Responses, scores: Scores) -> np.ndarray:
    """`P(|S| >= |observed|)`. NaN where the polynomial does not reach far enough, and a lower cut is needed."""
    near, near_is_bound = _upper_tail(responses, scores, np.full(len(scores.observed), _UNDERFLOW))
    far, far_is_bound = _upper_tail(responses, scores.mirrored(), np.fmin(-np.log(_NEGLIGIBLE * near), _UNDERFLOW))
    total = near + far
    # A bound will do for a side that hardly counts.
    return np.where(near * near_is_bound + far * far_is_bound <= 0.02 * total, np.minimum(total, 1), np.nan)


def _upper_tail(responses: Responses, scores: Scores, enough: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And where it is only a bound: `t` lies beyond the polynomial's reach, or the tail is under `exp(-enough)`."""
    t, (value, _, bend), beyond = _saddlepoint(responses, scores, enough)
    exponent = np.maximum(t * scores.observed - value, 0)
    w, v = np.sqrt(2 * exponent), t * np.sqrt(np.maximum(bend, 0))
    # Chernoff's bound holds at any `t`. At the end of the score's range it is exact, and the formula fails.
    bound = np.exp(-exponent)
    return np.where(beyond, bound, np.fmin(special(np).ndtr(-w - np.log(v / w) / w), bound)), beyond


def _saddlepoint(responses: Responses, scores: Scores, enough: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Newton's method on `log K'`, within a bracket: `t`, the cumulants there, and where the search ended short."""
    count = len(scores.observed)
    points, cumulants, beyond = np.empty(count), np.empty((3, count)), np.zeros(count, bool)
    waiting, t, low, high = np.arange(count), scores.start(), np.zeros(count), np.full(count, np.inf)
    for _ in range(_MAX_STEPS):
        points[waiting] = t
        cumulants[:, waiting] = value, slope, bend = scores.cumulants(responses, t)
        short, reach = slope < scores.observed, _REACH / scores.largest_small
        step = np.log(scores.observed / slope) * slope / bend
        found = abs(step) * np.sqrt(bend) < _TOLERANCE
        # Past the end of the score's range there is no root, and the tail falls to zero.
        is_negligible = t * scores.observed - value > enough[waiting]
        beyond[waiting] = stopped = (short & (t >= reach) | is_negligible) & ~found
        going = ~(found | stopped)
        if not going.any():
            break
        low, high = np.where(short, t, low), np.where(short, high, t)
        proposal = np.fmin(t + np.where(short & ~(bend > 0), np.inf, step), np.minimum(3 * t, reach))
        t = np.where((low < proposal) & (proposal < high), proposal, (low + np.minimum(high, 3 * t)) / 2)
        waiting, t, low, high, scores = waiting[going], t[going], low[going], high[going], scores.take(going)
    return points, cumulants, beyond

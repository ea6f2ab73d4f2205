"""The result of `quantreg`."""

from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, namespace, special
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError
from jaxstat.inference.sandwich import Scores, meat
from jaxstat.results.base import derived
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Block, Fitted, at_estimate, finite_part
from jaxstat.results.tables import number


def _lacking(name: str) -> Any:
    def refuse(self: Any, *_: Any) -> Any:
        raise DataError(f"{name} needs a smooth likelihood, and a quantile regression has none")

    return refuse


class QuantileFit(Fit):
    """A regression quantile. Its errors come from a kernel estimate of each row's density at the fit."""

    influence, _studentize = _lacking("influence"), _lacking("a scaled residual")
    cooks_distance = property(_lacking("cooks_distance"))

    @derived
    def quantile(self) -> Array:
        return self._unchecked_data.parameters[..., 0] + 0 * self._solution.nobs

    @derived
    def objective(self) -> Array:
        """The weighted sum of `r * (quantile - (r < 0))`."""

        def check(at: Fitted, block: Block) -> Array:
            residual = at.rows.y - at.eta
            return at.rows.weight * residual * (block.values[0] - (residual < 0))

        return withhold(self._total(check, self.quantile), self._failed)

    @derived
    def scale(self) -> Array:
        """The mean absolute residual, each times its weight."""
        total = self._total(lambda at, _: at.rows.weight * abs(at.rows.y - at.eta))
        return withhold(total / self._solution.nobs, self._failed)

    @derived
    def loglik(self) -> Array:
        """Under asymmetric Laplace errors, as in R."""
        nobs, tau = self._solution.nobs, self.quantile
        xp = namespace(nobs)

        def log_weight(at: Fitted, block: Block) -> Array:
            weights, freq = (1.0 if a is None else xp.where(at.used, a, 1) for a in block.problem[2:4])
            return freq * xp.log(weights) + 0 * at.eta

        return nobs * (xp.log(tau * (1 - tau) * nobs / self.objective) - 1) + self._total(log_weight)

    @property
    def _other_parameters(self) -> int:
        return 0

    @derived
    def _meat(self) -> tuple[Array, Array]:
        return self._by_parts(_powell)

    def _check_profile(self, level: float) -> None:
        _lacking("method='profile'")(self)

    def _kind(self) -> str:
        levels = np.unique(self.quantile)
        return f"Quantile regression ({number(levels[0]) if len(levels) == 1 else 'several quantiles'})"

    def _statistics(self) -> list[str]:
        return [f"Objective {number(self.objective, 6)}; mean absolute residual {number(self.scale)}"]


def _powell(fit: QuantileFit) -> tuple[Array, Array]:
    """Powell's sandwich, with Epanechnikov's kernel and Hall and Sheather's bandwidth."""
    settings, solution = fit._static.settings, fit._solution
    xp, p = namespace(solution.coef, *fit._unchecked_data), solution.coef.shape[-1]
    data = jax.tree.map(xp.asarray, fit._unchecked_data).astype(settings.dtype)
    at, tau = at_estimate(Block(data, solution, ()), settings), xp.asarray(fit.quantile)[..., None]
    weights, freq = (xp.where(at.used, 1 if a is None else a, 0).astype(settings.dtype) for a in data[2:4])
    residual, nobs = weights * (at.rows.y - at.eta), solution.nobs[..., None]
    rounding = weights * float(np.finfo(settings.dtype).eps) ** 0.7 * (abs(at.rows.y) + abs(at.eta))
    residual = xp.where(abs(residual) > rounding, residual, 0)

    z = special(xp).ndtri(tau)
    reach = (1.96**2 * 1.5 * xp.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / nobs) ** (1 / 3)
    reach = xp.minimum(reach, 0.9 * xp.minimum(tau, 1 - tau))
    spread = _spread(residual, freq, nobs)
    width = (special(xp).ndtri(tau + reach) - special(xp).ndtri(tau - reach)) * xp.where(spread > 0, spread, 1)
    density = (0.75 * xp.maximum(1 - (residual / width) ** 2, 0) / width).astype(settings.dtype)

    def whitened(rows: Array) -> Array:
        white = centred_rows(finite_part(data.X[..., rows, :])[0], solution.shift, settings.intercept) @ solution.root
        return white.mT * weights[..., None, rows]

    near = np.flatnonzero(density) if xp is np and density.ndim == 1 else slice(None)
    white, identity = whitened(near), xp.eye(p, dtype=settings.dtype)
    unused = (solution.root == 0).all(-2)[..., None] * identity
    scale, root, singular = balanced_root((white * (freq * density)[..., None, near]) @ white.mT + unused)
    bread = (root / scale[..., None]) @ (root / scale[..., None]).mT
    middle, undefined = (tau * (1 - tau))[..., None] * identity, solution.nobs <= fit.rank
    if data.weights is not None or data.cluster is not None:
        signs = xp.sqrt(tau * (1 - tau)) if data.cluster is None else tau - (residual < 0) - (residual == 0) * tau
        scores = Scores(whitened(slice(None)) * signs.astype(settings.dtype)[..., None, :], freq)
        middle, undefined = meat("HC0", scores, fit.rank, data.cluster, data.copies)
    return bread @ middle @ bread, undefined | singular | ~(spread[..., 0] > 0)


def _spread(residual: Array, freq: Array, nobs: Array) -> Array:
    """The smaller of the standard deviation and its normal equivalent from the quartiles, unless those coincide."""
    xp = namespace(residual)
    mean = (freq * residual).sum(-1, keepdims=True) / nobs
    deviation = xp.sqrt((freq * (residual - mean) ** 2).sum(-1, keepdims=True) / nobs)
    order = xp.argsort(residual, axis=-1)
    ranks = xp.cumsum(xp.take_along_axis(freq, order, -1), -1)
    places = xp.stack([xp.argmax(ranks >= share * nobs, -1) for share in (0.25, 0.75)], -1)
    quartiles = xp.diff(xp.take_along_axis(residual, xp.take_along_axis(order, places, -1), -1), axis=-1) / 1.34
    return xp.where(quartiles > 0, xp.minimum(deviation, quartiles), deviation)

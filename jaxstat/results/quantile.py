"""The result of `quantreg`."""

from typing import Any

import numpy as np

from jaxstat.backend import Array, namespace, special
from jaxstat.engine.likelihood import solve_with
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.predictor import product, whitened
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError
from jaxstat.inference.sandwich import Meat, Scores, meat, tally
from jaxstat.results.base import derived
from jaxstat.results.fit import Fit
from jaxstat.results.rows import Fitted
from jaxstat.results.scores import blind_spots
from jaxstat.results.tables import number


def _lacking(name: str) -> Any:
    def refuse(self: Any, *_: Any) -> Any:
        raise DataError(f"{name} needs a smooth likelihood, and a quantile regression has none")

    refuse.__doc__ = "An error: it needs a smooth likelihood."
    return refuse


class QuantileFit(Fit):
    """A regression quantile. Its errors come from a kernel estimate of each row's density at the fit."""

    influence, _studentize = _lacking("influence"), _lacking("a scaled residual")
    cooks_distance = property(_lacking("cooks_distance"))

    @derived
    def quantile(self) -> Array:
        """The one that was fitted."""
        return self._fixed.parameters[..., 0] + 0 * self._solution.nobs

    @derived
    def objective(self) -> Array:
        """The weighted sum of `r * (quantile - (r < 0))`."""

        def check(at: Fitted, tau: Array) -> Array:
            residual = at.rows.y - at.eta
            return at.rows.weight * residual * (tau - (residual < 0))

        return withhold(self._total(check, self.quantile), self._failed)

    @derived
    def scale(self) -> Array:
        """The mean absolute residual, each times its weight."""
        total = self._total(lambda at: at.rows.weight * abs(at.rows.y - at.eta))
        return withhold(total / self._solution.nobs, self._failed)

    @derived
    def loglik(self) -> Array:
        """Under asymmetric Laplace errors, as in R."""
        nobs, tau = self._solution.nobs, self.quantile
        xp = namespace(nobs)

        def log_weight(at: Fitted) -> Array:
            weights, freq = (1.0 if a is None else xp.where(at.used, a, 1) for a in at.data[2:4])
            return freq * xp.log(weights) + 0 * at.eta

        return nobs * (xp.log(tau * (1 - tau) * nobs / self.objective) - 1) + self._total(log_weight)

    @property
    def _other_parameters(self) -> int:
        return 0

    @derived
    def _meat(self) -> Meat:
        return self._by_parts(_powell)

    def _check_profile(self, level: float) -> None:
        _lacking("method='profile'")(self)

    def _kind(self) -> str:
        levels = np.unique(self.quantile)
        return f"Quantile regression ({number(levels[0]) if len(levels) == 1 else 'several quantiles'})"

    def _statistics(self) -> list[str]:
        return [f"Objective {number(self.objective, 6)}; mean absolute residual {number(self.scale)}"]


def _powell(fit: QuantileFit) -> Meat:
    """Powell's sandwich, with Epanechnikov's kernel and Hall and Sheather's bandwidth."""
    settings, solution = fit._static.settings, fit._solution
    xp, p = namespace(solution.coef, *fit._data), solution.coef.shape[-1]
    at, tau = fit._at_estimate(fit._data), xp.asarray(fit.quantile)[..., None]
    data = at.data
    weights, freq = (xp.where(at.used, 1 if a is None else a, 0).astype(settings.dtype) for a in data[2:4])
    residual, share = _beyond_rounding(at, freq), weights * freq
    # Each row's window follows a linear fit of the residuals' size.
    X, total = data.X, share.sum(-1, keepdims=True)
    sizes = share * xp.minimum(abs(residual), 20 * _spread(residual, freq))
    mean = sizes.sum(-1, keepdims=True)
    moment = xp.concatenate([mean[..., : settings.intercept], (sizes[..., None, :] @ X)[..., 0, :]], -1)
    slopes = solve_with(solution.root, moment - mean * solution.shift)
    local = xp.maximum(product(X, slopes, solution.shift, settings.intercept), mean / total / 4)
    local = xp.where(local > 0, local, 1)

    z, effective = special(xp).ndtri(tau), total**2 / (share * weights).sum(-1, keepdims=True)
    reach = (1.96**2 * 1.5 * xp.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / effective) ** (1 / 3)
    reach, spread = xp.minimum(reach, 0.9 * xp.minimum(tau, 1 - tau)), _spread(residual / local, freq)
    width = (special(xp).ndtri(tau + reach) - special(xp).ndtri(tau - reach)) * xp.where(spread > 0, spread, 1) * local
    density = (0.75 * xp.maximum(1 - (residual / width) ** 2, 0) / width).astype(settings.dtype)

    def in_basis(rows: Array) -> Array:
        return whitened(X[..., rows, :], solution.root, solution.shift, settings.intercept)

    near = np.flatnonzero(density) if xp is np and density.ndim == 1 else slice(None)
    white, identity = in_basis(near), xp.eye(p, dtype=settings.dtype)
    unused = (solution.root == 0).all(-2)[..., None] * identity
    scale, root, singular = balanced_root((white * (share * density)[..., None, near]) @ white.mT + unused)
    bread = (root / scale[..., None]) @ (root / scale[..., None]).mT
    middle, undefined = (tau * (1 - tau))[..., None] * identity, solution.nobs <= fit.rank
    clusters = None
    if data.weights is not None or data.cluster is not None:
        signs = xp.sqrt(tau * (1 - tau)) if data.cluster is None else tau - (residual < 0) - (residual == 0) * tau
        scores = Scores(in_basis(slice(None)) * (weights * signs).astype(settings.dtype)[..., None, :], freq)
        middle, undefined, _, clusters, _ = meat("HC0", tally("HC0", scores, data.cluster, data.copies), fit.rank)
    blind = None if clusters is None else blind_spots(fit, solution.root)
    return Meat(bread @ middle @ bread, undefined | singular | ~(spread[..., 0] > 0), None, clusters, blind)


def _beyond_rounding(at: Fitted, freq: Array) -> Array:
    """The residuals, with zero for those of the size of the data's rounding or the solver's."""
    xp, eps = namespace(at.eta), float(np.finfo(at.eta.dtype).eps)
    residual, size = xp.where(at.used, at.rows.y - at.eta, 0), xp.where(at.used, abs(at.rows.y), 0)
    logs = (freq * xp.log(xp.where(size > 0, size, 1))).sum(-1) / (freq * (size > 0)).sum(-1)
    scale = xp.fmin((freq * abs(residual)).sum(-1) / freq.sum(-1), 1e3 * xp.exp(logs))[..., None]
    return xp.where(abs(residual) > 2 * eps * size + eps**0.7 * scale, residual, 0)


def _spread(residual: Array, freq: Array) -> Array:
    """The smaller of the standard deviation and its normal equivalent from the quartiles, unless those coincide."""
    xp, nobs = namespace(residual), freq.sum(-1, keepdims=True)
    mean = (freq * residual).sum(-1, keepdims=True) / nobs
    deviation = xp.sqrt((freq * (residual - mean) ** 2).sum(-1, keepdims=True) / nobs)
    order = xp.argsort(residual, axis=-1)
    ranks = xp.cumsum(xp.take_along_axis(freq, order, -1), -1)
    places = xp.stack([xp.argmax(ranks >= share * nobs, -1) for share in (0.25, 0.75)], -1)
    quartiles = xp.diff(xp.take_along_axis(residual, xp.take_along_axis(order, places, -1), -1), axis=-1) / 1.34
    return xp.where(quartiles > 0, xp.minimum(deviation, quartiles), deviation)

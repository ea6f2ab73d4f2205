"""`linear_predictor`."""

from typing import Any

import jax
import numpy as np

from jaxstat.backend import Array, is_traced, namespace
from jaxstat.data.variables import Variables, read_moments
from jaxstat.engine.linalg import balanced_root
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, is_whole
from jaxstat.models.options import read_precision
from jaxstat.results.base import Result, computed, derived
from jaxstat.results.multiple import correlation
from jaxstat.results.tables import Summary, member_index, number


def linear_predictor(mean: Any, cov: Any, response: Any = (0,)) -> "LinearPredictor":
    """The best linear predictor of some variables from the others, given their joint `mean` and `cov`.

    `response` lists positions, or names if the input is pandas. Leading axes are a batch.
    """
    dtype, form = read_precision(None, mean, cov)
    cov, (mean,), variables = read_moments(cov, dtype, mean=mean)
    xp, names = namespace(mean, cov), variables.names
    lead = np.broadcast_shapes(mean.shape[:-1], cov.shape[:-2])
    cov = cov if lead == cov.shape[:-2] else xp.broadcast_to(cov, lead + cov.shape[-2:])
    chosen = _positions(response, names)
    others = np.flatnonzero(np.bincount(chosen, minlength=len(names)) == 0)

    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        scale, root, singular = balanced_root(cov.take(others, -2).take(others, -1))
        if not is_traced(singular) and singular.ndim == 0 and singular:
            j = next(j for j in range(len(others)) if balanced_root(cov[np.ix_(*[others[: j + 1]] * 2)])[2])
            raise DataError(f"the predictor '{names[others[j]]}' is constant, or collinear with those before it")
        root, own = root / scale[..., None], cov[..., chosen[:, None], chosen]
        white = root.mT @ cov[..., others[:, None], chosen]
        coef = root @ white
        intercept = mean[..., chosen] - (mean[..., None, others] @ coef)[..., 0, :]
    labels = (
        tuple(names[j] for j in chosen),
        Variables(len(others), tuple(names[j] for j in others) if variables.given else None),
        tuple(names[j] for j in others),
    )
    result = LinearPredictor(labels, (intercept, coef, own, white.mT @ white, singular))
    return form.deliver(result)


def _positions(response: Any, names: list[str]) -> np.ndarray:
    wanted = [response] if np.ndim(response) == 0 else list(response)
    positions = [names.index(name) if isinstance(name, str) and name in names else name for name in wanted]
    known = all(is_whole(j, -len(names)) and j < len(names) for j in positions)
    if not (known and 0 < len({j % len(names) for j in positions}) == len(positions) < len(names)):
        raise DataError(
            f"response must list some, but not all, of the {len(names)} variables, each once; got {response!r}"
        )
    return np.array(positions) % len(names)


class LinearPredictor(Result):
    """For `m` responses and `r` predictors. A member of a batch whose predictors are collinear is NaN."""

    _static: tuple[tuple[str, ...], Variables, tuple[str, ...]]

    @property
    def responses(self) -> list[str]:
        """Their names."""
        return list(self._static[0])

    @property
    def names(self) -> list[str]:
        """Of the predictors."""
        return list(self._static[2])

    @derived
    def intercept(self) -> Array:
        """`(m,)`."""
        return withhold(self._arrays[0], self._arrays[4][..., None])

    @derived
    def coef(self) -> Array:
        """`(r, m)`."""
        return withhold(self._arrays[1], self._arrays[4][..., None, None])

    @derived
    def residual_cov(self) -> Array:
        """`(m, m)`: the covariance of the predictions' errors."""
        _, _, total, explained, singular = self._arrays
        return withhold(total - explained, singular[..., None, None])

    @derived
    def multiple_correlation(self) -> Array:
        """Of each response with its predictor."""
        _, _, total, explained, singular = self._arrays
        xp = namespace(total, explained)
        total, explained = (xp.diagonal(matrix, axis1=-2, axis2=-1) for matrix in (total, explained))
        return withhold(xp.sqrt(xp.minimum(explained / total, 1)), singular[..., None])

    @derived
    def partial_correlation(self) -> Array:
        """NaN for a response that is predicted exactly."""
        _, _, total, explained, singular = self._arrays
        left = total - explained
        rounding = float(np.finfo(left.dtype).eps) ** 0.85 * abs(total) * np.eye(left.shape[-1])
        return withhold(correlation(namespace(left).where(abs(left) <= rounding, 0, left)), singular[..., None, None])

    @computed
    def predict(self, new: Any) -> Array:
        """From rows of the predictors, `(k, r)`, to `(k, m)`. A frame is read by name if the input had names."""
        values = self._static[1].read(new) @ self.coef + self.intercept[..., None, :]
        return values[..., 0, :] if np.ndim(new) == 1 and len(self.names) > 1 else values

    def table(self) -> Any:
        """The intercept and the slopes, by `term`, with a column for each response."""
        import pandas as pd

        cells = np.concatenate([self.intercept[..., None, :], self.coef], -2)
        index = member_index(cells.shape[:-2], pd.Index(["Intercept", *self.names], name="term"))
        return pd.DataFrame(cells.reshape(-1, cells.shape[-1]), index, self.responses)

    def _describe(self) -> Summary:
        first = (0,) * (self.coef.ndim - 2)
        fields = [self.intercept[first], *self.coef[first], self.multiple_correlation[first]]
        titles = ("Intercept", *self.names, "Multiple correlation")
        rows = [(title, *map(number, values)) for title, values in zip(titles, fields, strict=True)]
        return Summary(
            "Best linear predictor", ["", *self.responses], rows, ["The first member is shown"] * bool(first)
        )

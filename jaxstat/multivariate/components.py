"""The result of `pca`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.inputs import design_array, open_frame
from jaxstat.data.limits import check_width
from jaxstat.data.matching import numbers_by_label, shares_labels
from jaxstat.data.variables import Variables
from jaxstat.engine.predictor import is_near_origin
from jaxstat.engine.spectra import spectral_rounding
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.inference.distributions import f_critical
from jaxstat.inference.estimate import check_level
from jaxstat.multivariate.base import AnalysisWithRows, Kept, check_members, map_rows
from jaxstat.multivariate.spectrum import Spectrum
from jaxstat.results.base import computed, derived
from jaxstat.results.region import Region
from jaxstat.results.tables import Summary, count, member_index, number

if TYPE_CHECKING:
    import pandas as pd

_PRINTED = 8


class Setup(NamedTuple):
    variables: Variables
    kept: Kept
    n_components: int
    standardize: bool
    has_mean: bool = True
    has_nobs: bool = True


class PCA(AnalysisWithRows):
    """Principal components, largest first. In a batch every number has a leading member axis."""

    _static: Setup
    _arrays: tuple[Spectrum, tuple[Array]]

    @property
    def n_components(self) -> int:
        """How many were kept."""
        return self._static.n_components

    @derived
    def nobs(self) -> Array:
        """The number of rows."""
        self._need("nobs", "nobs")
        return self._arrays[0].nobs.astype(int)

    @derived
    def mean(self) -> Array:
        """Of each variable."""
        self._need("mean", "mean")
        return self._unless_failed(self._arrays[0].mean)

    @derived
    def scale(self) -> Array:
        """What each variable is divided by: its standard deviation, or 1."""
        return self._unless_failed(self._arrays[0].scale)

    @derived
    def variances(self) -> Array:
        """`(k,)`: the eigenvalues, with divisor `n - 1`."""
        return self._unless_failed(self._arrays[0].values[..., : self.n_components])

    @derived
    def proportion(self) -> Array:
        """Of the total variance."""
        values = self._arrays[0].values
        return self._unless_failed((values / values.sum(-1, keepdims=True))[..., : self.n_components])

    @derived
    def loadings(self) -> Array:
        """`(p, k)`: unit columns, each with its largest entry positive."""
        return self._unless_failed(self._arrays[0].vectors[..., : self.n_components])

    @derived
    def correlations(self) -> Array:
        """`(p, k)`: of each variable with each component."""
        values, vectors = self._arrays[0][:2]
        xp, variance = namespace(values), vectors**2 @ values[..., None]
        constant = variance <= spectral_rounding(values) ** 2 * values[..., :1, None]
        covariance = vectors * xp.sqrt(xp.where(values > 0, values, 1))[..., None, :] * (values > 0)[..., None, :]
        found = withhold(covariance / xp.sqrt(xp.where(constant, 1, variance)), constant)
        return self._unless_failed(found[..., : self.n_components])

    @derived
    def scores(self) -> Array:
        """`transform` of the data themselves."""
        return self._scores(self._own_data("scores")[0])

    @computed
    def transform(self, X: Any) -> Array:
        """The scores of new rows, `(n, k)`; NaN in a row with a missing value."""
        self._need("mean", "transform")
        return self._scores(self._static.variables.read_finite(X, "X"))

    def _scores(self, X: Array) -> Array:
        def of_rows(rows: Array, spectrum: Spectrum) -> Array:
            weights = spectrum.vectors[..., : self.n_components] / spectrum.scale[..., None]
            if (
                namespace(rows, weights) is np
                and rows.ndim == weights.ndim == 2
                and is_near_origin(rows, spectrum.mean)
            ):
                return rows @ weights - spectrum.mean @ weights
            return (rows - spectrum.mean[..., None, :]) @ weights

        return self._unless_failed(map_rows(of_rows, X, self._arrays[0]))

    @computed
    def inverse_transform(self, scores: Any) -> Array:
        """The rows, in the variables' own units, with these scores on the first components, or on PC1, PC2, ..."""
        self._need("mean", "inverse_transform")
        titles = [f"PC{i + 1}" for i in range(self.n_components)]
        scores = numbers_by_label(scores, titles, "scores", fill=0) if shares_labels(scores, titles) else scores
        frame = open_frame(scores)
        is_one_row = frame is None and np.ndim(scores) == 1 and len(scores) <= self.n_components
        scores = design_array(scores, "scores") if frame is None else frame.matrix(frame.names).T
        scores = scores.mT if is_one_row else scores
        check_members(scores, self._failed.shape)
        if scores.shape[-1] > self.n_components:
            raise DataError(f"scores has {scores.shape[-1]} columns, but there are {self.n_components} components")
        weights = self.loadings[..., : scores.shape[-1]] * self.scale[..., None]
        return scores @ weights.mT + self.mean[..., None, :]

    @computed
    def choose(self, rule: Any) -> Array:
        """How many components to keep: by `"kaiser"`, by `"elbow"`, or to reach a share of the variance."""
        spectrum, p = self._arrays[0], len(self.names)
        xp = namespace(spectrum.values)
        values = spectrum.values / spectrum.values.sum(-1, keepdims=True)
        slack = 64 * float(np.finfo(values.dtype).eps)
        if not isinstance(rule, str):
            if not (isinstance(rule, (int, float, np.number)) and not isinstance(rule, bool) and 0 < float(rule) <= 1):
                raise DataError(f"rule must be 'kaiser', 'elbow' or a share between 0 and 1; got {rule!r}")
            found = (xp.cumsum(values, -1) < rule - slack).sum(-1) + 1
        elif rule == "kaiser":
            found = (values > 1 / p + slack).sum(-1)
        else:
            check_choice("rule", rule, ("kaiser", "elbow"))
            along = np.linspace(0, 1, values.shape[-1])
            depth = values[..., :1] * (1 - along) + values[..., -1:] * along - values
            found = xp.argmax(depth >= depth.max(-1, keepdims=True) - slack, -1)
        found = xp.where(self._failed, -1, found)
        return int(found) if xp is np and found.ndim == 0 else found

    @computed
    def variance_confint(self, level: float = 0.95, method: str = "ratio") -> Array:
        """`(k, 2)` large-sample limits for normal data, `"ratio"` or `"wald"`; NaN for variances that tie."""
        check_choice("method", method, ("ratio", "wald"))
        spectrum, k = self._arrays[0], self.n_components
        xp, tied = namespace(spectrum.values), spectrum.tied()[..., :k]
        values, multiple = xp.where(tied, 1, spectrum.values[..., :k]), self._multiple(level, 1)[..., None]
        spread = xp.sqrt(xp.where(tied, 1, spectrum.value_variances(k, self._static.standardize)))
        change = (multiple * spread / values)[..., None] * np.array([-1, 1], values.dtype)
        if method == "wald":
            return withhold(values[..., None] * (1 + change), tied[..., None])
        limits = withhold(values[..., None] / xp.where(change < 1, 1 - change, 1), change >= 1, np.inf)
        return withhold(limits, tied[..., None])

    @computed
    def loading_confint(self, k: int = 0, level: float = 0.95) -> Array:
        """`(p, 2)` large-sample limits for the loadings of component `k`, from 0; NaN if its variance ties."""
        multiple, spectrum = self._multiple(level, 1)[..., None], self._arrays[0]
        first, second = spectrum.vector_covariance(self._component(k), slice(None), self._static.standardize)
        xp, variance = namespace(first), (first * second).sum(-1)
        half = multiple * xp.sqrt(xp.where(variance > 0, variance, 1)) * (variance > 0)
        limits = xp.stack([spectrum.vectors[..., k] - half, spectrum.vectors[..., k] + half], -1)
        return withhold(limits, spectrum.tied()[..., k, None, None])

    @computed
    def loading_region(self, k: int = 0, rows: Any = (0, 1), level: float = 0.95) -> Region:
        """The joint region of some loadings of component `k`. `rows` are names or positions, and cannot be all."""
        names, spectrum, wanted = self.names, self._arrays[0], [rows] if np.ndim(rows) == 0 else list(rows)
        chosen = [names.index(row) if isinstance(row, str) and row in names else row for row in wanted]
        if not (
            all(is_whole(j, 0) and j < len(names) for j in chosen) and 0 < len(set(chosen)) == len(chosen) < len(names)
        ):
            raise DataError(
                f"rows must list some variables, each once, and not all, as their squares add up to 1; got {rows!r}"
            )
        multiple, index = self._multiple(level, len(chosen)), np.array(chosen)
        first, second = spectrum.vector_covariance(self._component(k), index, self._static.standardize)
        titles = [names[j] for j in chosen]
        return Region.of(titles, spectrum.vectors[..., index, k], first @ second.mT, multiple, spectrum.tied()[..., k])

    def _multiple(self, level: float, dimension: int) -> Array:
        check_level(level)
        self._need("nobs", "a confidence limit")
        if self._static.standardize:
            check_width(len(self.names), " for limits on standardized components")
        nobs = self._arrays[0].nobs
        return ((dimension * f_critical(1 - level, dimension, np.inf) / nobs) ** 0.5).astype(nobs.dtype)

    def _component(self, k: Any) -> int:
        if not (is_whole(k, 0) and k < self.n_components):
            raise DataError(f"the component must be from 0 to {self.n_components - 1}; got {k!r}")
        return k

    def _need(self, option: str, purpose: str) -> None:
        if not getattr(self._static, f"has_{option}"):
            raise DataError(f"{purpose} needs the data's {option}: pass {option}= to pca_from_cov")

    def table(self) -> "pd.DataFrame":
        """By component: its variance, and its own and cumulative shares."""
        import pandas as pd

        pca = self._on_host
        fields = {"variance": pca.variances, "proportion": pca.proportion, "cumulative": pca.proportion.cumsum(-1)}
        index = member_index(self._failed.shape, pd.RangeIndex(self.n_components, name="component"))
        return pd.DataFrame({name: values.ravel() for name, values in fields.items()}, index)

    def _describe_one(self) -> Summary:
        k, p = min(self.n_components, _PRINTED), len(self.names)
        fields = [self.variances, self.proportion, self.proportion.cumsum(), *self.loadings[:30]]
        titles = ["Variance", "Proportion", "Cumulative", *self.names[:30]]
        rows = [
            (title, *(number(value, 4) for value in values[:k])) for title, values in zip(titles, fields, strict=True)
        ]
        notes = [f"{count(self.nobs)} observations"] if self._static.has_nobs else []
        notes += [f"{k} of {self.n_components} components and {min(p, 30)} of {p:,} variables are shown"] * (
            k < self.n_components or p > 30
        )
        title = f"Principal components of the {'correlation' if self._static.standardize else 'covariance'} matrix"
        return Summary(title, ["", *(f"PC{i + 1}" for i in range(k))], [*rows[:3], ("",) * (k + 1), *rows[3:]], notes)

"""The results of `lda` and `qda`: the rule for normal classes whose moments are estimated."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.variables import Variables
from jaxstat.engine.products import squared_distances
from jaxstat.engine.spectra import is_dwarfed, orient, singular
from jaxstat.engine.withhold import withhold
from jaxstat.multivariate.base import AnalysisWithRows, Kept, map_rows
from jaxstat.multivariate.rules import TrainedRule, decide, normalise
from jaxstat.results.base import HOST, computed, derived
from jaxstat.results.tables import Summary, aligned, count, member_index, number

if TYPE_CHECKING:
    import pandas as pd


class Setup(NamedTuple):
    variables: Variables
    kept: Kept
    classes: tuple
    response: str


class Classes(NamedTuple):
    """Every number is finite. `cov` and `root` have one class alone where they are pooled."""

    means: Array
    counts: Array
    cov: Array
    root: Array
    """Triangular; `root @ root.T` is the inverse of `cov`."""
    priors: Array
    costs: Array
    n_missing: Array
    status: Array


class Discriminant(AnalysisWithRows, TrainedRule):
    """In a batch every number has a leading member axis."""

    _static: Setup
    _arrays: tuple[Classes, tuple[Array, Array]]
    _title: str

    @property
    def _labels(self) -> tuple:
        return self._static.classes

    @derived
    def priors(self) -> Array:
        """The classes' chances before a row is seen."""
        return self._arrays[0].priors

    @derived
    def costs(self) -> Array:
        """At `[i, k]`, the cost of calling class `i` class `k`."""
        return self._arrays[0].costs

    @derived
    def means(self) -> Array:
        """`(g, p)`."""
        return self._unless_failed(self._arrays[0].means)

    @derived
    def counts(self) -> Array:
        """The complete rows in each class."""
        return self._arrays[0].counts.astype(int)

    @derived
    def nobs(self) -> Array:
        """The complete rows."""
        return self.counts.sum(-1)

    @derived
    def n_missing(self) -> Array:
        """The rows dropped for a missing value or label."""
        return self._arrays[0].n_missing.astype(int)

    def _log_densities(self, rows: Array, classes: Classes, codes: Array) -> Array:
        """Up to a constant in each row. Given the rows' `codes`, each is left out of the estimates."""
        raise NotImplementedError

    def _posterior(self, new: Any, left_out: bool = False) -> Array:
        X, codes = self._own_data("") if new is None else (self._static.variables.read(new), None)

        def of_rows(rows: Array, classes: Classes, own: Array = None) -> Array:
            xp = namespace(rows, classes.means, own)
            size = rows @ xp.ones((rows.shape[-1], 1), rows.dtype)
            known = xp.isfinite(size) & (own is None or own[..., None] >= 0)
            if xp is np and not known.all() and new is not None and rows.ndim == 2:
                self._static.variables.refuse_not_finite(X, False)
            rows = rows if xp is np and known.all() else xp.where(known, rows, classes.means[..., :1, :])
            terms = self._log_densities(rows, classes, own if left_out else None)
            return withhold(normalise(terms + xp.log(classes.priors)[..., None, :]), ~known)

        return self._unless_failed(map_rows(of_rows, X, self._arrays[0], *([] if codes is None else [codes])))

    def _confusion(self, left_out: bool) -> Array:
        codes, g = self._own_data("")[1], len(self._labels)
        decisions = decide(self._posterior(None, left_out), self.costs)
        xp = namespace(codes, decisions)
        if xp is np and decisions.ndim == 1:
            counts = np.bincount((codes * g + decisions)[(codes >= 0) & (decisions >= 0)], minlength=g * g).reshape(
                g, g
            )
        else:
            true, called = ((side[..., None] == np.arange(g)).astype(self.costs.dtype) for side in (codes, decisions))
            counts = true.mT @ called
        return (
            counts.astype(int) if self._place == HOST and not self._failed.any() else self._unless_failed(1.0 * counts)
        )

    def table(self) -> "pd.DataFrame":
        """By class: its rows, its prior and its means."""
        import pandas as pd

        fit = self._on_host
        cells = np.concatenate([fit.counts[..., None], fit.priors[..., None], fit.means], -1)
        index = member_index(self._failed.shape, pd.Index(self._labels, name="class", tupleize_cols=False))
        return pd.DataFrame(cells.reshape(-1, cells.shape[-1]), index, ["count", "prior", *self.names])

    def _describe_one(self) -> Summary:
        names, shown = list(map(str, self._labels)), self.names[:8]
        fields = zip(names, self.counts, self.priors, self.means, strict=True)
        rows = [(name, count(size), number(prior, 4), *map(number, means[:8])) for name, size, prior, means in fields]
        dropped = f"; {self.n_missing:,} dropped for missing values" if self.n_missing else ""
        notes = [f"{self.nobs:,} observations{dropped}. The columns after the prior are means"]
        if not self._failed and len(names) <= 12:
            lines = [(name, *map(count, row)) for name, row in zip(names, self.confusion(), strict=True)]
            notes += ["", "Decisions (columns) for each class (rows)", *aligned([("", *names), *lines], 1), ""]
        errors = [number(self.error_rate(method), 4) for method in ("apparent", "loo")]
        notes.append(f"Error rate: apparent {errors[0]}, leave-one-out {errors[1]}")
        return Summary(f"{self._title}: {self._static.response}", ["", "rows", "prior", *shown], rows, notes)


def _own_class(classes: Classes, codes: Array) -> tuple[Array, Array]:
    """A mask of each row's class, and by how much leaving the row out stretches its distance from that mean."""
    xp = namespace(codes, classes.counts)
    own = codes[..., None] == np.arange(classes.counts.shape[-1])
    size = xp.where(own, classes.counts[..., None, :], 0).sum(-1, keepdims=True)
    return own, xp.where(size > 1, size / xp.maximum(size - 1, 1), 0)


class LDA(Discriminant):
    """Linear discriminant analysis."""

    _title = "Linear discriminant analysis"

    @derived
    def cov(self) -> Array:
        """Pooled within the classes, with divisor `n - g`."""
        return self._unless_failed(self._arrays[0].cov[..., 0, :, :])

    @derived
    def mahalanobis(self) -> Array:
        """`(g, g)`: the squared distances between the classes' means."""
        centres = _whitened_means(self._arrays[0])[1]
        return self._unless_failed(((centres[..., None, :] - centres[..., None, :, :]) ** 2).sum(-1))

    @derived
    def _fisher(self) -> tuple[Array, Array]:
        classes, size = self._arrays[0], min(len(self._labels) - 1, len(self.names))
        lengths, vectors = singular((_whitened_means(classes)[1] * classes.priors[..., None] ** 0.5).mT)
        return lengths[..., :size] ** 2, orient(classes.root[..., 0, :, :] @ vectors[..., :size])

    @derived
    def discriminants(self) -> Array:
        """`(p, s)`: Fisher's functions, which part the means the most and have variance 1 within the classes."""
        return self._unless_failed(self._fisher[1])

    @derived
    def proportion(self) -> Array:
        """Each of Fisher's functions' share of the variance between the classes."""
        return self._unless_failed(self._fisher[0] / self._fisher[0].sum(-1, keepdims=True))

    @computed
    def transform(self, new: Any = None) -> Array:
        """`(k, s)`: Fisher's functions at new rows, or at the fit's own, about the mean of the classes."""
        X = self._own_data("")[0] if new is None else self._static.variables.read_finite(new)
        return (X - _whitened_means(self._arrays[0])[0]) @ self.discriminants

    def _log_densities(self, rows: Array, classes: Classes, codes: Array) -> Array:
        (middle, centres), root = _whitened_means(classes), classes.root[..., 0, :, :]
        xp, lengths = namespace(rows, root, codes), (centres**2).sum(-1)[..., None, :]
        # Beside a class that is far off, products would lose the differences between the others.
        far = xp is not np or is_dwarfed(1, lengths.max())
        if codes is None and far:
            return -squared_distances((rows - middle) @ root, centres) / 2
        if codes is None:
            return (rows - middle) @ (root @ centres.mT) - lengths / 2
        white, (own, stretch) = (rows - middle) @ root, _own_class(classes, codes)
        left = white - own.astype(white.dtype) @ centres
        square = xp.vecdot(left, left)[..., None]
        # Of the row's distance from each mean: its squared length, and its product with what its own mean leaves.
        distance = (
            squared_distances(white, centres)
            if far
            else xp.vecdot(white, white)[..., None] - 2 * white @ centres.mT + lengths
        )
        distance = xp.where(own, stretch**2 * square, distance)
        along = xp.where(own, stretch * square, xp.vecdot(white, left)[..., None] - left @ centres.mT)
        df = (classes.counts.sum(-1) - own.shape[-1])[..., None, None]
        rest = xp.maximum(df - stretch * square, 1e-12 * df)
        distance = (distance + stretch * along**2 / rest) * (df - (stretch > 0)) / df
        return xp.where(own & (stretch == 0), -xp.inf, -distance / 2)


def _whitened_means(classes: Classes) -> tuple[Array, Array]:
    middle = classes.priors[..., None, :] @ classes.means
    return middle, (classes.means - middle) @ classes.root[..., 0, :, :]


class QDA(Discriminant):
    """Quadratic discriminant analysis."""

    _title = "Quadratic discriminant analysis"

    @derived
    def cov(self) -> Array:
        """`(g, p, p)`: each class's own."""
        return self._unless_failed(self._arrays[0].cov)

    def _log_densities(self, rows: Array, classes: Classes, codes: Array) -> Array:
        xp, p = namespace(rows, classes.root, codes), rows.shape[-1]
        whites = (
            (rows - classes.means[..., k, None, :]) @ classes.root[..., k, :, :] for k in range(len(self._labels))
        )
        distance = xp.stack([xp.einsum("...p,...p->...", white, white) for white in whites], -1)
        volume = -2 * xp.log(xp.diagonal(classes.root, axis1=-2, axis2=-1)).sum(-1)[..., None, :]
        if codes is None:
            return -(distance + volume) / 2
        own, stretch = _own_class(classes, codes)
        df = classes.counts[..., None, :] - 1
        rest = 1 - stretch * distance / df
        # Without the row, its class may lie in a plane that the row is off.
        flat = (rest < float(np.finfo(rest.dtype).eps) ** 0.65) | (df <= p)
        rest, shrink = xp.where(flat, 1, rest), xp.where(flat, 1, (df - 1) / df)
        alone = shrink * stretch**2 * distance / rest + xp.log(rest) - p * xp.log(shrink)
        return -(xp.where(own, xp.where(flat, xp.inf, alone), distance) + volume) / 2

"""Wald inference on any estimate: a fit's coefficients, a contrast, a function of them, marginal effects."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, allowing, is_traced, namespace
from jaxstat.data.arrays import as_numbers
from jaxstat.data.matching import labels_of, numbers_by_label, row_labels_of, rows_by_label, shares_labels
from jaxstat.engine.linalg import trusted_root
from jaxstat.errors import DataError, is_whole
from jaxstat.families.staging import stage
from jaxstat.inference.estimate import Estimate, Test
from jaxstat.inference.hypotheses import parse_rows
from jaxstat.results.base import TRACED, Result, computed, derived
from jaxstat.results.region import Region
from jaxstat.results.report import describe, frame_of
from jaxstat.results.tables import Summary

if TYPE_CHECKING:
    import pandas as pd


class Inference(Result):
    """In a batch, every number has a leading member axis."""

    @property
    def names(self) -> list[str]:
        raise NotImplementedError

    @derived
    def _estimate(self) -> Estimate:
        raise NotImplementedError

    @property
    def _marginal(self) -> Estimate:
        """It need be right only for each entry alone."""
        return self._estimate

    @property
    def _member_labels(self) -> tuple | None:
        return None

    def _for_tests(self, estimate: Estimate) -> Estimate:
        """Marked if the fit is exact. To know that may take a pass over the rows, which errors alone do not need."""
        return estimate

    def _combine(self, rows: Array) -> Estimate:
        """The estimate of `rows @ coef`."""
        return self._estimate.combine(rows)

    @property
    def _layout(self) -> Any:
        """How `coef` becomes what `delta` passes to the user's function, if that is not the vector itself."""
        return None

    @derived
    def coef(self) -> Array:
        """The estimates, in the order of `names`."""
        return self._marginal.coef()

    @derived
    def estimated(self) -> Array:
        """Which coefficients have a finite estimate."""
        return namespace(self.coef).isfinite(self.coef)

    @derived
    def se(self) -> Array:
        """Standard errors; NaN where there is none."""
        return self._marginal.se()

    @derived
    def cov(self) -> Array:
        """`(p, p)`: the estimates' covariance."""
        return self._estimate.cov()

    @derived
    def stat(self) -> Array:
        """t where a dispersion is estimated or there are clusters, else z."""
        return self._for_tests(self._marginal).stat()

    @derived
    def pvalue(self) -> Array:
        """Two-sided, that each entry is zero."""
        return self._for_tests(self._marginal).pvalue()

    @computed
    def confint(self, level: float = 0.95, method: str = "wald") -> Array:
        """Limits, `(p, 2)`: `"wald"`, `"bonferroni"` or `"scheffe"`, and on a fit `"profile"`."""
        return self._profile(level) if method == "profile" else self._for_tests(self._marginal).limits(level, method)

    def _profile(self, level: float) -> Array:
        raise DataError("method='profile' needs a likelihood, so it is for a fit's own coefficients")

    @computed
    def test(self, hypothesis: Any = None, value: Any = None, alternative: str = "two-sided") -> Test:
        """The Wald test of `"a = 0, b = 2*c"`, or of `L @ coef = value`; by default, that every entry is `value`.

        Its statistic is F where `stat` is t, else chi-squared. One row may have the `alternative`
        `"greater"` or `"less"`: that its left side exceeds, or falls short of, its right.
        """
        if isinstance(hypothesis, str) and isinstance(value, str):
            value, alternative = None, value
        if isinstance(hypothesis, str) and value is not None:
            raise DataError("value= goes with a matrix; in a string, write the value after '='")
        rows, constant, titles = self._rows(np.eye(len(self.names)) if hypothesis is None else hypothesis)
        if not (is_traced(rows) or _are_independent(rows)):
            raise DataError("the hypothesis has a row that is empty, or that follows from the others")
        if value is not None:
            value = self._hypothesised(value, rows, titles)
            if value.shape[-1:] not in ((), (len(rows),)):
                raise DataError(f"value has shape {value.shape}, but the hypothesis has {len(rows)} rows")
        return self._for_tests(self._combine(rows)).test(-constant if value is None else value, alternative)

    def _hypothesised(self, value: Any, rows: Array, titles: list[str]) -> Array:
        """Its labels are the rows' titles, or the coefficients' names if each row picks one coefficient."""
        if labels_of(value, titles) is None:
            return rows_by_label(as_numbers(value, "value"), value, self._member_labels, "value")
        if not (shares_labels(value, titles) or is_traced(rows)):
            picks_one = ((rows != 0).sum(-1) == 1) & (rows.sum(-1) == 1)
            titles = [self.names[j] for j in rows.argmax(-1)] if picks_one.all() else titles
        return rows_by_label(numbers_by_label(value, titles, "value"), value, self._member_labels, "value")

    @computed
    def contrast(self, combination: Any) -> "Estimates":
        """The estimate of `"a - 2*b"`, of several such separated by commas, or of `L @ coef`."""
        rows, constant, names = self._rows(combination)
        estimate = self._combine(rows)
        return self._derive("Contrasts", names, estimate._replace(value=estimate.value + constant))

    @computed
    def delta(self, function: Callable[[Any], Any]) -> "Estimates":
        """The estimate of `function(coef)`, with errors by the delta method. Write it in JAX, for one member."""
        estimate = self._estimate
        xp, dtype, flat = namespace(estimate.value), estimate.value.dtype, partial(_flat, function, self._layout)
        with allowing(dtype):
            program, captured = stage(
                "the function", flat, jax.ShapeDtypeStruct((len(self.names),), dtype), scalar=False
            )

        def at(point: Array) -> tuple[Array, Array]:
            if xp is np and not captured:
                both = program.on_host(_with_jacobian, point)
            else:
                both = _with_jacobian(partial(program, captured), point)
            return both[..., 1:], both[..., 0]

        jacobian, value = at(estimate.value)
        xp = namespace(value)
        lost = ~xp.isfinite(value + jacobian.sum(-1))
        if estimate.no_value is not None:
            # What stands in for a missing coefficient may happen to give it a zero derivative.
            moved = xp.where(estimate.no_value, 1.37 * estimate.value + 0.61, estimate.value)
            # Compiled code may round two copies of one function differently.
            size = abs(value) + (abs(jacobian) * abs(estimate.value)[..., None, :]).sum(-1)
            same = abs(xp.asarray(at(moved)[1]) - value) <= 64 * float(np.finfo(dtype).eps) * size
            lost = lost | (~same & estimate.no_value.any(-1, keepdims=True))
        linear = self._combine(xp.where(lost[..., None], 0, jacobian))
        names = [f"delta[{i}]" for i in range(value.shape[-1])]
        return self._derive("Delta method", names, linear.at(xp.where(lost, 0, value), lost))

    @computed
    def region(self, names: Any = None, level: float = 0.95) -> Region:
        """The joint confidence ellipsoid of some coefficients, by name or position; by default, of all."""
        chosen = self._positions(names)
        rows = np.eye(len(self.names), dtype=self._estimate.value.dtype)[chosen]
        estimate = self._for_tests(self._combine(rows))
        radius = estimate.multiple(level, "scheffe", 1, len(chosen))
        titles = [self.names[i] for i in chosen]
        return Region.of(titles, estimate.value, estimate.meat, radius, estimate.lacks_any(), estimate.root)

    def _positions(self, names: Any) -> list[int]:
        known = self.names
        wanted = range(len(known)) if names is None else [names] if np.ndim(names) == 0 else list(names)
        for name in wanted if names is not None else ():
            if not (name in known if isinstance(name, str) else is_whole(name, 0) and int(name) < len(known)):
                near = difflib.get_close_matches(str(name), known, 3) or known[:8]
                raise DataError(f"there is no coefficient {name!r}; the names include {', '.join(map(repr, near))}")
        positions = [known.index(name) if isinstance(name, str) else int(name) for name in wanted]
        if not positions or len(set(positions)) < len(positions):
            raise DataError("names must list one or more coefficients, each once")
        return positions

    def _rows(self, given: Any) -> tuple[Array, Array, list[str]]:
        names, dtype = self.names, self._estimate.value.dtype
        if isinstance(given, (list, tuple)) and given and all(isinstance(part, str) for part in given):
            given = ", ".join(given)
        if isinstance(given, str):
            rows, constant, titles = parse_rows(given, names)
            return rows.astype(dtype), constant.astype(dtype), titles
        rows = numbers_by_label(given, names, "the matrix", fill=0).astype(dtype)
        if rows.ndim not in (1, 2) or rows.shape[-1] != len(names) or not (is_traced(rows) or np.isfinite(rows).all()):
            raise DataError(
                f"the matrix must be finite, with a column for each of the {len(names)} coefficients; "
                f"got shape {rows.shape}"
            )
        rows = rows.reshape(-1, len(names))
        titles = row_labels_of(given) or [f"L[{i}]" for i in range(len(rows))]
        return rows, np.zeros(len(rows), dtype), list(map(str, titles))

    def _derive(self, title: str, names: list[str], estimate: Estimate) -> "Estimates":
        return Estimates(Heading(title, tuple(names), self._member_labels), self._for_tests(estimate))

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """The coefficient table, by `term`; for a batch by `(member, term)`, with a fit's `status`."""
        if self._place == TRACED:
            raise DataError("a table needs concrete numbers: return the result from the traced function first")
        return frame_of(self._on_host, level)

    def _describe(self) -> Summary:
        return describe(self)

    def _title(self) -> str:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        return []


def _flat(function: Callable[[Any], Any], layout: Any, coef: Array) -> Array:
    parts = jax.tree.leaves(function(coef if layout is None else layout.unravel(coef)))
    return jnp.concatenate([jnp.ravel(part) for part in parts]).astype(coef.dtype)


def _with_jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    def of_member(coef: Array) -> Array:
        jacobian, value = jax.jacfwd(lambda coef: (function(coef),) * 2, has_aux=True)(coef)
        return jnp.column_stack([value, jacobian])

    return jnp.vectorize(of_member, signature="(p)->(m,k)")(point)


def _are_independent(rows: np.ndarray) -> bool:
    if trusted_root(rows.dot(rows.T), 0.5) is not None:
        return True
    for axis in (0, 1):
        size = np.abs(rows).max(axis, keepdims=True)
        rows = rows / np.where(size > 0, size, 1)
    return bool(np.linalg.matrix_rank(rows) == len(rows))


class Heading(NamedTuple):
    title: str
    names: tuple[str, ...]
    members: tuple | None


class Estimates(Inference):
    """Quantities derived from a fit, with their covariance."""

    _static: Heading

    @property
    def names(self) -> list[str]:
        """Of the quantities, in the order of `coef`."""
        return list(self._static.names)

    @derived
    def _estimate(self) -> Estimate:
        return self._arrays

    @property
    def _member_labels(self) -> tuple | None:
        return self._static.members

    def _title(self) -> str:
        return self._static.title

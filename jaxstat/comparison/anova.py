"""`anova`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstat.backend import Array, every
from jaxstat.comparison.compare import CRITERIA, loss_of, nested_test, scaled_gain
from jaxstat.comparison.nesting import refuse_penalised
from jaxstat.comparison.wald import Spans
from jaxstat.data.kept import hashing_once
from jaxstat.engine.blocks import host_arithmetic, run_blocks
from jaxstat.engine.triangle import Standardized, Triangle
from jaxstat.errors import DataError, Status, is_whole
from jaxstat.families import get_family
from jaxstat.inference.manova import multivariate_tests
from jaxstat.results.base import TRACED
from jaxstat.results.fit import Fit
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.tables import labelled_members
from jaxstat.selection.criteria import prepare
from jaxstat.selection.space import Space

if TYPE_CHECKING:
    import pandas as pd

    from jaxstat.data.terms import Terms


@hashing_once
def anova(fit: Any, type: int = 2) -> "pd.DataFrame":
    """Test each term of an `lm`, `glm`, `quantreg` or `mlm` fit, as `compare` would, on the full model's dispersion.

    Args:
        type: 1 tests a term after those before it, 2 after all those that do not contain it, and 3 after all the
            others, with sum-to-zero contrasts.
    """
    import pandas as pd

    from jaxstat.data.terms import terms_of_fit

    if not (is_whole(type, 1) and type <= 3):
        raise DataError(f"type must be 1, 2 or 3; got {type!r}")
    if not isinstance(fit, (Fit, MultivariateFit)):
        raise DataError("anova needs a regression's terms; for mle fits, use compare")
    if fit._place == TRACED or np.ndim(fit.status) > 1:
        raise DataError("anova takes one fit or one batch, outside jit, vmap and grad")
    fit = fit._on_host
    design = fit._design if isinstance(fit, MultivariateFit) else fit
    refuse_penalised(design)
    if type == 3 and np.ndim(fit.status) and np.any(fit.status) and design._static.labels.formula:
        # Contrasts sum to zero over the levels that a member has.
        members = design._member_labels or range(len(fit))
        return pd.concat([anova(fit[i], 3) for i in range(len(fit))], keys=members, names=["member"])
    with host_arithmetic():
        origin, groups = design._static.origin, design._static.groups
        frame, rows = (None, None) if origin is None else (origin.frame, origin.rows)
        codes = None if groups is None else groups.codes
        terms, X = terms_of_fit(design._static.labels, design._data, frame, rows, type == 3, codes)
        # The first half of the models lack their term, and the second half have it.
        own, tested = np.eye(len(terms.names), dtype=bool), np.array(terms.names) != "Intercept"
        others = np.tri(len(own), k=-1, dtype=bool) if type == 1 else ~own
        others = others & (terms.margins.T == 0) if type == 2 and terms.margins is not None else others
        sets = np.concatenate([others[tested], (others | own)[tested]]) | ~tested
        method = _several_responses if isinstance(fit, MultivariateFit) else _one_response
        columns = method(fit, terms, X, sets)
    index = pd.Index(np.array(terms.names, object)[tested], name="term")
    if np.ndim(fit.status):
        index = pd.MultiIndex.from_product([labelled_members(design._member_labels, len(fit)), index])
    return pd.DataFrame({name: np.ravel(values, "F") for name, values in columns.items()}, index)


def _one_response(fit: Fit, terms: "Terms", X: Array, sets: np.ndarray) -> dict[str, Array]:
    """Each column leads with the terms, and then has any members."""
    settings = fit._static.settings
    distinct, which = np.unique(sets, axis=0, return_inverse=True)
    # A sandwich's tests need only the models' ranks.
    plain = settings if fit._static.sandwich is None else _least_squares(settings)
    loss, rank = (np.split(values[which], 2) for values in _reduced(fit, plain, terms, X, distinct))
    df, gain = (rank[1] - rank[0]).astype(int), np.maximum(loss[0] - loss[1], 0)
    stat = scaled_gain(fit, gain, df) if fit._static.sandwich is None else _wald(fit, terms, X, sets, df)
    test = nested_test(fit, np.where(fit.status >= Status.NOT_CONVERGED, np.nan, stat), df)
    squares = {"sum_sq": gain * (df > 0)} if settings.family.is_least_squares and not settings.quantile else {}
    return {"df": df, **squares, "stat": test.stat, "pvalue": test.pvalue}


def _least_squares(settings: Any) -> Any:
    return settings._replace(family=get_family("gaussian"), quantile=False, expected=False)


def _reduced(fit: Fit, settings: Any, terms: "Terms", X: Array, sets: np.ndarray) -> tuple[Array, Array]:
    """The loss and rank of each model. One fit's models make a batch; a batch's members make one for each model."""
    settings = settings._replace(expected=False)
    fields = {} if settings.family is fit._static.settings.family else {"parameters": None}
    if fit._solution.status.ndim == 0:
        if fit.status == Status.INVALID:
            return np.full(len(sets), np.nan), np.zeros(len(sets))
        problem = fit._data._replace(X=X, start=None, **fields).for_engine()
        problem = problem if every(used := fit._rows_in_use) else problem.rows(np.flatnonzero(used))
        space = Space(settings, problem.astype(np.dtype(float)), terms, sets[0] & False)
        fits = prepare(space, len(sets), len(sets))(space.freq).fit(np.zeros(len(sets), int), sets)
        return fits.loss, fits.rank

    def refit(mask: np.ndarray) -> tuple[Array, Array]:
        # Masked columns keep the shape, and so the compiled code, where the design is shared.
        shared = X.ndim == 2 and fit._static.groups is None
        columns = X * mask if shared or not (mask.any() or settings.intercept) else X[..., mask]
        reduced = fit._refit(settings, X=columns, **fields)
        return loss_of(reduced), reduced.rank

    masks = terms.columns(sets)[:, int(terms.intercept) :]
    loss, rank = zip(*run_blocks(refit, list(masks), "testing", parallel=False), strict=True)
    return np.array(loss), np.array(rank)


def _wald(fit: Fit, terms: "Terms", X: Array, sets: np.ndarray, df: Array) -> Array:
    if fit._solution.status.ndim:
        groups = fit._static.groups

        def of_member(i: int) -> Array:
            own = X[groups.rows(i)] if groups is not None else X[min(i, len(X) - 1)] if X.ndim > 2 else X
            return _wald(fit[i], terms, own, sets, df[:, i])

        return np.stack(run_blocks(of_member, range(len(fit)), "testing", parallel=False), axis=-1)
    used, columns = fit._rows_in_use, np.zeros((len(X), X.shape[1] + terms.intercept))
    if used.any():
        columns[used] = Standardized.of(X[used], terms.intercept).columns.T
    spans = Spans(fit, columns, fit._data.offset)
    return np.array([spans.test(*parts) for parts in zip(*np.split(terms.columns(sets), 2), df, strict=True)])


def _several_responses(fit: MultivariateFit, terms: "Terms", X: Array, sets: np.ndarray) -> dict[str, Array]:
    design, count, m = fit._design, len(sets) // 2, len(fit.responses)

    def hypotheses(member: MultivariateFit, X: Array) -> tuple[Array, Array]:
        if member.status >= Status.NOT_CONVERGED:
            return np.zeros((count, m, m)), np.zeros(count, int)
        data, used, y = member._design._data, member._design._rows_in_use, member._arrays[1].y
        rows = slice(None) if used.all() else np.flatnonzero(used)
        weight = np.prod([np.ones(len(used)), *(a for a in (data.weights, data.freq) if a is not None)], 0)[rows]
        # The responses join the design as columns that no model has.
        y = y[:, rows] - terms.intercept * y[:, rows].mean(-1, keepdims=True)
        triangle = Triangle.of(Standardized.of(X[rows], terms.intercept), y, weight[None])
        owner, masks = np.zeros(len(sets), int), np.pad(terms.columns(sets), [(0, 0), (0, m - 1)])
        factor = triangle.fit(owner, masks)
        left, rank = triangle.remainders(owner, factor).vectors[:, -m:], factor.kept.sum(1)
        change = left[:count] - left[count:]
        return change @ change.mT, rank[count:] - rank[:count]

    def of_member(i: int) -> tuple[Array, Array]:
        return hypotheses(fit[i], X[min(i, len(X) - 1)] if X.ndim > 2 else X)

    if np.ndim(fit.status):
        parts = run_blocks(of_member, range(len(fit)), "testing", parallel=False)
        hypothesis, df = (np.stack(field, 1) for field in zip(*parts, strict=True))
    else:
        hypothesis, df = hypotheses(fit, X)
    error = np.broadcast_to(fit._arrays[1].error, hypothesis.shape)
    tests = dict(
        zip(CRITERIA, multivariate_tests(error, hypothesis, df, design._scale[1] + 0 * df, fit._failed), strict=True)
    )
    columns = {"df": df, "stat": tests["pillai"].stat, "pvalue": tests["pillai"].pvalue}
    for name, test in tests.items():
        columns |= {name: test.stat} if name == "bartlett" else {name: test.value, f"{name}_stat": test.stat}
        columns[f"{name}_pvalue"] = test.pvalue
    return columns

"""Adding columns to a fit by fitting each larger model whole, which serves any model and any column."""

import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.batch import fit_batch
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.bordered import score_step
from jaxstat.engine.careful import careful_likelihood, prepare
from jaxstat.engine.members import Members
from jaxstat.engine.memory import block_elements, floor_power
from jaxstat.engine.problem import Problem
from jaxstat.engine.products import vecmat
from jaxstat.errors import Status
from jaxstat.inference.distributions import f_tail
from jaxstat.results.fit import Fit
from jaxstat.results.members import Model
from jaxstat.results.rows import at_estimate

_COMPILE_FROM = 1 << 19


def refit_with(fit: Fit, candidates: np.ndarray, index: np.ndarray, test: str) -> list[tuple[np.ndarray, tuple]]:
    """Parts of `index`, each with its coefficients, errors, statistics, p-values and status."""
    if not len(index):
        return []
    model, data = fit._static, fit._data._replace(start=None).astype(fit._static.settings.dtype)
    (n, q), compiled = data.X.shape, len(index) * len(candidates) >= _COMPILE_FROM
    ridge = None if data.ridge is None else np.append(data.ridge, data.ridge.max())

    def add(at: slice) -> tuple[np.ndarray, tuple]:
        columns = candidates[:, index[at]].T
        X = np.empty((len(columns), n, q + 1), model.settings.dtype)
        X[..., :q], X[..., q] = data.X, columns
        larger, small = data._replace(X=X, ridge=ridge), fit
        if test != "wald" and (missing := np.isnan(X[..., q])).any():
            small = refit_without(fit, missing, compiled)
        if test == "score" and not model.settings.family.is_least_squares:
            stat, status = _score_test(small, larger)
            return index[at], (np.nan, np.nan, stat, f_tail(stat, 1, np.inf), status)
        big = _fit_like(fit, larger, (*model.labels.names, "candidate"), compiled)
        coef, se, stat, pvalue = (values[:, -1] for values in (big.coef, big.se, big.stat, big.pvalue))
        if test == "lrt":
            stat = (
                (small._deviance - big._deviance) / np.where(big.df_resid > 0, big._scale[0], np.nan)
                if model.settings.family.is_quasi
                else 2 * (big.loglik - small.loglik)
            )
            exact = big._is_exact if model.settings.family.has_dispersion else np.False_
            stat = np.where((big.rank > small.rank) & ~exact, np.maximum(stat, 0), np.nan)
            pvalue = f_tail(stat, 1, np.inf)
        if test == "score":
            stat = _score_test(small, larger)[0]
            pvalue = f_tail(stat, 1, np.inf)
        # What the model itself lacks is not the candidate's doing.
        inherited = (big.status <= fit.status) & np.isfinite(se)
        aliased = False if big._solution.gaps is None else big._solution.gaps.aliased[:, -1] > 0
        status = np.where(inherited, Status.OK, np.where(aliased, Status.RANK_DEFICIENT, big.status))
        return index[at], (coef, se, stat, pvalue, status)

    length = floor_power((64 if compiled else 8) * block_elements() // (n * (q + 4)))
    return run_blocks(add, spans(len(index), length), "screening")


def refit_without(fit: Fit, missing: np.ndarray, compiled: bool = False) -> Fit:
    """The model on the other rows. With several masks, a batch."""
    data = fit._data.astype(fit._static.settings.dtype)
    data = data._replace(y=np.where(missing, np.nan, data.y), start=None)
    return _fit_like(fit, data, fit._static.labels.names, compiled)


def _fit_like(fit: Fit, problem: Problem, names: tuple[str, ...], compiled: bool) -> Fit:
    model = fit._static
    members = Members(problem.size or 1, problem.for_engine().members, ridge=problem.largest_ridge)
    solution = fit_batch(model.settings, members._replace(compiled=compiled))
    return type(fit)._of(
        Model(model.settings, model.labels._replace(names=names), sandwich=model.sandwich), solution, problem
    )


def _score_test(small: Fit, larger: Problem) -> tuple[Array, Array]:
    """On the expected information; for a user's family, on the observed."""
    settings, solution, count = small._static.settings, small._solution, len(larger.X)
    at = at_estimate(small._data, solution, settings)
    finite = at.used & np.isfinite(at.eta)
    eta = np.where(finite, at.eta, at.family.harmless_eta)
    larger = larger._replace(y=np.where(finite, larger.y, np.nan), offset=eta)
    _, rows, census, partition = prepare(settings, larger, count)
    likelihood = careful_likelihood(settings.family, rows, partition)
    if settings.family.is_custom:
        point = np.zeros((count, partition.basis.shift.shape[-1] + len(settings.family.extra)), settings.dtype)
        if solution.extra is not None:
            point[:, -solution.extra.shape[-1] :] = solution.extra
        _, score, _, curvature = likelihood.evaluate(point, True)
        assert curvature is not None
        stat = (vecmat(score, curvature.root) ** 2).sum(-1)
    else:
        slope = at.family.derivatives(eta, at.rows.y, 1)[0]
        _, curvature, stat = score_step(likelihood, slope, at.family.expected_curvature(eta))
    if settings.family.has_dispersion:
        stat = stat / np.where(small.df_resid > 1, small._scale[0], np.nan)
    status = np.where(curvature.proper, Status.OK, Status.NOT_CONVERGED)
    status = np.where(
        census.valid, np.where(partition.basis.kept[:, -1], status, Status.RANK_DEFICIENT), Status.INVALID
    )
    status = np.where(solution.status >= Status.NOT_CONVERGED, solution.status, status)
    return np.where(status == Status.OK, stat, np.nan), status

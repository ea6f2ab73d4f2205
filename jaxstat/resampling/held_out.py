"""The loss in each held-out entry of a cross-validation."""

from functools import partial
from operator import itemgetter

import jax
import numpy as np

from jaxstat.backend import Array, as_host
from jaxstat.data.new_rows import NewRows
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.gaps import free_directions
from jaxstat.engine.general import row_logliks
from jaxstat.engine.memory import block_elements
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.problem import Problem, Solution
from jaxstat.errors import Status
from jaxstat.resampling.folds import Folds
from jaxstat.resampling.replicates import fit_likelihoods, fit_regressions, rounds
from jaxstat.resampling.schemes import reweighting
from jaxstat.results.fit import Fit
from jaxstat.results.members import Model
from jaxstat.results.model import ModelFit
from jaxstat.results.predictions import predict_block, predict_new
from jaxstat.results.rows import at_estimate, over_rows

_COMPILE_FROM = 1 << 18
_LEAST_INFORMATION_LEFT = 1e-5
"""A fold that takes nearly all that is known of some direction is fitted from its own rows."""


def held_out_loss(fit: ModelFit, used: np.ndarray, folds: Folds, freq: np.ndarray) -> tuple[Array, Array]:
    """For one occurrence of each entry; and each fold's status. Rows are counted among those `used`."""
    loss, status = np.full(len(folds.row), np.nan), np.full(folds.size, int(fit.status), np.int32)
    waiting = np.arange(folds.size)
    if isinstance(fit, Fit) and fit._static.settings.family.is_least_squares and not fit._static.settings.quantile:
        data = fit._data if used.all() else fit._data.rows(np.flatnonzero(used))
        loss = _by_downdating(fit, data.astype(fit._static.settings.dtype), folds)
        waiting = np.unique(folds.fold[np.isnan(loss)])
    if not len(waiting):
        return loss, status
    scheme = reweighting(fit, used, partial(folds.training, freq), False)
    data = scheme.compact()

    def refit(at: slice) -> None:
        numbers = waiting[at]
        entry, place = folds.entries(numbers)
        rows = data._replace(freq=None).rows(folds.row[entry])
        if isinstance(fit, Fit):
            solution = fit_regressions(fit, scheme, numbers, False, len(waiting) * len(freq) >= _COMPILE_FROM)
            eta = _predictors(fit, solution, rows, place, lambda i: data._replace(freq=scheme.draw(numbers[[i]])[0]))
            loss[entry] = _loss(fit, rows, eta, None if solution.extra is None else solution.extra[place])
        else:
            solution = fit_likelihoods(fit, scheme, numbers)
            one = jax.vmap(lambda values, point: row_logliks(fit._static.spec, rows._replace(values=values), point)[0])
            with as_host(solution.point.dtype):
                terms = np.asarray(one(tuple(field[:, None] for field in rows.values), solution.point[place]))
            # Along a flat direction that the whole data lack, the fold's estimate is arbitrary.
            lost = (solution.status >= Status.NOT_CONVERGED) | (
                solution.flat.any(-1).sum(-1) > len(fit.names) - fit.rank
            )
            loss[entry] = np.where(lost[place], np.nan, -2 * terms * (1 if rows.weights is None else rows.weights))
        status[numbers] = solution.status

    run_blocks(refit, rounds(fit, len(waiting)), "cross-validating", parallel=False)
    return loss, status


def _by_downdating(fit: Fit, data: Problem, folds: Folds) -> np.ndarray:
    """Where the design is whitened, taking rows out subtracts their products from the identity. NaN if unsafe."""
    solution, settings = fit._solution, fit._static.settings
    p, loss = len(solution.coef), np.empty(len(folds.row))

    def whitened(at: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = data._replace(freq=None).rows(folds.row[at])
        fitted = at_estimate(rows, solution, settings)
        root, white = np.sqrt(fitted.rows.weight), centred_rows(rows.X, solution.shift, settings.intercept)
        return white.dot(solution.root) * root[:, None], (fitted.rows.y - fitted.eta) * root

    def one_row_each(at: slice) -> None:
        white, residual = whitened(at)
        left = 1 - folds.amount[at] * np.vecdot(white, white)
        loss[at] = np.where(left > _LEAST_INFORMATION_LEFT, residual / left, np.nan) ** 2

    bounds = folds.fold.searchsorted(np.arange(folds.size + 1))

    def whole_folds(at: slice) -> None:
        first = bounds[at.start]
        white, residual = whitened(slice(first, bounds[at.stop]))
        parts = [slice(bounds[i] - first, bounds[i + 1] - first) for i in range(at.start, at.stop)]
        weighted = white * folds.amount[first : bounds[at.stop], None]
        values, vectors = np.linalg.eigh(np.eye(p) - np.stack([weighted[i].T.dot(white[i]) for i in parts]))
        scores = np.stack([residual[i].dot(weighted[i]) for i in parts])
        along = (scores[:, None] @ vectors) / np.where(values > _LEAST_INFORMATION_LEFT, values, np.nan)[:, None]
        for i, step in zip(parts, np.vecdot(vectors, along), strict=True):
            loss[first:][i] = (residual[i] + white[i].dot(step)) ** 2

    length = 4 * block_elements() // p
    if folds.size == len(folds.row):
        run_blocks(one_row_each, spans(folds.size, length), "cross-validating")
    else:
        run_blocks(whole_folds, spans(folds.size, length // (len(loss) // folds.size + p)), "cross-validating")
    return loss


def _predictors(fit: Fit, solution: Solution, rows: Problem, place: np.ndarray, training: Array) -> np.ndarray:
    settings, new = fit._static.settings, Problem(rows.X, None, offset=rows.offset)
    eta = over_rows(lambda block: predict_block(block, settings, True), new, solution, place)
    if solution.gaps is not None:
        # Where several directions separate a fold's rows, the limits need its data.
        several = free_directions(solution.gaps).sum(-1) > 1
        for i in np.unique(place[np.isnan(eta) & several[place]]):
            member = Fit._of(Model(settings, fit._static.labels), jax.tree.map(itemgetter(i), solution), training(i))
            own = new.rows(np.flatnonzero(place == i))
            eta[place == i] = predict_new(member, NewRows(own.X, own.offset, None), True)
    return eta


def _loss(fit: Fit, rows: Problem, eta: np.ndarray, extra: Array) -> np.ndarray:
    settings = fit._static.settings
    own = at_estimate(rows, fit._solution, settings).rows
    family, y, eta = own.family(settings.family, extra), own.y[:, None], eta[:, None]
    if settings.quantile:
        return own.weight * ((y - eta) * (own.parameters - (y < eta)))[:, 0]
    known = np.where(np.isnan(eta), family.harmless_eta, eta)
    loss = family.loss(known, y) if family.is_custom else family.deviance(known, y)
    # A mean at or beyond the edge of its range, with a response that is not there, is an impossible event.
    loss = np.where((loss > 1e100 if loss.dtype == np.float64 else loss > 1e17) | np.isnan(loss), np.inf, loss)
    return own.weight * np.where(np.isnan(eta), np.nan, loss)[:, 0]

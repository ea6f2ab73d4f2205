"""A streamed fit whose columns are aliased, or nearly so."""

from collections.abc import Callable

import jax
import numpy as np

from jaxstat.backend import Array
from jaxstat.engine.basis import Basis, basis_by_products, basis_of
from jaxstat.engine.designs import RowBlock, to_columns
from jaxstat.engine.linalg import qr_triangle, stacked_triangle
from jaxstat.engine.predictor import centred_sums
from jaxstat.engine.problem import Census, Rows, Settings, Solution
from jaxstat.engine.products import is_unit
from jaxstat.engine.quick import Estimates, conclude, maximise, quick_policy
from jaxstat.engine.sources import Streamed
from jaxstat.engine.stand_ins import cheaper
from jaxstat.errors import Status


def fit_without_aliased(
    settings: Settings, source: Streamed, shift: Array, census: Census, start: Array
) -> Solution | None:
    """None unless some columns are plainly aliased, and the others far from it."""
    if source.rows.ridge is not None:
        return None

    def products(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        ones = rows.weight if is_unit(rows.weight) else rows.used.astype(settings.dtype)
        return design.information(ones), ones.sum()

    def misfit(relations: np.ndarray) -> list[Array]:
        def sums(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
            left = design.whitened(relations.T[None])[0] * rows.used
            return np.vecdot(left, left), centred_sums(left, design.X, shift[0] * source.raw, settings.intercept)

        return [total / count for total in source.total(sums)]

    gram, count = source.total(products)
    basis = basis_by_products(gram / count, shift, misfit)
    if basis is None or basis.kept.all():
        return None
    scale = np.where(basis.kept, np.sqrt(gram.diagonal(0, 1, 2) / count), 0)
    source = source._replace(scale=np.where(basis.kept, scale, np.sqrt((scale**2).mean())), dropped=basis.dropped)
    start = None if start is None else basis.coefficients(basis.coordinates(start[None].astype(settings.dtype), 0))
    fit = maximise(source, settings, quick_policy(settings, True), start, cheaper(source, settings))
    return _with_gaps(settings, fit, basis, census, lambda values: values * basis.kept)


def fit_in_basis(settings: Settings, source: Streamed, shift: Array, census: Census, start: Array) -> Solution:
    """For nearly collinear columns: each block is turned into an orthonormal basis as it is read."""
    plain, ridge = source._replace(shift=None), source.rows.ridge

    def factor(design: RowBlock, rows: Rows) -> tuple[Array, Array]:
        used = rows.weight > 0
        return qr_triangle((to_columns(design.X, settings.intercept)[None] - shift[..., None]) * used), used.sum(-1)

    def merge(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return stacked_triangle(first[0], second[0]), first[1] + second[1]

    triangle, count = plain.total(factor, merge)
    basis = basis_of(triangle, shift, count.astype(settings.dtype), None, ridge)
    rows, scale = source.rows.penalised(basis.transform), np.ones_like(shift)
    source = source._replace(rows=rows, scale=scale, dropped=basis.dropped, transform=basis.transform)
    start = None if start is None else basis.coordinates(start[None].astype(settings.dtype), 0)
    fit = maximise(source, settings, quick_policy(settings, True), start)
    return _with_gaps(settings, fit, basis, census, lambda values: values @ basis.transform)


def _with_gaps(settings: Settings, fit: Estimates, basis: Basis, census: Census, back: Callable) -> Solution:
    status = Status.OK if basis.kept.all() else Status.RANK_DEFICIENT
    solution = conclude(fit.mapped(back, basis.shift), basis.shift, census, status, settings)
    return solution if basis.kept.all() else solution._replace(gaps=jax.tree.map(np.array, basis.gaps))

"""Plots of a regression's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstat.backend import special
from jaxstat.data.kept import hashing_once
from jaxstat.errors import DataError, check_choice
from jaxstat.plot.canvas import ACCENT, FAINT, INK, PLAIN, cloud, finite, label, one_axes, panels, single, trend
from jaxstat.results.fit import Fit
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.units import row_units

_MOST_PREDICTORS = 12
_PANELS = ("histogram", "qq", "fitted", "spread")


@hashing_once
def diagnostics(fit: Any, *, which: Any = None, response: Any = None, ax: Any = None) -> Any:
    """The residuals' histogram, normal Q-Q plot, level and spread, and their pattern in each predictor.

    Args:
        which: Any of "histogram", "qq", "fitted", "spread" and the predictors' names. By default all, with the first
            twelve predictors.
        response: Which of an `mlm` fit's responses.
        ax: Axes for each panel, or one in whose place they are drawn. The figure is returned.
    """
    fit = _one_response(fit, response)
    predictors = predictors_of(fit)
    which = [*_PANELS, *list(predictors)[:_MOST_PREDICTORS]] if which is None else np.atleast_1d(which).tolist()
    for name in which:
        check_choice("which", name, [*_PANELS, *predictors])
    if fit._static.settings.quantile:
        residual = fit.residuals("pearson") / np.nanstd(fit.residuals("pearson"))
    else:
        residual = fit.residuals("standardized")
    title, values = "Standardized residual", np.sort(finite(residual)[0])
    if not len(values):
        raise DataError("the fit is exact, so it has no residuals to plot")
    axes = panels(ax, len(which))
    for position, (name, panel) in enumerate(zip(which, axes, strict=True)):
        # A predictor may share its name with a panel.
        kind = name if name in _PANELS and name not in which[:position] else None
        if kind == "histogram":
            panel.hist(values, int(np.clip(2 * len(values) ** (1 / 3), 5, 80)), density=True, color=INK, alpha=0.6)
            grid = np.linspace(-4, 4, 161)
            panel.plot(grid, np.exp(-grid * grid / 2) / np.sqrt(2 * np.pi), color=ACCENT, linewidth=1.2)
            label(panel, title, "Density", "Against the normal")
        elif kind == "qq":
            _quantiles(panel, values)
            label(panel, "Normal quantile", title, "Normal Q-Q")
        elif kind == "spread":
            _pattern(panel, fit.fitted, np.sqrt(np.abs(residual)))
            label(panel, f"Fitted {fit._static.labels.response}", "Root of absolute residual", "Spread against level")
        else:
            x, levels = (fit.fitted, None) if kind else predictors[name]()
            _pattern(panel, x, residual, levels)
            _as_dates(panel, fit, None if kind else name)
            panel.axhline(0, color=FAINT, linewidth=0.8)
            label(panel, f"Fitted {fit._static.labels.response}" if kind else name, title)
    return axes[0].figure


@hashing_once
def response_curve(
    fit: Any,
    x: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    kind: str = "mean",
    level: float = 0.95,
    method: str = "wald",
    response: Any = None,
    ax: Any = None,
) -> Any:
    """The fitted mean along one predictor, with its band and the data.

    Args:
        x: The predictor's name; by default the first numeric one.
        at: Values for the others, which are otherwise held at their medians or their commonest levels.
        kind: As for `interval`, with `level` and `method`.
    """
    fit = _one_response(fit, response)
    if kind == "observation" and method != "wald":
        raise DataError("no band holds for new observations at every point; leave method out")
    predictors, data = predictors_of(fit), fit._data
    columns = {name: read() for name, read in predictors.items()}
    if not columns:
        raise DataError("the model has no predictor to plot against")
    x = next((name for name, (_, levels) in columns.items() if levels is None), next(iter(columns))) if x is None else x
    for name in (x, *(at or {})):
        check_choice("the predictor", name, columns)
    coding = fit._static.labels.coding
    for name in coding.lagged if coding else ():
        raise DataError(f"'{name}' reads other rows, so the mean is no curve in one row's values; make it a column")
    values, levels = columns[x]
    used = fit._rows_in_use & ~np.isnan(values)  # A term may have filled a missing value.
    grid = np.linspace(values[used].min(), values[used].max(), 200) if levels is None else np.unique(values[used])
    rows = rows_at(fit, columns, used, {x: grid}, at or {})
    # The curve is for a typical offset and weight, and the data are as they were.
    offset = None if data.offset is None else np.median(data.offset[used])
    weights = None if data.weights is None or kind == "mean" else np.median(data.weights[used])
    mean = fit.predict(rows, offset=offset)
    low, high = fit.interval(rows, kind, level, method, offset=offset, weights=weights).T

    ax = one_axes(ax)
    observed = data.y[used] / (1 if data.trials is None else data.trials[used])
    cloud(ax, _jittered(values[used], levels), observed)
    if levels is None:
        ax.fill_between(grid, low, high, color=ACCENT, alpha=0.2, linewidth=0)
        ax.plot(grid, mean, color=ACCENT)
    else:
        ax.vlines(grid, low, high, color=ACCENT)
        ax.plot(grid, mean, "o", color=ACCENT)
    _name_levels(ax, levels)
    _as_dates(ax, fit, x)
    band = f"{100 * level:g}% {'pointwise' if method == 'wald' else 'simultaneous'} limits for "
    label(
        ax,
        x,
        fit._static.labels.response,
        band
        + (
            ("the quantile" if fit._static.settings.quantile else "the mean") if kind == "mean" else "a new observation"
        ),
    )
    return ax


def _one_response(fit: Any, response: Any) -> Fit:
    fit = single(fit, (Fit, MultivariateFit), "a regression fit")
    if isinstance(fit, Fit) and response is not None:
        raise DataError("response= is for mlm fits")
    return fit if isinstance(fit, Fit) else fit.response(response or 0)


def predictors_of(fit: Fit) -> dict[str, Any]:
    """For each variable, what reads its numbers and, for a factor, the levels that they stand for."""
    coding, origin, lead = fit._static.labels.coding, fit._static.origin, fit._static.settings.intercept
    if coding is None or origin is None:
        return {name: lambda j=j: (fit._data.X[:, j].astype(float), None) for j, name in enumerate(fit.names[lead:])}

    def read(name: str) -> tuple[np.ndarray, list | None]:
        from jaxstat.data.frames import group_codes

        column = origin.frame[name] if origin.rows is None else origin.frame.rows(origin.rows, (name,))[name]
        if not coding.is_factor(column):
            return column.numbers(), None
        levels, codes = group_codes(column)
        return np.where(codes < 0, np.nan, codes), levels

    return {name: lambda name=name: read(name) for name in coding.columns}


def rows_at(fit: Fit, columns: dict[str, Any], used: np.ndarray, grid: dict[str, Any], at: Mapping[str, Any]) -> Any:
    """New rows in which some predictors run over a `grid`, and the others are `at` given values or typical ones."""
    size, new = len(next(iter(grid.values()))), {}
    units = row_units(fit._data, used, fit._static.settings.family.is_binomial)[used]
    for name, (values, levels) in columns.items():
        numbers = grid[name] if name in grid else np.full(size, _typical(values[used], levels, units))
        new[name] = [at[name]] * size if name in at and name not in grid else _as_given(fit, name, numbers, levels)
    return new if fit._static.labels.coding else np.column_stack(list(new.values()))


def _typical(values: np.ndarray, levels: list | None, units: np.ndarray) -> Any:
    values, units = values[~np.isnan(values)], units[~np.isnan(values)]
    if levels is None:
        return np.quantile(values, 0.5, method="inverted_cdf", weights=units)
    return np.bincount(values.astype(int), units).argmax()


def _as_given(fit: Fit, name: str, values: np.ndarray, levels: list | None) -> Any:
    if levels is not None:
        return [levels[int(code)] for code in values]
    coding, origin = fit._static.labels.coding, fit._static.origin
    if coding is None or origin is None or name not in coding.times:
        return values
    return (values * 86_400e6).round().astype(np.int64).astype(f"{origin.frame[name].values.dtype.kind}8[us]")


def _quantiles(ax: Any, ordered: np.ndarray) -> None:
    """Of many points, those in the tails and enough of the middle to draw the same line."""
    n = len(ordered)
    tail = np.unique(np.r_[np.arange(min(n, 200)), np.geomspace(1, n / 2 + 0.5, 800).astype(int) - 1])
    shown = np.arange(n) if n <= 2000 else np.union1d(tail, n - 1 - tail)
    normal = special(np).ndtri((shown + 0.5) / n)
    ax.plot(normal[[0, -1]], normal[[0, -1]], color=ACCENT, linewidth=1.2)
    cloud(ax, normal, ordered[shown])


def _pattern(ax: Any, x: np.ndarray, y: np.ndarray, levels: list | None = None) -> None:
    cloud(ax, _jittered(x, levels), y)
    if levels is None:
        trend(ax, x, y)
    _name_levels(ax, levels)


def _jittered(x: np.ndarray, levels: list | None) -> np.ndarray:
    return x if levels is None else x + np.random.default_rng(0).uniform(-0.2, 0.2, len(x))


def _as_dates(ax: Any, fit: Fit, name: str | None) -> None:
    """Matplotlib too counts days from 1970."""
    coding, origin = fit._static.labels.coding, fit._static.origin
    if coding and origin and name in coding.times and origin.frame[name].values.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis_date()
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _name_levels(ax: Any, levels: list | None) -> None:
    if levels is not None:
        shown = range(0, len(levels), len(levels) // 16 + 1)
        names = [str(levels[i]) for i in shown]
        slant = {"rotation": 40, "ha": "right", "fontsize": "small"} if sum(map(len, names)) > 30 else {}
        ax.set_xticks(list(shown), names, **PLAIN, **slant)

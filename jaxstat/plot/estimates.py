"""Plots of estimates and their uncertainty."""

from typing import Any

import numpy as np

from jaxstat.errors import DataError, check_choice
from jaxstat.plot.canvas import ACCENT, FAINT, INK, PLAIN, finite, label, legend, one_axes, panels, single
from jaxstat.resampling.result import Bootstrap
from jaxstat.results.inference import Inference
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.region import Region
from jaxstat.selection.bootstrap import SelectionBootstrap

_MOST_MEMBERS = 10
_MOST_PANELS = 12


def coefficients(fit: Any, names: Any = None, *, level: float = 0.95, method: str = "wald", ax: Any = None) -> Any:
    """Estimates with their limits; by default all but the intercept.

    Several responses, or the first ten members of a batch, stand side by side.
    """
    if not isinstance(fit, (Inference, MultivariateFit)):
        raise DataError(f"this plot takes a fit or estimates from one; got {type(fit).__name__}")
    fit = fit._on_host
    coef, limits = fit.coef, fit.confint(level, method)
    if isinstance(fit, MultivariateFit):
        fit, coef, limits = single(fit, MultivariateFit, "")._each, coef.T, limits.swapaxes(0, 1)
    slopes = [name for name in fit.names if name != "Intercept"] or None
    chosen = fit._positions(slopes if names is None else names)
    coef, limits = coef.reshape(-1, coef.shape[-1]), limits.reshape(-1, *limits.shape[-2:])
    count = min(len(coef), _MOST_MEMBERS)
    ax = one_axes(ax, (6, min(1.5 + len(chosen) * (0.22 + 0.08 * count), 24)))
    marks = []
    for i in range(count):
        height = np.arange(len(chosen)) + 0.7 * (i + 0.5) / count - 0.35
        ax.hlines(height, *limits[i, chosen].T, color=f"C{i}")
        marks += ax.plot(coef[i, chosen], height, "o", color=f"C{i}", markersize=5)
    if len(coef) > 1:
        members = [str(name) for name in (fit._member_labels or range(len(coef)))[:count]]
        title = f"First {count} of {len(coef):,}" if len(coef) > count else None
        legend(ax, marks, members, title)
    ax.axvline(0, color=FAINT, linewidth=0.8)
    lost = ~np.isfinite(coef[:count]).any(0)
    titles = [fit.names[j] + " (no estimate)" * bool(lost[j]) for j in chosen]
    step = len(chosen) // 100 + 1
    ax.set_yticks(range(0, len(chosen), step), titles[::step], **PLAIN)
    ax.set_ylim(len(chosen) - 0.5, -0.5)
    label(ax, f"Estimate, with {100 * level:g}% limits", "")
    return ax


def region(result: Any, names: Any = None, *, level: float | None = None, ax: Any = None) -> Any:
    """An ellipse: a fit's region for two coefficients, or a region's shadow on two of its coordinates."""
    if isinstance(result, Inference):
        fit = single(result, Inference, "")
        slopes = [name for name in fit.names if name != "Intercept"]
        names = (slopes if len(slopes) > 1 else fit.names)[:2] if names is None else names
        result, names = fit.region(names, 0.95 if level is None else level), None
    elif level is not None:
        raise DataError("level= is for a fit; a region has its own")
    result = single(result, Region, "a fit or a region, such as an mlm fit's prediction_region")
    names = result.names[:2] if names is None else list(names)
    for name in names:
        check_choice("names", name, result.names)
    if len(names) != 2 or result.center.ndim > 1:
        raise DataError("the plot needs one region, and two of its coordinates")
    if np.isnan(result.center).any():
        raise DataError(f"the data do not determine a region for {' and '.join(map(repr, names))}")
    chosen, angle = [result.names.index(name) for name in names], np.linspace(0, 2 * np.pi, 361)
    center, shape = result.center[chosen], np.linalg.qr(result._from_ball[chosen].T)[1].T
    outline = center[:, None] + shape @ [np.cos(angle), np.sin(angle)]
    ax = one_axes(ax, (5, 4))
    (line,) = ax.plot(*outline)
    ax.fill(*outline, color=line.get_color(), alpha=0.15)
    ax.plot(*center, "+", color=line.get_color())
    label(ax, *names)
    return ax


def bootstrap(result: Any, names: Any = None, *, level: float = 0.95, method: str | None = None, ax: Any = None) -> Any:
    """A histogram of each entry's draws, the first twelve by default, with its estimate and limits.

    The figure is returned. For a stepwise search, it shows each term's inclusion frequency.
    """
    result = single(result, (Bootstrap, SelectionBootstrap), "the result of bootstrap")
    searched = isinstance(result, SelectionBootstrap)
    names = result.names[: None if searched else _MOST_PANELS] if names is None else np.atleast_1d(names).tolist()
    for name in names:
        check_choice("names", name, result.names)
    chosen = [result.names.index(name) for name in names]
    if searched:
        ax = one_axes(ax, (6, min(1.5 + 0.28 * len(names), 24)))
        ax.barh(range(len(names)), result.inclusion[chosen], color=np.where(result.estimate[chosen], INK, FAINT))
        ax.set_yticks(range(len(names)), names, **PLAIN)
        ax.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        label(ax, "Share of resamples that chose the term", "", "Grey terms were not chosen on the data")
        return ax.figure
    axes, limits = panels(ax, len(names)), result.confint(level, method).reshape(-1, 2)
    for j, panel in zip(chosen, axes, strict=True):
        (draws,) = finite(result.draws.reshape(len(result), -1)[:, j])
        panel.hist(
            draws,
            int(np.clip(len(draws) ** 0.5, 5, 60)) if len(draws) and np.ptp(draws) > 1e-13 * abs(draws[0]) else 1,
            color=INK,
            alpha=0.6,
        )
        for value, style in zip((np.ravel(result.estimate)[j], *limits[j]), ("-", "--", "--"), strict=True):
            panel.axvline(value, color=ACCENT, linestyle=style, linewidth=1.2)
        lost = len(result) - len(draws)
        label(panel, result.names[j], "Replicates", f"{lost:,} draws are not finite" if lost else None)
    return axes[0].figure

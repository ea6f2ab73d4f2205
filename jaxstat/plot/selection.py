"""The plot of a search over subsets."""

from itertools import product
from typing import Any

import numpy as np

from jaxstat.plot.canvas import ACCENT, FAINT, INK, PLAIN, label, one_axes, single
from jaxstat.selection.subsets import Subsets

_EVERY_UP_TO = 10


def subsets(result: Any, *, ax: Any = None) -> Any:
    """Cp against the number of coefficients: for every subset of up to ten terms, else for the best of each size.

    Where there is no Cp, it shows the criterion. The axis is logarithmic among the poor models.
    """
    result = single(result, Subsets, "the result of best_subsets")
    record, best = result._static, result.table()
    score = "cp" if "cp" in best and best.cp.notna().all() else result.criterion
    keep, terms, ax = record.space.keep, record.space.terms, one_axes(ax)
    shown = best
    if (~keep).sum() <= _EVERY_UP_TO:
        sets = np.tile(keep, (2 ** (~keep).sum(), 1))
        sets[:, ~keep] = list(product((False, True), repeat=(~keep).sum()))
        valid = ~(terms.needed_by(sets) & ~sets).any(1) & (sets.sum(1) <= record.max_size)
        shown = result._table(sets[valid & (sets.any(1) | terms.intercept)])
        ax.scatter(shown.p, shown[score], s=14, color=INK, alpha=0.5, linewidths=0)
    ax.plot(best.p, best[score], "o-", color=INK, markersize=5, linewidth=1)
    if score == "cp":
        ax.plot(*[[shown.p.min(), shown.p.max()]] * 2, color=FAINT, linewidth=0.8, zorder=0)
        # Poor models have a Cp in the hundreds, and good ones lie near p.
        if shown.cp.max() > 10 * shown.p.max():
            ax.set_yscale("symlog", linthresh=2 * shown.p.max(), linscale=1.5)
            limit = 2 * int(shown.p.max())
            decades = 10 ** np.arange(np.ceil(np.log10(2 * limit)), np.log10(shown.cp.max()))
            ticks = [0, limit // 2, limit, *decades]
            ax.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    winner = best.loc[len(result.selected)]
    ax.plot(winner.p, winner[score], "o", color=ACCENT, markersize=8)
    names = ", ".join(result.selected) or "no terms"
    ax.xaxis.get_major_locator().set_params(integer=True)
    title = {"cp": "Cp", "adj_r2": "Adjusted R-squared"}.get(score, score.upper())
    label(ax, "Coefficients, p", title)
    ax.set_title(f"Chosen: {names if len(names) < 70 else f'{len(result.selected)} terms'}", fontsize="medium", **PLAIN)
    return ax

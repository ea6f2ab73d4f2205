"""Plots of components, classifiers and trees."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstat.data.variables import read_table
from jaxstat.errors import DataError, check_choice, is_whole
from jaxstat.multivariate.components import PCA
from jaxstat.multivariate.hclust import Tree
from jaxstat.multivariate.known import Classifier
from jaxstat.multivariate.normal import Discriminant
from jaxstat.multivariate.rules import Rule, TrainedRule, decide
from jaxstat.plot.canvas import ACCENT, FAINT, INK, PLAIN, cloud, label, legend, one_axes, single
from jaxstat.plot.regression import predictors_of, rows_at

_MOST_ARROWS = 15
_MOST_LEAVES = 60
_MOST_POINTS = 3000
_GRID = 240


def scree(pca: Any, *, ax: Any = None) -> Any:
    """The components' variances, with a line at the variables' mean, which is Kaiser's rule."""
    pca, ax = single(pca, PCA, "the result of pca"), one_axes(ax)
    ax.plot(
        np.arange(pca.n_components) + 1, pca.variances, "o-", color=INK, markersize=5 if pca.n_components < 50 else 2
    )
    ax.axhline(pca._arrays[0].values.sum() / len(pca.names), color=FAINT, linewidth=0.8, linestyle="--")
    ax.set_ylim(bottom=0)
    ax.xaxis.get_major_locator().set_params(integer=True)
    label(ax, "Component", "Variance", "The dashed line is the mean variance")
    return ax


def biplot(pca: Any, components: Any = (0, 1), *, ax: Any = None) -> Any:
    """The rows' scores on two components, and arrows in proportion to the loadings of the fifteen leading variables."""
    pca = single(pca, PCA, "the result of pca")
    if np.shape(components) != (2,):
        raise DataError(f"components must be two numbers, from 0; got {components!r}")
    chosen, ax = [pca._component(k) for k in components], one_axes(ax, (5.5, 5))
    loadings, reach = pca.loadings[:, chosen], 1.0
    lengths = np.hypot(*loadings.T)
    if pca._static.kept.fields:
        scores = pca.scores[:, chosen]
        cloud(ax, *scores.T)
        reach = 2.5 * np.sqrt(pca.variances[chosen].max()) / lengths.max()
    for j in np.argsort(-lengths)[:_MOST_ARROWS]:
        x, y = reach * loadings[j]
        ax.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": ACCENT, "shrinkA": 0, "shrinkB": 0})
        side = {"ha": "left" if x >= 0 else "right", "va": "bottom" if y >= 0 else "top"}
        ax.text(x, y, pca.names[j], color=ACCENT, fontsize="small", **side, **PLAIN)
    ax.update_datalim(np.vstack([1.35 * reach * loadings, [0, 0]]))
    ax.autoscale_view()
    ax.set_aspect("equal", "datalim")
    label(ax, *(f"PC{k + 1} ({pca.proportion[k]:.1%})" for k in chosen))
    return ax


def decision_regions(
    rule: Any, names: Any = None, *, at: Mapping[str, Any] | None = None, data: Any = None, ax: Any = None
) -> Any:
    """Where a rule decides for each class, over two variables, with the rows that it was learnt from.

    Args:
        names: The two variables; by default the first two.
        at: Values for the others, which are otherwise held at their medians.
        data: For a rule from known densities, rows that set the plot's range.
    """
    rule = single(rule, Rule, "a classification rule")
    if data is not None and isinstance(rule, TrainedRule):
        raise DataError("data= is for a rule from known densities; this one has its own rows")
    columns, codes, posterior = _variables(rule, data)
    names = [name for name, (_, levels) in columns.items() if levels is None][:2] if names is None else list(names)
    for name in (*names, *(at or {})):
        check_choice("the variable", name, columns)
    if len(names) != 2 or names[0] == names[1] or any(columns[name][1] is not None for name in names):
        raise DataError("the plot needs two numeric variables")
    for name in set(names) & set(at or {}):
        raise DataError(f"'{name}' is on an axis, so at= cannot hold it")
    used = np.flatnonzero(
        codes >= 0 if codes is not None else np.isfinite(sum(values for values, _ in columns.values()))
    )
    x, y = (columns[name][0][used] for name in names)
    across, up = (np.linspace(v.min(), v.max(), _GRID) for v in (x, y))
    grid = dict(zip(names, (values.ravel() for values in np.meshgrid(across, up)), strict=True))
    decisions = decide(np.asarray(posterior(columns, used, grid, at or {})), rule.costs)
    from matplotlib import colormaps, colors

    g, ax = len(rule.classes), one_axes(ax, (6, 4.5))
    shades = [colormaps["tab10" if g <= 10 else "tab20"](k % 20) for k in range(g)]
    image = np.ma.masked_less(decisions.reshape(_GRID, _GRID), 0)
    ax.pcolormesh(
        across, up, image, cmap=colors.ListedColormap(shades), vmin=-0.5, vmax=g - 0.5, alpha=0.2, rasterized=True
    )
    shown = np.random.default_rng(0).permutation(len(used))[:_MOST_POINTS]
    own = "0.3" if codes is None else np.array(shades)[codes[used][shown]]
    ax.scatter(x[shown], y[shown], s=14 if len(shown) < 500 else 6, c=own, linewidths=0, clip_on=False)
    legend(ax, [ax.plot([], [], "o", color=shade)[0] for shade in shades[:20]], list(map(str, rule.classes[:20])))
    label(ax, names[0], names[1], f"{len(shown):,} of {len(used):,} rows are shown" if len(shown) < len(used) else None)
    return ax


def _variables(rule: Rule, data: Any) -> tuple[dict[str, Any], Any, Any]:
    """Each variable's numbers and levels; each row's class; and what gives the posteriors on a grid."""
    codes: Any
    if isinstance(rule, Classifier):
        fit = single(rule.fit, object, "")
        columns = {name: read() for name, read in predictors_of(fit).items()}
        outcomes = rule._outcomes
        codes = np.where(outcomes.sum(-1) > 0, outcomes.argmax(-1), -1)
        return columns, codes, lambda *arguments: rule.posterior(rows_at(fit, *arguments))
    if isinstance(rule, Discriminant):
        (X, codes), variables = rule._own_data(""), rule._static.variables
    elif data is None:
        raise DataError("a rule from known densities has no rows of its own; pass data= to set the plot's range")
    else:
        (X, variables), codes = read_table(data), None

    columns = {name: (X[:, j].astype(float), None) for j, name in enumerate(variables.names)}
    sources = () if variables.coding is None else variables.coding.columns
    # If the formula has each of its variables as a plain term, the others follow those. Else its columns are plotted.
    follows = bool(sources) and set(sources) <= set(columns)
    if follows:
        columns = {name: values for name, values in columns.items() if name in sources}
    elif sources:
        rule = type(rule)(rule._static._replace(variables=variables._replace(coding=None)), rule._arrays)

    def posterior(columns: dict[str, Any], used: np.ndarray, grid: dict[str, Any], at: Mapping[str, Any]) -> Any:
        for source in () if follows else sources:
            made = {name for name in columns if re.search(rf"(?<![\w.]){re.escape(source)}(?![\w(])", name)}
            for name in sorted(made - set(grid) - set(at))[:1] if made & set(grid) else ():
                raise DataError(f"'{name}' changes with '{source}', which is on an axis; give its value in at=")
        held = {name: at[name] if name in at else np.median(values[used]) for name, (values, _) in columns.items()}
        new = {name: grid.get(name, np.full(_GRID**2, value)) for name, value in held.items()}
        return rule.posterior(new if follows else np.column_stack(list(new.values())))

    return columns, codes, posterior


def dendrogram(tree: Any, k: int | None = None, *, ax: Any = None) -> Any:
    """The merges, with `k` clusters in colour. Past sixty rows, a leaf is a cluster and shows its size."""
    from scipy.cluster import hierarchy

    tree, ax = single(tree, Tree, "the result of hclust"), one_axes(ax, (8, 4))
    merges, names = tree.merges, tree._static[2]
    n, top = len(merges) + 1, np.arange(2 * len(merges) + 1)
    if k is not None and not (is_whole(k, 1) and k <= n):
        raise DataError(f"k must be a whole number from 1 to the {n} rows; got {k!r}")
    for i in range(n - (k or 1) - 1, -1, -1):
        top[merges[i, :2].astype(int)] = top[n + i]
    shade = {int(root): f"C{i % 10}" for i, root in enumerate(np.unique(top[:n]))}
    layout = hierarchy.dendrogram(
        merges, _MOST_LEAVES, "lastp", no_plot=True, link_color_func=lambda node: shade.get(int(top[node]), FAINT)
    )
    for x, y, colour in zip(layout["icoord"], layout["dcoord"], layout["color_list"], strict=True):
        ax.plot(x, y, color=colour, linewidth=1.2)
    leaves = [f"({merges[i - n, 3]:,.0f})" if i >= n else names[i] if names else str(i) for i in layout["leaves"]]
    ax.set_xticks(
        10 * np.arange(len(leaves)) + 5,
        leaves,
        rotation=90,
        fontsize="small" if len(leaves) < 40 else "x-small",
        **PLAIN,
    )
    ax.set_ylim(bottom=0)
    label(ax, "", f"Height ({tree._static[0]} linkage)")
    return ax

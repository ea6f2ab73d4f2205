"""What the plots share: axes, labels that stay plain text, and clouds of any number of points."""

import math
from typing import Any

import numpy as np

from jaxstat.errors import DataError

INK, ACCENT, FAINT = "C0", "C3", "0.55"
PLAIN = {"parse_math": False, "usetex": False}
_MOST_POINTS = 5000
_CELLS = (120, 90)


def one_axes(ax: Any, size: tuple[float, float] = (6, 4)) -> Any:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def panels(ax: Any, count: int) -> list[Any]:
    """`count` axes: those given, or a grid in the place of the one given, or a grid in a new figure."""
    if not count:
        raise DataError("there is nothing to plot")
    columns = min(count, 3 if count <= 9 else 4)
    rows = math.ceil(count / columns)
    if np.size(ax) > 1 or (ax is not None and count == 1):
        if np.size(ax) < count:
            raise DataError(f"the plot has {count} panels, but ax has {np.size(ax)}")
        return list(np.ravel(ax)[:count])
    ax = np.ravel(one_axes(ax, (3.6 * columns, 2.9 * rows)))[0]
    figure, (left, bottom, right, top) = ax.figure, ax.get_position().extents
    place = ax.get_subplotspec() or figure.add_gridspec(left=left, bottom=bottom, right=right, top=top)[0]
    grid = place.subgridspec(rows, columns)
    ax.remove()
    return [figure.add_subplot(grid[i]) for i in range(count)]


def label(ax: Any, x: str, y: str, title: str | None = None) -> None:
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    if title is not None:
        ax.set_title(title, fontsize="medium", **PLAIN)


def legend(ax: Any, marks: list[Any], names: list[str], title: str | None = None) -> None:
    # Matplotlib would leave out a name that starts with an underscore.
    box = ax.legend(marks, ["name"] * len(names), title=title, loc="upper left", bbox_to_anchor=(1, 1))
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)


def cloud(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """A scatter plot; for many points, their counts in small cells, which still show every outlier."""
    x, y = finite(x, y)
    if len(x) <= _MOST_POINTS:
        ax.scatter(x, y, s=14 if len(x) < 500 else 5, alpha=0.7 if len(x) < 500 else 0.4, color=INK, linewidths=0)
        return
    from matplotlib import colormaps, colors

    (column, across), (row, up) = bins(x, _CELLS[0]), bins(y, _CELLS[1])
    counts = np.bincount(row * _CELLS[0] + column, minlength=math.prod(_CELLS)).reshape(_CELLS[::-1])
    shades = colors.ListedColormap(colormaps["Blues"](np.linspace(0.4, 1, 64)))
    mesh = ax.pcolormesh(across, up, np.ma.masked_equal(counts, 0), cmap=shades, norm="log", rasterized=True)
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()


def trend(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """The means of `y` in slices of `x` that hold equal numbers of points."""
    x, y = (values[:: len(x) // 100_000 | 1] for values in finite(x, y))
    if len(x) >= 30:
        edges = np.unique(np.quantile(x, np.linspace(0, 1, min(int(len(x) ** 0.4), 25) + 1)[1:-1]))
        which = edges.searchsorted(x, "right")
        sizes = np.bincount(which)
        ax.plot(*(np.bincount(which, v)[sizes > 0] / sizes[sizes > 0] for v in (x, y)), color=ACCENT, linewidth=1.2)


def bins(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin among `count` of equal width, and their edges."""
    low, high = values.min(), values.max()
    low, high = (low, high) if high > low else (low - 0.5, high + 0.5)
    place = ((values - low) * (count / (high - low))).astype(np.intp)
    return np.minimum(place, count - 1), np.linspace(low, high, count + 1)


def finite(*arrays: Any) -> list[np.ndarray]:
    keep = np.all([np.isfinite(values) for values in arrays], 0)
    return [np.asarray(values, float) if keep.all() else np.asarray(values, float)[keep] for values in arrays]


def single(result: Any, kinds: Any, wanted: str) -> Any:
    """`result` on the host, if it is of the right kind and no batch."""
    if not isinstance(result, kinds):
        raise DataError(f"this plot takes {wanted}; got {type(result).__name__}")
    if np.ndim(getattr(result, "status", 0)) and not hasattr(result, "draws"):
        raise DataError("this plot takes one fit; from a batch, take a member: fit[i]")
    return result._on_host

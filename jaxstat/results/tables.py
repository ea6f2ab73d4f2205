"""Printed tables, as text and as HTML."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from jaxstat.errors import Status

MAX_PRINTED_MEMBERS = 5


@dataclass(frozen=True, repr=False)
class Summary:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]
    label_columns: int = 1

    def __repr__(self) -> str:
        return "\n".join([self.title, "", *aligned([self.header, *self.rows], self.label_columns), "", *self.notes])

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], heads: int) -> str:
            tags = ("th" if column < heads else "td" for column in range(len(cells)))
            return (
                "<tr>"
                + "".join(f"<{tag}>{escape(cell)}</{tag}>" for tag, cell in zip(tags, cells, strict=True))
                + "</tr>"
            )

        body = "".join(row(cells, self.label_columns) for cells in self.rows)
        title = escape(self.title).replace("\n", "<br>")
        # The classes keep a notebook from reading the dollar signs in names as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{title}</strong></p>'
            f"<table><thead>{row(self.header, len(self.header))}</thead><tbody>{body}</tbody></table>"
            f"<pre>{escape(chr(10).join(self.notes))}</pre></div>"
        )


def aligned(lines: Sequence[Sequence[str]], label_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < label_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]


def member_index(lead: tuple[int, ...], inner: Any) -> Any:
    """A pandas index over a batch's members, if there are any, and then over `inner`."""
    import pandas as pd

    return (
        pd.MultiIndex.from_product([*(pd.RangeIndex(size, name="member") for size in lead), inner]) if lead else inner
    )


def labelled_members(labels: tuple | None, size: int) -> Any:
    import pandas as pd

    return pd.Index(labels or range(size), tupleize_cols=False, name="member")


def entry_names(label: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    label = label if label and not label[0].isdigit() else f"statistic{label}"
    return tuple(f"{label}{list(at) or ''}" for at in np.ndindex(shape))


def number(value: float, digits: int = 5) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e10 else f"{value:.{digits}g}"


def count(value: float) -> str:
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:,.2f}"


def status_counts(status: np.ndarray) -> str:
    counts = np.bincount(np.ravel(status).astype(int))
    return ", ".join(f"{total:,} {Status(code).name}" for code, total in enumerate(counts) if total)

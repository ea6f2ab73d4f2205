"""The largest design that is accepted."""

from jaxstat.engine.memory import total_memory
from jaxstat.errors import DataError

MAX_COLUMNS = 5000
MEMORY_SHARE = 4
"""A design built from a formula may take one part in this many of the machine's memory; a hard fit copies it."""


def check_width(columns: int, cause: str = "") -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"the design would have {columns:,} columns, and the limit is {MAX_COLUMNS:,}{cause}")


def check_design_size(rows: int, widths: dict[str, int]) -> None:
    """Refuse a design before it is built. `widths` gives each term's number of columns."""
    columns = sum(widths.values())
    size = 8 * rows * columns
    if columns <= MAX_COLUMNS and size < 1 << 27:
        return
    widest = max(widths, key=widths.__getitem__)
    cause = (
        f": {rows:,} rows by {columns:,} columns take {size / 2**30:,.1f} GiB. The term '{widest}' makes "
        f"{widths[widest]:,} of the columns; is it an identifier?"
    )
    check_width(columns, cause)
    limit = total_memory() // MEMORY_SHARE
    if size > limit:
        raise DataError(f"the design would pass the limit of {limit / 2**30:,.1f} GiB, a quarter of the memory{cause}")

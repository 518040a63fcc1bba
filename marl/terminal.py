"""Numbers and tables for people. Names are always text, never rich's markup."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def printable(text: object) -> str:
    """With control characters, direction marks and lone surrogates spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> Table:
    """The first `names` columns are set left, and the rest right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        grid.add_column(Text(printable(heading)), justify="left" if place < names else "right")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid

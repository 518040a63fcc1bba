"""HTML and CSV in which a user's text stays text, in a browser and in a spreadsheet."""

import csv
import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from marl.data.archive import write_output
from marl.terminal import printable

_LONGEST_TEXT, _LONGEST_CELL = 200, 30_000
Cell = str | float | None


class Markup(str):
    """Safe to put in a page as it is."""

    __slots__ = ()


def shortened(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Printable, and cut in the middle if it is too long."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-longest // 2 :]}"
    return printable(text)


def escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(shortened(text))


def tag(name: str, /, *children: str, **attributes: str) -> Markup:
    """Write the attribute `class` as `class_`."""
    opening = "".join(f' {key.rstrip("_")}="{escaped(text)}"' for key, text in attributes.items())
    closing = "" if name in ("img", "meta") else f"</{name}>"
    return Markup(f"<{name}{opening}>{''.join(map(escaped, children))}{closing}")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    lines = [tag("tr", *(tag("th", text) for text in head))]
    lines += [tag("tr", *(tag("td", text) for text in row)) for row in rows]
    return tag("div", tag("table", *lines), class_="wide")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def caveat(text: str) -> Markup:
    return tag("p", Markup(html.escape(shortened(text, 10 * _LONGEST_TEXT))), class_="caveat")


def write_csv(path: Path, head: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    buffer = io.StringIO()
    # All text is quoted, for spreadsheets that would also split at a semicolon or a tab.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_never_a_formula(cell) for cell in row] for row in [head, *rows])
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte order mark, which other programs would rather not meet.
    write_output(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _never_a_formula(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = shortened(cell, _LONGEST_CELL)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

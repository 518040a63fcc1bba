"""A report's figures and tables: each goes on the page, and can be saved as a file of its own."""

import base64
import itertools
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from marl.data.archive import write_atomically
from marl.report.charts import Drawing, Line, Palette, bare_chart, panels, rendered
from marl.report.logs import Curve
from marl.report.markup import Cell, Markup, note, tag, write_csv

_MAX_LINES = 24


class Exhibits:
    def __init__(self) -> None:
        self.palette = Palette()
        self.figures: dict[str, Drawing] = {}
        self.tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Cell]]]] = {}

    def lines(self, curves: Mapping[str, Curve]) -> list[Line]:
        return [Line(name, curve, self.palette.colour(name)) for name, curve in curves.items()]

    def chart(self, title: str, lines: Sequence[Line], x_label: str, scope: str = "") -> Markup:
        """`scope` tells its file from those of charts with the same title."""
        shown = lines[:_MAX_LINES]
        name = _unused_name(f"{scope} {title}", self.figures)
        self.figures[name] = lambda: panels({title: ("", shown)}, x_label)
        legend = [
            tag("li", line.label, style=f"--colour:{line.colour};--dash:{line.dash}")
            for line in shown
            if line.label
        ]
        parts = [picture(lambda: bare_chart(shown, x_label), title), tag("ul", *legend)]
        if len(lines) > len(shown):
            parts.append(note(f"{len(lines) - len(shown):,} more are not drawn."))
        return tag("figure", tag("figcaption", title), *parts)

    def keep_figure(self, title: str, drawing: Drawing) -> None:
        self.figures[_unused_name(title, self.figures)] = drawing

    def keep_table(self, title: str, head: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        self.tables[_unused_name(title, self.tables)] = head, rows

    def save(self, folder: Path) -> None:
        for name, kind in itertools.product(self.figures, ("svg", "pdf")):
            write_atomically(folder / f"{name}.{kind}", rendered(self.figures[name], kind))
        for name, (head, rows) in self.tables.items():
            write_csv(folder / f"{name}.csv", head, rows)


def picture(drawing: Drawing, title: str) -> Markup:
    encoded = base64.b64encode(rendered(drawing, "svg")).decode()
    return tag("img", src=Markup(f"data:image/svg+xml;base64,{encoded}"), alt=title)


def _unused_name(title: str, taken: Container[str]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower())[-80:].strip("-") or "figure"
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)

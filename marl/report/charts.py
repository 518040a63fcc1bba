"""A report's figures and tables. Parsing of $...$ is off, so that a user's text stays text."""

import base64
import colorsys
import io
import itertools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from numpy.lib.stride_tricks import sliding_window_view

from marl.data.archive import write_output
from marl.report.logs import Curve
from marl.report.markup import Cell, Markup, note, shortened, tag, write_csv
from marl.report.statistics import Estimate

Drawing = Callable[[], Figure]
"""Makes a figure on demand, so that it gets our style and is not kept in memory."""

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933", "#555555"),
)
Dash = Literal["solid", "dashed", "dotted"]
_DASHES: tuple[Dash, ...] = ("solid", "dashed", "dotted")
_SPIKE_SPANS, _LOG_RATIO = 3, 1000
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "marl",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eeeeee",
}

_MAX_LINES = 24


class Line(NamedTuple):
    label: str
    curve: Curve
    colour: str
    dash: Dash = "solid"


class Palette:
    """Gives a name its colour or its dash when it is first met, for a whole report."""

    def __init__(self) -> None:
        self._colours: dict[str, int] = {}
        self._dashes: dict[str, int] = {}

    def colour(self, name: str) -> str:
        place = self._colours.setdefault(name, len(self._colours))
        if place < len(_COLOURS):
            return _COLOURS[place]
        return to_hex(colorsys.hls_to_rgb(place * 0.618034 % 1, 0.3 + 0.1 * (place % 4), 0.6))

    def dash(self, name: str) -> Dash:
        return _DASHES[self._dashes.setdefault(name, len(self._dashes)) % len(_DASHES)]


def rendered(drawing: Drawing, kind: str) -> bytes:
    """As "svg", "pdf" or "png". With no date inside, the same runs give the same file."""
    picture = io.BytesIO()
    date = "Date" if kind == "svg" else "CreationDate"
    with matplotlib.style.context(["default", _STYLE]):
        drawing().savefig(picture, format=kind, metadata={date: None, "Creator": None})
    return picture.getvalue()


def bare_chart(lines: Sequence[Line], x_label: str) -> Figure:
    """For the page, which has the title and the legend."""
    figure = Figure(figsize=(4.2, 2.3))
    _plot(figure.add_axes((0.14, 0.17, 0.83, 0.75)), lines, x_label)
    return figure


def panels(charts: Mapping[str, tuple[str, Sequence[Line]]], x_label: str) -> Figure:
    """For a paper: (y label, lines) by title, side by side over one legend."""
    named = {line.label: line for _, lines in charts.values() for line in lines if line.label}
    columns = min(len(charts), 3)
    rows = -(-len(charts) // columns)
    longest = max((len(shortened(label)) for label in named), default=0)
    width = max(3.4 * columns, 0.07 * longest + 1)
    across = max(1, min(len(named), int(width / (0.07 * longest + 0.6))))
    height = 2.4 * rows + 0.17 * -(-len(named) // across)
    figure = Figure(figsize=(width, height), layout="constrained")
    for place, (title, (y_label, lines)) in enumerate(charts.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        _plot(axes, lines, x_label)
        axes.set_title(shortened(title), fontsize=9, wrap="$" not in title)
        axes.set_ylabel(shortened(y_label))
    if named:
        keys = [Line2D([], [], color=line.colour, linestyle=line.dash) for line in named.values()]
        add_legend(figure, keys, map(shortened, named), loc="outside lower center", ncols=across)
    return figure


def add_legend(to: Axes | Figure, keys: Sequence[Any], labels: Iterable[str], **place: Any) -> Any:
    legend = to.legend(keys, ["name"] * len(keys), frameon=False, **place)
    # Set afterwards, because a legend leaves out a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return legend


def interval_chart(rows: Sequence[tuple[str, Estimate, str]], x_label: str) -> Figure:
    """A point and its interval for each (label, estimate, colour)."""
    longest = max(len(shortened(label)) for label, *_ in rows)
    figure = Figure(figsize=(3.6 + 0.07 * longest, 0.6 + 0.25 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for place, (_, (value, low, high), colour) in enumerate(rows):
        if low is not None and high is not None:
            axes.barh(place, high - low, 0.6, low, color=colour, alpha=0.35, zorder=2)
        axes.plot(value, place, "o", color=colour, markersize=4, zorder=3)
    axes.set_yticks(range(len(rows)), [shortened(label) for label, *_ in rows])
    axes.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5), xlabel=x_label)
    return figure


def _plot(axes: Axes, lines: Sequence[Line], x_label: str) -> None:
    for _, curve, colour, dash in lines:
        marker = "." if len(curve.x) < 20 else ""
        axes.plot(curve.x, curve.values, color=colour, linestyle=dash, linewidth=1.2, marker=marker)
        if curve.band is not None:
            axes.fill_between(curve.x, *curve.band, color=colour, alpha=0.18, linewidth=0)
    axes.locator_params(nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(x_label)
    _fit_y_axis(axes, lines)


def _fit_y_axis(axes: Axes, lines: Sequence[Line]) -> None:
    """A spike is marked at the edge, and a curve that stays far out makes the axis logarithmic."""
    series = [part for line in lines for part in (line.curve.values, *(line.curve.band or ()))]
    every = np.concatenate(series)
    low, high = y_limits(series)
    notes = []
    typical = np.median(np.abs(every))
    if 0 < _LOG_RATIO * typical < max(-low, high):
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(typical)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.locator_params(axis="y", numticks=6)
        notes.append("logarithmic axis")
    if low > every.min() or high < every.max():
        margin = 0.0 if notes else 0.05 * (high - low)
        axes.set_ylim(low - margin, high + margin)
        for _, curve, colour, _ in lines:
            under, over = curve.band or (curve.values, curve.values)
            for x, edge, marker in (
                (curve.x[under < low], low - margin, "v"),
                (curve.x[over > high], high + margin, "^"),
            ):
                axes.plot(x, [edge] * len(x), marker, color=colour, markersize=4, clip_on=False)
        farthest = max(every.min(), every.max(), key=lambda value: max(low - value, value - high))
        notes.append(f"off the chart: {farthest:.3g}")
    axes.text(1, 0.01, ", ".join(notes), transform=axes.transAxes, ha="right", color="#666666")


def y_limits(series: Iterable[np.ndarray]) -> tuple[float, float]:
    """The range of all values but spikes: those far outside the range of the running medians."""
    parts = list(series)
    every = np.concatenate(parts)
    steady = np.concatenate([_running_median(part) for part in parts])
    if reach := _SPIKE_SPANS * np.ptp(steady):
        every = every[(every >= steady.min() - reach) & (every <= steady.max() + reach)]
    return float(every.min()), float(every.max())


def _running_median(values: np.ndarray) -> np.ndarray:
    half = 4 if len(values) >= 100 else 2
    if len(values) <= 2 * half:
        return values
    return np.median(sliding_window_view(np.pad(values, half, "reflect"), 2 * half + 1), axis=1)


class Exhibits:
    """Each figure and table goes on the page, and can be saved as a file of its own."""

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
        parts = [_image(lambda: bare_chart(shown, x_label), title), tag("ul", *legend)]
        if len(lines) > len(shown):
            parts.append(note(f"{len(lines) - len(shown):,} more are not drawn."))
        return tag("figure", tag("figcaption", title), *parts)

    def picture(self, title: str, drawing: Drawing, name: str = "") -> Markup:
        """`name` is that of its file, if not the title."""
        self.figures[_unused_name(name or title, self.figures)] = drawing
        return _image(drawing, title)

    def keep_table(self, title: str, head: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        self.tables[_unused_name(title, self.tables)] = head, rows

    def save(self, folder: Path) -> None:
        for name, kind in itertools.product(self.figures, ("svg", "pdf")):
            write_output(folder / f"{name}.{kind}", rendered(self.figures[name], kind))
        for name, (head, rows) in self.tables.items():
            write_csv(folder / f"{name}.csv", head, rows)


def _image(drawing: Drawing, title: str) -> Markup:
    encoded = base64.b64encode(rendered(drawing, "svg")).decode()
    return tag("img", src=Markup(f"data:image/svg+xml;base64,{encoded}"), alt=title)


def _unused_name(title: str, taken: Container[str]) -> str:
    """Only letters and digits, of any script. A file system limits a name's bytes."""
    words = re.sub(r"[\W_]+", "-", title.casefold())
    stem = words.encode()[-80:].decode(errors="ignore").strip("-") or "figure"
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)

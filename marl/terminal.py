"""What people see in a terminal or a notebook. Names are always text, never rich's markup."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_FRAME_SECONDS = 0.25
_LINE_SECONDS = 5.0


def printable(text: object) -> str:
    """With control characters, direction marks and lone surrogates spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if seconds < 1e9 else "over 30 years"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> Table:
    """The first `names` columns are set left, and the rest right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        grid.add_column(Text(printable(heading)), justify="left" if place < names else "right")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def is_watched() -> bool:
    """Whether the output goes to a terminal or a notebook."""
    console = Console()
    return console.is_terminal or console.is_jupyter


def say(text: str) -> None:
    print(printable(text), flush=True)


class Display:
    """A panel that is redrawn in a terminal or a notebook, and elsewhere a line now and then.

    It draws only when asked, so that no thread competes with the work that it shows.
    """

    def __init__(
        self, panel: Callable[[], RenderableType], line: Callable[[], str], line_seconds: float
    ) -> None:
        self._panel, self._line, self._console = panel, line, Console()
        on_terminal = self._console.is_terminal and not self._console.is_dumb_terminal
        self.redraws = on_terminal or self._console.is_jupyter
        self._seconds = _FRAME_SECONDS if self.redraws else line_seconds
        self._drawn_at, self._behind = -math.inf, False
        self._live: Live | None = None
        self._cell: Any = None

    def update(self) -> None:
        self._behind = True
        if time.monotonic() - self._drawn_at >= self._seconds:
            self._draw()

    def close(self) -> None:
        """The last update is always shown."""
        try:
            if self._behind:
                self._draw()
        finally:
            if self._live:
                self._live.stop()

    def _draw(self) -> None:
        if self._console.is_jupyter:  # Rich's Live would need ipywidgets there.
            from IPython.display import display

            panel = Padding(self._panel(), 0)
            if self._cell:
                self._cell.update(panel)
            else:
                self._cell = display(panel, display_id=True)  # type: ignore[no-untyped-call]
        elif self.redraws:
            self._live = self._live or Live(
                console=self._console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()
            )
            self._live.start()
            self._live.update(self._panel(), refresh=True)
        else:
            say(self._line())
        self._drawn_at, self._behind = time.monotonic(), False


@contextlib.contextmanager
def progress_lines(wanted: bool | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows its latest line. By default only if somebody watches."""
    if not (is_watched() if wanted is None else wanted):
        yield lambda _: None
        return
    latest = [""]

    def show(line: str) -> None:
        latest[0] = line
        display.update()

    display = Display(lambda: Text(printable(latest[0])), lambda: latest[0], _LINE_SECONDS)
    with contextlib.closing(display):
        yield show

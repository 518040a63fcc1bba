"""Tables for people and JSON for programs. Names are always text, never rich's markup."""

import contextlib
import ctypes
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from marl.terminal import printable, table

if TYPE_CHECKING:
    from marl.league.ratings import Rating

_WIDE = 10_000


def ratings_table(ratings: Mapping[str, "Rating"]) -> Table:
    return table(
        ["player", "Elo", "95% interval", "games"],
        (
            [name, f"{elo:z.0f}", f"{elo.low:z.0f} to {elo.high:z.0f}", f"{elo.games:,}"]
            for name, elo in ratings.items()
        ),
    )


def show(*parts: Table | str) -> None:
    """Print, and leave long lines whole: rich would drop columns to fit."""
    console = Console(width=_WIDE)
    for part in parts:
        console.print(Text(printable(part)) if isinstance(part, str) else part)


def show_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send what envs print to stderr, also from C and from workers."""
    before = sys.stdout
    before.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        before.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)

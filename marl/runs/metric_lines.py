"""Reading metrics.jsonl, also while it is written and after a crash."""

import json
from collections.abc import Iterator
from pathlib import Path

from marl.data.archive import check_version, refuse_link


def each_update(run: Path) -> Iterator[dict[str, float]]:
    """The metrics of every whole line."""
    return (metrics for metrics, _ in updates_with_ends(run / "metrics.jsonl"))


def count_lines(run: Path) -> int:
    return sum(1 for _ in _whole_lines(run / "metrics.jsonl"))


def updates_with_ends(path: Path, start: int = 0) -> Iterator[tuple[dict[str, float], int]]:
    """From the byte `start`: each undamaged line's metrics, and where the line ends."""
    end = start
    for line in _whole_lines(path, start):
        end += len(line)
        try:
            metrics = json.loads(line)
            version, metrics["steps"] = metrics.pop("version"), int(metrics["steps"])
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            continue
        check_version(version, path)
        yield metrics, end


def _whole_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    refuse_link(path)
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            yield from (line for line in file if line.endswith(b"\n"))

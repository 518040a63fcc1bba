"""Reading metrics.jsonl, also while it is written and after a crash, and averaging its lines.

Every mean is logged with its count. Updates differ a hundredfold in the number of lives that end in
them, so a plain mean over updates would be wrong.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from marl.data.archive import check_version, reading, refuse_link
from marl.runs.migrations import upgrade_metrics

MetricLine = Mapping[str, float]
"""The metrics of one update."""

_LONGEST_LINE = 2**24
_LARGEST_VALUE = 1e100
"""Beyond this, sums of products and of squares could overflow."""
_POLICY_COUNTS = ("rows", "births", "lives", "deaths", "games")
_SUMMED_OVER_POLICIES = (*_POLICY_COUNTS, "population", "share", "episode_return")


def weighted_mean(lines: Iterable[MetricLine], key: str) -> float | None:
    """The mean over the lives, episodes, ticks or rows of these updates, if they have any."""
    weighted = [(line[key], weight(line, key)) for line in lines if key in line]
    total = sum(count for _, count in weighted)
    return sum(value * count for value, count in weighted) / total if total else None


def weight(line: MetricLine, key: str) -> float:
    """How much a line's value counts: 0 if it is carried forward, and 1 if it has no count."""
    counts = [line[name] for name in count_keys(key) if name in line]
    return max(sum(counts), 0) if counts else 1


@functools.lru_cache(maxsize=2**14)
def count_keys(key: str) -> tuple[str, ...]:
    """The keys whose values add up to the weight of this key's value."""
    if info := re.fullmatch(r"(policy/.+?/|)info/(.+)", key, re.DOTALL):
        return (f"{info[1]}info_count/{info[2]}",)
    stem, _, metric = key.rpartition("/")
    match stem.partition("/")[0], metric:
        case "", "episode_return" | "episode_length":
            return ("episodes",)
        case "", "decisions_per_second":
            return "time/env", "time/act", "time/learn", "time/other"
        case "policy" | "eval", "return" | "life_length":
            return (f"{stem}/lives",)
        case "eval", "win_rate" | "draw_rate":
            return (f"{stem}/games",)
        case ("policy", "win_rate") | ("league", "distinct_games"):
            return ("episodes",)
        case "policy", "population":
            return ("world_ticks",)
        case "policy", "share":
            return ("agent_ticks",)
        case "policy", _ if metric not in _POLICY_COUNTS:
            return (f"{stem}/rows",)
    return ()


def over_policies(line: MetricLine, keys: Sequence[str]) -> tuple[float, float]:
    """(value, weight) of one metric for several policies together, as if they were one policy."""
    present = [key for key in keys if key in line]
    if present and present[0].rpartition("/")[2] in _SUMMED_OVER_POLICIES:
        return sum(line[key] for key in present), weight(line, present[0])
    counts = [weight(line, key) for key in present]
    total = sum(counts)
    values = (line[key] * (count / total) for key, count in zip(present, counts, strict=True))
    return (sum(values), total) if total else (0.0, 0.0)


def each_update(run: Path) -> Iterator[dict[str, float]]:
    """The metrics of every whole line."""
    ticks = 0.0
    for metrics, _ in updates_with_ends(run / "metrics.jsonl"):
        upgrade_metrics(metrics, ticks)
        ticks = metrics.get("ticks", 0)
        yield metrics


def count_updates(run: Path) -> int:
    return sum(1 for _ in updates_with_ends(run / "metrics.jsonl"))


def updates_with_ends(path: Path, start: int = 0) -> Iterator[tuple[dict[str, float], int]]:
    """From the byte `start`: each undamaged line's finite numbers, and where the line ends."""
    for line, end in _lines(path, start):
        try:
            stored = json.loads(line)
            version = stored.pop("version")
            metrics = {
                key: value
                for key, value in stored.items()
                if isinstance(value, int | float) and abs(value) < _LARGEST_VALUE
            }
            metrics["steps"] = int(metrics["steps"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
        check_version(version, path)
        yield metrics, end


def _lines(path: Path, start: int = 0) -> Iterator[tuple[bytes, int]]:
    """Each line and where it ends. One that is far too long is skipped, a piece at a time.

    The last may lack its line break. If a kill has cut it short, it is not valid JSON.
    """
    refuse_link(path)
    with reading(path):
        if not path.exists():
            return
        with path.open("rb") as file:
            end, at_line_start = file.seek(start), True
            while piece := file.readline(_LONGEST_LINE):
                end += len(piece)
                if at_line_start and len(piece) < _LONGEST_LINE:
                    yield piece, end
                at_line_start = piece.endswith(b"\n")

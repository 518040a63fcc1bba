"""A run's metrics.jsonl as short curves and scores. The log is read as a stream."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from marl.data.batch import Array
from marl.runs.metric_lines import count_keys, count_lines, each_update, over_policies, weight

MAX_POINTS = 200
X_AXES = {"decisions": "steps", "ticks": "ticks", "seconds": "seconds"}
"""The metric behind each choice of x-axis."""


@dataclass(frozen=True)
class Curve:
    x: Array
    values: Array
    band: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Score:
    """One metric of one run, for all its policies together."""

    curve: Curve
    final: float
    highest: float
    lowest: float


@dataclass
class Log:
    last: dict[str, float] = field(default_factory=dict)
    """The newest value of each key."""
    newest: dict[str, float] = field(default_factory=dict)
    """The last update's line."""
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By metric, then by policy, which is "" for a metric of the whole run."""
    scores: dict[str, Score] = field(default_factory=dict)
    lacks_x: bool = False
    """Whether some update was logged without the x-axis' metric."""


def read_log(folder: Path, policies: Collection[str], x: str, scored: Collection[str]) -> Log:
    """`scored` are keys, or metrics without the policy such as "eval/return"."""
    log, x_key = Log(), X_AXES[x]
    keys_of_metric: dict[str, list[str]] = defaultdict(list)
    # Flat tables. By key: (stretch, x, value, weight) for each stretch that counted something.
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    # By scored name: (update, value, weight). For each update: (steps, x, episodes, stretch).
    scores, updates = {name: array("d") for name in scored}, array("d")
    for stretch, lines in enumerate(_stretches(folder)):
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for line in lines:
            if x_key not in line:
                log.lacks_x = True
                continue
            for key, value in line.items():
                if key not in log.last:
                    keys_of_metric[split_key(key, policies)[0]].append(key)
                if count := weight(line, key):
                    total = sums[key]
                    total[0] += count * line[x_key]
                    total[1] += count * value
                    total[2] += count
            log.last |= line
            log.newest = line
            for name, table in scores.items():
                keys = [name] if name in log.last else keys_of_metric.get(name, [])
                value, count = over_policies(line, keys)
                if count:
                    table.extend((len(updates) // 4, value, count))
            updates.extend((line["steps"], line[x_key], line.get("episodes", 0), stretch))
        for key, (position, value, count) in sums.items():
            points[key].extend((stretch, position / count, value / count, count))

    steps, positions, episodes, stretches = np.array(updates).reshape(-1, 4).T
    stretches = stretches.astype(np.int64)
    tenths = (np.ceil(10 * steps / max(log.last.get("steps", 1), 1)) - 1).clip(0, 9).astype(int)
    whole_stretches, whole_tenths = (_whole_episodes(at, episodes) for at in (stretches, tenths))
    for key, table in points.items():
        at, position, values, counts = np.array(table).reshape(-1, 4).T
        at = whole_stretches[at.astype(np.int64)] if _is_per_life(key) else at
        metric, policy = split_key(key, policies)
        curve = Curve(_means(at, position, counts), _means(at, values, counts))
        log.curves.setdefault(metric, {})[policy] = curve
    for name, table in scores.items():
        if table:
            rows, values, counts = np.array(table).reshape(-1, 3).T
            rows = rows.astype(np.int64)
            at, windows = stretches[rows], tenths[rows]
            if _is_per_life(name if name in log.last else keys_of_metric[name][0]):
                at, windows = whole_stretches[at], whole_tenths[windows]
            curve = Curve(_means(at, positions[rows], counts), _means(at, values, counts))
            # An evaluation stands by itself. Updates are noisy, so each tenth gives one value.
            if not name.startswith(("eval/", "exploit/")):
                values = _means(windows, values, counts)
            log.scores[name] = Score(curve, *map(float, (values[-1], values.max(), values.min())))
    return log


def _stretches(folder: Path) -> Iterator[Iterable[dict[str, float]]]:
    """The updates, in at most MAX_POINTS stretches."""
    lines = count_lines(folder)
    updates = itertools.islice(each_update(folder), lines)
    for first in updates:
        yield itertools.chain([first], itertools.islice(updates, (lines - 1) // MAX_POINTS))


def _is_per_life(key: str) -> bool:
    return key.startswith("policy/") and any(name.endswith("/lives") for name in count_keys(key))


def _whole_episodes(windows: Array, episodes: Array) -> Array:
    """For each window of updates, the window that it joins: the next in which an episode ends.

    Between episodes' ends only the lives that die early are counted, so a window there would give
    their mean and not everyone's. Windows after the last end get -1. Where no episode ends for over
    a third of the run, the windows stay as they are.
    """
    ends = np.flatnonzero(np.bincount(windows, episodes) > 0).tolist()
    joined = np.arange(windows.max(initial=0) + 1)
    for before, end in itertools.pairwise([-1, *ends, len(joined)]):
        if end - before - 1 <= len(joined) / 3:
            joined[before + 1 : end] = end if end < len(joined) else -1
    return joined


def _means(windows: Array, values: Array, weights: Array) -> Array:
    """The weighted mean in each window. Window -1 is left out, unless there is no other."""
    numbers, places = np.unique(windows, return_inverse=True)
    means: Array = np.bincount(places, values * (weights / np.bincount(places, weights)[places]))
    return means[1:] if numbers[0] < 0 and len(numbers) > 1 else means


def split_key(key: str, policies: Collection[str]) -> tuple[str, str]:
    """(metric, policy): "policy/red/return" is red's "return", "eval/red/return" its "eval/return".

    A policy's name and a metric's may both hold a slash, so the known names decide.
    """
    group, _, rest = key.partition("/")
    if group not in ("policy", "eval"):
        return key, ""
    known = [name for name in policies if rest.startswith(f"{name}/")]
    policy = max(known, key=len, default=rest.rpartition("/")[0])
    if not policy:
        return key, ""
    return ("eval/" if group == "eval" else "") + rest[len(policy) + 1 :], policy


def thinned(values: Array) -> Array:
    """The means of at most MAX_POINTS stretches."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MAX_POINTS))
    means: Array = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return means


DEFAULT_SCORES = ("eval/return", "return")

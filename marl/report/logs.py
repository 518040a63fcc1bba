"""A run's metrics.jsonl as short curves and scores. Only a stretch of it is in memory at a time."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from marl.data.batch import Array
from marl.runs.metric_lines import count_lines, each_update

MAX_POINTS = 200
X_AXES = {"decisions": "steps", "ticks": "ticks", "seconds": "seconds"}
"""The metric behind each choice of x-axis."""
DEFAULT_SCORES = ("eval/return", "return")
"""In order of preference."""


@dataclass(frozen=True)
class Curve:
    x: Array
    values: Array
    band: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Score:
    """One metric of one run, as a mean over its policies."""

    curve: Curve
    final: float
    highest: float
    lowest: float


@dataclass
class Log:
    last: dict[str, float] = field(default_factory=dict)
    """The newest value of each key."""
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By metric, then by policy, which is "" for a metric of the whole run."""
    scores: dict[str, Score] = field(default_factory=dict)
    lacks_x: bool = False
    """Whether some update was logged without the x-axis' metric."""


def read_log(folder: Path, policies: Collection[str], x: str, scored: Collection[str]) -> Log:
    """`scored` are keys, or names without the policy such as "eval/return"."""
    log, x_key = Log(), X_AXES[x]
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    scores = {name: array("d") for name in scored}
    for stretch in _stretches(folder):
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for update in stretch:
            if x_key not in update:
                log.lacks_x = True
                continue
            if not update.keys() <= log.last.keys():
                every = log.last.keys() | update.keys()
                sources = {name: _keys_of(name, every, policies) for name in scored}
            log.last |= update
            for key, value in update.items():
                total = sums[key]
                total[0] += 1
                total[1] += update[x_key]
                total[2] += value
            for name, keys in sources.items():
                if values := [update[key] for key in keys if key in update]:
                    scores[name].extend((update["steps"], update[x_key], sum(values) / len(values)))
        for key, (count, position, total_value) in sums.items():
            points[key].append((position / count, total_value / count))
    for key, pairs in points.items():
        metric, policy = split_key(key, policies)
        log.curves.setdefault(metric, {})[policy] = Curve(*np.array(pairs).T)
    log.scores = {name: _score(name, np.array(rows)) for name, rows in scores.items() if rows}
    return log


def _stretches(folder: Path) -> Iterator[Iterable[dict[str, float]]]:
    """The updates' finite numbers, in at most MAX_POINTS stretches."""
    lines = count_lines(folder)
    updates = (
        {k: v for k, v in update.items() if isinstance(v, int | float) and abs(v) < 1e300}
        for update in itertools.islice(each_update(folder), lines)
    )
    for first in updates:
        yield itertools.chain([first], itertools.islice(updates, (lines - 1) // MAX_POINTS))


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


def _keys_of(name: str, keys: Collection[str], policies: Collection[str]) -> list[str]:
    return [name] if name in keys else sorted(k for k in keys if split_key(k, policies)[0] == name)


def _score(name: str, rows: Array) -> Score:
    """An evaluation stands by itself. Updates are noisy, so each tenth of the run is one value."""
    steps, x, values = rows.reshape(-1, 3).T
    curve = Curve(thinned(x), thinned(values))
    if not name.startswith("eval/"):
        _, tenth = np.unique(np.ceil(10 * steps / max(steps[-1], 1)), return_inverse=True)
        values = np.bincount(tenth, values) / np.bincount(tenth)
    return Score(curve, float(values[-1]), float(values.max()), float(values.min()))


def thinned(values: Array) -> Array:
    """The means of at most MAX_POINTS stretches."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MAX_POINTS))
    means: Array = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return means

"""A run's metrics.jsonl as short curves and scores. The log is read as a stream."""

import itertools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from marl.data.batch import Array
from marl.runs.metric_lines import count_keys, count_updates, each_update, over_policies, weight

MAX_POINTS, _FEWEST_POINTS = 200, 3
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
    newest: set[str] = field(default_factory=set)
    """The keys of the last update."""
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By metric, then by policy, which is "" for a metric of the whole run."""
    scores: dict[str, Score] = field(default_factory=dict)
    updates: int = 0
    """How many could be read."""
    lacks_x: bool = False
    """Whether some update was logged without the x-axis' metric."""


def read_log(folder: Path, policies: Collection[str], x: str, scored: Collection[str]) -> Log:
    """`scored` are keys, or metrics without the policy such as "eval/return"."""
    reader = _LogReader(policies, X_AXES[x], scored)
    for stretch, lines in enumerate(_stretches(folder)):
        reader.add_stretch(stretch, lines)
    reader.drop_withdrawn_win_rates()
    return reader.finish()


class _LogReader:
    """Its tables are flat arrays, which take a small part of the memory of lists of rows."""

    def __init__(self, policies: Collection[str], x_key: str, scored: Collection[str]) -> None:
        self._log, self._policies, self._x_key = Log(), policies, x_key
        self._keys_of_metric: dict[str, list[str]] = defaultdict(list)
        self._last_seen: dict[str, int] = {}
        self._updates = array("d")
        """(steps, x, episodes, stretch) of each update."""
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        """By key: (stretch, x, value, weight) of each stretch that counted something."""
        self._scores = {name: array("d") for name in scored}
        """By scored name: (update, value, weight) of each update that counted something."""

    def add_stretch(self, stretch: int, lines: Iterable[dict[str, float]]) -> None:
        log, sums = self._log, defaultdict[str, list[float]](lambda: [0.0, 0.0, 0.0])
        for line in lines:
            if (x := line.get(self._x_key)) is None:
                log.lacks_x = True
                continue
            update = len(self._updates) // 4
            self._updates.extend((line["steps"], x, line.get("episodes", 0), stretch))
            for key, value in line.items():
                if key not in log.last:
                    self._keys_of_metric[split_key(key, self._policies)[0]].append(key)
                log.last[key], self._last_seen[key] = value, update
                if count := weight(line, key):
                    total = sums[key]
                    total[0] += count * x
                    total[1] += count * value
                    total[2] += count
            for name, table in self._scores.items():
                value, count = over_policies(line, self._keys(name))
                if count:
                    table.extend((update, value, count))
        for key, (x, value, count) in sums.items():
            self._points[key].extend((stretch, x / count, value / count, count))

    def _keys(self, name: str) -> list[str]:
        return [name] if name in self._log.last else self._keys_of_metric.get(name, [])

    def drop_withdrawn_win_rates(self) -> None:
        """A run stops giving win rates once its games show that summed rewards name no winner."""
        seen = self._last_seen
        for metric, keys in self._keys_of_metric.items():
            if not re.fullmatch(r"((eval|exploit)/.*)?(win|draw)_rate", metric):
                continue
            # A rate with no return beside it is a hook's, which may log it only now and then.
            beside = {key: re.sub(r"(win|draw)_rate$", "return", key) for key in keys}
            ours = [key for key in keys if beside[key] in seen]
            if ours and max(seen[key] for key in ours) < max(seen[beside[key]] for key in ours):
                for name in ours if metric in keys else (metric, *ours):
                    for table in (self._log.last, self._points, self._scores):
                        table.pop(name, None)

    def finish(self) -> Log:
        log = self._log
        steps, x, episodes, stretches = np.array(self._updates).reshape(-1, 4).T
        stretches = stretches.astype(int)
        tenths = np.ceil(10 * steps / max(log.last.get("steps", 1), 1) - 1).clip(0, 9).astype(int)
        joined_stretch = _whole_episodes(stretches, episodes, _FEWEST_POINTS)
        joined_tenth = _whole_episodes(tenths, episodes, 1)
        for key, table in self._points.items():
            at, positions, values, counts = np.array(table).reshape(-1, 4).T
            at = joined_stretch[at.astype(int)] if _is_per_life(key) else at
            metric, policy = split_key(key, self._policies)
            curve = Curve(_means(at, positions, counts), _means(at, values, counts))
            log.curves.setdefault(metric, {})[policy] = curve
        for name in (name for name, table in self._scores.items() if table):
            updates, values, counts = np.array(self._scores[name]).reshape(-1, 3).T
            updates = updates.astype(int)
            at, tenth = stretches[updates], tenths[updates]
            if _is_per_life(self._keys(name)[0]):
                at, tenth = joined_stretch[at], joined_tenth[tenth]
            elif count_keys(self._keys(name)[0]) in (("world_ticks",), ("agent_ticks",)):
                tenth = joined_tenth[tenth]  # A population also depends on the episode's stage.
            curve = Curve(_means(at, x[updates], counts), _means(at, values, counts))
            # An evaluation stands by itself. Updates are noisy, so each tenth gives one value.
            if not name.startswith(("eval/", "exploit/")):
                values = _means(tenth, values, counts)
            log.scores[name] = Score(curve, *map(float, (values[-1], values.max(), values.min())))
        log.updates = len(steps)
        log.newest = {key for key, at in self._last_seen.items() if at == log.updates - 1}
        return log


def _stretches(folder: Path) -> Iterator[Iterable[dict[str, float]]]:
    """The updates, in at most MAX_POINTS stretches."""
    lines = count_updates(folder)
    updates = itertools.islice(each_update(folder), lines)
    for first in updates:
        yield itertools.chain([first], itertools.islice(updates, (lines - 1) // MAX_POINTS))


def _is_per_life(key: str) -> bool:
    return key.startswith("policy/") and any(name.endswith("/lives") for name in count_keys(key))


def _whole_episodes(windows: Array, episodes: Array, fewest_ends: int) -> Array:
    """For each window of updates, the window that it joins: the next in which an episode ends.

    Between episodes' ends only the lives that die early are counted, so a window there would give
    their mean and not everyone's. Windows after the last end get -1, unless episodes seem to have
    stopped ending. With under `fewest_ends` windows that hold an end, nothing is joined.
    """
    ends = np.flatnonzero(np.bincount(windows, episodes) > 0)
    joined = np.arange(windows.max(initial=0) + 1)
    if len(ends) >= fewest_ends:
        after = ends[-1] + 1
        joined[:after] = ends[ends.searchsorted(joined[:after])]
        if len(joined) - after <= max(len(joined) / 3, np.diff(ends, prepend=-1).max()):
            joined[after:] = -1
    return joined


def _means(windows: Array, values: Array, weights: Array) -> Array:
    """The weighted mean in each window. Window -1 is left out, unless there is no other."""
    numbers, firsts, places = np.unique(windows, return_index=True, return_inverse=True)
    # Around each window's first value, so that equal values come out without rounding.
    gaps = values - values[firsts][places]
    totals = np.bincount(places, weights)
    means: Array = values[firsts] + np.bincount(places, gaps * weights) / totals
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

"""What a report needs of a run folder, cut down to a bounded size. No policy is loaded."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.league.pool import Pool
from marl.league.stored_pool import pool_from_tree
from marl.training.checkpoint_files import read_checkpoint
from marl.training.metrics_log import read_metrics

MAX_POINTS = 200


@dataclass(frozen=True)
class Curve:
    steps: Array
    values: Array
    band: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Run:
    label: str
    settings: dict[str, str]
    """By dotted name, such as "algo.lr"."""
    last: Mapping[str, float]
    """The metrics of its last update."""
    curves: dict[str, dict[str, Curve]]
    """By metric, then by policy, which is "" for a metric of the whole run."""
    pool: Pool | None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is labelled by as much of its path as tells it from the others."""
    folders = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [_read_run(folder, str(folder.relative_to(shared))) for folder in folders]


def _read_run(folder: Path, label: str) -> Run:
    run_config, pool = read_checkpoint(folder).run_config, None
    if run_config["league"] is not None:
        pool = pool_from_tree(read_checkpoint(folder, with_state=True).state["pool"])
    updates = read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for update in updates:
        for key, value in update.items():
            if isinstance(value, int | float) and abs(value) < 1e300:
                points[key].append((update["steps"], value))
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    for key, pairs in points.items():
        policy, _, metric = key.removeprefix("policy/").rpartition("/")
        if not key.startswith("policy/"):
            policy, metric = "", key
        steps, values = map(thinned, np.array(pairs, np.float64).T)
        curves[metric][policy] = Curve(steps, values)
    settings = {
        key: text for name in run_config for key, text in _flat(name, run_config[name]).items()
    }
    last = {key: pairs[-1][1] for key, pairs in points.items()}
    return Run(label, settings, last, dict(curves), pool)


def thinned(values: Array) -> Array:
    """The means of at most MAX_POINTS stretches."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MAX_POINTS))
    means: Array = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return means


def _flat(name: str, stored: Any) -> dict[str, str]:
    """A stored recipe's value as texts by dotted name."""
    match stored:
        case {"settings": kind, "fields": fields}:
            own, parts = ({} if name in ("run", "league") else {name: kind}), fields.items()
        case {"dict": parts}:
            own = {}
        case {"tuple": items}:
            return {name: str(items)}
        case {"unstored": _}:
            return {name: "(code)"}
        case _:
            return {name: str(stored)}
    return own | {k: v for key, part in parts for k, v in _flat(f"{name}.{key}", part).items()}


def seed_groups(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs by label. Those that differ in their seeds and in nothing else go together."""
    alike: dict[frozenset[tuple[str, str]], list[Run]] = defaultdict(list)
    for run in runs:
        alike[frozenset(item for item in run.settings.items() if item[0] != "run.seed")].append(run)
    groups = {}
    for same in alike.values():
        # Runs with the same seed too must differ in something that is not stored.
        if len({run.settings["run.seed"] for run in same}) == len(same) > 1:
            groups[f"{same[0].label} … {same[-1].label} ({len(same)} seeds)"] = same
        else:
            groups |= {run.label: [run] for run in same}
    return groups


def over_seeds(curves: Sequence[Curve]) -> Curve:
    """The mean and the range, at each step over the curves that reach it."""
    if len(curves) == 1:
        return curves[0]
    every = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = every[np.unique(np.linspace(0, len(every) - 1, MAX_POINTS).astype(int))]
    values = np.array([np.interp(steps, c.steps, c.values, np.nan, np.nan) for c in curves])
    band = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    return Curve(steps, np.nanmean(values, axis=0), band)

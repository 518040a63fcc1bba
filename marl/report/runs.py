"""What a report needs of a run folder, cut down to a bounded size. No policy is loaded."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.errors import StorageError
from marl.report.logs import DEFAULT_SCORES, Log, read_log
from marl.runs.checkpoint_files import read_checkpoint
from marl.runs.run_folder import read_target


@dataclass(frozen=True)
class Run:
    folder: Path
    label: str
    settings: dict[str, str]
    """By dotted name, such as "algo.lr"."""
    log: Log
    is_league: bool
    finished: bool


def read_runs(
    paths: Sequence[Path], x: str = "decisions", scored: Collection[str] = DEFAULT_SCORES
) -> tuple[list[Run], list[str]]:
    """The runs at or under the paths, and why any that was found under one cannot be read.

    Each is labelled by as much of its path as tells it from the others.
    """
    named = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    # A path with no run under it is read as one, which says what is wrong with it.
    folders = list(dict.fromkeys(run for path in named for run in [*_find_runs(path)] or [path]))
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs, faults = [], []
    for folder in folders:
        try:
            runs.append(read_run(folder, folder.relative_to(shared).as_posix(), x, scored))
        except StorageError as error:
            if folder in named:
                raise
            faults.append(str(error))
    if not runs:
        raise StorageError(f"none of the runs can be read: {faults[0]}")
    return runs, faults


def _find_runs(path: Path) -> Iterator[Path]:
    for parent, folders, _ in os.walk(path):
        folders.sort()
        if "checkpoints" in folders:
            folders.clear()
            yield Path(parent)


def read_run(
    folder: Path, label: str, x: str = "decisions", scored: Collection[str] = DEFAULT_SCORES
) -> Run:
    checkpoint = read_checkpoint(folder)
    config, log = checkpoint.run_config, read_log(folder, checkpoint.policies, x, scored)
    settings = {key: text for name in config for key, text in _flat(name, config[name]).items()}
    finished = checkpoint.steps >= (read_target(folder) or 0)
    return Run(folder, label, settings, log, config["league"] is not None, finished)


def _flat(name: str, stored: Any) -> dict[str, str]:
    """A stored setting as texts by dotted name."""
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

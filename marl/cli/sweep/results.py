"""results.csv: a row for each run of a sweep."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from marl.cli.sweep.folder import SweepFolder
from marl.cli.sweep.grid import Trial
from marl.errors import StorageError
from marl.report.logs import DEFAULT_SCORES, split_key
from marl.report.runs import read_run
from marl.report.tables import Cell, write_csv

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?")


def write_results(folder: SweepFolder, errors: Mapping[str, str]) -> Path:
    """No column depends on the clock, so the same sweep gives the same table."""
    trials = sorted(folder.trials.values(), key=lambda t: (t.name.rpartition("/")[0], t.seed))
    varied = dict.fromkeys(key for trial in trials for key in trial.varied if key != "env")
    results = [_results(folder, trial) for trial in trials]
    found = sorted({key for result in results for key in result})
    measured = list(dict.fromkeys(["steps", "metric", "final", "best", *found]))
    rows = [
        [
            trial.name,
            trial.env,
            *(_cell(trial.varied.get(key)) for key in varied),
            trial.seed,
            "failed" if trial.name in errors else _status(folder, trial),
            *map(result.get, measured),
            errors.get(trial.name),
        ]
        for trial, result in zip(trials, results, strict=True)
    ]
    # The column "steps" is what a run did, and a varied one what it was asked to do.
    keys = [f"{key} (setting)" if key in measured else key for key in varied]
    path = folder.path / "results.csv"
    write_csv(path, ["run", "env", *keys, "seed", "status", *measured, "error"], rows)
    return path


def _status(folder: SweepFolder, trial: Trial) -> str:
    return "finished" if folder.is_finished(trial) else "unfinished"


def _results(folder: SweepFolder, trial: Trial) -> dict[str, Cell]:
    try:
        with warnings.catch_warnings(action="ignore"):
            log = read_run(folder.path / trial.name, trial.name).log
    except StorageError:
        return {}
    results: dict[str, Cell] = {k: v for k, v in log.last.items() if _is_result(k)}
    # A run that stopped early has no final score to set beside the others.
    if folder.is_finished(trial) and (scored := [n for n in DEFAULT_SCORES if n in log.scores]):
        score = log.scores[scored[0]]
        results |= {"metric": scored[0], "final": score.final, "best": score.highest}
    return results


def _is_result(key: str) -> bool:
    metric = split_key(key, ())[0]
    whole_run = key in ("steps", "ticks", "episode_return", "episode_length")
    return whole_run or metric in ("return", "win_rate") or key.startswith(("eval/", "info/"))


def _cell(text: str | None) -> Cell:
    if text is None or not _NUMBER.fullmatch(text):
        return text
    return int(text) if text.lstrip("-").isdigit() else float(text)

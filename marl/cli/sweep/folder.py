"""A sweep's folder: who may write to it, which runs it has, and results.csv."""

import contextlib
import dataclasses
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from marl.cli.sweep.grid import Trial
from marl.data.archive import (
    FORMAT_VERSION,
    check_version,
    remove_drafts,
    write_atomically,
    writing,
)
from marl.errors import SettingsError, StorageError
from marl.report.groups import BESIDE_THE_RESULT
from marl.report.logs import DEFAULT_SCORES, split_key
from marl.report.runs import read_run
from marl.report.tables import Cell, write_csv
from marl.training.checkpoint_files import read_checkpoint

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?")


class SweepFolder:
    """sweep.json records each run's settings, so that runs with others are never mixed in."""

    def __init__(self, path: Path, trials: Sequence[Trial]) -> None:
        self.path, self._record = path, path / "sweep.json"
        earlier = self._recorded()
        for trial in trials:
            if self.saved_steps(trial):
                _check_same(trial, earlier.get(trial.name), path)
        kept = {name: trial for name, trial in earlier.items() if (path / name).is_dir()}
        self.trials = kept | {trial.name: trial for trial in trials}
        """This command's, and those of earlier commands that are still there."""
        runs = [dataclasses.asdict(trial) for trial in self.trials.values()]
        write_atomically(
            self._record, json.dumps({"version": FORMAT_VERSION, "runs": runs}).encode()
        )

    def _recorded(self) -> dict[str, Trial]:
        if not self._record.exists():
            return {}
        try:
            record = json.loads(self._record.read_bytes())
            check_version(record["version"], self._record)
            return {run["name"]: Trial(**run) for run in record["runs"]}
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(
                f"{self._record} is damaged ({error}); choose another --out"
            ) from None

    def saved_steps(self, trial: Trial) -> int:
        """0 if there is no checkpoint. With damaged ones it is 1, and resuming tells the cause."""
        run = self.path / trial.name
        try:
            with warnings.catch_warnings(action="ignore"):
                return read_checkpoint(run).steps
        except StorageError:
            return int(any(run.glob("checkpoints/[!.]*")))

    def command(self, trial: Trial) -> list[str]:
        """The `marl` command that finishes a run."""
        run = (self.path / trial.name).absolute()
        if self.saved_steps(trial):
            return ["resume", str(run)]
        # Nothing is lost by starting again, which is exact on every env, as resuming is not.
        if run.exists():
            with _locked(run / "lock", run), writing(run):
                shutil.rmtree(run)
        return [*trial.argv, f"--out={run}"]

    def log_of(self, trial: Trial) -> Path:
        return self.path / f"{trial.name}.log"

    def write_results(self, errors: Mapping[str, str]) -> Path:
        """No column depends on the clock, so the same sweep gives the same table."""
        trials = sorted(self.trials.values(), key=lambda t: (t.name.rpartition("/")[0], t.seed))
        varied = dict.fromkeys(key for trial in trials for key in trial.varied if key != "env")
        results = [self._results(trial) for trial in trials]
        found = sorted({key for result in results for key in result})
        measured = list(dict.fromkeys(["steps", "metric", "final", "best", *found]))
        rows = [
            [
                trial.name,
                trial.env,
                *(_cell(trial.varied.get(key)) for key in varied),
                trial.seed,
                "failed" if trial.name in errors else self._status(trial),
                *map(result.get, measured),
                errors.get(trial.name),
            ]
            for trial, result in zip(trials, results, strict=True)
        ]
        # The column "steps" is what a run did, and a varied one what it was asked to do.
        keys = [f"{key} (setting)" if key in measured else key for key in varied]
        path = self.path / "results.csv"
        write_csv(path, ["run", "env", *keys, "seed", "status", *measured, "error"], rows)
        return path

    def is_finished(self, trial: Trial) -> bool:
        started = any((self.path / trial.name).glob("checkpoints/[!.]*"))
        return started and self.saved_steps(trial) >= trial.steps

    def _status(self, trial: Trial) -> str:
        return "finished" if self.is_finished(trial) else "unfinished"

    def _results(self, trial: Trial) -> dict[str, Cell]:
        try:
            with warnings.catch_warnings(action="ignore"):
                log = read_run(self.path / trial.name, trial.name).log
        except StorageError:
            return {}
        results: dict[str, Cell] = {k: v for k, v in log.last.items() if _is_result(k)}
        # A run that stopped early has no final score to set beside the others.
        if self.is_finished(trial) and (scored := [n for n in DEFAULT_SCORES if n in log.scores]):
            score = log.scores[scored[0]]
            results |= {"metric": scored[0], "final": score.final, "best": score.highest}
        return results


@contextlib.contextmanager
def open_sweep(path: Path, trials: Sequence[Trial]) -> Iterator[SweepFolder]:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    ours = (path / "sweep.json").exists()
    if not ours and any(entry.name[0] != "." for entry in path.iterdir()):
        raise StorageError(f"{path} is not empty and holds no sweep; choose another --out")
    with _locked(path / ".lock", path):
        remove_drafts(path)
        yield SweepFolder(path, trials)


@contextlib.contextmanager
def _locked(lock: Path, folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(lock):
            try:
                stack.enter_context(FileLock(lock, timeout=2))
            except Timeout:
                raise StorageError(f"{folder} is in use by another process") from None
        yield


def _check_same(trial: Trial, earlier: Trial | None, path: Path) -> None:
    if earlier is None:
        raise StorageError(f"{path / trial.name} is not a run of this sweep; move it away")
    old, new = earlier.settings, trial.settings
    for key in sorted((old.keys() | new.keys()) - {*BESIDE_THE_RESULT, "version"}):
        if old.get(key) != new.get(key):
            raise SettingsError(
                f"{path / trial.name} was trained with {key} = {old.get(key, '(unset)')}, but this "
                f"command gives {new.get(key, '(unset)')}; give the same settings to finish the "
                "sweep, or choose another --out"
            )


def _is_result(key: str) -> bool:
    metric = split_key(key, ())[0]
    whole_run = key in ("steps", "ticks", "episode_return", "episode_length")
    return whole_run or metric in ("return", "win_rate") or key.startswith(("eval/", "info/"))


def _cell(text: str | None) -> Cell:
    if text is None or not _NUMBER.fullmatch(text):
        return text
    return int(text) if text.lstrip("-").isdigit() else float(text)

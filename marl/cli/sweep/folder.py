"""A sweep's folder: who may write to it, and which runs it has."""

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterator, Sequence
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
from marl.runs.checkpoint_files import drop_checkpoints, read_checkpoint
from marl.runs.metric_lines import each_update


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
        if self._lacks_last_evaluation(trial):  # Only the update that leads to it can repeat it.
            with _locked(run / "lock", run):
                drop_checkpoints(run, trial.steps)
        if self.saved_steps(trial):
            return ["resume", str(run)]
        # Nothing is lost by starting again, which is exact on every env, as resuming is not.
        if run.exists():
            with _locked(run / "lock", run), writing(run):
                shutil.rmtree(run)
        return [*trial.argv, f"--out={run}"]

    def log_of(self, trial: Trial) -> Path:
        return self.path / f"{trial.name}.log"

    def is_finished(self, trial: Trial) -> bool:
        started = any((self.path / trial.name).glob("checkpoints/[!.]*"))
        reached = started and self.saved_steps(trial) >= trial.steps
        return reached and not self._lacks_last_evaluation(trial)

    def _lacks_last_evaluation(self, trial: Trial) -> bool:
        """A run that fails in it is saved at its target all the same, and logs that update."""
        updates = each_update(self.path / trial.name) if "eval_every" in trial.settings else ()
        evaluated = ["time/eval" in update for update in updates if update["steps"] >= trial.steps]
        return evaluated == [False]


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

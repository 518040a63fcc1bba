"""A sweep's folder: who may write to it, which runs it has, and their results."""

import contextlib
import dataclasses
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from marl.data.archive import (
    FORMAT_VERSION,
    check_version,
    refuse_link,
    remove_drafts,
    write_atomically,
    writing,
)
from marl.errors import SettingsError, StorageError
from marl.report.markup import write_csv
from marl.report.runs import BESIDE_THE_RESULT, final_results, last_evaluation_failed
from marl.runs.checkpoint_files import drop_checkpoints, read_checkpoint
from marl.runs.migrations import upgrade_sweep
from marl.runs.run_folder import has_checkpoint, is_used, read_target
from marl.runs.sweep.earlier_defaults import is_left_open, method_of, model_for
from marl.runs.sweep.grid import Grid, PlannedRun, words

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?")
_REMEDY = "give the same settings to finish or extend the sweep, or choose another folder"


class SweepFolder:
    """sweep.json records each run's settings, so that two experiments never share a table."""

    def __init__(self, path: Path, grid: Grid) -> None:
        self.path, self._record = path, path / "sweep.json"
        earlier = {t.name: t for t in self._recorded() if self.saved_steps(t)}
        for planned in earlier.values():
            self._check_same(planned, grid)
        by_settings = {str(_compared(planned.settings)): planned for planned in earlier.values()}
        for planned in grid.runs:
            if planned.name not in earlier and self.saved_steps(planned):
                raise StorageError(
                    f"{path / planned.name} is not a run of this sweep; move it away"
                )
            same = by_settings.get(str(_compared(planned.settings)), planned)
            if same.name != planned.name:
                raise SettingsError(
                    f"{words(planned.varied)} would repeat {path / same.name}; write the value as "
                    f"it was written then: {words(same.varied)}"
                )
        self.runs = earlier | {planned.name: planned for planned in grid.runs}
        """This sweep's, and those of earlier ones that have a checkpoint."""
        for planned in grid.runs:
            if model := model_for(planned, earlier.values()):
                self.runs[planned.name] = dataclasses.replace(planned, earlier_defaults=True)
                if not self.is_finished(planned):
                    grid.defaults[planned.name] = method_of(path / model.name)
        runs = [dataclasses.asdict(planned) for planned in self.runs.values()]
        write_atomically(
            self._record, json.dumps({"version": FORMAT_VERSION, "runs": runs}).encode()
        )

    def _recorded(self) -> list[PlannedRun]:
        refuse_link(self._record)
        if not self._record.exists():
            return []
        try:
            record = json.loads(self._record.read_bytes())
            if check_version(record["version"], self._record) < FORMAT_VERSION:
                upgrade_sweep(record)
            return [PlannedRun(**run) for run in record["runs"]]
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(
                f"{self._record} is damaged ({error}); choose another folder"
            ) from None

    def _check_same(self, earlier: PlannedRun, grid: Grid) -> None:
        """Every trained run must be what this sweep would train for its values and seed."""
        trained = f"{self.path / earlier.name} was trained with"
        try:
            old, new = _compared(earlier.settings), _compared(grid.settings_for(earlier))
        except SettingsError as error:
            varied = words(earlier.varied) or "nothing varied"
            raise SettingsError(f"{trained} {varied}, but {error}; {_REMEDY}") from None
        for key in sorted(old.keys() | new.keys(), key=_most_telling_first):
            is_kept = earlier.earlier_defaults and is_left_open(key, new)
            if old.get(key) != new.get(key) and not is_kept:
                raise SettingsError(
                    f"{trained} {key} = {old.get(key, '(unset)')}, but this command gives "
                    f"{new.get(key, '(unset)')}; {_REMEDY}"
                )

    def saved_steps(self, planned: PlannedRun) -> int:
        """0 without a checkpoint. 1 if none can be read, so that a resume reports why."""
        run = self.path / planned.name
        if not has_checkpoint(run):
            return 0
        try:
            with warnings.catch_warnings(action="ignore"):
                return read_checkpoint(run).steps
        except StorageError:
            return 1

    def prepare(self, planned: PlannedRun) -> int:
        """Make a run ready to be finished. Returns the steps that it goes on from."""
        run = self.path / planned.name
        if is_used(run) and not has_checkpoint(run):
            raise StorageError(
                f"{run} has files but no checkpoint, and a run is never overwritten; put its "
                "checkpoints back, or move it away to train it again"
            )
        if self._lacks_last_evaluation(planned):  # Only the update that leads to it can repeat it.
            with _locked(run / "lock", run):
                drop_checkpoints(run, planned.steps)
        steps = self.saved_steps(planned)
        # Nothing is lost by starting again, which is exact on every env, as resuming is not.
        if not steps and run.exists():
            with _locked(run / "lock", run):
                pass  # Windows cannot delete the lock while it is held.
            with writing(run):
                shutil.rmtree(run)
        return steps

    def is_finished(self, planned: PlannedRun) -> bool:
        started = has_checkpoint(self.path / planned.name)
        reached = started and self.saved_steps(planned) >= planned.steps
        return reached and not self._lacks_last_evaluation(planned)

    def _lacks_last_evaluation(self, planned: PlannedRun) -> bool:
        run, every = self.path / planned.name, int(planned.settings.get("eval_every", 0))
        if not every or self.saved_steps(planned) < planned.steps:
            return False
        # What the user has trained beyond the plan would be dropped, and never trained again.
        is_extended = (read_target(run) or 0) > planned.steps
        return not is_extended and last_evaluation_failed(run, every, planned.steps)

    def write_results(self, errors: Mapping[str, str]) -> list[dict[str, Any]]:
        """Write results.csv and return its rows. No column depends on the clock."""
        runs = sorted(self.runs.values(), key=lambda t: (t.name.rpartition("/")[0], t.seed))
        results = [self._results(planned) for planned in runs]
        found = sorted({key for result in results for key in result})
        measured = list(dict.fromkeys(["steps", "metric", "final", "best", *found]))
        rows = []
        for planned, result in zip(runs, results, strict=True):
            row: dict[str, Any] = {"run": planned.name, "env": planned.env}
            for key in [key for key in planned.varied if key != "env"]:
                # The column "steps" is what a run did, and a varied one what it was asked to do.
                row[f"{key} (setting)" if key in measured else key] = _cell(planned.varied[key])
            status = "finished" if self.is_finished(planned) else "unfinished"
            row |= {"seed": planned.seed, "status": "failed" if planned.name in errors else status}
            row |= {key: result.get(key) for key in measured}
            rows.append(row | {"error": errors.get(planned.name)})
        cells = [[str(v).lower() if type(v) is bool else v for v in row.values()] for row in rows]
        write_csv(self.path / "results.csv", [*rows[0]], cells)
        return rows

    def _results(self, planned: PlannedRun) -> Mapping[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return final_results(self.path / planned.name)
        except StorageError:
            return {}


@contextlib.contextmanager
def open_sweep(path: Path, grid: Grid) -> Iterator[SweepFolder]:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    ours = (path / "sweep.json").exists()
    if not ours and any(entry.name[0] != "." for entry in path.iterdir()):
        raise StorageError(f"{path} is not empty and holds no sweep; choose another folder")
    with _locked(path / ".lock", path):
        remove_drafts(path)
        yield SweepFolder(path, grid)


@contextlib.contextmanager
def _locked(lock: Path, folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(lock):
            try:
                stack.enter_context(FileLock(lock, timeout=2))
            except Timeout:
                raise StorageError(f"{folder} is in use by another process") from None
        yield


def _compared(settings: Mapping[str, str]) -> dict[str, str]:
    ignored = {*BESIDE_THE_RESULT, "version", "unstored"}
    return {key: settings[key] for key in sorted(settings) if key not in ignored}


def _most_telling_first(key: str) -> tuple[bool, bool, str]:
    return key != "algo", key.endswith("(object)"), key


def _cell(label: str) -> str | float:
    if not _NUMBER.fullmatch(label):
        return {"true": True, "false": False}.get(label, label)
    return int(label) if label.lstrip("-").isdigit() else float(label)

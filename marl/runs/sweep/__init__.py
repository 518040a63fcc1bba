"""A run for each seed and each combination of settings, several at a time."""

import contextlib
import os
import time
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from marl.errors import SettingsError, StorageError
from marl.limits import usable_cores
from marl.runs.sweep.folder import SweepFolder, open_sweep
from marl.runs.sweep.grid import Grid, PlannedRun
from marl.runs.sweep.process import RunProcess
from marl.settings.base import convert
from marl.settings.run import Some
from marl.terminal import Display, clock, is_watched, say
from marl.training.signals import StopSignals

_POLL_SECONDS, _LINE_SECONDS = 0.25, 30.0
_MAX_BARS = 16


def sweep(
    env: Any = None,
    *,
    out: str | os.PathLike[str],
    seeds: Iterable[int] = (0, 1, 2, 3, 4),
    vary: Mapping[str, Any] | None = None,
    league: bool = False,
    jobs: int | None = None,
    progress: bool | None = None,
    trust: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train the runs that `out` lacks, and return the rows of its results.csv.

    `env` is one env or a list. `settings` are what `Trainer.from_config` takes, and `config`.
    `vary` gives any of those, or "env_args.NAME", a list of values or a dict of them by label.
    A run that fails has the status "failed" in its row, and the others go on.
    `trust` is passed to the resume of each unfinished run.
    """
    if not os.fspath(convert("out", out, str | os.PathLike)).strip():
        raise SettingsError("out must name the sweep's folder")
    jobs, progress = convert("jobs", jobs, Some | None), convert("progress", progress, bool | None)
    trust = convert("trust", trust, bool)
    grid = Grid(env, seeds, {} if vary is None else vary, convert("league", league, bool), settings)
    with open_sweep(Path(out).expanduser(), grid) as folder:
        jobs = jobs or max(usable_cores() // max(planned.cores for planned in grid.runs), 1)
        shown = is_watched() if progress is None else progress
        schedule = _Schedule(grid, folder, jobs, shown=shown, trust=trust)
        try:
            schedule.train()
        finally:
            rows = folder.write_results(schedule.errors)
    return rows


class _Schedule:
    """Starts the missing runs in turn, and shows how far they are."""

    def __init__(
        self, grid: Grid, folder: SweepFolder, jobs: int, *, shown: bool, trust: bool
    ) -> None:
        self._grid, self._folder, self._jobs, self._shown = grid, folder, jobs, shown
        self._trust = trust
        self._waiting = deque(planned for planned in grid.runs if not folder.is_finished(planned))
        self._running: list[RunProcess] = []
        self._total = len(grid.runs)
        self._finished = self._total - len(self._waiting)
        self._steps_at_start = sum(t.steps - folder.saved_steps(t) for t in self._waiting)
        self._started = time.monotonic()
        self._warned: set[str] = set()
        self.errors: dict[str, str] = {}
        """By the name of the run."""

    def train(self) -> None:
        if self._shown:
            missing = f"{len(self._waiting):,} to train, {self._jobs} at a time"
            say(f"{self._total:,} runs in {self._folder.path}: {missing}")
        display = Display(self._bars, self._summary, _LINE_SECONDS)
        with StopSignals() as signals, contextlib.closing(display):
            try:
                # Ctrl-C reaches the runs too, and one that it ends has not failed.
                while (self._waiting or self._running) and not signals.pending():
                    self._collect_ended()
                    self._start_more()
                    if self._shown and (display.redraws or self._elapsed() > _LINE_SECONDS):
                        display.update()
                    time.sleep(_POLL_SECONDS if self._running else 0)
                while unfinished := [run for run in self._running if not run.has_ended()]:
                    for process in unfinished:  # One that is still starting may miss it at first.
                        process.ask_to_stop()
                    time.sleep(_POLL_SECONDS)
            finally:
                for process in self._running:
                    process.close()
        signals.deliver()

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self._jobs:
            planned = self._waiting.popleft()
            try:
                job = self._grid.job(planned)
                self._running.append(RunProcess(self._folder, planned, job, self._trust))
            except StorageError as error:
                self._note_end(planned, str(error))

    def _collect_ended(self) -> None:
        for process in [process for process in self._running if process.has_ended()]:
            self._running.remove(process)
            process.close()
            for warning in process.warnings():
                if warning not in self._warned:
                    self._warned.add(warning)
                    self._tell(f"warning from {process.planned.name}: {warning}")
            self._note_end(process.planned, process.error())

    def _note_end(self, planned: PlannedRun, error: str | None) -> None:
        count = f"[{self._finished + len(self.errors) + 1}/{self._total}]"
        if error is not None:
            self.errors[planned.name] = error
            return self._tell(f"{count} FAILED {planned.name}: {error}")
        self._finished += 1
        if self._shown:
            say(f"{count} finished {planned.name}")

    def _tell(self, trouble: str) -> None:
        if self._shown:
            say(trouble)
        else:
            warnings.warn(trouble, stacklevel=2)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _summary(self) -> str:
        left = sum(planned.steps for planned in self._waiting)
        left += sum(max(run.planned.steps - run.steps, 0) for run in self._running)
        done = self._steps_at_start - left
        return (
            f"{self._finished} of {self._total} runs finished, {len(self.errors)} failed, "
            f"{len(self._running)} running; elapsed {clock(self._elapsed())}, "
            f"ETA {clock(self._elapsed() * left / done) if done > 0 else 'unknown'}"
        )

    def _bars(self) -> Table | Text:
        if not self._running:
            return Text(self._summary())
        grid = Table.grid(padding=(0, 1))
        grid.add_column(overflow="fold")
        grid.add_column(width=20)
        grid.add_column(justify="right", no_wrap=True)
        grid.caption, grid.caption_justify = Text(self._summary()), "left"
        for run in self._running[:_MAX_BARS]:
            count = Text(f"{run.steps:,}/{run.planned.steps:,}")
            grid.add_row(
                Text(run.planned.name), ProgressBar(run.planned.steps or 1, run.steps), count
            )
        return grid

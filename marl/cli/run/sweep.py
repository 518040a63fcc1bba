"""marl sweep."""

import shlex
import sys
import time
from collections import deque
from collections.abc import Sequence

from marl.cli.output import show
from marl.cli.sweep.display import SweepDisplay
from marl.cli.sweep.folder import SweepFolder, open_sweep
from marl.cli.sweep.grid import Grid, Trial
from marl.cli.sweep.process import RunProcess
from marl.cli.sweep.results import write_results
from marl.errors import StorageError
from marl.limits import usable_cores
from marl.training.signals import StopSignals

_POLL_SECONDS = 0.25


def run(grid: Grid) -> int:
    errors: dict[str, str] = {}
    with open_sweep(grid.out, grid.trials) as folder:
        missing = [trial for trial in grid.trials if not folder.is_finished(trial)]
        total, finished = len(grid.trials), len(grid.trials) - len(missing)
        jobs = grid.jobs or max(usable_cores() // max(t.cores for t in grid.trials), 1)
        show(f"{total:,} runs in {grid.out}: {len(missing):,} to train, {jobs} at a time")
        steps_left = sum(trial.steps - folder.saved_steps(trial) for trial in missing)
        try:
            with SweepDisplay(total, finished, steps_left) as display:
                _train(missing, jobs, folder, display, errors)
        except (KeyboardInterrupt, SystemExit) as stop:
            print("Stopped. Run the same command again to finish the sweep.", file=sys.stderr)
            return stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 130
        finally:
            results = write_results(folder, errors)
    show(f"Wrote {results}. Next: marl report {shlex.quote(str(grid.out))}")
    if errors:
        first = folder.trials[next(iter(errors))]
        print(
            f"marl: error: {len(errors)} of {total} runs failed, as in {folder.log_of(first)}: "
            f"{errors[first.name]}\nThe same command tries them again.",
            file=sys.stderr,
        )
    return 1 if errors else 0


def _train(
    trials: Sequence[Trial],
    jobs: int,
    folder: SweepFolder,
    display: SweepDisplay,
    errors: dict[str, str],
) -> None:
    waiting, running, warned = deque(trials), list[RunProcess](), set[str]()

    def ended(trial: Trial, error: str | None) -> None:
        display.ended(trial.name, error)
        if error is not None:
            errors[trial.name] = error

    with StopSignals() as signals:
        try:
            while (waiting or running) and not signals.pending():
                while waiting and len(running) < jobs:
                    trial = waiting.popleft()
                    try:
                        running.append(RunProcess(folder, trial))
                    except StorageError as error:
                        ended(trial, str(error))
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.has_ended()]:
                    running.remove(process)
                    process.close()
                    for warning in process.warnings():
                        if warning not in warned:
                            warned.add(warning)
                            display.say(f"warning from {process.trial.name}: {warning}")
                    ended(process.trial, process.error())
                display.update(running, sum(trial.steps for trial in waiting))
            for process in running:
                process.ask_to_stop()
            while not all(process.has_ended() for process in running):
                time.sleep(_POLL_SECONDS)
        finally:
            for process in running:
                process.close()
    signals.deliver()

"""The sweep's handle on the process of one run."""

import os
import signal
import subprocess
import sys

from marl.cli.sweep.folder import SweepFolder
from marl.cli.sweep.grid import Trial
from marl.data.archive import writing
from marl.runs.metric_lines import updates_with_ends

_ERROR, _WARNING = "marl: error: ", "marl: warning: "


class RunProcess:
    def __init__(self, folder: SweepFolder, trial: Trial) -> None:
        self.trial, self.log = trial, folder.log_of(trial)
        command = folder.command(trial)
        self.steps = folder.saved_steps(trial)
        self._metrics, self._read_to = folder.path / trial.name / "metrics.jsonl", 0
        lifeline, self._lifeline = os.pipe()
        with writing(self.log):
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open("ab") as log:
                self._log_start = log.tell()
                # In a session of its own, it hears of Ctrl-C once, and from us.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "marl.cli.sweep.child", str(lifeline), *command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={"OPENBLAS_NUM_THREADS": "1", **os.environ}
                    | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    pass_fds=[lifeline],
                    start_new_session=True,
                )
        os.close(lifeline)

    def has_ended(self) -> bool:
        """Also brings `steps` up to date."""
        if self._metrics.exists() and self._metrics.stat().st_size < self._read_to:
            self._read_to = 0  # A resume has dropped what came after its checkpoint.
        for metrics, end in updates_with_ends(self._metrics, self._read_to):
            self.steps, self._read_to = int(metrics["steps"]), end
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        """It saves first."""
        self._process.terminate()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._lifeline)

    def error(self) -> str | None:
        """Why it failed, in one line."""
        status, lines = self._process.returncode, self._printed()
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        if status == 0:
            return None
        own = [line.removeprefix(_ERROR) for line in lines if line.startswith(_ERROR)]
        return (own or lines or [f"exit status {status}"])[-1]

    def warnings(self) -> list[str]:
        return [
            line.removeprefix(_WARNING) for line in self._printed() if line.startswith(_WARNING)
        ]

    def _printed(self) -> list[str]:
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            kept, last = [], ""
            for line in (line.decode(errors="replace").strip() for line in log):
                kept += [line] if line.startswith((_ERROR, _WARNING)) else []
                last = line or last
        return [*kept, last] if last else kept

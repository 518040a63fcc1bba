"""One library on one workload: started in a fresh process, watched, and stopped."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from workloads import PORTED_SPREAD, WORKLOADS, Metered, read_meters

HERE = Path(__file__).resolve().parent
SILENCE_SECONDS = 300
MEMORY_EVERY_SECONDS = 2.0


@dataclass(frozen=True)
class Trial:
    """What the library's process is told."""

    workload: str
    config: dict
    seed: int
    learning: bool
    """Whether returns matter here, and not only speed."""
    folder: str

    @classmethod
    def given(cls):
        return cls(**json.loads(sys.argv[1]))

    def make_env(self):
        if self.workload == PORTED_SPREAD:
            from metered_twin import MeteredSpread  # the peers' venvs have no marl_envs

            return MeteredSpread(self.folder)
        return Metered(self.workload, self.folder)

    @property
    def standardise(self):
        return self.learning and WORKLOADS[self.workload].unbounded

    def note_update(self):
        """Call after each update, so that rates span whole cycles of sampling and learning."""
        with Path(self.folder, "updates").open("a") as log:
            print(json.dumps([time.monotonic(), *read_meters(self.folder)]), file=log)


class Update(NamedTuple):
    seconds: float
    """Since the process was started."""
    decisions: float
    lives: float
    returns: float


class Result(NamedTuple):
    updates: list[Update]
    megabytes: float


class TrialError(Exception):
    pass


def rate(updates):
    """Decisions per second, without the first update, which includes start-up and warm-up."""
    first, last = updates[0], updates[-1]
    return (last.decisions - first.decisions) / (last.seconds - first.seconds)


def recent_return(updates, lives):
    """The mean over the fewest latest updates in which so many lives ended. None before that."""
    last = updates[-1]
    for since in reversed([Update(0, 0, 0, 0), *updates]):
        if last.lives - since.lives >= lives:
            return (last.returns - since.returns) / (last.lives - since.lives)
    return None


def family(pid):
    """A process and all its descendants."""
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in children.read_text().split() for each in family(int(child))]
    return found


def megabytes(pid):
    """The proportional set size, so that pages shared between processes count once."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) / 1e3
    return 0.0


def run(command, workload, config, enough, *, seed, learning=False):
    """Run `command` until `enough(updates)`. Raises TrialError with the cause if it ends first."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    folders = filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | threads | {"PYTHONPATH": os.pathsep.join(folders)}
    # Start-up is measured with warm caches, so Python must be free to write its own.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="peers") as folder:
        trial = json.dumps(asdict(Trial(workload, config, seed, learning, folder)))
        log, output = Path(folder, "updates"), Path(folder, "output")
        log.touch()
        started = time.monotonic()
        with output.open("w") as sink:
            process = subprocess.Popen(
                [*command, trial], env=environment, cwd=folder, stdout=sink, stderr=sink
            )
        try:
            return watch(process, log, started, enough)
        except TrialError as error:
            text = output.read_text(errors="replace")
            print(text[-3000:], file=sys.stderr)
            causes = re.findall(r"\b\w*(?:Error|Exception)(?:: .*|$)", text, re.MULTILINE)
            raise TrialError(causes[0][:200] if causes else error) from None
        finally:
            for pid in family(process.pid) if process.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


def watch(process, log, started, enough):
    updates, peak, weighed_at = [], 0.0, started
    while process.poll() is None:
        time.sleep(0.2)
        done = False
        for line in log.read_text().split("\n")[len(updates) : -1]:
            at, *counts = json.loads(line)
            updates.append(Update(at - started, *counts))
            if done := enough(updates):
                break
        if done or time.monotonic() - weighed_at > MEMORY_EVERY_SECONDS:
            peak, weighed_at = max(peak, sum(map(megabytes, family(process.pid)))), time.monotonic()
        if done:
            return Result(updates, peak)
        if time.monotonic() - started - (updates[-1].seconds if updates else 0) > SILENCE_SECONDS:
            raise TrialError(f"no update for {SILENCE_SECONDS} s")
    raise TrialError(f"it ended with exit code {process.returncode}")

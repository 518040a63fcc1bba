"""What a second rank costs: at the start, and while other processes compete for the cores.

Run on two idle cores: python benchmarks/ranks.py [--repeats 4] [--seconds 2]. It takes a minute.
On a larger machine, put `taskset -c 0,1` in front. PPO is set as in scaling.py, on the churn env.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import tyro
from churn_env import ChurnEnv
from scaling import ppo, ratio_row, row, train_for

import marl

FIRST_UPDATE = """
import sys, marl
from churn_env import ChurnEnv
algo = marl.PPO(batch_size={0.batch_size}, minibatch_size={0.minibatch_size}, epochs={0.epochs})
with marl.Trainer(ChurnEnv, algo, device="cpu", workers=0, ranks=int(sys.argv[1])) as trainer:
    trainer.train(1)
    print("updated", flush=True)
"""


def seconds_to_first_update(ranks):
    """From the start of a user's script, with its imports."""
    command = [sys.executable, "-c", FIRST_UPDATE.format(ppo()), str(ranks)]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as script:
        if script.stdout.readline() != b"updated\n":
            sys.exit("the script failed")
        return time.perf_counter() - started


@contextlib.contextmanager
def busy_processes(count):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def start(repeats):
    pairs = [(seconds_to_first_update(2), seconds_to_first_update(1)) for _ in range(repeats)]
    what = "Start to first update: two ranks against one"
    ratio_row(what, *zip(*pairs, strict=True), "at most 1.3x", unit="{:.2f} s")


def busy(repeats, seconds):
    idle, shared = [], []
    with marl.Trainer(ChurnEnv, ppo(), device="cpu", workers=0, ranks=2) as trainer:
        trainer.train(1)
        for _ in range(repeats):
            with busy_processes(2):
                shared.append(train_for(trainer, seconds)["rate"])
            train_for(trainer, 0.5)  # The ranks notice that the cores are free again.
            idle.append(train_for(trainer, seconds)["rate"])
    ratio_row("Two ranks: alone against beside two busy processes", idle, shared, "at most 2.5x")


def main(
    only: Literal["start", "busy"] | None = None, repeats: int = 4, seconds: float = 2.0
) -> None:
    """Print a row for each comparison.

    Args:
        only: The comparison to run. By default, both.
        repeats: Turns for each set-up.
        seconds: The length of a turn of training.
    """
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with marl.Trainer(ChurnEnv, ppo(), device="cpu", workers=0) as trainer:
        trainer.train(1)  # Kernels are compiled once, and then cached.
    row("Comparison", "Measured", "Against", "Ratio", "Target")
    row(*["---"] * 5)
    if only != "busy":
        start(repeats)
    if only != "start":
        busy(repeats, seconds)


if __name__ == "__main__":
    tyro.cli(main)

"""Train under heavy churn, with checkpoints and logs on, and watch resident memory.

    python benchmarks/soak.py --minutes 20

Memory is read from /proc, so this needs Linux.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from churn_env import ChurnEnv

import marl

SAMPLES = 40


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    samples, births = [], 0

    def watch(trainer, metrics):
        nonlocal births
        births += metrics["policy/agent/births"]
        now = (time.monotonic() - started) / 60
        if not samples or now - samples[-1][0] >= minutes / SAMPLES or now >= minutes:
            samples.append((now, resident_mib()))
            print(f"{now:7.2f} {trainer.steps:14,} {births:12,} {samples[-1][1]:8.1f}", flush=True)
        return now < minutes

    settings = {"env_args": {"death_rate": 0.2}, "checkpoint_every": 5, "workers": 0}
    with (
        tempfile.TemporaryDirectory() as out,
        marl.Trainer(ChurnEnv, out=out, **settings) as trainer,
    ):
        trainer.train(1)
        print(f"{'minutes':>7} {'decisions':>14} {'fresh ids':>12} {'MiB':>8}")
        started = time.monotonic()
        trainer.train(2**60, watch)
    times, memory = np.array(samples[len(samples) // 4 :]).T
    print(
        f"After the first quarter: {memory.min():.1f} to {memory.max():.1f} MiB, "
        f"slope {np.polyfit(times, memory, 1)[0]:+.3f} MiB a minute."
    )


if __name__ == "__main__":
    main()

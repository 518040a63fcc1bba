"""A sweep that is killed halfway and run again must end with the table of an unbroken one.

python benchmarks/sweep_kill.py --out runs/killed [--steps 200000]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

MARL = [sys.executable, "-m", "marl"]
GRID = "fast/simple_spread-v4 fast/simple_reference-v3 --vary algo=ppo,a2c --seeds 0 1 2"


def is_halfway(folder: Path, steps: int) -> bool:
    """Whether half of the 12 runs are done, and another has saved a part of its training."""
    names = (path.name for path in folder.glob("*/*/*/checkpoints/[0-9]*"))
    saved = [int(name.rpartition("-")[2]) for name in names]
    return sum(at >= steps for at in saved) >= 6 and any(0 < at < steps / 2 for at in saved)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200_000)
    options, more = parser.parse_known_args()
    flags = f"{GRID} --steps {options.steps} --checkpoint-every 0.2 --keep-checkpoints 1".split()
    sweep = [*MARL, "sweep", *flags, *more, "--out"]
    whole, killed = options.out / "whole", options.out / "killed"

    subprocess.run([*sweep, whole], check=True)
    with subprocess.Popen([*sweep, killed]) as process:
        while not is_halfway(killed, options.steps):
            assert process.poll() is None, "the sweep ended before the kill; raise --steps"
            time.sleep(0.05)
        process.kill()
    print("Killed.", flush=True)
    subprocess.run([*sweep, killed], check=True)
    subprocess.run([*MARL, "report", killed, "--save", options.out / "figures"], check=True)
    resumed = sum("Resuming" in log.read_text() for log in killed.glob("*/*/*.log"))
    assert (whole / "results.csv").read_bytes() == (killed / "results.csv").read_bytes()
    print(f"The two tables are equal byte for byte. {resumed} runs were resumed part-way.")

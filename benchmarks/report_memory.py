"""The peak memory of `marl report` on long logs.

python benchmarks/report_memory.py --lines 100000
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

# Linux's VmHWM starts anew in each program, whereas ru_maxrss is inherited from this one.
MEASURED = """
import re, sys, time, marl.cli
assert marl.cli.main(sys.argv[1:]) == 0
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{peak / 1e6:.0f} MB, {time.process_time():.1f} CPU seconds")
"""


def long_run(folder: Path, command: str, seed: int, lines: int) -> None:
    """A real run's last line, repeated with noise."""
    from marl.cli import main

    flags = f"--steps 4096 --seed {seed}".split()
    assert main([command, "fast/simple_tag-v4", *flags, "--out", str(folder)]) == 0
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    with (folder / "metrics.jsonl").open("w") as log:
        for update in range(1, lines + 1):
            noisy = {key: value + random.random() for key, value in last.items()}
            print(json.dumps(noisy | {"version": 1, "steps": 256 * update}), file=log)


def measure(label: str, folder: Path) -> None:
    printed = subprocess.check_output([sys.executable, "-c", MEASURED, "report", folder], text=True)
    print(f"{label}: {printed.splitlines()[-1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000)
    lines = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        long_run(root / "one", "train", 0, lines)
        long_run(root / "league", "league", 0, lines)
        for seed in range(4):
            long_run(root / f"seeds/{seed}", "train", seed, lines // 4)
        measure(f"one run of {lines:,} lines", root / "one")
        measure(f"a league of {lines:,} lines", root / "league")
        measure(f"four seeds of {lines // 4:,} lines", root / "seeds")

"""How many of twenty bugs in a predator-prey env the checker finds, alone and with a recording.

Run: python -m benchmarks.checker_bugs [--seed 0]
"""

import tempfile
from pathlib import Path

import tyro

from marl.testing import assert_same_episode, check_env, record_episode
from tests.testing.savanna import Savanna
from tests.testing.savanna_bugs import BUGS, savanna_with


def differs(env, recording):
    try:
        assert_same_episode(env, recording)
    except Exception:  # An env that raises fails its test too.
        return True
    return False


def main(seed: int = 0) -> None:
    """Print a row for each bug. All settings are the defaults."""
    clean = check_env(Savanna, seed=seed)
    assert not clean.findings, clean
    print("| Bug | Faults | Notes | The recording differs |\n|---|---|---|---|")
    as_faults = alone = with_recording = 0
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "savanna.jsonl")
        record_episode(Savanna, recording, seed=seed)
        assert not differs(Savanna, recording)
        for bug in BUGS:
            report = check_env(savanna_with(bug), seed=seed)
            changed = differs(savanna_with(bug), recording)
            as_faults += not report.ok
            alone += bool(report.findings)
            with_recording += bool(report.findings) or changed
            faults, notes = (
                ", ".join(sorted({finding.kind for finding in findings}))
                for findings in (report.faults, report.notes)
            )
            print(f"| {bug} | {faults} | {notes} | {'yes' if changed else 'no'} |", flush=True)
    print(f"\nAlone: {alone} of {len(BUGS)}, {as_faults} of them as faults.", end=" ")
    print(f"With a recording: {with_recording}.")


if __name__ == "__main__":
    tyro.cli(main)

"""marl report."""

from pathlib import Path

from marl.cli.commands import Report
from marl.cli.output import show
from marl.report import write_report


def run(options: Report) -> int:
    out = None if options.out is None else Path(options.out).expanduser()
    show(f"Wrote {write_report([Path(run).expanduser() for run in options.runs], out)}")
    return 0

"""marl report."""

from pathlib import Path

from marl.cli.commands import Report
from marl.cli.output import show
from marl.report.page import report_on
from marl.report.verdict import text_tables
from marl.terminal import table


def run_report(options: Report) -> int:
    out, save = (Path(path).expanduser() if path else None for path in (options.out, options.save))
    runs = [Path(run).expanduser() for run in options.runs]
    page, comparison = report_on(runs, out, save, options.metric, options.minimise, options.x)
    if comparison is not None:
        for title, (head, rows) in text_tables(comparison).items():
            show(title, table(head, rows, names=len(head)), "")
        show(*comparison.caveats)
    show(f"Wrote {page}" + (f", and figures and tables in {save}" if save else ""))
    return 0

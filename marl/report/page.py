"""One self-contained HTML page about one run or many."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from marl.data.archive import MALFORMED, write_output
from marl.errors import MarlError, SettingsError, StorageError
from marl.report.charts import Exhibits
from marl.report.comparison import Comparison, compare
from marl.report.curves import curve_sections
from marl.report.lineages import lineage_sections
from marl.report.markup import Markup, caveat, note, table, tag
from marl.report.runs import Groups, LoggedRun, group_runs, read_runs
from marl.report.verdict import verdict
from marl.runs.checkpoint_files import read_checkpoint
from marl.settings.base import convert

_AnyPath = str | os.PathLike[str]
XAxis = Literal["decisions", "ticks", "seconds"]

_MAX_LISTED_RUNS, _MAX_LEAGUES, _MAX_TASKS, _MAX_SETTINGS = 50, 6, 6, 12
_ALLOWED = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = Markup("""
body { font: 14px/1.4 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin: 24px 0 12px }
.grid, .pair { display: grid; gap: 16px }
.grid { grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)) }
.pair { grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)) }
.pair { align-items: start } .pair > img { width: auto; max-width: 100% }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
ul { margin: 0; padding: 0; font-size: 12px }
li { display: inline-block; padding-right: 12px }
li::before { content: ""; display: inline-block; width: 20px; margin-right: 5px;
  vertical-align: middle; border-top: 3px var(--dash) var(--colour) }
.caveat { background: #fff6dd; border-left: 4px solid #e69f00; margin: 6px 0; padding: 4px 10px }
.note { color: #666; font-size: 12px } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 2px 16px 2px 0; text-align: left; border-bottom: 1px solid #eee }
.heat { font-size: 11px }
.heat th { font-weight: 400; border: 0; padding: 0 6px; text-align: right }
.heat td { min-width: 30px; height: 22px; padding: 0; text-align: center; border: 1px solid #eee }
.heat tr:first-child th { vertical-align: bottom; text-align: center }
.heat span { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap }
""")


def write_report(
    runs: Sequence[_AnyPath] | _AnyPath,
    out: _AnyPath | None = None,
    *,
    save: _AnyPath | None = None,
    metric: str | None = None,
    minimise: bool = False,
    x: XAxis = "decisions",
) -> Path:
    """Write one HTML page, by default as report.html in the first folder. Returns its path.

    `runs` are runs' folders, or folders with runs anywhere inside. Runs that differ only in their
    seed count as one method. Methods are scored by `metric`, which by default is the runs'
    `eval_metric` in evaluation, or else in training. The folder `save` gets each figure as SVG and
    PDF, and each table as CSV.
    """
    return report_on(runs, out, save, metric, minimise, x)[0]


def report_on(
    runs: Sequence[_AnyPath] | _AnyPath,
    out: _AnyPath | None,
    save: _AnyPath | None,
    metric: str | None,
    minimise: bool,
    x: XAxis,
) -> tuple[Path, Comparison | None]:
    """Also returns the comparison, if there is more than one run."""
    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        raise SettingsError(f"runs must be a run's folder or a list of them, not {runs!r}")
    if not (paths := [Path(path).expanduser() for path in given]):
        raise SettingsError("a report needs at least one run")
    metric, x = convert("metric", metric, str | None), convert("x", x, XAxis)
    minimise = convert("minimise", minimise, bool)
    target = paths[0] / "report.html" if out is None else Path(out).expanduser()
    _check_target(target)
    found, faults = read_runs(paths, x, metric)
    if lacking := [run.label for run in found if run.log.lacks_x]:
        raise SettingsError(
            f"{lacking[0]} was trained, at least in part, by imitation or by a release that did "
            f"not log {x}; draw it against decisions, or leave it out"
        )
    faults = [f"A run is left out: {fault}" for fault in faults]
    faults += filter(None, map(_gap_in_log, found))
    for fault in faults:
        warnings.warn(fault, stacklevel=3)
    groups, exhibits = group_runs(found), Exhibits()
    comparison = compare(groups, metric, minimise)
    text = _page(found, groups, comparison, faults, exhibits, x)
    write_output(target, text.encode())
    if save is not None:
        exhibits.save(Path(save).expanduser())
    return target, comparison if len(found) > 1 else None


def _gap_in_log(run: LoggedRun) -> str | None:
    steps, updates = (run.log.last.get(key, 0) for key in ("steps", "update"))
    if run.log_is_cut:
        shown = f"up to {steps:,} of its {run.steps:,} decisions"
    elif run.log.updates < updates:
        shown = f"for {run.log.updates:,} of its {updates:,.0f} updates"
    else:
        return None
    return (
        f"{run.label} is shown only {shown}. The rest of its metrics.jsonl is missing, or is not "
        "UTF-8 JSON."
    )


def _check_target(target: Path) -> None:
    suffix = target.suffix.lower()
    if target.is_dir() or (target.exists() and suffix not in (".html", ".htm")):
        raise StorageError(
            f"{target} exists and is not an HTML page; give out a name like report.html"
        )
    if suffix in (".svg", ".pdf", ".csv"):
        warnings.warn(
            f"{target} will be an HTML page; --save DIR writes the figures and tables", stacklevel=4
        )


def _page(
    runs: Sequence[LoggedRun],
    groups: Groups,
    comparison: Comparison,
    faults: Sequence[str],
    exhibits: Exhibits,
    x: str,
) -> str:
    title = runs[0].label if len(runs) == 1 else f"{len(runs):,} runs"
    body = [tag("h1", title), *map(caveat, faults)]
    scores = verdict(comparison, exhibits, x)
    if len(runs) > 1:
        body += [tag("h2", "Which is better?"), *scores, tag("h2", "Runs")]
    elif not runs[0].finished:
        body.append(caveat("This run is not finished."))
    body += _summary(runs, exhibits)
    body += _leagues([run for run in runs if run.is_league], exhibits, x, alone=len(runs) == 1)
    body += lineage_sections(runs, exhibits)
    if any(len(seeds) > 1 for methods in groups.values() for seeds in methods.values()):
        body.append(note("Below, a line is the mean over seeds and its band is their range."))
    by_method = len({method for methods in groups.values() for method in methods}) > 1
    for task, methods in list(groups.items())[:_MAX_TASKS]:
        body += curve_sections(methods, exhibits, x, task if len(groups) > 1 else "", by_method)
    if len(groups) > _MAX_TASKS:
        body.append(note(f"The curves of {len(groups) - _MAX_TASKS:,} more envs are not shown."))
    if not any(run.log.last for run in runs):
        body.append(note("There are no curves yet: no update has been logged."))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", content=_ALLOWED, **{"http-equiv": "Content-Security-Policy"}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _STYLE),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _leagues(runs: Sequence[LoggedRun], exhibits: Exhibits, x: str, alone: bool) -> list[Markup]:
    parts = []
    for run in runs[:_MAX_LEAGUES]:
        # Imported here, so that a report on plain runs needs none of the league's memory.
        from marl.league.pool import pool_from_tree
        from marl.report.pairings import pairings_section
        from marl.report.standings import standings
        from marl.report.strength import strength_section

        parts.append(tag("h2", "League" if alone else f"League: {run.label}"))
        try:
            state = read_checkpoint(
                run.folder, with_state=["pool", "hook_states", "partners"]
            ).state
            pool, scope = pool_from_tree(state["pool"]), "" if alone else run.label
            parts += strength_section(dict(state.get("hook_states", ())), pool, exhibits, scope)
            if "partners" in state:
                parts += pairings_section(state["partners"]["table"], exhibits, scope)
            parts += standings(pool, run.log, x, exhibits, scope)
        except (MarlError, *MALFORMED) as error:
            cause = error if isinstance(error, MarlError) else "it is damaged"
            parts.append(caveat(f"The pool of {run.label} cannot be read: {cause}"))
    if len(runs) > _MAX_LEAGUES:
        parts.append(note(f"The ratings of {len(runs) - _MAX_LEAGUES:,} more are not shown."))
    return parts


def _summary(runs: Sequence[LoggedRun], exhibits: Exhibits) -> list[Markup]:
    """A row per run, with the settings in which the runs differ."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [
        n for n in names if len({run.settings[n] for run in runs if n in run.settings}) > 1
    ]
    every = list(dict.fromkeys(["env", "algo", "run.seed", *differing]))
    exhibits.keep_table(
        "runs",
        ["run", "decisions", *every],
        [
            (run.label, run.log.last.get("steps", 0), *(run.settings.get(n) for n in every))
            for run in runs
        ],
    )
    shown = every[:_MAX_SETTINGS]
    rows = [
        (
            run.label,
            f"{run.log.last.get('steps', 0):,.0f}",
            f"{run.log.last.get('seconds', 0):,.0f}",
            *(run.settings.get(name, "") for name in shown),
        )
        for run in runs[:_MAX_LISTED_RUNS]
    ]
    head = ("run", "decisions", "seconds", *(name.removeprefix("run.") for name in shown))
    unlisted = len(runs) - len(rows)
    return [table(head, rows), *([note(f"{unlisted:,} more are not listed.")] if unlisted else [])]

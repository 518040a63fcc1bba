"""One self-contained HTML page about one run or several."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from marl.data.archive import write_atomically, writing
from marl.errors import SettingsError, StorageError
from marl.report.charts import chart
from marl.report.markup import Markup, note, table, tag
from marl.report.runs import Curve, Run, over_seeds, read_runs, seed_groups
from marl.report.standings import standings

_AnyPath = str | os.PathLike[str]
_MAX_LISTED_RUNS, _MAX_LEAGUES, _MAX_SETTINGS = 50, 6, 12

# Heading -> a chart's title -> its metrics. A chart is left out if no run has any of them.
_CHARTS = {
    "Learning": {
        "Return per life": ["return"],
        "Recent win rate against others": ["win_rate"],
        "Entropy": ["entropy"],
        "Explained variance": ["explained_variance"],
        "Episode length, in ticks": ["episode_length"],
        "Decisions per second": ["decisions_per_second"],
    },
    "Population": {
        "Living agents per world": ["population"],
        "Lifetime, in decisions": ["life_length"],
        "Births and deaths per update": ["births", "deaths"],
    },
    "Store": {
        "Snapshots in the pool": ["league/pool"],
        "Snapshots in play": ["league/in_play"],
        "Store traffic so far": ["store/loads", "store/hits", "store/writes"],
    },
}
_ALLOWED = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = Markup("""
body { font: 14px/1.4 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin: 24px 0 12px }
.grid, .pair { display: grid; gap: 16px }
.grid { grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)) }
.pair { grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
ul { margin: 0; padding: 0; font-size: 12px }
li { display: inline-block; border-left: 12px solid; padding: 0 12px 0 5px; line-height: 1.1 }
.note { color: #666; font-size: 12px } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 2px 16px 2px 0; text-align: left; border-bottom: 1px solid #eee }
.heat { font-size: 11px }
.heat th { font-weight: 400; border: 0; padding: 0 6px; text-align: right }
.heat td { min-width: 30px; height: 22px; padding: 0; text-align: center; border: 1px solid #eee }
.heat tr:first-child th { vertical-align: bottom; text-align: center }
.heat span { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap }
""")


def write_report(runs: Sequence[_AnyPath] | _AnyPath, out: _AnyPath | None = None) -> Path:
    """Write the page, by default as report.html in the first run's folder. Returns its path.

    Runs that differ only in their seed are drawn as one curve: their mean, and their range.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise SettingsError(f"runs must be a run's folder or a list of them, not {runs!r}")
    if not paths:
        raise SettingsError("a report needs at least one run")
    page = Path(paths[0], "report.html") if out is None else Path(out)
    if page.is_dir() or (page.exists() and page.suffix.lower() not in (".html", ".htm")):
        raise StorageError(
            f"{page} exists and is not an HTML page; give out a name like report.html"
        )
    text = _page(read_runs([Path(path) for path in paths]))
    with writing(page):
        page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, text.encode())
    return page


def _page(runs: Sequence[Run]) -> str:
    title = runs[0].label if len(runs) == 1 else f"{len(runs):,} runs"
    body, groups = [tag("h1", title), *_summary(runs)], seed_groups(runs)
    if len(groups) < len(runs):
        body.append(note("Over seeds, a line is the mean and its band is the range."))
    leagues = [(run.label, run.pool) for run in runs if run.pool is not None]
    for label, pool in leagues[:_MAX_LEAGUES]:
        body += [tag("h2", "League" if len(runs) == 1 else f"League: {label}"), *standings(pool)]
    if len(leagues) > _MAX_LEAGUES:
        body.append(note(f"The ratings of {len(leagues) - _MAX_LEAGUES:,} more are not shown."))
    for heading, charts in _CHARTS.items():
        found = {name: _curves(groups, metrics) for name, metrics in charts.items()}
        if figures := [chart(name, curves) for name, curves in found.items() if curves]:
            body += [tag("h2", heading), tag("div", *figures, class_="grid")]
    if not any(run.last for run in runs):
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


def _summary(runs: Sequence[Run]) -> list[Markup]:
    """A row per run, with the settings in which the runs differ."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [
        n for n in names if len({run.settings[n] for run in runs if n in run.settings}) > 1
    ]
    shown = list(dict.fromkeys(["env", "algo", "run.seed", *differing]))[:_MAX_SETTINGS]
    rows = [
        (
            run.label,
            f"{run.last.get('steps', 0):,.0f}",
            f"{run.last.get('seconds', 0):,.0f}",
            *(run.settings.get(name, "") for name in shown),
        )
        for run in runs[:_MAX_LISTED_RUNS]
    ]
    head = ("run", "decisions", "seconds", *(name.removeprefix("run.") for name in shown))
    unlisted = len(runs) - len(rows)
    return [table(head, rows), *([note(f"{unlisted:,} more are not listed.")] if unlisted else [])]


def _curves(groups: Mapping[str, Sequence[Run]], metrics: Sequence[str]) -> dict[str, Curve]:
    """By label, which names only what tells the curves apart."""
    seeds: dict[str, list[Curve]] = defaultdict(list)
    for group, runs in groups.items():
        for run in runs:
            for metric in metrics:
                for policy, curve in run.curves.get(metric, {}).items():
                    kind = metric.rpartition("/")[2] if len(metrics) > 1 else ""
                    words = group if len(groups) > 1 else "", policy, kind
                    seeds[" · ".join(filter(None, words))].append(curve)
    return {label: over_seeds(curves) for label, curves in seeds.items()}

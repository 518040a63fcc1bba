"""A comparison as a report shows it: in words, tables and figures."""

from collections.abc import Sequence
from functools import partial

from marl.report.charts import Exhibits, interval_chart, panels
from marl.report.comparison import Comparison
from marl.report.markup import Markup, caveat, note, table, tag
from marl.report.runs import TOTALS
from marl.report.statistics import Estimate

TextTable = tuple[Sequence[str], list[Sequence[str]]]

_IQM = "Interquartile mean of normalised final scores"
_CHANCE = "Probability of improvement"
_MAX_ROWS, _MAX_PANELS = 200, 30


def text_tables(comparison: Comparison) -> dict[str, TextTable]:
    """By title. Those with no rows are left out."""
    totals = _totals_shown(comparison)
    tables: dict[str, TextTable] = {
        "Scores: means over seeds, with 95% intervals": (
            ("env", "method", "metric", "seeds", "final", "best", *totals),
            [
                (
                    *(row.task, row.method, row.metric, str(row.seeds)),
                    *(_text(row.final), _text(row.best)),
                    *(
                        _text(Estimate(row.totals[n].value)) if n in row.totals else ""
                        for n in totals
                    ),
                )
                for row in comparison.results[:_MAX_ROWS]
            ],
        ),
        _IQM: (
            ("method", "IQM"),
            [(method, _text(value, ".2f")) for method, value in comparison.aggregates.items()],
        ),
        _CHANCE: (
            ("method", "over", "verdict", "envs", "probability"),
            [
                (p.first, p.second, p.verdict, str(p.tasks), _text(p.probability, ".0%"))
                for p in comparison.pairs
            ],
        ),
    }
    return {title: found for title, found in tables.items() if found[1]}


def _totals_shown(comparison: Comparison) -> list[str]:
    return [name for name in TOTALS if any(name in row.totals for row in comparison.results)]


def _text(estimate: Estimate, form: str = "") -> str:
    value, *ends = (
        format(number, form or (",.0f" if abs(number) >= 1000 else "#.4g"))
        for number in estimate
        if number is not None
    )
    return f"{value} ({' to '.join(ends)})" if len(set(ends)) == 2 else value


def verdict(comparison: Comparison, exhibits: Exhibits, x_label: str) -> list[Markup]:
    _keep_tables(comparison, exhibits)
    metrics = {row.task: row.metric for row in comparison.results}
    charts = {
        task: (metrics[task], exhibits.lines(curves))
        for task, curves in list(comparison.curves.items())[:_MAX_PANELS]
    }
    if charts:
        exhibits.figures["scores"] = lambda: panels(charts, x_label)
    curves = [
        exhibits.chart(f"{task}: {metric}", lines, x_label, "score")
        for task, (metric, lines) in charts.items()
    ]
    parts = [caveat(text) for text in comparison.caveats]
    parts.append(tag("div", *curves, class_="pair" if len(curves) < 3 else "grid"))
    band = "its 95% interval" if comparison.bands_are_intervals else "their range"
    parts.append(note(f"A line is the mean over seeds, and the band is {band}."))
    if len(comparison.curves) > _MAX_PANELS or len(comparison.results) > _MAX_ROWS:
        parts.append(note("Not all are shown here. The saved tables have every score."))
    pictures = _interval_charts(comparison, exhibits)
    for title, (head, rows) in text_tables(comparison).items():
        parts.append(tag("h3", title))
        beside = [pictures[title]] if title in pictures else []
        parts.append(tag("div", table(head, rows), *beside, class_="pair" if beside else ""))
    return parts


def _interval_charts(comparison: Comparison, exhibits: Exhibits) -> dict[str, Markup]:
    colour = exhibits.palette.colour
    methods = [(name, value, colour(name)) for name, value in comparison.aggregates.items()]
    pairs = [(f"{p.first} > {p.second}", p.probability, colour(p.first)) for p in comparison.pairs]
    return {
        title: exhibits.picture(title, partial(interval_chart, rows[:_MAX_ROWS], title), name)
        for name, title, rows in (("iqm", _IQM, methods), ("improvement", _CHANCE, pairs))
        if rows
    }


def _keep_tables(comparison: Comparison, exhibits: Exhibits) -> None:
    def columns(name: str) -> list[str]:
        return [name, f"{name}_low", f"{name}_high"]

    totals = _totals_shown(comparison)
    exhibits.tables["scores"] = (
        ["env", "method", "metric", "seeds"]
        + [column for name in ("final", "best", *totals) for column in columns(name)],
        [
            [r.task, r.method, r.metric, r.seeds, *r.final, *r.best]
            + [cell for name in totals for cell in r.totals.get(name, [None] * 3)]
            for r in comparison.results
        ],
    )
    if comparison.aggregates:
        rows = [(method, *value) for method, value in comparison.aggregates.items()]
        exhibits.tables["iqm"] = ["method", *columns("iqm")], rows
    if comparison.pairs:
        exhibits.tables["improvement"] = (
            ["method", "over", "envs", *columns("probability"), "verdict"],
            [(p.first, p.second, p.tasks, *p.probability, p.verdict) for p in comparison.pairs],
        )

"""A chart for each metric that a task's runs have logged."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from marl.report.charts import Exhibits, Line, Palette, panels, rendered
from marl.report.comparison import over_seeds
from marl.report.logs import Curve
from marl.report.markup import Markup, note, tag
from marl.report.runs import LoggedRun, read_run

_MAX_CHARTS = 60
# Heading -> a metric -> its chart's title. A chart is left out if no run has the metric.
_TITLES = {
    "Learning": {
        "return": "Return per life",
        "episode_return": "Total return per episode",
        "win_rate": "Recent win rate against others",
        "league/distinct_games": "Share of distinct games",
        "entropy": "Entropy",
        "explained_variance": "Explained variance",
        "episode_length": "Episode length, in ticks",
        "decisions_per_second": "Decisions per second",
    },
    "Population": {
        "population": "Living agents per world",
        "life_length": "Lifetime, in decisions",
        "births": "Births per update",
        "deaths": "Deaths per update",
    },
    "Store": {
        "league/pool": "Snapshots in the pool",
        "league/in_play": "Snapshots in play",
        "store/loads": "Loads so far",
        "store/hits": "Cache hits so far",
        "store/writes": "Writes so far",
    },
}
_BOOKKEEPING = {
    *("steps", "ticks", "update", "seconds", "rows", "lives", "episodes"),
    *("world_ticks", "agent_ticks"),
    *("time/env", "time/act", "time/learn", "time/other", "time/exploit", "time/strength"),
}
# The weights of means, and best responses and strength, which are drawn beside a league's ratings.
_NOT_CHARTED = re.compile(r"info_count/.*|eval/(.*/)?(lives|games)|(exploit|strength)/.*")
_MAIN_CURVES = "eval/return", "eval/win_rate", "return", "episode_return", "win_rate", "population"


def curves_png(folder: Path) -> bytes | None:
    """One run's main curves as a picture, for a notebook. None before its first update."""
    run, palette = read_run(folder, folder.name), Palette()
    titles = {metric: title for part in _TITLES.values() for metric, title in part.items()}
    charts = {
        titles.get(metric, metric): ("", _lines({"": [run]}, metric, palette, False, True))
        for metric in _MAIN_CURVES
        if metric in run.log.curves
    }
    return rendered(lambda: panels(charts, "decisions"), "png") if charts else None


def curve_sections(
    methods: Mapping[str, Sequence[LoggedRun]],
    exhibits: Exhibits,
    x: str,
    task: str,
    by_method: bool,
) -> list[Markup]:
    runs = [run for seeds in methods.values() for run in seeds]
    several_policies = any(len(run.log.curves.get("return", ())) > 1 for run in runs)
    parts = []
    for heading, titles in _sections(runs).items():
        figures = [
            exhibits.chart(
                title,
                _lines(methods, metric, exhibits.palette, by_method, several_policies),
                x,
                task,
            )
            for metric, title in list(titles.items())[:_MAX_CHARTS]
        ]
        parts += [tag("h2", f"{heading}: {task}" if task else heading)]
        parts += [tag("div", *figures, class_="grid")]
        if len(titles) > _MAX_CHARTS:
            parts.append(note(f"{len(titles) - _MAX_CHARTS:,} more are only in metrics.jsonl."))
    return parts


def _sections(runs: Sequence[LoggedRun]) -> dict[str, dict[str, str]]:
    logged = dict.fromkeys(metric for run in runs for metric in run.log.curves)
    titled = {metric for titles in _TITLES.values() for metric in titles}
    others = [metric for metric in logged if metric not in titled | _BOOKKEEPING]
    others = [name for name in others if not _NOT_CHARTED.fullmatch(name)]
    others.sort(key=lambda metric: "/" not in metric)  # A hook's come before a learner's losses.
    sections = {
        "Evaluation": {name: name for name in others if name.startswith("eval/")},
        **{
            heading: {metric: title for metric, title in titles.items() if metric in logged}
            for heading, titles in _TITLES.items()
        },
        "Other metrics": {name: name for name in others if not name.startswith("eval/")},
    }
    return {heading: titles for heading, titles in sections.items() if titles}


def _same(curves: Sequence[Curve], others: Sequence[Curve]) -> bool:
    one, other = (np.concatenate([curve.values for curve in own]) for own in (curves, others))
    return one.shape == other.shape and np.allclose(one, other)


def _lines(
    methods: Mapping[str, Sequence[LoggedRun]],
    metric: str,
    palette: Palette,
    by_method: bool,
    several_policies: bool,
) -> list[Line]:
    """Where methods are compared, the colour is the method's and the dash the policy's."""
    lines = []
    for method, runs in methods.items():
        seeds: dict[str, list[Curve]] = defaultdict(list)
        for run in runs:
            for policy, curve in run.log.curves.get(metric, {}).items():
                seeds[policy].append(curve)
        if "" in seeds and len(seeds) == 2 and not several_policies and _same(*seeds.values()):
            del seeds[""]  # The whole run's curve is that of its only policy.
        for policy, curves in seeds.items():
            curve = over_seeds(curves)
            if not by_method:
                label = policy or ("all policies" if len(seeds) > 1 else "")
                lines.append(Line(label, curve, palette.colour(policy or method)))
            elif policy and (several_policies or "" in seeds):
                colour, dash = palette.colour(method), palette.dash(policy)
                lines.append(Line(f"{method} · {policy}", curve, colour, dash))
            else:
                dash = "dashed" if len(seeds) > 1 and not policy else "solid"
                lines.append(Line(method, curve, palette.colour(method), dash))
    return lines

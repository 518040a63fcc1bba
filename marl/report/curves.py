"""A chart for each metric that a task's runs have logged."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from marl.report.charts import Line, Palette
from marl.report.comparison import over_seeds
from marl.report.exhibits import Exhibits
from marl.report.logs import Curve
from marl.report.markup import Markup, note, tag
from marl.report.runs import Run

_MAX_CHARTS = 60
# Heading -> a metric -> its chart's title. A chart is left out if no run has the metric.
_TITLES = {
    "Learning": {
        "return": "Return per life",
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
    *("time/env", "time/act", "time/learn", "time/other", "time/exploit"),
}


def curve_sections(
    methods: Mapping[str, Sequence[Run]], exhibits: Exhibits, x: str, task: str, by_method: bool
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


def _sections(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    logged = dict.fromkeys(metric for run in runs for metric in run.log.curves)
    titled = {metric for titles in _TITLES.values() for metric in titles}
    others = [metric for metric in logged if metric not in titled | _BOOKKEEPING]
    others = [name for name in others if not name.startswith("exploit/")]  # Beside the ratings.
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


def _lines(
    methods: Mapping[str, Sequence[Run]],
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
        if "" in seeds and len(seeds) == 2 and not several_policies:
            del seeds[""]  # The whole run's curve is that of its only policy.
        for policy, curves in seeds.items():
            curve = over_seeds(curves)
            if not by_method:
                label = policy or ("all policies" if len(seeds) > 1 else "")
                lines.append(Line(label, curve, palette.colour(policy or method)))
            elif policy and several_policies:
                colour, dash = palette.colour(method), palette.dash(policy)
                lines.append(Line(f"{method} · {policy}", curve, colour, dash))
            else:
                dash = "dashed" if len(seeds) > 1 and not policy else "solid"
                lines.append(Line(method, curve, palette.colour(method), dash))
    return lines

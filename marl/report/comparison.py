"""Which method is better? Scores over seeds, aggregates over tasks, and their caveats."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.report import statistics
from marl.report.logs import Curve
from marl.report.runs import TOTALS, UNNAMED_CODE, Groups, LoggedRun, default_scores
from marl.report.statistics import ENOUGH_SEEDS, Estimate, estimate_mean
from marl.settings.base import suggestion

MAX_PAIRED_METHODS = 12


class Result(NamedTuple):
    task: str
    method: str
    metric: str
    seeds: int
    final: Estimate
    best: Estimate
    totals: dict[str, Estimate]
    """The final value of each of TOTALS that all these seeds have logged."""


class Pair(NamedTuple):
    """The first is the one more likely to do better."""

    first: str
    second: str
    tasks: int
    probability: Estimate
    verdict: str


@dataclass(frozen=True)
class Comparison:
    results: list[Result]
    curves: dict[str, dict[str, Curve]]
    """By task, then by method."""
    aggregates: dict[str, Estimate]
    """By method, best first. Empty for a single task."""
    pairs: list[Pair]
    caveats: list[str]
    bands_are_intervals: bool
    """Otherwise the band of a curve is the range over its seeds."""


def compare(groups: Groups, metric: str | None = None, minimise: bool = False) -> Comparison:
    metrics = {task: _metric_of(_runs({task: groups[task]}), metric) for task in groups}
    scored: Groups = {}
    for task, methods in groups.items():
        for method, runs in methods.items():
            if found := [run for run in runs if metrics[task] in run.log.scores]:
                scored.setdefault(task, {})[method] = found
    scores = {
        task: {m: [run.log.scores[metrics[task]] for run in runs] for m, runs in methods.items()}
        for task, methods in scored.items()
    }
    if metric is not None and not scores:
        known = {name for run in _runs(groups) for name in (*run.log.curves, *run.log.last)}
        raise SettingsError(f"no run has logged the metric {metric!r}{suggestion(metric, known)}")
    sign = -1 if minimise else 1
    results = []
    for task, methods in scored.items():
        rows = [_result(task, m, metrics[task], runs, minimise) for m, runs in methods.items()]
        results += sorted(rows, key=lambda row: -sign * row.final.value)
    finals = {
        task: _normalised({m: [sign * s.final for s in seeds] for m, seeds in by_method.items()})
        for task, by_method in scores.items()
    }
    enough = all(row.seeds >= ENOUGH_SEEDS for row in results)
    band = statistics.mean_interval if enough else _range
    curves = {
        task: {m: over_seeds([s.curve for s in seeds], band) for m, seeds in methods.items()}
        for task, methods in scores.items()
    }
    caveats = [
        *_caveats_of_runs(groups, metrics),
        *_caveats_of_scores(finals),
        *_caveats_of_populations(results),
    ]
    return Comparison(results, curves, _aggregates(finals), _pairs(finals), caveats, enough)


def _result(task: str, method: str, metric: str, runs: list[LoggedRun], minimise: bool) -> Result:
    seeds = [run.log.scores for run in runs]
    is_share = metric.rpartition("/")[2] in ("win_rate", "draw_rate") and "info/" not in metric
    final = estimate_mean([s[metric].final for s in seeds], is_share=is_share)
    bests = [s[metric].lowest if minimise else s[metric].highest for s in seeds]
    totals = {}
    for name in TOTALS:
        sources = [f"eval/{name}", name] if metric.startswith("eval/") else [name]
        if logged := [key for key in sources if all(key in s for s in seeds)]:
            totals[name] = estimate_mean([s[logged[0]].final for s in seeds])
    best = estimate_mean(bests, is_share=is_share)
    return Result(task, method, metric, len(runs), final, best, totals)


def _runs(groups: Groups) -> list[LoggedRun]:
    return [run for methods in groups.values() for runs in methods.values() for run in runs]


def _metric_of(runs: Sequence[LoggedRun], chosen: str | None) -> str:
    """A task's runs are all judged by one metric, so evaluations count only if none lacks them."""
    if chosen is not None:
        return chosen
    wanted = {run.settings.get("run.eval_metric", "return") for run in runs}
    preferred = default_scores(wanted.pop() if len(wanted) == 1 else "return")
    scored = [run.log.scores for run in runs if run.log.scores.keys() & preferred]
    shared = (name for name in preferred if scored and all(name in s for s in scored))
    return next(shared, "return")


_Finals = dict[str, dict[str, list[float]]]


def _normalised(finals: dict[str, list[float]]) -> dict[str, list[float]]:
    """0 for a task's worst run and 1 for its best, or 0.5 for all if they are equal."""
    every = [score for seeds in finals.values() for score in seeds]
    low, span = min(every), max(every) - min(every)
    return {m: [(s - low) / span if span else 0.5 for s in seeds] for m, seeds in finals.items()}


def _methods(finals: _Finals) -> list[str]:
    """Best first, by their mean normalised score."""

    def standing(method: str) -> float:
        return float(np.mean([np.mean(task[method]) for task in finals.values() if method in task]))

    names = dict.fromkeys(method for task in finals.values() for method in task)
    return sorted(names, key=standing, reverse=True)


def _aggregates(finals: _Finals) -> dict[str, Estimate]:
    methods = _methods(finals)
    if len(finals) < 2 or len(methods) < 2:
        return {}
    found = {
        method: statistics.estimate_interquartile_mean([task[method] for task in finals.values()])
        for method in methods
        if all(method in task for task in finals.values())
    }
    return dict(sorted(found.items(), key=lambda item: -item[1].value))


def _pairs(finals: _Finals) -> list[Pair]:
    pairs = []
    for one, other in itertools.combinations(_methods(finals)[:MAX_PAIRED_METHODS], 2):
        if shared := [task for task in finals.values() if one in task and other in task]:
            seeds = {method: [task[method] for task in shared] for method in (one, other)}
            if statistics.estimate_improvement(seeds[one], seeds[other]).value < 0.5:
                one, other = other, one
            chance = statistics.estimate_improvement(seeds[one], seeds[other])
            fewest = min(map(len, seeds[one] + seeds[other]))
            pairs.append(Pair(one, other, len(shared), chance, _verdict(chance, fewest)))
    return pairs


def _verdict(chance: Estimate, seeds: int) -> str:
    if seeds < ENOUGH_SEEDS or chance.low is None:
        return "too few seeds"
    return "better" if chance.low > 0.5 else "no clear difference"


def _caveats_of_populations(results: Sequence[Result]) -> Iterable[str]:
    """`results` are grouped by task, best first."""
    per_life = (row for row in results if row.metric.removeprefix("eval/") == "return")
    for task, rows in itertools.groupby(per_life, lambda row: row.task):
        leader, *others = rows
        if ahead := [row.method for row in others if _has_larger_totals(row, leader)]:
            yield (
                f"On {task}, {leader.method} leads in return per life, but the population and the "
                f"episode's total are larger with {_some(ahead)}. To rank by those, give --metric "
                "episode_return or --metric population."
            )


def _has_larger_totals(row: Result, other: Result) -> bool:
    if not all(name in row.totals and name in other.totals for name in TOTALS):
        return False
    earns_more = row.totals["episode_return"].value > other.totals["episode_return"].value
    return earns_more and row.totals["population"].value > 1.05 * other.totals["population"].value


def _caveats_of_scores(finals: _Finals) -> Iterable[str]:
    counts = [len(seeds) for task in finals.values() for seeds in task.values()]
    if counts and min(counts) < ENOUGH_SEEDS:
        yield (
            f"Too few seeds: some scores rest on {min(counts)}. A verdict needs {ENOUGH_SEEDS}, "
            "and an interval cannot allow for a failure that no seed met. Use 10 if you can."
        )
    methods = _methods(finals)
    partial = [method for method in methods if any(method not in task for task in finals.values())]
    if partial:
        yield f"Not run on every env, so left out of the interquartile mean: {_some(partial)}."
    if len(methods) > MAX_PAIRED_METHODS:
        yield f"Only the best {MAX_PAIRED_METHODS} of {len(methods):,} methods are paired."


def _caveats_of_runs(groups: Groups, metrics: dict[str, str]) -> Iterable[str]:
    if short := [run.label for run in _runs(groups) if not run.finished]:
        yield f"Not finished, and scored as they stand: {_some(short)}."
    for task, methods in groups.items():
        runs, metric = _runs({task: methods}), metrics[task]
        if unscored := [run.label for run in runs if metric not in run.log.scores]:
            yield f"Left out, as they have not logged {metric}: {_some(unscored)}."
        if len(runs) > 1 and runs[0].settings["env"] == UNNAMED_CODE:
            yield (
                "Taken to have played the same env, though it was given as a lambda or an object "
                f"and so is not stored: {_some([run.label for run in runs])}."
            )
        steps = [run.log.last["steps"] for run in runs if run.finished and run.log.scores]
        if steps and max(steps) > 1.25 * min(steps):
            yield f"On {task}, runs trained for {min(steps):,} to {max(steps):,} decisions."
        is_return = metric.removeprefix("eval/") in ("return", "episode_return")
        if is_return and any(map(_has_rivals, runs)):
            yield (
                f"On {task}, {metric} is taken over policies that play each other. If they "
                "compete, it does not show which method is stronger: train with --eval-against, "
                "or use `marl tournament`."
            )


def _has_rivals(run: LoggedRun) -> bool:
    against_bots = any(metric.startswith("eval/against/") for metric in run.log.curves)
    return not against_bots and (run.is_league or len(run.log.curves.get("return", ())) > 1)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _range(values: Array) -> tuple[Array, Array]:
    return values.min(axis=-1), values.max(axis=-1)


def over_seeds(
    curves: Sequence[Curve], band: Callable[[Array], tuple[Array, Array]] = _range
) -> Curve:
    """At each x, the mean of the curves that reach it, and the `band` of their [points, seeds]."""
    if len(curves) == 1:
        return curves[0]
    # No finer than a seed's own points, so that a spike stays as narrow as it was.
    x = max(curves, key=lambda curve: curve.x[-1]).x
    values = np.array([_sampled(curve, x) for curve in curves]).T
    means = np.nanmean(values, axis=1)
    low, high = means.copy(), means.copy()
    reached = ~np.isnan(values)
    for seeds in np.unique(reached, axis=0):
        if seeds.sum() > 1:
            points = (reached == seeds).all(axis=1)
            low[points], high[points] = band(values[points][:, seeds])
    return Curve(x, means, (low, high))


def _sampled(curve: Curve, x: Array) -> Array:
    """Seeds end at slightly different x. Each curve is extended, or the mean would jump there."""
    slack = 0.05 * curve.x[-1]
    reaches = (x >= curve.x[0] - slack) & (x <= curve.x[-1] + slack)
    return np.where(reaches, np.interp(x, curve.x, curve.values), np.nan)

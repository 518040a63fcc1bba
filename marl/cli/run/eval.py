"""marl eval."""

from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from marl.cli.commands import Eval
from marl.cli.output import show, show_json, stdout_kept_clean
from marl.cli.run.evidence import caveats, evidence_line
from marl.cli.stored_run import StoredRun
from marl.errors import SettingsError
from marl.evaluation.evaluate import Evaluation, evaluate
from marl.policies.scripted import Random
from marl.sampling.actor_table import AnyPolicy
from marl.settings.per_policy import Naming
from marl.terminal import number, percent, table

_RANDOM = "(random)"
_RESULTS = ("episodes", "mean_return", "return_interval", "win_rate", "draw_rate", "win_interval")
_EVIDENCE = ("distinct_games", "decided_by")


def run(options: Eval) -> int:
    picture = None if options.plot is None else Path(options.plot).expanduser()
    if picture:
        from marl.report.lineages import picture_kind, plot_lives  # matplotlib is slow to load.

        picture_kind(picture)
    with stdout_kept_clean(), caveats(keep=options.json) as notes:
        stored = StoredRun(options.run, options)
        stored.require_separate_worlds(options.num_envs, options.workers)
        if options.against:
            results = _against_random(stored, options)
        else:
            results = {"": _evaluate(stored, options, stored.policies, stored.assign, stored.teams)}
    if options.json:
        plain = _pooled(results) if options.against else _plain(results[""])
        show_json(plain | {"notes": notes})
    else:
        _show(results, stored, options)
    if picture:
        plot_lives(next(iter(results.values())).lives, picture)
        if not options.json:
            show(f"Drew the first episode in {picture}")
    return 0


def _evaluate(
    stored: StoredRun,
    options: Eval,
    policies: Mapping[str, AnyPolicy],
    assign: Naming | None,
    teams: Naming | None,
) -> Evaluation:
    return evaluate(
        stored.source,
        policies,
        assign,
        episodes=options.episodes,
        seed=options.seed,
        greedy=options.greedy,
        teams=teams,
        num_envs=options.num_envs,
        workers=options.workers,
        max_ticks=stored.max_ticks,
        inherit=stored.inherit,
    )


def _against_random(stored: StoredRun, options: Eval) -> dict[str, Evaluation]:
    starters, policies = stored.starters, {**stored.policies, _RANDOM: Random()}
    if len(starters.teams) < 2:
        raise SettingsError(f"{stored.env} has a single agent, so there is nobody to play against")

    def play(team: str) -> Evaluation:
        def assign(agent: Hashable) -> str:
            name = stored.policy_of(agent) if starters.team_of(agent) == team else _RANDOM
            return name if name in policies else _RANDOM

        teams = starters.team_of if starters.solo else stored.teams
        return _evaluate(stored, options, policies, assign, teams)

    return {team: play(team) for team in starters.teams}


def _plain(result: Evaluation) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _RESULTS + _EVIDENCE}


def _pooled(results: Mapping[str, Evaluation]) -> dict[str, Any]:
    """The run's own policies over every team's turn, then each turn by itself."""
    values: dict[str, dict[str, list[float]]] = {"mean_return": {}, "win_rate": {}, "draw_rate": {}}
    for result in results.values():
        for life in result.lives:
            values["mean_return"].setdefault(life["policy"] or _RANDOM, []).append(life["return"])
        for key in ("win_rate", "draw_rate"):
            for name, rate in getattr(result, key).items():
                values[key].setdefault(name, []).append(rate)
    return {
        "episodes": sum(result.episodes for result in results.values()),
        **{
            key: {name: fmean(found) for name, found in named.items() if name != _RANDOM}
            for key, named in values.items()
        },
        **dict(zip(_EVIDENCE, _evidence(results), strict=True)),
        "teams": {team: _plain(result) for team, result in results.items()},
    }


def _evidence(results: Mapping[str, Evaluation]) -> tuple[int, Mapping[str, int]]:
    decided_by = sum((Counter(result.decided_by) for result in results.values()), Counter[str]())
    return sum(result.distinct_games for result in results.values()), decided_by


def _show(results: Mapping[str, Evaluation], stored: StoredRun, options: Eval) -> None:
    rows, competes = [], False
    for team, result in results.items():
        # One policy on every team wins as often as it loses, which says nothing.
        competes |= len(result.win_rate) > 1
        for name in [name for name in result.mean_return if name != _RANDOM]:
            wins = " to ".join(map(percent, result.win_interval.get(name, ())))
            spread = " to ".join(map(number, result.return_interval[name]))
            won, drawn = percent(result.win_rate.get(name)), percent(result.draw_rate.get(name))
            rows.append([team, name, number(result.mean_return[name]), spread, won, wins, drawn])
    headings = ["team", "policy", "mean return", "95% interval", "wins", "95% interval", "draws"]
    shown = slice(0 if options.against else 1, None if competes else 4)
    played = f"{options.episodes:,} episodes of {stored.env}"
    show(
        f"{played} for each team, against random play" if options.against else played,
        "",
        table(headings[shown], (row[shown] for row in rows), names=2 if options.against else 1),
        "",
        evidence_line(*_evidence(results)),
    )

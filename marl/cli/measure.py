"""marl eval, marl tournament and marl exploit, which measure a player."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from marl.cli.commands import Eval, Exploit, Tournament
from marl.cli.output import ratings_table, show, show_json, stdout_kept_clean
from marl.cli.playing import is_run, open_player
from marl.evaluation.best_response.contest import BestResponse
from marl.evaluation.evaluate import Evaluation
from marl.evaluation.referee import ResultWarning
from marl.league.matches import Standings
from marl.terminal import number, percent, table

_WORLDS = ("seed", "num_envs", "workers")
_LEFT_OUT_OF_JSON = ("lives", "by_team")
_SOURCES = {
    "function": "the outcome function",
    "env": "the env's outcome()",
    "rewards": "summed rewards",
}


def run_eval(options: Eval) -> int:
    picture = None if options.plot is None else Path(options.plot)
    if picture:
        from marl.report.lineages import picture_kind, plot_lives  # matplotlib is slow to load.

        picture_kind(picture)
    with _measuring(options.json) as notes:
        player = open_player(options.run, options)
        result = player.evaluate(**options.pick("episodes", "against", "greedy", *_WORLDS))
    if options.json:
        show_json(_plain_evaluation(result) | {"notes": notes})
    else:
        _show_evaluation(result, player.source.name, options)
    if picture:
        plot_lives(result.lives, picture)
        if not options.json:
            show(f"Drew the first episode in {picture}")
    return 0


def _plain_evaluation(result: Evaluation) -> dict[str, Any]:
    plain = {name: value for name, value in vars(result).items() if name not in _LEFT_OUT_OF_JSON}
    teams = {team: _plain_evaluation(turn) for team, turn in result.by_team.items()}
    return plain | ({"teams": teams} if teams else {})


def _show_evaluation(result: Evaluation, env: str, options: Eval) -> None:
    rows, competes = [], False
    for team, turn in (result.by_team or {"": result}).items():
        # One policy on every team wins as often as it loses, which says nothing.
        competes |= len(turn.win_rate) > 1
        for name in [name for name in turn.mean_return if name in result.mean_return]:
            spread = " to ".join(map(number, turn.return_interval[name]))
            total, alive = number(turn.episode_return[name]), number(turn.population[name])
            wins = " to ".join(map(percent, turn.win_interval.get(name, ())))
            won, drawn = percent(turn.win_rate.get(name)), percent(turn.draw_rate.get(name))
            mean = number(turn.mean_return[name])
            rows.append([team, name, mean, spread, total, alive, won, wins, drawn])
    headings = ["team", "policy", "mean return", "95% interval", "per episode", "population"]
    headings += ["wins", "95% interval", "draws"]
    shown = slice(0 if options.against else 1, None if competes else -3)
    played = f"{options.episodes:,} episodes of {env}"
    rival = "random play" if options.against == "random" else options.against
    show(
        f"{played} for each team, against {rival}" if options.against else played,
        "",
        table(headings[shown], (row[shown] for row in rows), names=2 if options.against else 1),
        "",
        _evidence_line(result),
    )


def run_tournament(options: Tournament) -> int:
    with _measuring(options.json) as notes:
        first, *others = sorted(options.runs, key=lambda name: not is_run(name))
        standings = open_player(first, options).tournament(
            *(open_player(name, options) if is_run(name) else name for name in others),
            **options.pick("snapshots", "random", "bots", "games", *_WORLDS),
        )
    names = sorted(standings.ratings, key=lambda name: -standings.ratings[name])
    if options.json:
        show_json(_plain_standings(standings, names) | {"notes": notes})
    elif standings.no_winner:
        _show_returns(standings)
    else:
        _show_ratings(standings, names)
    return 0


def _plain_standings(standings: Standings, names: Sequence[str]) -> dict[str, Any]:
    ratings, payoff = standings.ratings, standings.payoff
    rated = ((name, ratings[name]) for name in names)
    return vars(standings) | {
        "ratings": {
            name: {"elo": float(elo), "interval": [elo.low, elo.high], "games": elo.games}
            for name, elo in rated
        },
        "payoff": {
            a: {b: payoff.result(a, b)._asdict() for b in names if payoff.result(a, b).games}
            for a in names
        },
    }


def _show_returns(standings: Standings) -> None:
    teams = list(dict.fromkeys(team for own in standings.returns.values() for team in own))
    rows = ([name, *map(number, map(own.get, teams))] for name, own in standings.returns.items())
    show(
        "Nobody is rated. Each player's mean return in a game, on each team:",
        "",
        table(["player", *teams], rows),
        "",
        _evidence_line(standings),
    )


def _show_ratings(standings: Standings, names: Sequence[str]) -> None:
    def cell(a: str, b: str) -> str:
        result = standings.payoff.result(a, b)
        return percent(result.win_rate if result.games else None)

    places = [str(place + 1) for place in range(len(names))]
    rows = ([n, a, *(cell(a, b) for b in names)] for n, a in zip(places, names, strict=True))
    shares = sorted(standings.equilibrium.items(), key=lambda pair: -pair[1])
    show(
        ratings_table({name: standings.ratings[name] for name in names}),
        "",
        "Each row's win rate against each column, with a draw as half a win:",
        "",
        table(["", "player", *places], rows, names=2),
        "",
        "Equilibrium, the mixture that is hardest to beat: "
        + ", ".join(f"{name} {percent(share)}" for name, share in shares if share >= 0.005),
        _evidence_line(standings)
        + (f" Unrated: {standings.unrated:,}." if standings.unrated else ""),
    )


def run_exploit(options: Exploit) -> int:
    with _measuring(options.json) as notes:
        player = open_player(options.run, options)
        exact = None if options.exact else False
        chosen = options.pick("steps", "greedy", "episodes", "goal", "candidates", *_WORLDS)
        found = player.exploit(exact=exact, **chosen)
    if options.json:
        more = {"exploitability": found.exploitability, "notes": notes}
        show_json(dataclasses.asdict(found) | more)
    else:
        _show_response(found, player.source.name, options.greedy)
    return 0


def _show_response(found: BestResponse, env: str, greedy: bool) -> None:
    headings = ["team", "mean return", "95% interval", "wins", "95% interval", "draws", "games"]
    rows = [
        [
            team,
            number(mean),
            " to ".join(map(number, found.return_interval[team])),
            percent(found.win_rate.get(team)),
            " to ".join(map(percent, found.win_interval.get(team, ()))),
            percent(found.draw_rate.get(team)),
            f"{found.episodes[team]:,}",
        ]
        for team, mean in found.mean_return.items()
    ]
    shown = [0, 1, 3, 5] if found.exact else list(range(len(headings)))
    if found.no_winner:
        shown = [column for column in shown if column not in (3, 4, 5)]
    play = "likeliest actions" if greedy else "sampled actions (--greedy for the likeliest)"
    show(
        f"What a best response earns in {env}, against the run's {play}",
        "",
        table([headings[i] for i in shown], ([row[i] for i in shown] for row in rows)),
        "",
        *([] if found.exact else _learned_lines(found)),
        f"Found by {found.method}."
        + (f" No winner is named: {found.no_winner}." if found.no_winner else ""),
    )


def _learned_lines(found: BestResponse) -> Iterator[str]:
    for team, response in found.response.items():
        if found.rising[team]:
            trend = "Training was still rising, so more --steps may find a better one."
        else:
            trend = "The second half of training brought no measurable gain."
        yield f"As {team}, the best of {len(found.trials[team])} responses was {response}. {trend}"
    if found.goal == "wins":
        wins, draws = (fmean(rates.values()) for rates in (found.win_rate, found.draw_rate))
        drew = f" and drew {percent(draws)}" if draws else ""
        result = f"won {percent(wins)}{drew} of all games"
        yield f"It plays to win, and {result}. A better response may exist."
    else:
        mean = number(found.exploitability)
        yield f"It plays for return, and earned {mean} in the mean. A better response may exist."


def _evidence_line(result: Evaluation | Standings) -> str:
    distinct, decided_by = result.distinct_games, result.decided_by
    sources = " and ".join(f"{_SOURCES[source]} in {n:,}" for source, n in decided_by.items())
    decided = f" Decided by {sources}." if sources else ""
    undecided = f" No winner is named: {result.no_winner}." if result.no_winner else ""
    return f"Distinct games: {distinct:,}.{decided}{undecided}"


@contextmanager
def _measuring(as_json: bool) -> Iterator[list[str]]:
    """Yields a list. For JSON it collects the warnings about the results, to go with them."""
    kept: list[str] = []
    with stdout_kept_clean(), warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if as_json and category is ResultWarning:
                kept.append(str(message))
            else:
                show(message, category, *where)

        warnings.showwarning = collect  # type: ignore[assignment]
        yield kept

"""marl tournament."""

from collections.abc import Sequence
from typing import Any

from marl.cli.commands import Tournament
from marl.cli.output import ratings_table, show, show_json, stdout_kept_clean
from marl.cli.playing import caveats, evidence_line, is_run, open_player
from marl.league.matches import Standings
from marl.terminal import number, percent, table


def run_tournament(options: Tournament) -> int:
    with stdout_kept_clean(), caveats(keep=options.json) as notes:
        first, *others = sorted(options.runs, key=lambda name: not is_run(name))
        standings = open_player(first, options).tournament(
            *(open_player(name, options) if is_run(name) else name for name in others),
            snapshots=options.snapshots,
            random=options.random,
            bots=options.bots,
            games=options.games,
            seed=options.seed,
            num_envs=options.num_envs,
            workers=options.workers,
        )
    names = sorted(standings.ratings, key=lambda name: -standings.ratings[name])
    if options.json:
        show_json(_plain(standings, names) | {"notes": notes})
    elif standings.no_winner:
        _show_returns(standings)
    else:
        _show(standings, names)
    return 0


def _plain(standings: Standings, names: Sequence[str]) -> dict[str, Any]:
    ratings, payoff = standings.ratings, standings.payoff
    return {
        "ratings": {
            name: {
                "elo": float(ratings[name]),
                "interval": [ratings[name].low, ratings[name].high],
                "games": ratings[name].games,
            }
            for name in names
        },
        "payoff": {
            a: {b: payoff.result(a, b)._asdict() for b in names if payoff.result(a, b).games}
            for a in names
        },
        "equilibrium": standings.equilibrium,
        "distinct_games": standings.distinct_games,
        "decided_by": standings.decided_by,
        "unrated": standings.unrated,
        "returns": standings.returns,
        "no_winner": standings.no_winner,
    }


def _show_returns(standings: Standings) -> None:
    teams = list(dict.fromkeys(team for own in standings.returns.values() for team in own))
    rows = ([name, *map(number, map(own.get, teams))] for name, own in standings.returns.items())
    show(
        "Nobody is rated. Each player's mean return in a game, on each team:",
        "",
        table(["player", *teams], rows),
        "",
        evidence_line(standings),
    )


def _show(standings: Standings, names: Sequence[str]) -> None:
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
        evidence_line(standings)
        + (f" Unrated: {standings.unrated:,}." if standings.unrated else ""),
    )

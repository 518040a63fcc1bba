"""marl eval."""

from pathlib import Path
from typing import Any

from marl.cli.commands import Eval
from marl.cli.output import show, show_json, stdout_kept_clean
from marl.cli.playing import caveats, evidence_line, open_player
from marl.evaluation.evaluate import Evaluation
from marl.terminal import number, percent, table

_LEFT_OUT_OF_JSON = ("lives", "by_team")


def run_eval(options: Eval) -> int:
    picture = None if options.plot is None else Path(options.plot).expanduser()
    if picture:
        from marl.report.lineages import picture_kind, plot_lives  # matplotlib is slow to load.

        picture_kind(picture)
    with stdout_kept_clean(), caveats(keep=options.json) as notes:
        player = open_player(options.run, options)
        result = player.evaluate(
            options.episodes,
            options.against,
            seed=options.seed,
            greedy=options.greedy,
            num_envs=options.num_envs,
            workers=options.workers,
        )
    if options.json:
        show_json(_plain(result) | {"notes": notes})
    else:
        _show(result, player.source.name, options)
    if picture:
        plot_lives(next(iter(result.by_team.values()), result).lives, picture)
        if not options.json:
            show(f"Drew the first episode in {picture}")
    return 0


def _plain(result: Evaluation) -> dict[str, Any]:
    plain = {name: value for name, value in vars(result).items() if name not in _LEFT_OUT_OF_JSON}
    teams = {team: _plain(turn) for team, turn in result.by_team.items()}
    return plain | ({"teams": teams} if teams else {})


def _show(result: Evaluation, env: str, options: Eval) -> None:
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
        evidence_line(result),
    )

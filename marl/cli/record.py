"""marl record."""

import shlex

from marl.cli.commands import Record
from marl.cli.flags import env_args, pairs
from marl.cli.output import show
from marl.errors import SettingsError
from marl.evaluation.players import as_roster
from marl.imitation.record import record
from marl.settings.own_code import import_code
from marl.terminal import number, percent
from marl.worlds import EnvSource


def run_record(options: Record) -> int:
    if options.player is None:
        raise SettingsError("say who plays, as in --player bots.py:name; see marl record --help")
    source = EnvSource(options.env, env_args(options.env_arg), options.mask)
    player, against = (
        None if text is None else as_roster(text, source, argument=flag, trust=options.trust)
        for flag, text in (("--player", options.player), ("--against", options.against))
    )
    result = record(
        source,
        player,
        against=against,
        teams=pairs("teams", options.teams) or None,
        outcome=import_code(options.outcome) if options.outcome else None,
        progress=True,
        **options.pick("out", "episodes", "seed", "greedy", "num_envs", "workers", "max_ticks"),
    )
    for name, mean in result.mean_return.items():
        wins = f", wins {percent(result.win_rate.get(name))}" if options.against else ""
        # A player of both sides of a zero-sum game would get rounding noise such as 4e-17.
        show(f"{name}: mean return {number(round(mean, 12))}{wins}")
    show(
        f"Added {result.episodes:,} games, {result.distinct_games:,} of them distinct, to "
        f"{options.out}. Next: marl imitate {shlex.quote(options.out)}"
    )
    return 0

"""What the commands that play share: opening a player, and saying what results rest on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from marl.cli.commands import Open, Play
from marl.cli.flags import env_args
from marl.evaluation.evaluate import Evaluation
from marl.evaluation.referee import ResultWarning
from marl.league.matches import Standings
from marl.runs.playable import Playable
from marl.runs.run import Run
from marl.runs.stored_players import locate
from marl.settings.net import own_net

_SOURCES = {
    "function": "the outcome function",
    "env": "the env's outcome()",
    "rewards": "summed rewards",
}


def open_player(name: str, options: Open) -> Playable:
    """A run, or any other player if the options name an env or need none."""
    given: dict[str, Any] = {"trust": options.trust, "net": options.net and own_net(options.net)}
    if isinstance(options, Play):
        given |= {key: getattr(options, key) for key in ("env", "mask", "outcome", "max_ticks")}
        given["env_args"] = env_args(options.env_arg)
    if not is_run(name) and (locate(name) or given.get("env") or ":" in name or name == "random"):
        return Playable(name, **given)
    return Run(name, options.checkpoint, **given)


def is_run(name: str) -> bool:
    return (place := locate(name)) is not None and place.run is not None


def evidence_line(result: Evaluation | Standings) -> str:
    distinct, decided_by = result.distinct_games, result.decided_by
    sources = " and ".join(f"{_SOURCES[source]} in {n:,}" for source, n in decided_by.items())
    decided = f" Decided by {sources}." if sources else ""
    undecided = f" No winner is named: {result.no_winner}." if result.no_winner else ""
    return f"Distinct games: {distinct:,}.{decided}{undecided}"


@contextmanager
def caveats(*, keep: bool) -> Iterator[list[str]]:
    """With `keep`, warnings about the results are collected, so that they travel with the JSON."""
    kept: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if keep and category is ResultWarning:
                kept.append(str(message))
            else:
                show(message, category, *where)

        warnings.showwarning = collect  # type: ignore[assignment]
        yield kept

"""The method for a kind of game, where the user names none. docs/leagues.md gives the reasons."""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

from marl.algorithms.actor_critic.settings import PPO
from marl.algorithms.base import Algorithm
from marl.algorithms.klent.settings import KLENT
from marl.league.game_kind import GameKind, find_game_kind
from marl.runs.run_config import RunConfig
from marl.search.examination import Findings, examine
from marl.settings.base import hints
from marl.settings.net import Net
from marl.settings.run import RunSettings
from marl.settings.schedule import Linear
from marl.worlds import EnvSource
from marl.worlds.declarations import HOW_TO_DECLARE

_SMALL_TEAM = 8
"""In a larger team, one member's choice is lost in the noise of the team's reward."""
_MOSTLY_SELF_PLAY = "latest:0.9,pfsp:0.1"
"""A best response to old snapshots is no equilibrium. A few such games are kept for the ratings."""
_OPENING_SHARE = 0.8
"""Of a random game's length."""


class Method(NamedTuple):
    algo: Algorithm
    reason: str
    matchmaking: str | None = None


def with_default_method(
    run_config: RunConfig, given: Collection[str], *, has_opponents: bool = False
) -> tuple[RunConfig, str]:
    """A league's config with the method for its game, and a line that says which and why.

    `given` are the settings that the user named, which stay as they are.
    """
    source, run = EnvSource(run_config.env, run_config.env_args, run_config.mask), run_config.run
    kind = find_game_kind(source, run_config.teams, run, run_config.outcome)
    method, matchmaking = _league_method(kind, source, run), run_config.matchmaking
    assert run_config.league is not None
    if matchmaking is None and not has_opponents and run_config.league.mains == 1:
        matchmaking = method.matchmaking
    if "num_envs" not in given:
        run = dataclasses.replace(run, num_envs=max(default_worlds(kind), run.ranks))
    net = run_config.net if {"net", *hints(Net)} & {*given} else method.algo.default_net
    chosen = dataclasses.replace(
        run_config, algo=method.algo, net=net, run=run, matchmaking=matchmaking
    )
    games = "" if matchmaking == run_config.matchmaking else f" Matchmaking is {matchmaking}."
    return chosen, f"Chose {method.reason}.{games} Give `algo` to choose yourself."


def default_worlds(kind: GameKind) -> int:
    """Compiled worlds are cheap, and many of them share the fixed cost of a tick."""
    if kind.native and kind.turn_based:
        return 512
    return 64 if kind.native and _has_small_teams(kind) else RunSettings.num_envs


def _has_small_teams(kind: GameKind) -> bool:
    return 1 < kind.largest_team <= _SMALL_TEAM


def _league_method(kind: GameKind, source: EnvSource, run: RunSettings) -> Method:
    if _has_small_teams(kind):
        return Method(_team_ppo(), "PPO with the team critic, as this game has small teams")
    if not (kind.turn_based and kind.discrete and kind.moves):
        return Method(PPO(), "PPO, as this is no short game of turns, and has no small teams")
    findings = examine(source, run)
    if findings.searchable:
        algo: Algorithm = KLENT(
            opening_moves=round(_OPENING_SHARE * kind.moves), gamma=_discount(findings, kind.moves)
        )
        reason = "KLENT with random openings, as this is a game of turns with nothing hidden"
        return Method(algo, reason, _MOSTLY_SELF_PLAY)
    # Fixed horizons, since a league does not know how long it will be trained for.
    algo = PPO.regularised(25_000_000, lr=Linear(2e-3, 3e-4, 20_000_000))
    reason = "regularised PPO, as this is a game of turns that may have chance or hidden cards"
    if not findings.declared:
        reason += f". {HOW_TO_DECLARE}"
    return Method(algo, reason, _MOSTLY_SELF_PLAY)


def _discount(findings: Findings, moves: float) -> float:
    """A player that wins by the shortest way meets fewer positions in which it could go wrong.

    Only where a win is worth what a loss costs does a discount leave the results in their order.
    """
    return round(math.exp(-2 / moves), 3) if findings.won_or_lost else 1.0


def _team_ppo() -> PPO:
    return PPO(critic="team", gamma=0.99, gae_lambda=0.95, batch_size=4096)


def response_algorithm(kind: GameKind, steps: int) -> Algorithm:
    """A fixed opponent needs no equilibrium, so exploration fades to nothing by the end."""
    if _has_small_teams(kind):
        return _team_ppo()
    if not kind.turn_based:
        return PPO(entropy_coef=Linear(0.05, 0.0, steps))
    return PPO(entropy_coef=Linear(0.3, 0.0, steps), gamma=0.99, lr=Linear(3e-3, 3e-4, steps))

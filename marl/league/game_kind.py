"""What kind of game an env is, as a little random play shows."""

import dataclasses
import warnings
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from marl.errors import EnvError
from marl.evaluation.arena import Arena
from marl.evaluation.layout import Layout
from marl.evaluation.referee import Outcome
from marl.evaluation.seating import Roster, RosterAssigner
from marl.policies.scripted import Random
from marl.sampling.rollout_loop import open_loop
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource

_FEWEST_TICKS, _MOST_TICKS, _GAMES = 16, 600, 24


@dataclass(frozen=True)
class GameKind:
    layout: Layout
    native: bool
    turn_based: bool
    """Whether no two agents ever had to act in the same tick."""
    discrete: bool
    """Whether every agent has Discrete actions."""
    largest_team: int
    moves: float | None
    """The mean length of a random turn-based game, if any ended."""


def find_game_kind(
    source: EnvSource,
    teams: Naming | None,
    run: RunSettings,
    outcome: Outcome | None = None,
    *,
    finds_partners: bool = True,
) -> GameKind:
    """Plays one world, always from the same seed, so that every rank and every run agrees."""
    one = dataclasses.replace(run, seed=0, num_envs=1, ranks=1, workers=min(run.workers, 1))
    most_acting, largest_team = 0, 1
    # The run itself meets the env's faults, and reports them with a checkpoint.
    with warnings.catch_warnings(action="ignore"):
        arena = Arena(
            source=source, run=one, teams=teams, outcome=outcome, finds_partners=finds_partners
        )
        loop = open_loop(
            source,
            one,
            lambda loop: RosterAssigner(loop.actors, Roster({"random": Random()})),
            track_teams=True,
            teams=arena.team_naming,
        )
        with closing(loop):
            arena.layout.fix(loop.teams)
            with suppress(EnvError):
                for tick in range(_MOST_TICKS):
                    loop.tick()
                    most_acting = max(most_acting, sum(len(each.seen) for each in loop.movers))
                    members = np.bincount(loop.lives.team[loop.lives.controller >= 0])
                    largest_team = int(members[1:].max(initial=largest_team))  # 0 is no team.
                    games = loop.episodes.totals.tolist()[0]
                    if tick >= _FEWEST_TICKS and (most_acting > 1 or games >= _GAMES):
                        break
    games, _, ticks = loop.episodes.totals.tolist()
    return GameKind(
        arena.layout,
        native=bool(loop.worlds.teams),
        turn_based=most_acting <= 1,
        discrete=all(spaces.action.discrete for spaces in loop.worlds.kinds),
        largest_team=largest_team,
        moves=ticks / games if games and most_acting <= 1 else None,
    )

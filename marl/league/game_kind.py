"""What kind of game an env is, as a few ticks of random play show."""

import warnings
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from marl.league.layout import Layout, find_layout
from marl.learners.communicator import Communicator
from marl.policies.scripted import Random
from marl.sampling.assembly import open_loop
from marl.sampling.assigners import NamedAssigner
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource

_TICKS = 32


@dataclass(frozen=True)
class GameKind:
    layout: Layout
    native: bool
    turn_based: bool
    """Whether no two agents ever had to act in the same tick."""
    discrete: bool
    """Whether every agent has Discrete actions."""
    largest_team: int

    @property
    def num_envs(self) -> int:
        """Where worlds are cheap, enough to share a tick's fixed cost among many decisions."""
        return 256 if self.native and self.largest_team == 1 else RunSettings.num_envs


def find_game_kind(source: EnvSource, teams: Naming | None) -> GameKind:
    """Plays one world, always from the same seed, so that every rank finds the same."""
    loop = open_loop(
        source,
        RunSettings(num_envs=1),
        lambda loop: NamedAssigner(loop.actors, {"random": Random()}, None),
        track_teams=True,
        teams=teams,
    )
    most_acting, largest_team = 0, 1
    # The run itself will warn of whatever is wrong with the env.
    with closing(loop), warnings.catch_warnings(action="ignore"):
        assert loop.teams is not None
        layout, _ = find_layout(loop.worlds, loop.episodes, loop.teams, Communicator())
        loop.teams.close(list(layout.teams), solo=layout.solo)
        for _ in range(_TICKS):
            loop.tick()
            most_acting = max(most_acting, sum(len(turn.seen) for turn in loop.turns))
            members = Counter(loop.lives.team[np.flatnonzero(loop.lives.binding >= 0)].tolist())
            largest_team = max([largest_team, *(n for team, n in members.items() if team)])
        discrete = all(spaces.action.discrete for spaces in loop.worlds.kinds)
        return GameKind(layout, bool(loop.worlds.teams), most_acting <= 1, discrete, largest_team)

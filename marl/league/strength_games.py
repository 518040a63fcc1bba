"""The games that measure a league's strength, which must not change or stop its training."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import EnvError
from marl.evaluation.arena import Arena, Quota
from marl.evaluation.layout import Layout
from marl.evaluation.partners import own_random_streams
from marl.evaluation.referee import Sums
from marl.evaluation.seating import Roster, RosterAssigner, TeamAssigner
from marl.league.strength import Tallies, Tally
from marl.sampling.actor_table import Controller
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.rollout_loop import RolloutLoop
from marl.worlds import EnvSource, Spaces, trial
from marl.worlds.child import START_SECONDS, Child, attempts


class Lineup(NamedTuple):
    """The player has `team`, and the opponent has the others."""

    player: Roster
    team: str
    opponent: Roster
    is_start: bool
    """Whether the player is the league's first snapshots."""


@dataclass(frozen=True)
class StrengthGames:
    """A game for each line-up, all in one loop: a loop for each would cost several times more."""

    arena: Arena
    layout: Layout
    lineups: Sequence[Lineup]
    sums: Sums
    """What the league's rated games show of summed rewards. Plain self-play has rated none."""
    apart: bool
    """Whether to play in a child process. A user's env or bot may have state that training
    shares, and may crash or hang in a second copy."""

    def play(self, keep_alive: Callable[[], object]) -> tuple[Tallies, Tallies, int]:
        """The results of the mains and of their first snapshots, and the ticks that they took."""
        if not self.apart:
            return self._play(self.arena.source, keep_alive)
        reply: Any = None
        for ended in attempts(self._in_child, self.arena.source, silent=True, waiting=keep_alive):
            reply = (
                ended.reply or f"a copy of the env or a bot {'hung' if ended.hung else 'crashed'}"
            )
            if ended.reply or not ended.lacked_threads:
                break
        if not isinstance(reply, tuple):
            raise EnvError(reply)
        return reply

    def _in_child(self, source: EnvSource, child: Child) -> None:
        trial.divert_logs(child.folder)
        patience = trial.BLOCKED_SECONDS if child.lacks_threads else self.arena.run.timeout
        child.end_after(min(patience, START_SECONDS))
        try:
            child.reply(self._play(source, partial(child.end_after, patience)))
        except Exception as error:
            child.reply(f"{type(error).__name__}: {error}")

    def _play(
        self, source: EnvSource, each_tick: Callable[[], object]
    ) -> tuple[Tallies, Tallies, int]:
        arena, lineups = replace(self.arena, source=source, keep_alive=each_tick), self.lineups
        infos = any(each.player.needs_infos or each.opponent.needs_infos for each in lineups)
        tallies: dict[bool, Tallies] = {False: defaultdict(Tally), True: defaultdict(Tally)}
        with own_random_streams(arena.run.seed), warnings.catch_warnings(action="ignore"):
            loop = arena.open_with(
                lambda loop: Quota(_LineupAssigner(loop, self.layout, lineups), loop, len(lineups)),
                infos,
                arena.teams,
                # JAX would compile again for another number of worlds than training has.
                None if source.is_known_native else len(lineups),
            )
            worlds, games = len(loop.episodes.number), arena.play(loop)
            referee = arena.referee(sides_swap=self.layout.symmetric)
            referee.sums = deepcopy(self.sums)  # These games must not change the league's verdict.
            places = [_place(game.world, game.number, worlds) % len(lineups) for game in games]
            judged = zip(places, games, referee.judge(games), strict=True)
            for place, game, scores in sorted(judged, key=lambda each: each[0]):
                _, team, opponent, is_start = lineups[place]
                pairing, own = (self.layout.side_of(team), opponent.name), tallies[is_start]
                total = float(game.returns.get(team, 0.0))
                own[pairing] = own[pairing].plus(Tally.of_game(team, total, scores or {}))
        return dict(tallies[False]), dict(tallies[True]), loop.world_ticks


def _place(world: Any, number: Any, worlds: int) -> Any:
    """A game's place among the line-ups. A Quota gives its odd games to the last worlds."""
    return number * worlds + worlds - 1 - world


class _LineupAssigner(PolicyAssigner):
    def __init__(self, loop: RolloutLoop, layout: Layout, lineups: Sequence[Lineup]) -> None:
        super().__init__(loop.actors)
        teams, self._episodes = layout.fix(loop.teams), loop.episodes
        # By identity, since a Roster is a mapping and has no hash.
        rosters = {
            id(roster): roster for each in lineups for roster in (each.player, each.opponent)
        }
        seating = {key: RosterAssigner(loop.actors, rosters[key], teams) for key in rosters}
        keys = [(each.team, id(each.player), id(each.opponent)) for each in lineups]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self._assigners = [
            TeamAssigner(teams.names.index(team), seating[player], seating[opponent])
            for team, player, opponent in numbers
        ]
        self._of_place = np.array([numbers[key] for key in keys])
        self.reads_ids = any(assigner.reads_ids for assigner in self._assigners)

    def controllers(self, births: Births) -> Array:
        episode = self._episodes.number
        places = _place(births.world, episode[births.world], len(episode))
        # A game that replaces one that was lost with its worker lies beyond the last place.
        chosen, numbers = self._of_place.take(places, mode="wrap"), np.zeros(len(places), np.int64)
        for number in dict.fromkeys(chosen.tolist()):
            own = chosen == number
            numbers[own] = self._assigners[number].controllers(births.pick(own))
        return numbers

    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        return self._assigners[0].controller_of(name, spaces)

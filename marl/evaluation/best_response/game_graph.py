"""Every position of a small deterministic game, found by playing it.

No env is ever copied. Games start from a reset and steer towards moves that nobody has tried. Two
turns are one position if the same agent sees the same after as many moves and the same rewards.
Each move that is played again, from another seed or by another route, must lead where it led
before. That is what rules out dice and hidden cards.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from marl.data.batch import Array
from marl.data.lives import grown
from marl.data.observations import Observations
from marl.evaluation.best_response.contest import Contest
from marl.evaluation.referee import Referee
from marl.policies.actor import Actor
from marl.policies.distribution import full_mask
from marl.sampling.assigners import NamedAssigner
from marl.sampling.episodes import Episode
from marl.sampling.rollout_loop import RolloutLoop
from marl.worlds import Spaces

_LONGEST_GAME = 200
_MOST_POSITIONS = {True: 250_000, False: 25_000}
"""By whether the env is native. Either takes about a minute."""
_RANDOM_GAMES = {True: 2048, False: 256}
"""Played first, to judge the size: their pairs must outnumber the most positions."""
_MOST_CELLS = 2**24
_TICKS_PER_SWEEP = 8
UNTRIED, ILLEGAL = -1, -2
_START = 0
"""A position before the reset, whose only move leads to the first turn."""
_CHANCE = "it has chance or hidden information"


class NotSearchable(Exception):
    """The text says why, and completes "the game was not searched, as ..."."""


class Turn(NamedTuple):
    agent: Hashable
    team: str
    spaces: Spaces
    obs: Array
    """Packed, with a leading axis of 1."""
    info: Mapping[str, Any]


class Ending(NamedTuple):
    returns: dict[str, float]
    """Each team's mean over its lives."""
    scores: Mapping[str, float]


@dataclass(frozen=True)
class GameGraph:
    positions: list[Turn | Ending | None]
    children: Array
    """[positions, moves]: where each move leads, or ILLEGAL."""
    levels: list[Array]
    """The turns after each number of moves. The first level is the start alone."""


def explore(contest: Contest, referee: Referee, native: bool) -> GameGraph:
    """Raises NotSearchable."""
    run = dataclasses.replace(contest.run, max_ticks=contest.max_ticks)
    with closing(contest.open_loop(run, lambda loop: _Assigner(loop, contest, referee))) as loop:
        explorer = cast(_Assigner, loop.assigner).explorer
        explorer.most_positions = _MOST_POSITIONS[native]
        while explorer.games < _RANDOM_GAMES[native]:
            loop.tick()
        explorer.check_estimated_size()
        while explorer.find_open_moves():
            contest.keep_alive()
            for _ in range(_TICKS_PER_SWEEP):
                loop.tick()
    return explorer.graph()


class _Explorer(Actor):
    checked = False

    def __init__(self, loop: RolloutLoop, contest: Contest, referee: Referee) -> None:
        self._episodes, self._teams = loop.episodes, contest.fix_teams(loop)
        self._referee, self.games, self.most_positions = referee, 0, 0
        self._numbers: dict[Hashable, int] = {}
        self._positions: list[Turn | Ending | None] = [None]
        self._children = np.array([[UNTRIED]], np.int32)
        self._depth = np.full(1, -1)
        """The moves before each turn, or -1."""
        self._visits = np.zeros(1, np.int64)
        self._closed = np.zeros(1, np.bool_)
        """Positions below which every move has been tried."""
        self._steering = False
        # Each world's last turn.
        self._at, self._move, self._moves = np.zeros((3, len(loop.episodes.number)), np.int64)
        self._tick = np.full(len(self._at), -1)

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        worlds, codec = seen.world, seen.spaces.action
        ticks = self._episodes.ticks[worlds]
        if len(np.unique(worlds)) < len(worlds) or (self._tick[worlds] == ticks).any():
            raise NotSearchable("its agents move at once")
        if not codec.discrete or seen.obs.dtype.hasobject:
            raise NotSearchable("its actions are not Discrete, or its observations vary in size")
        if self._moves[worlds].max() >= _LONGEST_GAME:
            raise NotSearchable("it is too large")
        legal = full_mask(seen.mask, len(seen), codec)
        here = self._turns(seen, legal)
        self._arrive(worlds, here)
        np.add.at(self._visits, here, 1)

        preference = rng.random(legal.shape) + 4 * legal
        if self._steering:
            children = self._children[here, : legal.shape[1]]
            preference += 2 * (children == UNTRIED) + ((children >= 0) & ~self._closed[children])
        moves = preference.argmax(axis=1)
        self._at[worlds], self._move[worlds], self._tick[worlds] = here, moves, ticks
        self._moves[worlds] += 1
        return {"action": moves}

    def _turns(self, seen: Observations, legal: Array) -> Array:
        agents, depths = seen.agent, self._moves[seen.world]
        earned = self._episodes.returns[seen.world].round(9) + 0.0
        views = map(_row_bytes, (seen.obs, legal, earned))
        here = []
        for row, key in enumerate(zip(agents, depths.tolist(), *views, strict=True)):
            if (number := self._numbers.get(key)) is None:
                team = self._teams.names[seen.lives.team[seen.seats[row]]]
                info = {} if seen.infos is None else seen.infos[row]
                turn = Turn(agents[row], team, seen.spaces, seen.obs[[row]], info)
                number = self._add(key, turn, legal.shape[1])
                self._depth[number] = depths[row]
                self._children[number, np.flatnonzero(legal[row])] = UNTRIED
            here.append(number)
        return np.array(here)

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        here = []
        for episode in map(episode_of, worlds.tolist()):
            lives = Counter(life["team"] for life in episode.lives)
            totals = episode.returns.items()
            returns = {team: round(total / max(lives[team], 1), 9) for team, total in totals}
            scores = self._referee.scores(episode)
            key = frozenset(returns.items()), frozenset(scores.items())
            if key not in self._numbers:
                number = self._add(key, Ending(returns, scores), 1)
                self._closed[number] = True
            here.append(self._numbers[key])
        self._arrive(worlds, np.array(here))
        self._at[worlds], self._move[worlds], self._moves[worlds] = _START, 0, 0
        self._tick[worlds] = -1
        self.games += len(worlds)

    def _add(self, key: Hashable, position: Turn | Ending, moves: int) -> int:
        number = self._numbers[key] = len(self._positions)
        self._positions.append(position)
        if number > self.most_positions or number * moves > _MOST_CELLS:
            raise NotSearchable("it is too large")
        if (extra := moves - self._children.shape[1]) > 0:
            self._children = np.pad(self._children, ((0, 0), (0, extra)), constant_values=ILLEGAL)
        if number == len(self._depth):
            self._children = grown(self._children, 2 * number, ILLEGAL)
            self._depth = grown(self._depth, 2 * number, -1)
            self._visits = grown(self._visits, 2 * number)
            self._closed = grown(self._closed, 2 * number)
        return number

    def _arrive(self, worlds: Array, here: Array) -> None:
        edges = self._at[worlds], self._move[worlds]
        known = self._children[edges]
        self._children[edges] = np.where(known == UNTRIED, here, known)
        if (self._children[edges] != here).any():
            raise NotSearchable(_CHANCE)

    def _levels(self) -> list[Array]:
        return [np.flatnonzero(self._depth == depth) for depth in range(self._depth.max() + 1)]

    def check_estimated_size(self) -> None:
        """Among n positions, one pair of random games in n meets. So give up early where few do."""
        estimate = 0.0
        for visits in (self._visits[level] for level in self._levels()):
            pairs, meetings = visits.sum() * (visits.sum() - 1), (visits * (visits - 1)).sum()
            estimate += pairs / max(meetings, 1)
        if estimate > self.most_positions:
            raise NotSearchable("it is too large")

    def find_open_moves(self) -> bool:
        """Steer towards untried moves from now on. False if there are none."""
        self._steering = True
        for level in reversed(self._levels()):
            level = level[~self._closed[level]]
            children = self._children[level]
            done = np.where(children >= 0, self._closed[children], children == ILLEGAL)
            self._closed[level] = done.all(axis=1)
        return not self._closed[self._children[_START, 0]]

    def graph(self) -> GameGraph:
        return GameGraph(self._positions, self._children[: len(self._positions)], self._levels())


class _Assigner(NamedAssigner):
    reads_results = True

    def __init__(self, loop: RolloutLoop, contest: Contest, referee: Referee) -> None:
        self.explorer = _Explorer(loop, contest, referee)
        super().__init__(loop.actors, {"explorer": self.explorer}, None)

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        self.explorer.finish(worlds, episode_of)


def _row_bytes(rows: Array) -> list[bytes]:
    flat = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    return cast(list[bytes], flat.view(f"V{flat.shape[1]}").ravel().tolist())

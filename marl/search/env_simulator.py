"""Positions of any AEC env, stepped one at a time in Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.search.copies import Snapshot
from marl.search.simulator import Positions, Simulator, Stakes
from marl.search.turns import Turn, TurnReader

Line = tuple[int | Snapshot, tuple[int, ...]]
"""A position: a seed or a copy of the env, and the moves from there."""


class EnvSimulator(Simulator):
    """In a run, a spare env replays each position from its seed, which works for every env.

    A user's env has no known past, so it is copied.
    """

    def __init__(self, spare: Any, reader: TurnReader, stakes: Stakes) -> None:
        self._spare, self._reader, self.spaces, self.stakes = spare, reader, reader.spaces, stakes

    def replay(self, seeds: Array, moves: Array, lengths: Array) -> list[Line]:
        games = zip(seeds.tolist(), moves.tolist(), lengths.tolist(), strict=True)
        return [(seed, tuple(played[:length])) for seed, played, length in games]

    def root_of(self, env: Any) -> list[Line]:
        return [(Snapshot(env), ())]

    def begin(self, roots: Sequence[Line], size: int) -> Positions:
        self._lines = [{0: root} for root in roots]
        return self._positions(roots)

    def expand(self, trees: Array, parents: Array, moves: Array, node: int) -> Positions:
        for tree, parent, move in zip(trees, parents, moves.tolist(), strict=True):
            start, played = self._lines[tree][parent]
            self._lines[tree][node] = start, (*played, move)
        return self._positions([self._lines[tree][node] for tree in trees])

    def _positions(self, lines: Sequence[Line]) -> Positions:
        movers, rewards, masks, obs, infos = zip(*map(self._turn, lines), strict=True)
        return Positions(
            np.array(movers), np.array(rewards), np.array(masks), np.concatenate(obs), infos
        )

    def _turn(self, line: Line) -> Turn:
        (start, moves), env, reward = line, self._spare, None
        if isinstance(start, Snapshot):
            env = start.open()
        else:
            env.reset(seed=start)
        for move in moves:
            reward = self._reader.step(env, move)
        return self._reader.read(env, reward)

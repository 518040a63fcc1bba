"""How each world's episode has gone so far, for actors that rebuild the game."""

import numpy as np

from marl.data.batch import Array
from marl.worlds.source import EnvSource


class History:
    """Each world's seed and moves. Unlike a copy of the env, these never come from a worker.

    Moves are Discrete actions counted from 0. They are kept only while an actor `needs_history`.
    """

    def __init__(self, source: EnvSource, worlds: int) -> None:
        self.source = source
        self.seeds = np.zeros(worlds, np.int64)
        self.lengths = np.zeros(worlds, np.int64)
        self.moves = np.zeros((worlds, 0), np.int32)
        """A world's moves are `moves[world, : lengths[world]]`."""

    def start(self, worlds: Array, seeds: Array) -> None:
        self.seeds[worlds], self.lengths[worlds] = seeds, 0

    def add(self, worlds: Array, moves: Array) -> None:
        lengths = self.lengths[worlds]
        if (longest := int(lengths.max())) >= self.moves.shape[1]:
            self.moves = np.pad(self.moves, ((0, 0), (0, longest + 16)))
        self.moves[worlds, lengths], self.lengths[worlds] = moves, lengths + 1

    def save(self) -> dict[str, Array]:
        return {"seeds": self.seeds, "lengths": self.lengths, "moves": self.moves}

    def restore(self, saved: dict[str, Array] | None) -> None:
        if saved is not None:
            self.seeds, self.lengths, self.moves = saved["seeds"], saved["lengths"], saved["moves"]

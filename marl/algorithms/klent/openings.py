"""Random opening moves in self-play."""

from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.observations import Observations
from marl.policies.actor import Actor


class RandomOpenings(Actor):
    """For the first 0 to `most_moves` moves of each game, one of its players moves at random.

    That reaches just the positions that an opponent could force. It happens only where one policy
    has every seat, so that no rated game is handicapped. The column "in_opening" marks the rows
    that another player's random move may follow, whose returns say nothing of the policy.
    """

    checked = False

    def __init__(self, actor: Actor, most_moves: int) -> None:
        self._actor, self._most_moves = actor, most_moves
        self.needs_infos, self.needs_ids = actor.needs_infos, actor.needs_ids

    def inputs(self, seen: Observations) -> dict[str, Array]:
        return self._actor.inputs(seen)

    def load(self, controller: int, policy: Any) -> None:
        self._actor.load(controller, policy)

    def unload(self, controller: int) -> None:
        self._actor.unload(controller)

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        lives = seen.lives
        living = np.flatnonzero(lives.controller >= 0)

        def per_world(values: Array) -> Array:
            return np.bincount(living % lives.worlds, values[living]).astype(np.int64)[seen.world]

        others = per_world(lives.controller != lives.controller[seen.seats[0]])
        # Hashed from the lives' numbers, so that there is no state for a checkpoint to keep.
        seat, length = np.divmod(_mixed(per_world(lives.life), lives.seed), self._most_moves + 1)
        at_random = (seen.seats // lives.worlds - seat) % per_world(lives.controller >= 0) == 0
        left = np.where(others, 0, length - per_world(lives.t))
        lives.epsilon[seen.seats] = at_random & (left > 0)
        return {**self._actor.decide(seen, rng, greedy), "in_opening": (left > 1) & ~at_random}


def _mixed(numbers: Array, seed: int) -> Array:
    for _ in range(2):
        numbers = (numbers + seed % 2**31) % 2**31 * 0x45D9F3B % 2**31
        numbers ^= numbers >> 15
    return numbers

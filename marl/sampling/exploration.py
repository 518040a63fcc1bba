"""Which epsilon each life gets."""

import numbers

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.sampling.episodes import Episodes
from marl.settings.exploration import EpsilonGreedy, Ladder
from marl.settings.schedule import Linear


class Explorer:
    """Draws come from a stream per world, episode and tick of birth.

    So no world can disturb another's, and there is no state that a checkpoint would have to keep.
    """

    def __init__(self, settings: EpsilonGreedy) -> None:
        self._settings = settings
        self.schedule = settings.epsilon if isinstance(settings.epsilon, Linear) else None
        self._streams: dict[int, tuple[list[int], np.random.Generator, float | None]] = {}

    def at_birth(self, worlds: Array, episodes: Episodes) -> Array | float:
        epsilon = self._settings.epsilon
        if isinstance(epsilon, Linear):
            return epsilon.start
        if isinstance(epsilon, Ladder):
            rung: Array = (worlds + episodes.first_world) / max(episodes.total_worlds - 1, 1)
            return epsilon.low * (epsilon.high / epsilon.low) ** rung
        if isinstance(epsilon, float):
            return epsilon
        return np.array([self._draw(world, episodes) for world in worlds.tolist()])

    def _draw(self, world: int, episodes: Episodes) -> float:
        tick = int(episodes.ticks[world]) if self._settings.per == "life" else 0
        key = [episodes.seed, episodes.first_world + world, int(episodes.number[world]), 1, tick]
        if world not in self._streams or self._streams[world][0] != key:
            self._streams[world] = key, np.random.default_rng(key), None
        _, rng, drawn = self._streams[world]
        if drawn is None or self._settings.per == "life":
            assert callable(self._settings.epsilon)
            drawn = self._settings.epsilon(rng)
            if not isinstance(drawn, numbers.Real) or not 0 <= drawn <= 1:
                raise SettingsError(
                    f"the epsilon function gave {drawn!r}, not a number from 0 to 1"
                )
            self._streams[world] = key, rng, drawn
        return float(drawn)

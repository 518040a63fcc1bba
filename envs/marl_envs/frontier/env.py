"""churn/frontier-v0."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marl_envs.frontier import rules
from marl_envs.frontier.arrays import FLAGS, NUMBER, PARENT, Games, check_games, new_games
from marl_envs.frontier.game import advance, begin, score
from marl_envs.frontier.sight import Views, look
from marl_envs.grids import unit_box
from marl_envs.inputs import InputChecks, copy_arrays, overwrite_arrays
from marl_envs.masks import VerbAndTarget
from marl_envs.native import Indices, Kind, NativeEnv
from marl_envs.settings import MAX_CYCLES, whole
from marl_envs.ticks import Group, Orders, Tick

MAX_UNITS = 100
MIRROR_BIT = 1 << 62
"""Flipping this bit of a seed keeps the map, and swaps the teams' luck."""
_MAP_BIT = 1 << 61


class Frontier(NativeEnv):
    """Two teams dig for gold, spend it on workers, soldiers and towers, and fight.

    Args:
        units: The most units that a team may have, with its hall and towers.
        max_cycles: Ticks after which the richer team wins, if both halls stand.
    """

    name = "frontier_v0"
    render_modes = ("rgb_array",)
    teams = rules.TEAMS

    def __init__(self, *, units: int = 12, max_cycles: int = 64) -> None:
        self._units = whole("units", units, 1 + rules.FIRST_WORKERS, MAX_UNITS)
        self._max_cycles = whole("max_cycles", max_cycles, 1, MAX_CYCLES)
        entities = spaces.Box(-1.0, 1.0, (rules.ROWS, rules.COLUMNS), np.float32)
        seen = spaces.Dict({"entities": entities, "own": unit_box(rules.OWN_SIZE)})
        self.kinds = (Kind("unit", seen, VerbAndTarget([len(rules.VERBS), rules.ROWS])),)
        self._dtype = np.dtype([(key, part.dtype, part.shape) for key, part in seen.items()])

    def allocate(self, num_worlds: int) -> None:
        self._games = new_games(self._units, num_worlds)
        self._actions = np.zeros((num_worlds, 2 * self._units, 2), np.int32)
        self._checks = InputChecks(num_worlds, self.kinds, [range(2 * self._units)])

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        games, (worlds, seeds) = self._games, self._checks.reset(worlds, seeds)
        games.streams[2 * worlds] = seeds
        games.streams[2 * worlds + 1] = seeds ^ MIRROR_BIT
        self._actions[worlds] = 0
        begin(games, worlds, ((seeds | MIRROR_BIT) ^ _MAP_BIT).astype(np.uint64))

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        worlds = self._checks.step(worlds, orders, self._games.over)
        for order in orders:
            self._actions[order.world, order.slot] = order.action
        advance(self._games, worlds, self._actions, self._max_cycles)

    def observe(self, worlds: Indices) -> Tick:
        games, worlds = self._games, self._checks.worlds(worlds)
        index, slot = games.things[worlds, : 2 * self._units, FLAGS].nonzero()
        world = worlds[index]
        units, obs = games.things[world, slot], np.zeros(len(slot), self._dtype)
        mask = np.zeros((len(slot), len(rules.VERBS), rules.ROWS), np.bool_)
        look(games, worlds, self._max_cycles, Views(obs["own"], obs["entities"], mask))
        group = Group(
            kind=0,
            world=world,
            slot=slot,
            flags=units[:, FLAGS].astype(np.uint8),
            reward=games.reward[world, slot],
            obs=obs,
            mask=mask,
            number=units[:, NUMBER],
            team=slot // self._units,
            parent=units[:, PARENT],
        )
        return Tick(groups=[group], done=worlds[games.over[worlds]])

    def prefix(self, kind: int, team: int) -> str:
        return self.teams[team]

    def outcome(self, worlds: Indices) -> NDArray[np.float64]:
        """Each team's wealth, or 0 if its hall has fallen."""
        things, totals = self._games.things, self._games.totals
        scores = [score(things[world], totals[world], team) for world in worlds for team in (0, 1)]
        return np.reshape(scores, (-1, 2))

    def render(self, world: int) -> NDArray[np.uint8]:
        from marl_envs.frontier.picture import draw  # keeps pillow out of training runs

        return draw(self._games, world, self._max_cycles)

    def save(self) -> dict[str, NDArray[Any]]:
        return copy_arrays(self._games._asdict())

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        overwrite_arrays(self._games._asdict(), saved, lambda new: check_games(Games(**new)))

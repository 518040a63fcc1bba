"""churn/skirmish-v0."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marl_envs.grids import Entries, unit_box
from marl_envs.inputs import InputChecks, copy_arrays, overwrite_arrays
from marl_envs.native import Indices, Kind, NativeEnv
from marl_envs.settings import MAX_CYCLES, whole
from marl_envs.skirmish import rules
from marl_envs.skirmish.arrays import (
    ACTION,
    CELL,
    CLASS,
    DEALT,
    FLAGS,
    GIFT,
    HEALTH,
    POINTS,
    Battles,
    check_battles,
    lay_out,
    new_battles,
)
from marl_envs.skirmish.battle import advance
from marl_envs.skirmish.sight import look
from marl_envs.ticks import Orders, Tick

MAX_UNITS = 2_000
MIRROR_BIT = 1 << 62
"""Flipping this bit of a seed swaps the teams' luck."""
_STATE_PER_UNIT = 4 + len(rules.CLASSES)


class Skirmish(NativeEnv):
    """Two equal teams fight over objectives. The fallen are replaced by units with fresh ids.

    Args:
        units: Units a side. The field and the number of objectives grow with it.
        max_cycles: Ticks in a game. By default 80 for up to 8 units, and more on a wider field.
        respawn_delay: Ticks from a death to the reinforcement that replaces it.
    """

    name = "skirmish_v0"
    render_modes = ("rgb_array",)
    teams = rules.TEAMS

    def __init__(
        self, *, units: int = 6, max_cycles: int | None = None, respawn_delay: int = 4
    ) -> None:
        self._field = lay_out(
            whole("units", units, 1, MAX_UNITS),
            None if max_cycles is None else whole("max_cycles", max_cycles, 1, MAX_CYCLES),
            whole("respawn_delay", respawn_delay, 1, MAX_CYCLES),
        )
        self.kinds = (Kind("unit", unit_box(rules.OBS_SIZE), spaces.Discrete(rules.NUM_ACTIONS)),)
        self.state_space = unit_box(
            2 * self._field.units * _STATE_PER_UNIT + len(self._field.centre) + 3
        )

    def allocate(self, num_worlds: int) -> None:
        self._battles = new_battles(self._field, num_worlds)
        self._checks = InputChecks(num_worlds, self.kinds, [range(2 * self._field.units)])

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        battles, (worlds, seeds) = self._battles, self._checks.reset(worlds, seeds)
        battles.streams[2 * worlds] = seeds
        battles.streams[2 * worlds + 1] = seeds ^ MIRROR_BIT
        battles.tick[worlds] = -1
        battles.grid[worlds] = self._field.ground
        battles.units[worlds] = 0
        battles.totals[worlds] = 0
        advance(self._field, battles, worlds)

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        worlds = self._checks.step(worlds, orders, self._battles.over)
        for order in orders:
            self._battles.units[order.world, order.slot, ACTION] = order.action
        advance(self._field, self._battles, worlds)

    def observe(self, worlds: Indices) -> Tick:
        battles, worlds = self._battles, self._checks.worlds(worlds)
        count = int(np.count_nonzero(battles.units[worlds, :, FLAGS]))
        entries = Entries.blank(count, self.kinds[0])
        look(self._field, battles, worlds, entries)
        return Tick(groups=[entries.group(0)], done=worlds[battles.over[worlds]])

    def prefix(self, kind: int, team: int) -> str:
        return self.teams[team]

    def outcome(self, worlds: Indices) -> NDArray[np.float64]:
        """Points, plus the team's share of all damage, which is below 1 and breaks ties."""
        totals = self._battles.totals[worlds].astype(np.float64)
        dealt = totals[..., DEALT]
        scores: NDArray[np.float64] = dealt / (1 + dealt.sum(axis=1, keepdims=True))
        return scores + totals[..., POINTS]

    def state(self, world: int) -> NDArray[np.float32]:
        field, battles = self._field, self._battles
        units = battles.units[world]
        per_unit = np.column_stack(
            [
                units[:, HEALTH] / rules.FULL_HEALTH,
                2 * field.position[0, units[:, CELL]] / (field.width - 1, field.height - 1) - 1,
                units[:, CLASS, None] == np.arange(len(rules.CLASSES)),
                units[:, CLASS] == units[:, GIFT],
            ]
        )
        per_unit[units[:, HEALTH] == 0] = 0
        holders = np.sign(battles.presence[world, :, 0] - battles.presence[world, :, 1])
        points = battles.totals[world, :, POINTS] / (len(field.centre) * field.max_cycles)
        points = np.minimum(points / 2, 1)
        time = battles.tick[world] / field.max_cycles
        return np.concatenate([per_unit.ravel(), holders, points, [time]], dtype=np.float32)

    def render(self, world: int) -> NDArray[np.uint8]:
        from marl_envs.skirmish.picture import draw  # keeps pillow out of training runs

        return draw(self._field, self._battles, world)

    def save(self) -> dict[str, NDArray[Any]]:
        return copy_arrays(self._battles._asdict())

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        live = self._battles._asdict()
        overwrite_arrays(live, saved, lambda new: check_battles(self._field, Battles(**new)))

"""fast/Foraging-...-v3: its arguments and spaces."""

from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marl_envs.fixed_agents import FixedAgentsEnv
from marl_envs.foraging.game import LEAST, LOAD, MOST, Ints, Rules, advance, new_fields, start
from marl_envs.native import Indices, Kind
from marl_envs.settings import MAX_CYCLES, finite, refuse_if_set, switch, whole
from marl_envs.ticks import Orders

LIMIT: Final = 1_000
"""Of the field's sides, of the numbers of players and foods, and of levels."""
Levels = int | Sequence[int]


class Foraging(FixedAgentsEnv):
    """Players load food together. A food needs loaders whose levels add up to its own.

    The arguments are lbforaging's, with the defaults of its Foraging-8x8-2p-2f-v3. A `sight` of
    None shows the whole field. `v1_food_levels` is the twin's own: food then stays below the sum
    of the three weakest players' levels, as in lbforaging 1.1, where 2.0 lets it reach that sum.
    """

    name = "Foraging_v3"
    render_modes = ("rgb_array",)

    def __init__(
        self,
        *,
        players: int = 2,
        min_player_level: Levels = 1,
        max_player_level: Levels = 2,
        min_food_level: Levels = 1,
        max_food_level: Levels | None = None,
        field_size: Sequence[int] = (8, 8),
        max_num_food: int = 2,
        sight: int | None = None,
        max_episode_steps: int = 50,
        force_coop: bool = False,
        normalize_reward: bool = True,
        grid_observation: bool = False,
        observe_agent_levels: bool = True,
        penalty: float = 0.0,
        v1_food_levels: bool = False,
    ) -> None:
        refuse_if_set("lbforaging", grid_observation=grid_observation)
        rows, columns = _each("field_size", field_size, 2, low=3)
        players = whole("players", players, 1, min(LIMIT, rows * columns))
        foods = whole("max_num_food", max_num_food, 1, LIMIT)
        force_coop = switch("force_coop", force_coop)
        if switch("v1_food_levels", v1_food_levels) and max_food_level is not None:
            raise ValueError("v1_food_levels sets the most that food can be: omit max_food_level")
        rules = self._rules = Rules(
            rows=rows,
            columns=columns,
            player_levels=_limits("player", min_player_level, max_player_level, players),
            food_levels=_limits("food", min_food_level, max_food_level, foods),
            food_discount=int(v1_food_levels and not force_coop),
            sight=max(rows, columns) if sight is None else whole("sight", sight, 0, LIMIT),
            max_steps=whole("max_episode_steps", max_episode_steps, 1, MAX_CYCLES),
            force_coop=force_coop,
            normalize_reward=switch("normalize_reward", normalize_reward),
            shows_levels=switch("observe_agent_levels", observe_agent_levels),
            penalty=finite("penalty", penalty),
        )
        _refuse_what_fails_in_lbforaging(rules)
        super().__init__([Kind("agent", _space(rules), spaces.Discrete(LOAD + 1))], [players])

    def allocate(self, num_worlds: int) -> None:
        super().allocate(num_worlds)
        self._state = new_fields(self._rules, num_worlds)

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        chosen, seeds = self._checks.reset(worlds, seeds)
        start(self._rules, self._state, self._outputs, chosen, seeds)

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        worlds = self._checks.step(worlds, orders)
        for order in orders:
            self._state.action[order.world, order.slot] = order.action
        advance(self._rules, self._state, self._outputs, worlds)

    def render(self, world: int) -> NDArray[np.uint8]:
        from marl_envs.foraging.picture import draw  # keeps pillow out of training runs

        return draw(self._rules, self._state, world)


def _each(name: str, value: Levels, count: int, low: int = 1) -> list[int]:
    values = list(value) if isinstance(value, Iterable) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} must be one number or a list of {count}, not {value!r}")
    return [whole(name, one, low, LIMIT) for one in values]


def _limits(of: str, least: Levels, most: Levels | None, count: int) -> Ints:
    limits = np.zeros((count, 2), np.int64)
    limits[:, LEAST] = _each(f"min_{of}_level", least, count)
    if most is not None or of == "player":
        limits[:, MOST] = _each(f"max_{of}_level", most, count)  # type: ignore[arg-type]
        if (limits[:, LEAST] > limits[:, MOST]).any():
            raise ValueError(f"min_{of}_level ({least}) is above max_{of}_level ({most})")
    return limits


def _three_weakest(rules: Rules, limit: int) -> int:
    return int(np.sort(rules.player_levels[:, limit])[:3].sum())


def _refuse_what_fails_in_lbforaging(rules: Rules) -> None:
    """These settings raise there, but only in some later episode."""
    if rules.rows != rules.columns and 2 * rules.sight >= min(rules.rows, rules.columns):
        raise ValueError(
            "field_size must be square, or sight under half its shorter side: lbforaging's "
            "observation space swaps rows and columns, so observations would fall outside it"
        )
    drawn = not rules.force_coop and not rules.food_levels[:, MOST].any()
    if drawn and rules.food_levels[:, LEAST].max() > _three_weakest(rules, LEAST):
        raise ValueError(
            "min_food_level can exceed the sum of the three weakest players' levels, which is "
            "the most that food can be: lower it, or give max_food_level"
        )


def _space(rules: Rules) -> spaces.Box:
    players, foods = len(rules.player_levels), len(rules.food_levels)
    corner, width = [rules.columns - 1, rules.rows - 1], 3 if rules.shows_levels else 2
    food = [*corner, rules.food_levels[:, MOST].max() or _three_weakest(rules, MOST)]
    player = [*corner, rules.player_levels[:, MOST].max()]
    low = [-1, -1, 0] * foods + [-1, -1, 0][:width] * players
    high = food * foods + player[:width] * players
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

"""The rules of level-based foraging, as lbforaging 2.0 plays them."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import helper, kernel
from marl_envs.fixed_agents import PLAYING, STARTING, Outputs
from marl_envs.native import Indices
from marl_envs.numpy_rng import Generator, default_rng, integers, permutation
from marl_envs.ticks import OBSERVED, TERMINATED

Ints = NDArray[np.int64]

STAY, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
ROW, COLUMN, LEVEL = range(3)
LEAST, MOST = range(2)
FOOD_ATTEMPTS: Final = 1_000
"""After this many draws of a cell, an episode starts with the food that has found room."""


class Rules(NamedTuple):
    rows: int
    columns: int
    player_levels: Ints
    """[players, 2]: the least and the most."""
    food_levels: Ints
    """[foods, 2]. A most of 0 stands for the sum of the three weakest players' levels."""
    food_discount: int
    """Taken off that sum."""
    sight: int
    max_steps: int
    force_coop: bool
    normalize_reward: bool
    shows_levels: bool
    penalty: float


class Fields(NamedTuple):
    players: Ints
    """[worlds, players, 3]: row, column and level."""
    foods: Ints
    """[worlds, foods, 3], in reading order. Level 0 is food that is gone, or never found room."""
    action: Ints
    """[worlds, players]"""
    food_total: Ints
    """The sum of the levels of the food at the start."""
    tick: Ints


def new_fields(rules: Rules, count: int) -> Fields:
    players, foods = len(rules.player_levels), len(rules.food_levels)
    shapes = (count, players, 3), (count, foods, 3), (count, players), count, count
    return Fields(*(np.zeros(shape, np.int64) for shape in shapes))


@kernel
def start(rules: Rules, fields: Fields, out: Outputs, chosen: Indices, seeds: Indices) -> None:
    """Place the players and then the food, with lbforaging's draws in lbforaging's order."""
    for index, world in enumerate(chosen):
        rng = default_rng(seeds[index])
        players, foods = fields.players[world], fields.foods[world]
        _place_players(rules, players, rng)
        fields.food_total[world] = _place_food(rules, players, foods, rng)
        fields.tick[world], out.over[world] = 0, False
        for player in range(len(players)):
            out.reward[world, player], out.flags[world, player] = 0, STARTING
        _look(rules, players, foods, out.obs[world])


@kernel
def advance(rules: Rules, fields: Fields, out: Outputs, chosen: Indices) -> None:
    targets = np.empty((len(rules.player_levels), 2), np.int64)
    for world in chosen:
        players, foods, action = fields.players[world], fields.foods[world], fields.action[world]
        _walk(rules, players, foods, action, targets)
        left = _load(rules, players, foods, action, fields.food_total[world], out.reward[world])
        fields.tick[world] += 1
        # lbforaging reports running out of time as a termination too.
        out.over[world] = left == 0 or fields.tick[world] >= rules.max_steps
        for player in range(len(players)):
            out.flags[world, player] = OBSERVED | TERMINATED if out.over[world] else PLAYING
        _look(rules, players, foods, out.obs[world])


@helper
def _occupied(things: Ints, row: int, column: int) -> bool:
    for thing in range(len(things)):
        if things[thing, LEVEL] and things[thing, ROW] == row and things[thing, COLUMN] == column:
            return True
    return False


@kernel
def _place_players(rules: Rules, players: Ints, rng: Generator) -> None:
    zero = np.int64(0)  # numba would compile a callee again for a literal
    for player in range(len(players)):
        players[player, LEVEL] = 0
    for player, limits in enumerate(permutation(rng, len(players))):
        while True:
            row, column = integers(rng, zero, rules.rows), integers(rng, zero, rules.columns)
            if not _occupied(players, row, column):
                break
        least, most = rules.player_levels[limits, LEAST], rules.player_levels[limits, MOST]
        players[player, ROW], players[player, COLUMN] = row, column
        players[player, LEVEL] = integers(rng, least, most + 1)


@helper
def _three_weakest(players: Ints) -> int:
    total = 0
    for player in range(len(players)):
        level, weaker = players[player, LEVEL], 0
        for other in range(len(players)):
            weaker += (players[other, LEVEL], other) < (level, player)
        total += level if weaker < 3 else 0
    return total


@kernel
def _place_food(rules: Rules, players: Ints, foods: Ints, rng: Generator) -> int:
    """Returns the sum of its levels."""
    one, placed, total = np.int64(1), 0, 0
    for food in range(len(foods)):
        foods[food, LEVEL] = 0
    order = permutation(rng, len(foods))
    for _ in range(FOOD_ATTEMPTS):
        if placed == len(foods):
            break
        row, column = integers(rng, one, rules.rows - 1), integers(rng, one, rules.columns - 1)
        crowded = _occupied(players, row, column)
        for food in range(placed):  # so that no cell is beside two foods
            crowded |= abs(foods[food, ROW] - row) + abs(foods[food, COLUMN] - column) <= 2
        if crowded:
            continue
        least, most = (
            rules.food_levels[order[placed], LEAST],
            rules.food_levels[order[placed], MOST],
        )
        if most == 0:
            most = _three_weakest(players) - rules.food_discount
        level = most if rules.force_coop else integers(rng, least, max(least, most) + 1)
        at = placed
        while at and (foods[at - 1, ROW], foods[at - 1, COLUMN]) > (row, column):
            for part in range(3):
                foods[at, part] = foods[at - 1, part]
            at -= 1
        foods[at, ROW], foods[at, COLUMN], foods[at, LEVEL] = row, column, level
        placed, total = placed + 1, total + level
    return total


@helper
def _walk(rules: Rules, players: Ints, foods: Ints, action: Ints, targets: Ints) -> None:
    """Players that want one cell all stay. One may still walk onto a player that had to stay."""
    for player in range(len(players)):
        row = players[player, ROW] + (action[player] == SOUTH) - (action[player] == NORTH)
        column = players[player, COLUMN] + (action[player] == EAST) - (action[player] == WEST)
        inside = 0 <= row < rules.rows and 0 <= column < rules.columns
        if not inside or _occupied(foods, row, column):
            row, column = players[player, ROW], players[player, COLUMN]
        targets[player, ROW], targets[player, COLUMN] = row, column
    for player in range(len(players)):
        row, column, claims = targets[player, ROW], targets[player, COLUMN], 0
        for other in range(len(players)):
            claims += targets[other, ROW] == row and targets[other, COLUMN] == column
        if claims == 1:
            players[player, ROW], players[player, COLUMN] = row, column


@helper
def _beside(players: Ints, player: int, row: int, column: int) -> bool:
    return bool(abs(players[player, ROW] - row) + abs(players[player, COLUMN] - column) == 1)


@helper
def _load(
    rules: Rules, players: Ints, foods: Ints, action: Ints, total: int, reward: NDArray[np.float64]
) -> int:
    """Share out each food whose loaders are strong enough. Returns the number of foods left."""
    for player in range(len(players)):
        reward[player] = 0
    left = 0
    for food in range(len(foods)):
        row, column, level = foods[food, ROW], foods[food, COLUMN], foods[food, LEVEL]
        if level == 0:
            continue
        strength = 0
        for player in range(len(players)):
            if action[player] == LOAD and _beside(players, player, row, column):
                strength += players[player, LEVEL]
        for player in range(len(players)):
            if action[player] == LOAD and _beside(players, player, row, column):
                share = players[player, LEVEL] * level
                share /= strength * total if rules.normalize_reward else 1
                reward[player] = share if strength >= level else 0 - rules.penalty
        if strength >= level:
            foods[food, LEVEL] = 0
        else:
            left += 1
    return left


@helper
def _look(rules: Rules, players: Ints, foods: Ints, obs: NDArray[np.float32]) -> None:
    """Each player sees the food, itself and the others, from the corner of its field of view."""
    sight, width = rules.sight, 3 if rules.shows_levels else 2
    at = 0
    for player in range(len(players)):
        row, column = players[player, ROW], players[player, COLUMN]
        top, left = max(row - sight, 0), max(column - sight, 0)
        stop = at + 3 * len(foods)
        for food in range(len(foods)):
            down, across = foods[food, ROW], foods[food, COLUMN]
            if foods[food, LEVEL] and max(abs(down - row), abs(across - column)) <= sight:
                obs[at], obs[at + 1], obs[at + 2] = down - top, across - left, foods[food, LEVEL]
                at += 3
        while at < stop:
            obs[at], obs[at + 1], obs[at + 2] = -1, -1, 0
            at += 3
        stop = at + width * len(players)
        for place in range(len(players)):
            other = player if place == 0 else place - (place <= player)
            down, across = players[other, ROW] - top, players[other, COLUMN] - left
            # Near the top or the left edge, players are seen further off than food is.
            if 0 <= down <= 2 * sight and 0 <= across <= 2 * sight:
                obs[at], obs[at + 1] = down, across
                if rules.shows_levels:
                    obs[at + 2] = players[other, LEVEL]
                at += width
        while at < stop:
            obs[at], obs[at + 1] = -1, -1
            if rules.shows_levels:
                obs[at + 2] = 0
            at += width

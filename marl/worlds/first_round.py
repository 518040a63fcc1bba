"""Finding the agents that an episode starts with, before a run begins."""

import numpy as np

from marl.worlds.base import NO_WORLDS, Worlds
from marl.worlds.groups import select
from marl_envs.native import Indices
from marl_envs.ticks import ACTS, BORN, Group, Orders, Tick

_LONGEST_ROUND = 32
"""Ticks. It ends the search in an env where nobody ever waits."""


def starting_groups(worlds: Worlds, seeds: Indices) -> list[Group]:
    """Reset every world, and return its starting agents. Reset the worlds again before use.

    An RLlib-style env shows an agent only when its turn comes, so the first round is played with
    random legal moves. An agent that appears while all earlier ones wait was there from the start.
    """
    stepping = np.arange(len(seeds))
    tick = worlds.advance(NO_WORLDS, [], stepping, seeds)
    starters = list(tick.groups)
    if not worlds.hides_waiting_agents():
        return starters
    rng = np.random.default_rng(0)
    for _ in range(_LONGEST_ROUND):
        if not len(stepping := np.setdiff1d(stepping, tick.done)):
            break
        orders = random_orders(worlds, tick, rng, stepping)
        waited = _seats(tick, ACTS, 0)
        tick = worlds.advance(stepping, orders, NO_WORLDS, NO_WORLDS)
        moving_again = _seats(tick, ACTS | BORN, ACTS)
        busy = [world for world, _ in moving_again]
        for group in tick.groups:
            if (new := (group.flags & BORN > 0) & ~np.isin(group.world, busy)).any():
                starters.append(select(group, np.flatnonzero(new)))
        # One agent may move twice in a row, so only one that has waited ends the round.
        stepping = np.setdiff1d(stepping, [world for world, _ in moving_again & waited])
    return starters


def _seats(tick: Tick, flags: int, value: int) -> set[tuple[int, int]]:
    """(world, slot) of each entry in which these flags have this value."""
    return {
        (int(group.world[entry]), int(group.slot[entry]))
        for group in tick.groups
        for entry in np.flatnonzero(group.flags & flags == value)
    }


def random_orders(
    worlds: Worlds, tick: Tick, rng: np.random.Generator, among: Indices | None = None
) -> list[Orders]:
    """A random legal action for each agent that must act, in all worlds or `among` some."""
    orders = []
    for group in tick.groups:
        acts = np.flatnonzero(group.flags & ACTS)
        if among is not None:
            acts = acts[np.isin(group.world[acts], among)]
        if len(acts):
            mask = None if group.mask is None else group.mask[acts]
            action = worlds.kinds[group.kind].action.random(len(acts), mask, rng)
            world, slot = group.world[acts], group.slot[acts]
            orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
    return orders

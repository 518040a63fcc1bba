"""Drives worlds the way a sampler does, and shows ticks as plain values."""

import copy
from contextlib import closing
from dataclasses import fields, is_dataclass

import numpy as np

from marl.worlds import EnvSource, open_worlds
from marl_envs.ticks import ACTS, Orders


def indices(values=()):
    return np.array(list(values), np.int64)


class Play:
    """Resets each world when it is done. Actions are random and legal, from one seed."""

    def __init__(self, worlds, count, seed=0):
        self.worlds, self.count = worlds, count
        self.rng = np.random.default_rng(seed)
        self.tick = None

    def action(self, group, acts):
        codec = self.worlds.kinds[group.kind].action
        noise = self.rng.random((int(acts.sum()), codec.mask_width))
        if group.mask is not None:
            noise += group.mask[acts]
        spans = zip(codec.starts, codec.sizes, strict=True)
        columns = [noise[:, start : start + size].argmax(1) for start, size in spans]
        columns += list(self.rng.normal(size=(codec.reals, len(noise))))
        return columns[0] if codec.discrete else np.stack(columns, 1).astype(codec.dtype.base)

    def orders(self, stepping):
        orders = []
        for group in self.tick.groups if self.tick else []:
            if (acts := (group.flags & ACTS > 0) & np.isin(group.world, stepping)).any():
                world, slot, action = group.world[acts], group.slot[acts], self.action(group, acts)
                orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
        return orders

    def next(self):
        """The next tick, copied so that it stays valid."""
        resetting = indices(range(self.count)) if self.tick is None else self.tick.done
        stepping = np.setdiff1d(np.arange(self.count), resetting)
        orders = self.orders(stepping)
        seeds = self.rng.integers(2**31, size=len(resetting))
        self.tick = copy.deepcopy(self.worlds.advance(stepping, orders, resetting, seeds))
        return self.tick

    def run(self, ticks):
        return [self.next() for _ in range(ticks)]


def letters(flags):
    """Born, Acts, Observed, then X for terminated or C for cut short."""
    return "".join(letter for bit, letter in enumerate("BAOXC") if flags >> bit & 1)


def show(tick, world=0):
    """Agent -> (flags as letters, reward), for a dict env."""
    return {
        agent: (letters(group.flags[entry]), group.reward[entry])
        for group in tick.groups
        for entry, agent in enumerate(group.ids)
        if group.world[entry] == world
    }


def column(tick, name):
    return {
        agent: plain(getattr(group, name)[entry])
        for group in tick.groups
        for entry, agent in enumerate(group.ids)
    }


def plain(value):
    """Nested lists that compare with ==."""
    if is_dataclass(value):
        return {part.name: plain(getattr(value, part.name)) for part in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def play(env, ticks, count=1, args=None, **options):
    with closing(open_worlds(EnvSource(env, args), count, **options)) as worlds:
        return Play(worlds, count).run(ticks)

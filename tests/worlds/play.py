"""Drives worlds the way a sampler does, and shows ticks as plain values."""

import copy

import numpy as np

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

    def next(self):
        """The next tick, copied so that it stays valid."""
        resetting = indices(range(self.count)) if self.tick is None else self.tick.done
        orders = []
        for group in self.tick.groups if self.tick else []:
            if (acts := group.flags & ACTS > 0).any():
                world, slot, action = group.world[acts], group.slot[acts], self.action(group, acts)
                orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
        stepping = np.setdiff1d(np.arange(self.count), resetting)
        seeds = self.rng.integers(2**31, size=len(resetting))
        self.tick = copy.deepcopy(self.worlds.advance(stepping, orders, resetting, seeds))
        return self.tick

    def run(self, ticks):
        return [self.next() for _ in range(ticks)]

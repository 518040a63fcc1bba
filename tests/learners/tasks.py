"""Tiny tasks with a known best policy, as native envs."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from marl_envs.native import Kind, NativeEnv
from marl_envs.ticks import ACTS, BORN, OBSERVED, TERMINATED, TRUNCATED, Group, Tick

LIVING = ACTS | OBSERVED


class Task(NativeEnv):
    """Subclasses map arrays [worlds, slots] to the next ones. A slot's flags are 0 when empty."""

    slots, ticks, features, actions = 1, 1, 1, 2
    bounds = (0, 1)

    def __init__(self):
        space = Box(*self.bounds, (self.features,), np.float32)
        self.kinds = [Kind("agent", space, Discrete(self.actions))]

    def allocate(self, num_worlds):
        shape = (num_worlds, self.slots)
        self.flags, self.reward = np.zeros(shape, np.uint8), np.zeros(shape)
        self.obs = np.zeros((*shape, self.features), np.float32)
        self.secret, self.age = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        self.tick = np.zeros(num_worlds, np.int64)
        self.dice = np.zeros((num_worlds, self.ticks + 1, 2, self.slots))

    def reset(self, worlds, seeds):
        for world, seed in zip(worlds, seeds, strict=True):
            self.dice[world] = np.random.default_rng(seed).random(self.dice.shape[1:])
        self.tick[worlds] = self.flags[worlds] = self.secret[worlds] = 0
        self._advance(worlds, np.zeros(self.flags.shape, np.int64))

    def step(self, worlds, orders):
        actions = np.zeros(self.flags.shape, np.int64)
        for part in orders:
            actions[part.world, part.slot] = part.action
        self.tick[worlds] += 1
        self._advance(worlds, actions)

    def _advance(self, worlds, actions):
        acted = self.flags[worlds] & ACTS > 0
        self.age[worlds] = np.where(acted, self.age[worlds] + 1, 0)
        dice = self.dice[worlds, self.tick[worlds]].swapaxes(0, 1)
        born, died, reward, self.obs[worlds] = self.play(worlds, acted, actions[worlds], *dice)
        over = (self.tick[worlds] == self.ticks)[:, None]
        ending = np.where(died, TERMINATED, np.where(over, TRUNCATED, ACTS))
        newborn = (born & ~acted & ~over) * (BORN | LIVING)
        self.flags[worlds] = np.where(acted, ending | OBSERVED, newborn)
        self.reward[worlds] = reward * acted

    def observe(self, worlds):
        row, slot = np.nonzero(self.flags[worlds])
        at = worlds[row], slot
        columns = {name: getattr(self, name)[at] for name in ("flags", "reward", "obs")}
        group = Group(kind=0, world=at[0], slot=slot, **columns)
        return Tick(groups=[group], done=worlds[self.tick[worlds] == self.ticks])


class Matching(Task):
    """Name the colour on show, for a reward of 1. Agents die at random, and others are born."""

    slots, ticks, features, actions = 8, 50, 4, 4

    def __init__(self, blind=False, pay=1.0, wage=0.0, brightness=1.0, mortality=0.05):
        self.bounds = (0, 1) if brightness == 1 else (-np.inf, np.inf)
        super().__init__()
        self.brightness, self.mortality = 0.0 if blind else brightness, mortality
        self.pay, self.wage = pay, wage

    def play(self, worlds, acted, actions, colour, fate):
        reward = self.wage + self.pay * (actions == self.secret[worlds])
        self.secret[worlds] = colour * 4
        obs = np.eye(4)[self.secret[worlds]] * self.brightness
        return (fate < 0.5) | (self.tick[worlds] == 0)[:, None], fate < self.mortality, reward, obs


class Cue(Task):
    """One of two cues is shown at birth only. Three to five decisions later, the agent names it.

    Its id returns on the next tick, with a new cue.
    """

    slots, ticks, features, actions = 4, 60, 3, 2

    def play(self, worlds, acted, actions, cue, wait):
        asked, age = self.obs[worlds, :, 2] > 0, self.age[worlds]
        reward = asked & (actions == self.secret[worlds])
        self.secret[worlds] = np.where(acted, self.secret[worlds], cue < 0.5)
        obs = np.eye(3)[self.secret[worlds]] * ~acted[..., None]
        obs[..., 2] = age >= 2 + (wait * 3).astype(int)
        return ~acted, asked, reward, obs


class Scout(Task):
    """Slot 0 may die at once, for -0.5; then slot 1 gets 2, two ticks later. Staying pays 0.1."""

    slots, ticks, features, actions = 2, 3, 3, 2

    def play(self, worlds, acted, actions, *dice):
        tick, is_scout = self.tick[worlds, None], np.array([True, False])
        leaves = (tick == 1) & is_scout & (actions == 1)
        self.secret[worlds] |= leaves.any(axis=1, keepdims=True)
        reward = np.where(leaves, -0.5, (tick == 1) * is_scout * 0.1)
        reward = reward + 2 * ((tick == 3) & ~is_scout) * self.secret[worlds]
        obs = np.stack(np.broadcast_arrays(is_scout, tick == 0, tick / 3), axis=-1)
        return tick == 0, leaves | (tick == 3), reward, obs


class Door(Task):
    """One decision in one of three rooms: room 1 pays 1 and room 2 pays -1.

    In room 0, action 0 pays 0.5. Action 1 pays nothing, and is truncated on entering room 1. So it
    is better only by the value of its final observation; that of a fresh episode is too low.
    """

    slots, ticks, features, actions = 4, 1, 3, 2

    def __init__(self, truncates=True):
        super().__init__()
        self.truncates = truncates

    def play(self, worlds, acted, actions, start, _):
        room = self.secret[worlds]
        through = (room == 0) & (actions == 1)
        reward = np.array([0.5, 1, -1])[room] * ~through
        self.secret[worlds] = np.where(acted, 1, start * 3)
        return ~acted, ~(through & self.truncates), reward, np.eye(3)[self.secret[worlds]]


class TwoStep(Task):
    """The game of Rashid et al. 2018, section 5. Slot 0's first action picks the second step.

    After action 0 the team gets 7 whatever it does, and after action 1 the payoff below.
    """

    slots, ticks, features, actions = 2, 2, 4, 2
    PAYOFF = np.array([[0, 1], [1, 8]])

    def play(self, worlds, acted, actions, *dice):
        tick, step = self.tick[worlds, None], self.secret[worlds]
        paid = np.where(step[:, 0] == 1, 7, self.PAYOFF[actions[:, 0], actions[:, 1]])
        self.secret[worlds] = (tick == 1) * (1 + actions[:, :1])
        obs = np.eye(4)[self.secret[worlds]] + [[0, 0, 0, 0], [0, 0, 0, 1]]
        return tick == 0, tick == 2, (tick == 2) * paid[:, None] / 2, obs

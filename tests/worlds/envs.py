"""Small envs for the tests of worlds."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_envs import ACTS, BORN, OBSERVED, TERMINATED, Group, Kind, NativeEnv, Tick

BOX = spaces.Box(-1e6, 1e6, (2,))
THREE = spaces.Discrete(3)


def vec(value):
    return np.full(2, value, np.float32)


def frame(agents, seen=None, paid=(), dead=(), cut=(), infos=()):
    """One tick of a Script. `seen` holds ids, or observations by id; it defaults to `agents`."""
    seen = agents if seen is None else seen
    if not isinstance(seen, dict):
        seen = {agent: vec(0) for agent in seen}
    flags = [f if isinstance(f, dict) else dict.fromkeys(f, True) for f in (dead, cut)]
    return list(agents), (seen, dict(paid), *flags, dict(infos))


class Script(ParallelEnv):
    """Returns the frames that it is given, and logs what it receives."""

    def __init__(self, *frames, log=None, pairs=None):
        self.frames, self.pairs = frames, pairs or {}
        self.log = [] if log is None else log

    def observation_space(self, agent):
        return self.pairs.get(agent, (BOX, THREE))[0]

    def action_space(self, agent):
        return self.pairs.get(agent, (BOX, THREE))[1]

    def reset(self, *, seed):
        self.log.append(seed)
        self.now = 0
        self.agents, result = self.frames[0]
        return result[0], result[4]

    def step(self, actions):
        self.log.append(actions)
        self.now += 1
        if isinstance(self.frames[self.now], Exception):
            raise self.frames[self.now]
        self.agents, result = self.frames[self.now]
        return result


class Colony(ParallelEnv):
    """Random births and deaths, new spaces, pauses, masks, stray rewards and an outcome."""

    def __init__(self, births=2, length=12):
        self.births, self.length = births, length

    def observation_space(self, agent):
        items = spaces.Sequence(spaces.Discrete(9))
        size = int(agent.split("_")[0])
        return spaces.Dict(here=spaces.Box(0, 99, (size,)), near=items) if size > 1 else BOX

    def action_space(self, agent):
        return THREE if agent < "3" else spaces.Tuple([BOX, spaces.MultiDiscrete([2, 3])])

    def reset(self, seed=None, options=None):
        self.rng, self.now, self.count = np.random.default_rng(seed), 0, 0
        self.agents = self.spawn(3)
        return self.look(self.agents)

    def spawn(self, count):
        self.count += count
        sizes = self.rng.integers(1, 3 + self.now // 3, count)
        return [f"{size}_{self.count - n}" for n, size in enumerate(sizes)]

    def look(self, agents):
        observations, infos = {}, {}
        for agent in agents:
            size, draw = int(agent.split("_")[0]), self.rng.random()
            near = tuple(self.rng.integers(9, size=int(draw * 4)))
            if draw < 0.9:
                observations[agent] = (
                    {"here": [draw] * size, "near": near} if size > 1 else vec(draw)
                )
            infos[agent] = {"draw": np.array([draw])}
            if draw < 0.1 and agent < "3":
                infos[agent]["action_mask"] = [0, 1, 1]
        return observations, infos

    def step(self, actions):
        self.now += 1
        agents = self.agents + self.spawn(self.rng.integers(self.births + 1))
        dead = {agent: self.rng.random() < 0.15 for agent in agents}
        cut = dict.fromkeys(agents, self.now == self.length)
        paid = {agent: float(np.sum(a if agent < "3" else a[0])) for agent, a in actions.items()}
        self.agents = [agent for agent in agents if not dead[agent] and not cut[agent]]
        observations, infos = self.look(agents)
        return observations, paid | {"ghost": 1.0}, dead, cut, infos

    def state(self):
        return [[self.now], [self.count]]

    def outcome(self):
        return {"all": self.count}


class Counter(NativeEnv):
    """Two agents a world, who see their running totals. An episode lasts 3 or 4 ticks."""

    kinds: ClassVar = [Kind("adder", BOX, spaces.Discrete(3, start=10))]

    def __init__(self, tamper=None, on_step=None):
        self.tamper, self.on_step = tamper, on_step

    def allocate(self, num_worlds):
        self.data = {
            "total": np.zeros((num_worlds, 2)),
            "now": np.zeros(num_worlds, int),
            "end": np.zeros(num_worlds, int),
        }

    def reset(self, worlds, seeds):
        self.data["total"][worlds] = self.data["now"][worlds] = 0
        self.data["end"][worlds] = 3 + seeds % 2

    def step(self, worlds, orders):
        if self.on_step:
            self.on_step()
        self.data["now"][worlds] += 1
        for order in orders:
            self.data["total"][order.world, order.slot] += order.action

    def observe(self, worlds):
        now, total = self.data["now"][worlds], self.data["total"][worlds].ravel()
        over = now == self.data["end"][worlds]
        flags = OBSERVED | np.where(over, TERMINATED, ACTS) | np.where(now, 0, BORN)
        group = Group(
            kind=0,
            world=worlds.repeat(2),
            slot=np.tile([0, 1], len(worlds)),
            flags=flags.repeat(2).astype(np.uint8),
            reward=total.copy(),
            obs=np.stack([total, now.repeat(2)], 1).astype(np.float32),
            mask=np.tile([[True, False, True], [False, False, False]], (len(worlds), 1)),
        )
        if self.tamper:
            self.tamper(group)
        return Tick(groups=[group], done=worlds[over])

    def outcome(self, worlds):
        return self.data["total"][worlds].sum(1, keepdims=True)

    def info(self, world, slot):
        return {"slot": slot}

    def state(self, world):
        return self.data["total"][world]

    def save(self):
        return {key: value.copy() for key, value in self.data.items()}

    def restore(self, saved):
        self.data = {key: value.copy() for key, value in saved.items()}


class Litters(Counter):
    """In each tick a cub is born, paid 7 and ended. Its team is not the prefix of its id."""

    teams = ("wolves", "bears")

    def prefix(self, kind, team):
        return "cub"

    def observe(self, worlds):
        tick = super().observe(worlds)
        (group,) = tick.groups
        group.reward[:], group.team = 0, np.ones(len(group.world), np.int64)
        group.flags[1::2], group.reward[1::2] = BORN | TERMINATED, 7
        return tick

    def outcome(self, worlds):
        return np.zeros((len(worlds), 2))

"""A tiny game whose players can be told apart by their moves, and a log of who played."""

from collections import Counter
from typing import ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl
from marl.league import Matchmaker

SIGHT = Box(0, 1, (2,), np.float32)
WIDE_SIGHT = Box(0, 1, (3,), np.float32)
BIDS = Discrete(8)
NET = marl.Net(hidden=(4,))


class Bids(ParallelEnv):
    """Everyone bids each tick, and is paid its bid. Higher bids win, by the default outcome."""

    metadata: ClassVar = {"name": "bids"}

    def __init__(self, agents=("red_0", "blue_0"), lengths=(1,), wide=(), late=(), log=None):
        """`wide` agents have other spaces, and `late` ones are born on the second tick."""
        self.first, self.lengths, self.wide, self.late, self.log = agents, lengths, wide, late, log

    def observation_space(self, agent):
        return WIDE_SIGHT if agent in self.wide else SIGHT

    def action_space(self, agent):
        return BIDS

    def reset(self, seed=None, options=None):
        self.agents, self.bids = list(self.first), {}
        self.left = self.lengths[seed % len(self.lengths)]
        return self.look(), {agent: {"hint": 1.0} for agent in self.agents}

    def look(self):
        return {a: np.ones(self.observation_space(a).shape, np.float32) for a in self.agents}

    def step(self, actions):
        if not self.bids:
            self.agents += self.late
        for agent, bid in actions.items():
            self.bids.setdefault(agent, []).append(bid)
        self.left -= 1
        agents, obs, over = self.agents, self.look(), self.left == 0
        if over:
            self.agents = []
            if self.log is not None:
                self.log(self.bids)
        rewards = {agent: float(actions.get(agent, 0)) for agent in agents}
        infos = {agent: {"hint": 1.0} for agent in agents}
        return obs, rewards, dict.fromkeys(agents, over), dict.fromkeys(agents, False), infos


class LowestWins(Bids):
    def outcome(self):
        return {agent.split("_")[0]: -float(sum(bids)) for agent, bids in self.bids.items()}


def bidder(bid, sight=SIGHT, net=NET):
    """A network that always makes this bid."""
    policy = marl.Policy(sight, BIDS, net)
    set_bid(policy, bid)
    return policy


def set_bid(policy, bid):
    with torch.no_grad():
        policy.actor.linears[-1].bias[:] = 60.0 * (torch.arange(BIDS.n) == bid)


def bot(bid):
    return marl.Scripted(lambda obs, info: bid)


def still(batch_size=64):
    """An algorithm that learns nothing, so that a learner keeps its bid."""
    return marl.A2C(batch_size=batch_size, lr=0.0)


def league(env=Bids, bid=0, **options):
    """A league whose main player bids `bid`, and which takes no snapshots unless asked to."""
    defaults = {"algo": still(), "net": NET, "policies": {"main": bidder(bid)}}
    return marl.League(env, **defaults | {"num_envs": 4, "snapshot_every": 10**9} | options)


def stocked(run, bids):
    """The pool of a run that is about to start, with a snapshot for each name."""
    store = marl.PolicyStore(run / "pool")
    for name, bid in bids.items():
        store.add(name, bidder(bid))
    return store


class Named(Matchmaker):
    def __init__(self, **shares):
        self.shares = shares

    def weights(self, field):
        return [self.shares.get(name, 0) for name in field.names]


def games_of(table, player):
    return Counter({name: table.result(player, name).games for name in table.opponents(player)})

"""Decisions per second of the grid envs on one core, observations included.

Times are CPU time inside the env's own calls. Choosing the (random, legal) actions is left out.

Run: python benchmarks/env_speed.py [--seconds 0.5]
"""

import time

import numpy as np
import tyro
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_envs import ACTS, Orders, make_native

WORLDS = 64
CROWD = 100_000
"""Agents over all worlds, in the column that leaves out the fixed cost of a call."""
ECOSYSTEM_SIZES = (20, 64, 200, 670)
"""Map sizes that carry about 100, 1,000, 10,000 and 100,000 animals."""


class Idle(ParallelEnv):
    """A pure-Python env that does almost nothing: each agent gets a random observation."""

    def __init__(self, agents=16, size=16):
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self._observations = spaces.Box(0, 1, (size,), np.float32)
        self._actions = spaces.Discrete(2)

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self._rng = np.random.default_rng(seed)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: float(actions[agent]) for agent in self.agents}
        terminations, truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        infos = {agent: {} for agent in self.agents}
        return self._observe(), rewards, terminations, truncations, infos

    def _observe(self):
        shape = self._observations.shape
        return {agent: self._rng.random(shape, np.float32) for agent in self.agents}


def idle_rate(seconds):
    env = Idle()
    env.reset(seed=0)
    actions = dict.fromkeys(env.agents, 1)
    decisions, start = 0, time.process_time()
    while time.process_time() - start < seconds:
        for _ in range(100):
            env.step(actions)
        decisions += 100 * len(actions)
    return decisions / (time.process_time() - start)


def random_orders(group, rng):
    acts = group.flags & ACTS != 0
    mask = group.mask[acts]
    action = (rng.random(mask.shape, np.float32) * mask).argmax(axis=1)
    return Orders(kind=group.kind, world=group.world[acts], slot=group.slot[acts], action=action)


def native_rate(env_id, num_worlds, seconds, **settings):
    """Decisions per second, and decisions per world and tick."""
    env, rng = make_native(env_id, **settings), np.random.default_rng(0)
    env.allocate(num_worlds)
    worlds = np.arange(num_worlds)
    env.reset(worlds, worlds)
    tick = env.observe(worlds)
    spent = decisions = ticks = 0
    while spent < seconds:
        orders = [random_orders(group, rng) for group in tick.groups]
        running, seeds = np.delete(worlds, tick.done), rng.integers(2**31, size=len(tick.done))
        start = time.process_time()
        env.step(running, orders)
        if len(tick.done):
            env.reset(tick.done, seeds)
        tick = env.observe(worlds)
        spent += time.process_time() - start
        decisions += sum(len(order.action) for order in orders)
        ticks += 1
    return decisions / spent, decisions / ticks / num_worlds


def scaling(env_id, setting, values, seconds):
    print(f"\n{env_id}: ns per decision")
    print(f"{setting:>8} {'agents':>9} {'1 world':>9} {'crowd':>10}")
    costs = []
    for value in values:
        alone, agents = native_rate(env_id, 1, seconds, **{setting: value})
        together, _ = native_rate(env_id, round(CROWD / agents) or 1, seconds, **{setting: value})
        costs.append((1e9 / alone, 1e9 / together))
        print(f"{value:>8} {agents:>9,.0f} {costs[-1][0]:>9.0f} {costs[-1][1]:>10.0f}")
    spread = np.max(costs, axis=0) / np.min(costs, axis=0)
    print(f"{'dearest / cheapest':>18} {spread[0]:>8.1f}x {spread[1]:>9.1f}x")


def main(seconds: float = 0.5) -> None:
    """Measure each case for this many seconds."""
    idle = idle_rate(seconds)
    print(f"{'idle Python env':<20} {idle:>12,.0f} decisions/s")
    for env_id in ("churn/skirmish-v0", "churn/ecosystem-v0"):
        rate, _ = native_rate(env_id, WORLDS, seconds)
        print(f"{env_id:<20} {rate:>12,.0f} decisions/s, {rate / idle:.1f}x ({WORLDS} worlds)")
    scaling("churn/ecosystem-v0", "size", ECOSYSTEM_SIZES, seconds)
    scaling("churn/skirmish-v0", "units", (4, 50, 1000), seconds)


if __name__ == "__main__":
    tyro.cli(main)

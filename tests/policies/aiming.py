"""Tasks in which an action names an item of a list."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from pettingzoo import ParallelEnv

PLACES, VERBS, FEATURES = 24, 3, 6


class Aiming(ParallelEnv):
    """Each agent is told a colour, and earns 1 for naming the one item that has it.

    With `verbs`, it must also give the verb of that number, and the mask holds random legal pairs
    among which the right one is. An illegal order raises.
    """

    metadata = {"name": "aiming"}  # noqa: RUF012
    render_mode = None

    def __init__(self, shortest=2, longest=6, padded=False, verbs=False, agents=8):
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self.lengths, self.padded, self.verbs = (shortest, longest + 1), padded, verbs
        items = Sequence(Box(-1, 1, (FEATURES,)), stack=True)
        items = Box(-1, 1, (PLACES, FEATURES)) if padded else items
        self.seen = Dict({"colour": Discrete(VERBS), "items": items})
        self.orders = MultiDiscrete([VERBS, PLACES]) if verbs else Discrete(PLACES)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.orders

    def reset(self, seed=None, options=None):
        self.agents, rng = list(self.possible_agents), np.random.default_rng(seed)
        count = len(self.agents)
        self.counts, self.colours = rng.integers(*self.lengths, count), rng.integers(3, size=count)
        self.right = rng.integers(self.counts)
        colours = (self.colours[:, None] + rng.integers(1, 3, (count, PLACES))) % 3
        colours[np.arange(count), self.right] = self.colours
        noise = rng.uniform(-1, 1, (count, PLACES, FEATURES - 3))
        items = np.concatenate([np.eye(3)[colours], noise], axis=2, dtype=np.float32)
        items[np.arange(PLACES) >= self.counts[:, None]] = 0
        self.legal = (rng.random((count, VERBS, PLACES)) < 0.7) & items.any(axis=2)[:, None]
        self.legal[np.arange(count), self.colours, self.right] = True
        self.obs = {
            agent: {"colour": self.colours[n], "items": items[n, : None if self.padded else length]}
            for n, (agent, length) in enumerate(zip(self.agents, self.counts, strict=True))
        }
        infos = [{"action_mask": legal} if self.verbs else {} for legal in self.legal]
        return self.obs, dict(zip(self.agents, infos, strict=True))

    def step(self, actions):
        rewards = {}
        for n, agent in enumerate(self.agents):
            verb, place = actions[agent] if self.verbs else (self.colours[n], actions[agent])
            assert self.legal[n, verb, place] if self.verbs else place < self.counts[n]
            rewards[agent] = float(verb == self.colours[n] and place == self.right[n])
        self.agents = []
        over, cut = dict.fromkeys(rewards, True), dict.fromkeys(rewards, False)
        return self.obs, rewards, over, cut, {agent: {} for agent in rewards}

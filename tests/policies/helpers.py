"""An env for any spaces, and plain-torch stand-ins for the library's networks."""

import copy

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl

UNIT_BOX = Box(-1, 1, (5,), np.float32)
FOUR = Discrete(4)


class Noise(ParallelEnv):
    """Random observations and rewards, for three ids that die and return.

    `masks(rng)` makes a mask, and `legal(action, mask)` is asserted of the action that follows.
    """

    metadata = {"name": "noise"}  # noqa: RUF012
    render_mode = None

    def __init__(self, obs=UNIT_BOX, action=FOUR, masks=None, legal=None, ticks=12):
        self.possible_agents = ["agent_0", "agent_1", "agent_2"]
        self.obs, self.action, self.ticks = copy.deepcopy(obs), action, ticks
        self.masks, self.legal = masks, legal or (lambda action, mask: mask[action])

    def observation_space(self, agent):
        return self.obs

    def action_space(self, agent):
        return self.action

    def reset(self, seed=None, options=None):
        self.rng, self.tick = np.random.default_rng(seed), 0
        self.obs.seed(seed)
        self.agents = list(self.possible_agents)
        return self._show(self.agents)

    def _show(self, agents):
        self.infos = {agent: {"hint": self.rng.normal(size=2)} for agent in agents}
        for info in self.infos.values() if self.masks else ():
            info["action_mask"] = self.masks(self.rng)
        return {agent: self.obs.sample() for agent in agents}, self.infos

    def step(self, actions):
        for agent, action in actions.items():
            assert self.action.contains(action), action
            assert not self.masks or self.legal(action, self.infos[agent]["action_mask"])
        self.tick += 1
        over, acted = self.tick == self.ticks, self.agents
        shown = [a for a in self.possible_agents if a in acted or not over]
        died = {a: a in acted and a != "agent_0" and self.rng.random() < 0.2 for a in shown}
        rewards = {agent: self.rng.normal() for agent in acted}
        self.agents = [agent for agent in shown if not (died[agent] or over)]
        obs, infos = self._show(shown)
        return obs, rewards, died, dict.fromkeys(shown, over), infos


def some_of_four(rng):
    return rng.permutation([1, 0, *rng.integers(2, size=2)]).astype(np.int8)


def masked_noise():
    return Noise(masks=some_of_four)


def shaken(module, seed=0, size=0.2):
    """Fresh networks give nearly constant outputs, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += size * torch.randn(parameter.shape, generator=generator)
    return module


def policy_for(env, head="actor_critic", seed=0, **net):
    """A small shaken policy for the first agent of the env that `env()` makes."""
    made = env()
    made.reset(seed=0)
    spaces = made.observation_space(made.agents[0]), made.action_space(made.agents[0])
    net = marl.Net(**{"hidden": (16, 8), "memory_size": 8} | net)
    return shaken(marl.Policy(*spaces, net, head=head, seed=seed), seed)


def collect(env, policy, *cuts, **options):
    """One batch per cut."""
    with marl.Sampler(env, {"main": policy}, **{"num_envs": 2} | options) as sampler:
        return [sampler.collect(cut)["main"] for cut in cuts]


def plain_mlp(mlp, inputs):
    for layer in mlp.linears[:-1]:
        inputs = (torch.relu if mlp.relu else torch.tanh)(layer(inputs))
    return mlp.linears[-1](inputs)


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def assert_close(found, expected, tolerance=1e-5):
    found, expected = (x.detach().numpy() if torch.is_tensor(x) else x for x in (found, expected))
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def lives_of(batches):
    """Each life's transitions, in order."""
    lives = {}
    for batch in batches:
        for row in batch.transitions():
            lives.setdefault(row.life, []).append(row)
    return lives

"""Only a speaker is paid for signalling, and that gets a convention started."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl
from marl.algorithms.actor_critic import signalling
from tests.named import PLAIN, ppo
from tests.training.runs import weights


class Pair(ParallelEnv):
    """Two agents see a colour, and are paid at random: alike, or with opposite signs."""

    metadata = {"name": "pair"}  # noqa: RUF012
    render_mode = None

    def __init__(self, sign=1, moves=False):
        self.possible_agents, self.sign, self.moves = ["a", "b"], sign, moves

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.tick, self.agents = np.random.default_rng(seed), 0, ["a", "b"]
        self.colour = self.rng.integers(3)
        return {agent: np.float32([self.colour, 0]) for agent in "ab"}, {"a": {}, "b": {}}

    def step(self, actions):
        self.tick += 1
        over, paid = self.tick == 8, self.rng.normal()
        self.agents = [] if over else self.agents
        obs = {agent: np.float32([self.colour, self.moves * actions[agent]]) for agent in "ab"}
        ends, rewards = dict.fromkeys("ab", over), {"a": paid, "b": self.sign * paid}
        return obs, rewards, dict.fromkeys("ab", False), ends, {"a": {}, "b": {}}


def trained(monkeypatch, env_args, **settings):
    monkeypatch.setattr(signalling, "_PATIENCE", 256)
    algo, net = ppo(batch_size=512, **settings), marl.Net(hidden=(16,))
    with marl.Trainer(Pair, algo, net=net, env_args=env_args, assign=str, num_envs=8) as trainer:
        return trainer.train(1536), trainer.policies


@pytest.mark.parametrize("env_args", [{"sign": -1}, {"moves": True}])
def test_rivals_and_agents_that_move_learn_as_without_the_bonus(monkeypatch, env_args):
    metrics, policies = trained(monkeypatch, env_args)
    assert "policy/a/is_speaker" not in metrics
    assert weights(policies) == weights(trained(monkeypatch, env_args, signal_bonus=0)[1])


def test_a_speaker_is_found_and_paid(monkeypatch):
    metrics, policies = trained(monkeypatch, {})
    assert metrics["policy/a/is_speaker"] == 1
    assert weights(policies) != weights(trained(monkeypatch, {}, signal_bonus=0)[1])


def test_the_speaker_gives_each_landmark_a_word_of_its_own():
    with marl.Trainer("fast/simple_speaker_listener-v4", ppo(), net=PLAIN, num_envs=64) as trainer:
        trainer.train(120_000)
    goals = 0.15 + 0.5 * np.eye(3, dtype=np.float32)
    words = np.array([trainer.policies["speaker"].probabilities(goal) for goal in goals])
    assert sorted(words.argmax(axis=1)) == [0, 1, 2] and words.max(axis=1).min() > 0.8

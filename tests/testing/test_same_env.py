"""assert_same_env finds each kind of planted difference, and no other."""

import re
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

from marl.errors import SettingsError
from marl.testing import assert_same_env
from marl.worlds import EnvSource


class Count(ParallelEnv):
    """Two agents add to a total for four ticks. `slip` names what goes wrong in the third."""

    metadata = {"name": "count", "is_parallelizable": True}  # noqa: RUF012
    possible_agents, render_mode = ("ann", "bob"), None

    def __init__(self, slip=None, scale=1.0):
        self.slip, self.scale, self.total = slip, scale, 0

    def observation_space(self, agent):
        high = 999 if self.slip == "space" else 99
        return spaces.Dict(total=spaces.Box(0, high, (2,), np.float64))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.tick = ["ann", "bob"], 0
        self.total = seed % 5 + (self.total if self.slip == "leak" else 0)
        return self._seen()

    def slips(self, what):
        return self.slip == what and self.tick == 3

    def _seen(self):
        total = np.array([self.tick, self.total + 1e-3 * self.slips("observation")])
        mask = np.array([1, not self.slips("mask"), 0], np.int8)
        return {a: {"total": total} for a in self.agents}, {
            a: {"action_mask": mask} for a in self.agents
        }

    def step(self, actions):
        assert 2 not in actions.values()
        self.tick, self.total = self.tick + 1, self.total + sum(actions.values())
        if self.slips("error"):
            raise KeyError("oops")
        if self.slips("birth"):
            self.agents = [*self.agents, "cy"]
        observations, infos = self._seen()
        rewards = {a: self.scale * self.total + self.slips("reward") for a in self.agents}
        terminated = {a: a == "bob" and self.slips("death") for a in self.agents}
        truncated = dict.fromkeys(self.agents, self.tick == 4)
        if self.slip == "ending":
            terminated, truncated = truncated, terminated
        self.agents = [a for a in self.agents if not terminated[a] and not truncated[a]]
        return observations, rewards, terminated, truncated, infos

    def state(self):
        return np.array([self.total + self.slips("state")])

    def outcome(self):
        return {"agent": self.total + (self.slip == "outcome")}


@pytest.mark.parametrize(
    ("slip", "where", "what"),
    [
        ("observation", "tick 3", "the observation of 'ann'['total'] at [1] is"),
        ("reward", "tick 3", "the reward of 'ann' is"),
        ("mask", "tick 3", "the action mask of 'ann' at [1] is 1 in a, and 0 in b"),
        ("birth", "tick 3", "agent 'cy' is absent in a, and acts in b"),
        ("death", "tick 3", "agent 'bob' acts in a, and is terminated in b"),
        ("ending", "tick 4", "agent 'ann' is truncated in a, and is terminated in b"),
        ("state", "tick 3", "state() at [0] is"),
        ("outcome", "tick 4", "outcome()['agent'] is"),
        ("space", "tick 0", "the observation space of 'ann' is"),
        ("leak", "tick 0", "keeps something from an earlier one"),
    ],
)
def test_the_first_difference_is_named(slip, where, what):
    with pytest.raises(AssertionError, match=f"(?s){where} .*{re.escape(what)}"):
        assert_same_env(Count, partial(Count, slip), ticks=20)


def test_the_same_env_passes_in_any_form():
    assert_same_env(Count, Count(), ticks=20)
    assert_same_env(Count, lambda **args: parallel_to_aec(Count(**args)), {"scale": 2}, ticks=20)


def test_turn_based_envs_are_compared_move_by_move():
    with pytest.raises(AssertionError, match=r"tick 3 .* the reward of 'ann'"):
        assert_same_env(Count, lambda: parallel_to_aec(Count("reward")))
    with pytest.raises(AssertionError, match=r"tick 6 .* the reward of 'ann'"):
        assert_same_env(lambda: parallel_to_aec(Count()), lambda: parallel_to_aec(Count("reward")))


def test_the_options_and_the_arguments_reach_both_envs():
    assert_same_env(Count, partial(Count, "observation"), ticks=20, tolerance=0.01)
    assert_same_env(Count, partial(Count, "reward"), ticks=2)
    assert_same_env(Count, partial(Count, "leak"), ticks=20, fresh=True)
    with pytest.raises(AssertionError, match="seed 7: the reward"):
        assert_same_env(Count, lambda scale: Count(), {"scale": 2}, seed=7)


def test_an_error_says_which_env_raised_it():
    with pytest.raises(KeyError, match="env b, at tick 3"):
        assert_same_env(Count, partial(Count, "error"))


def test_one_object_is_not_compared_with_itself():
    env = Count()
    with pytest.raises(SettingsError, match="factory"):
        assert_same_env(env, env)


def test_a_mask_of_ones_own_holds_in_an_env_that_is_played_in_rounds():
    def mask(obs):
        return np.array([1, 0, 0], np.int8)

    in_turns = EnvSource(lambda: parallel_to_aec(Count()), mask=mask)
    assert_same_env(in_turns, EnvSource(Count, mask=mask), ticks=8)
    with pytest.raises(AssertionError, match="action mask"):
        assert_same_env(in_turns, Count, ticks=8)

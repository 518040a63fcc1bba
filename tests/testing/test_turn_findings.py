"""What the checker finds in turn-based envs, and in spaces of an env's own."""

import random

import gymnasium
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv

from marl.testing import check_env


class Duel(AECEnv):
    """Four moves. A move pays its player the action, and the last one costs the other 5."""

    def __init__(self, bug=None):
        self.bug, self.metadata = bug, {}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        mover = self.agent_selection
        if action is None:
            self._was_dead_step(action)
            if self.bug == "pays the dead" and self.agents:
                self.rewards = dict.fromkeys(self.agents, 7)
                self._accumulate_rewards()
            return
        self.moves += 1
        self.agent_selection = other = "ab"[mover == "a"]
        if self.bug in ("cut", "cut and paid"):
            self.truncations, action = {"a": True, "b": True}, int(self.bug != "cut")
        self.terminations = dict.fromkeys("ab", self.moves == 4)
        paid = {mover: action, other: -5 * (self.moves == 4)}
        if self.bug != "last adds up":
            self._cumulative_rewards[mover] = 0
        for agent, reward in paid.items():
            self._cumulative_rewards[agent] += reward * (self.bug != "last is empty")
        if self.bug == "stale rewards":
            self.rewards[mover] = action
        elif self.bug == "loser unpaid":
            self.rewards = paid | {other: 0}
        elif self.bug != "no rewards":
            self.rewards = paid


def found(env, args=None):
    report = check_env(env, args, ticks=12)
    return {(each.severity, each.kind) for each in report.findings if each.kind != "no-churn"}


@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        (None, set()),
        ("no rewards", {("fault", "rewards-disagree")}),
        ("stale rewards", {("fault", "rewards-disagree")}),
        ("loser unpaid", {("fault", "rewards-disagree")}),
        ("pays the dead", {("fault", "rewards-disagree")}),
        ("last adds up", {("note", "wrong-last")}),
        ("last is empty", {("note", "wrong-last")}),
        ("cut", {("fault", "cut-short")}),
        ("cut and paid", {("note", "idle-seat")}),
    ],
)
def test_rewards_and_seats_of_a_turn_based_env(bug, expected):
    assert found(Duel, {"bug": bug}) == expected


def test_an_rllib_seat_that_is_never_observed():
    class Solo:
        agents, observation_spaces = ("a", "b"), dict.fromkeys("ab", spaces.Discrete(2))
        action_spaces = observation_spaces

        def reset(self, seed):
            return {"a": 0}, {}

        def step(self, actions):
            return {"a": 0}, {"a": 0}, {}, {"__all__": True}, {}

    assert found(Solo) == {("fault", "cut-short")}


@pytest.mark.parametrize("draw", [random.random, random.SystemRandom().random])
def test_a_space_that_ignores_its_seed_is_not_blamed_on_the_env(draw):
    class Fraction(gymnasium.Space):
        def sample(self, mask=None):
            return draw()

    class Echo(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), Fraction()

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, action, True, False, {}

    assert found(Echo) == {("note", "unsupported-space")}

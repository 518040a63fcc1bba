"""The central critic sees teammates and the state, and values each agent's own reward."""

import math

import numpy as np
import pytest
import torch

import marl
from marl.algorithms.actor_critic.learner import ActorCriticLearner
from marl.testing import Timeline
from tests.learners.tasks import Task
from tests.named import a2c, ppo
from tests.policies.helpers import Noise, assert_close, masked_noise, plain_mlp, shaken, weights

STORY = (
    "a dies at 2, b waits from 1 to 3, c is truncated at 3, d starts with other spaces, "
    "d dies at 4, x starts, e is born at 2, b gets 7 at 2, the episode is truncated at 5"
)
A, B, C, D, X, E = range(6)
TEAM = [
    {A: 0, B: 0, C: 0, D: 0},
    {A: 1, B: 0, C: 1, D: 1},
    {B: 0, C: 2, D: 2, E: 2},
    {B: 0, D: 3, E: 3},
    {B: 4, E: 4},
    {B: 5, E: 5},
]
"""By tick: the living members of the team that x is not in, and when each last saw anything."""


@pytest.mark.parametrize("batch_size", [1, 3, 14])
def test_targets_equal_a_plain_reference(monkeypatch, batch_size):
    env, gamma, lam, checked = Timeline(STORY), 0.9, 0.7, []
    own_advantages = ActorCriticLearner._own_advantages

    def plain_value(learner, obs):
        critic, life, tick = learner._central, int(obs[2]), int(obs[3])
        others = []
        for mate in TEAM[tick].keys() - {life}:
            spaces = next(
                s for s in critic.team.known.values() if (s == learner.policy.spaces) != (mate == D)
            )
            encoder, embedding = critic.team.parts_for(spaces)
            entries = critic.team.history.tables[spaces]
            wanted = [*obs[:2], mate, TEAM[tick][mate]]
            (view, *_) = [seen for seen in entries["obs"] if seen[:4].tolist() == wanted]
            others.append(plain_mlp(embedding, encoder.encode(view[None]))[0])
        own = learner.policy({"obs": obs[None]}).features[0]
        count, no_state = torch.tensor([math.log1p(len(others))]), torch.zeros(critic.team.width)
        inputs = torch.cat([own, sum(others) / len(others), count, no_state])
        return plain_mlp(critic.heads[0], inputs).item()

    @torch.no_grad()
    def check(learner, batch):
        critic = shaken(learner._central)
        critic.value_normaliser.count += 1  # So that it makes no first guess of its units.
        centre, spread = critic.value_normaliser.units()
        expected, later = [], {}
        for row in reversed(list(batch.transitions())):
            value = centre + spread * plain_value(learner, row.obs)
            target = row.reward
            if not row.terminated:
                onward = centre + spread * plain_value(learner, row.next_obs)
                target += gamma * (onward + lam * later.get(row.life, 0.0))
            later[row.life] = target - value
            expected.insert(0, (target - value, value))
            checked.append((int(row.obs[2]), int(row.obs[3])))
        found = own_advantages(learner, batch)
        assert_close(np.transpose(found), np.array(expected), 1e-3)
        return found

    monkeypatch.setattr(ActorCriticLearner, "_own_advantages", check)
    algo = a2c(critic="central", batch_size=batch_size, gamma=gamma, gae_lambda=lam)
    options = {
        "teams": {"x": "them", "*": "us"},
        "assign": {"d": "other", "x": "rival", "*": "agent"},
        "policies": {"other": marl.Random(), "rival": marl.Random()},
    }
    with marl.Trainer(env, algo, net=marl.Net(hidden=(8,)), num_envs=1, **options) as trainer:
        trainer.train(14)
    decided = {A: [0, 1], B: [0, 4], C: [0, 1, 2], E: [2, 3, 4]}
    assert set(checked) == {(life, tick) for life in decided for tick in decided[life]}


class Weather(Task):
    """An agent's reward is the mean of what its teammates see, with a sign that depends on it."""

    slots, ticks, features, bounds = 4, 20, 2, (-1, 1)

    def play(self, worlds, acted, actions, sight, fate):
        seen, sign = self.obs[worlds, :, 0] * acted, np.array([1, -1, 1, -1])
        mates = np.maximum(acted.sum(axis=1, keepdims=True) - 1, 1)
        reward = sign * (seen.sum(axis=1, keepdims=True) - seen) / mates
        obs = np.stack(np.broadcast_arrays(2 * sight - 1, sign), axis=-1)
        return fate < 0.7, fate < 0.1, reward, obs


class HiddenWeather(Weather):
    """The same reward, but only state() shows what it comes from."""

    slots = 1

    def play(self, worlds, acted, actions, sight, fate):
        reward = self.secret[worlds].copy()
        self.secret[worlds] = 10 * sight
        return ~acted, fate < 0.1, reward, np.zeros((*acted.shape, 2))

    def state(self, world):
        return self.secret[world].astype(np.float32)


@pytest.mark.parametrize(
    ("env", "settings", "explains"),
    [
        (Weather, {"critic": "central"}, True),
        (Weather, {"critic": "local"}, False),
        (HiddenWeather, {"critic": "central"}, True),
        (HiddenWeather, {"critic": "central", "critic_state": False}, False),
    ],
)
def test_it_explains_own_rewards_that_come_from_what_the_agent_cannot_see(env, settings, explains):
    algo = ppo(batch_size=512, epochs=2, gamma=0.0, lr=5e-3, **settings)
    with marl.Trainer(env, algo, net=marl.Net(hidden=(32,)), num_envs=32) as trainer:
        explained = trainer.train(8000)["policy/agent/explained_variance"]
    assert explained > 0.9 if explains else explained < 0.1


def test_only_the_records_of_open_rows_are_kept():
    algo = a2c(batch_size=20, critic="central")
    with marl.Trainer(masked_noise, algo, net=marl.Net(recurrent="gru"), num_envs=2) as trainer:
        trainer.train(200)
        history = trainer._learner_group.learners["agent"]._central.team.history
    assert 0 < len(history) <= 6


def test_a_state_that_is_asked_for_must_exist():
    with pytest.raises(marl.EnvError, match="state"):
        marl.Trainer(Noise, ppo(critic="central", critic_state=True)).train(1)


@pytest.mark.parametrize("critic", ["local", "central", "team"])
def test_a2c_can_give_any_critic_a_rate_of_its_own(critic):
    def after_one_step(**settings):
        algo = a2c(batch_size=30, critic=critic, **settings)
        with marl.Trainer(Noise, algo, net=marl.Net(hidden=(8,)), num_envs=2) as trainer:
            trainer.train(1)
            learner = trainer._learner_group.learners["agent"]
        own = (
            learner._team._critic
            if learner._team
            else learner._central or learner.policy.network.critic
        )
        return weights(learner.policy.network.actor), weights(own)

    actor, values = after_one_step(lr=0.01, critic_lr_scale=8)
    assert_close(actor, after_one_step(lr=0.01)[0])
    assert_close(values, after_one_step(lr=0.08)[1])
    for lr, by_default in ((2e-4, 1.6e-3), (1e-3, 4e-3)):
        plain = after_one_step(lr=by_default, critic_lr_scale=1)[1]
        assert_close(after_one_step(lr=lr)[1], plain)

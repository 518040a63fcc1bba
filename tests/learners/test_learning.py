"""Small tasks are learned, and their controls are not. Each score is that at the end of its run."""

import numpy as np
import pytest
import torch

import marl
from tests.learners.tasks import Cue, Door, Matching, Scout, TwoStep
from tests.named import PLAIN, a2c, dqn, ppo, qmix, vdn
from tests.policies.helpers import collect


def trained(env, algo, steps, seed=0, **options):
    with marl.Trainer(env, algo, steps=steps, seed=seed, device="cpu", **options) as trainer:
        trainer.train()
    return trainer.policies["agent"]


def matched(env, policy):
    return collect(env, policy, 2000, num_envs=16, seed=99)[0]["reward"].mean()


def recalled(policy):
    (rows,) = collect(Cue, policy, 4000, num_envs=32, seed=99)
    assert len(set(rows["agent"])) == 4
    return rows["reward"][rows["terminated"]].mean()


def chance_of_action_1(policy, obs):
    return policy.probabilities(np.float32(obs))[1]


@pytest.mark.parametrize(
    ("algo", "steps"),
    [(marl.PPO(), 20_000), (marl.A2C(), 120_000), (marl.DQN(), 20_000)],
    ids=["ppo", "a2c", "dqn"],
)
def test_default_settings_match_colours_under_churn(algo, steps):
    def blind():
        return Matching(blind=True)

    assert matched(Matching, trained(Matching, algo, steps)) >= 0.95
    assert matched(blind, trained(blind, algo, 5000)) < 0.3


def test_dqn_ends_with_the_true_values_when_deaths_are_rare():
    policy, cues = trained(lambda: Matching(mortality=0.02), marl.DQN(), 80_000), torch.eye(4)
    centre, spread = policy.value_normaliser.units()
    q = centre + spread * policy({"obs": cues}).logits.detach().numpy()
    assert q.argmax(axis=1).tolist() == [0, 1, 2, 3]
    assert q.max(axis=1) == pytest.approx(1 / (1 - 0.99 * 0.98), rel=0.1)


@pytest.mark.parametrize("algo", [a2c(lr=2e-3), dqn()], ids=["a2c", "dqn"])
def test_a_large_constant_wage_does_not_hide_the_reward(algo):
    def env():
        return Matching(wage=100, mortality=1)

    assert matched(env, trained(env, algo, 12_000, net=PLAIN, num_envs=16)) >= 100.9


@pytest.mark.parametrize(
    ("algo", "recurrent", "steps"),
    [
        (ppo(batch_size=512, lr=3e-3), "gru", 12_000),
        (a2c(lr=5e-3), "lstm", 20_000),
        (dqn(lr=3e-3, replay_ratio=2), "gru", 12_000),
        (vdn(batch_size=512, lr=3e-3, replay_ratio=4, gamma=0.5), "gru", 16_000),
    ],
    ids=["ppo", "a2c", "dqn", "vdn"],
)
def test_a_cue_at_birth_is_recalled_while_ids_are_reused(algo, recurrent, steps):
    def run(recurrent):
        net = marl.Net(hidden=(32,), recurrent=recurrent, memory_size=32)
        return recalled(trained(Cue, algo, steps, net=net, num_envs=32))

    assert run(recurrent) >= 0.9
    assert run(None) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    ("algo", "leaves"),
    [
        (ppo(batch_size=512, lr=3e-3, critic="team"), True),
        (marl.PPO(critic="team"), True),
        (ppo(batch_size=512, lr=3e-3), False),
        (vdn(), True),
        (qmix(), True),
        (dqn(), False),
    ],
    ids=["team critic", "team critic with own credit", "local critic", "vdn", "qmix", "dqn"],
)
def test_a_scout_dies_for_its_team_only_if_it_is_credited_after_its_death(algo, leaves):
    chance = chance_of_action_1(trained(Scout, algo, 20_000, net=PLAIN, num_envs=64), [1, 1, 0])
    assert chance >= 0.9 if leaves else chance < 0.5


@pytest.mark.parametrize(("kind", "earned"), [(qmix, 8), (vdn, 7)])
def test_only_qmix_solves_the_two_step_game_under_full_exploration(kind, earned):
    policy = trained(
        TwoStep, kind(exploration=marl.EpsilonGreedy(1)), 30_000, net=PLAIN, num_envs=64
    )
    lives = marl.evaluate(TwoStep, {"agent": policy}, episodes=1).lives
    assert sum(life["return"] for life in lives) == earned


@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        (ppo(batch_size=256, lr=3e-3), 12_000),
        (a2c(), 40_000),
        (dqn(target_every=10), 12_000),
    ],
    ids=["ppo", "a2c", "dqn"],
)
def test_a_door_that_pays_only_through_truncation(algo, steps):
    def through(truncates):
        policy = trained(lambda: Door(truncates), algo, steps, net=PLAIN, num_envs=64)
        return chance_of_action_1(policy, [1, 0, 0])

    assert through(truncates=True) >= 0.9
    assert through(truncates=False) < 0.1

"""Small tasks are learned, and their controls are not. Training stops once a score is reached."""

import gymnasium
import numpy as np
import pytest

import marl
from tests.learners.tasks import Cue, Door, Matching, Scout
from tests.policies.helpers import collect


def learn(env, algo, score, goal, steps, every, seed=0, **options):
    """The last score, and the decisions that it took."""
    with marl.Trainer(env, algo, seed=seed, device="cpu", **options) as trainer:
        while True:
            trainer.train(every)
            reached = score(env, trainer.policies["agent"])
            if reached >= goal or trainer.steps >= steps:
                print(f"scored {reached:.3f} after {trainer.steps:,} decisions")
                return reached, trainer.steps


def matched(env, policy):
    return collect(env, policy, 2000, num_envs=16, seed=99)[0]["reward"].mean()


def recalled(env, policy):
    (rows,) = collect(env, policy, 4000, num_envs=32, seed=99)
    assert len(set(rows["agent"])) == 4
    return rows["reward"][rows["terminated"]].mean()


def takes_action_1(obs):
    return lambda env, policy: policy.probabilities(np.float32(obs))[1]


@pytest.mark.parametrize("algo", [marl.A2C(), marl.DQN()], ids=["a2c", "dqn"])
def test_default_settings_match_colours_under_churn(algo, seed=0):
    score, steps = learn(Matching, algo, matched, 0.95, 300_000, 5000, seed)
    assert score >= 0.95
    assert learn(lambda: Matching(blind=True), algo, matched, 1, steps, steps, seed)[0] < 0.3


@pytest.mark.parametrize("algo", [marl.A2C(lr=2e-3), marl.DQN()], ids=["a2c", "dqn"])
def test_a_large_constant_wage_does_not_hide_the_reward(algo, seed=0):
    def env():
        return Matching(wage=100, mortality=1)

    assert learn(env, algo, matched, 100.9, 30_000, 3000, seed)[0] >= 100.9


@pytest.mark.parametrize(
    ("algo", "recurrent"),
    [
        (marl.PPO(batch_size=512, lr=3e-3), "gru"),
        (marl.A2C(lr=5e-3), "lstm"),
        (marl.DQN(lr=3e-3, replay_ratio=2), "gru"),
    ],
    ids=["ppo", "a2c", "dqn"],
)
def test_a_cue_at_birth_is_recalled_while_ids_are_reused(algo, recurrent, seed=0):
    def run(recurrent, *span):
        net = marl.Net(hidden=(32,), recurrent=recurrent, memory_size=32)
        return learn(Cue, algo, recalled, 0.9, *span, seed, net=net, num_envs=32)

    score, steps = run(recurrent, 100_000, 4000)
    assert score >= 0.9
    assert run(None, steps, steps)[0] == pytest.approx(0.5, abs=0.07)


def test_a_scout_dies_for_its_team_only_with_the_team_critic(seed=0):
    def run(critic, *span):
        algo = marl.PPO(batch_size=512, lr=3e-3, critic=critic)
        return learn(Scout, algo, takes_action_1([1, 1, 0]), 0.9, *span, seed, num_envs=64)

    score, steps = run("team", 40_000, 1000)
    assert score >= 0.9
    assert run("local", steps, steps)[0] < 0.5


@pytest.mark.parametrize(
    "algo",
    [marl.PPO(batch_size=256, lr=3e-3), marl.A2C(), marl.DQN(target_every=10)],
    ids=["ppo", "a2c", "dqn"],
)
def test_a_door_that_pays_only_through_truncation(algo, seed=0):
    through = takes_action_1([1, 0, 0])
    score, steps = learn(Door, algo, through, 0.9, 40_000, 4000, seed)
    assert score >= 0.9
    assert learn(lambda: Door(truncates=False), algo, through, 1, steps, steps, seed)[0] < 0.1


@pytest.mark.parametrize("algo", [marl.A2C(), marl.DQN()], ids=["a2c", "dqn"])
def test_default_settings_balance_a_pole(algo, seed=0):
    """benchmarks/cartpole.py goes on to 475."""

    def balanced(env, policy):
        return marl.evaluate(env, {"a": policy}, episodes=8, seed=99).mean_return["a"]

    def env():
        return gymnasium.make("CartPole-v1")

    assert learn(env, algo, balanced, 100, 100_000, 5000, seed)[0] >= 100
    assert balanced(env, marl.Random()) < 50

"""What holds for every algorithm."""

import random

import numpy as np
import pytest
import torch

import marl
from marl.testing import Timeline
from tests.learners.tasks import Matching
from tests.named import a2c, dqn, klent, ppo, qmix
from tests.policies.helpers import Noise, assert_close, policy_for, weights

ALGORITHMS = {
    "ppo": lambda **more: ppo(**{"batch_size": 32, "epochs": 2} | more),
    "a2c": lambda **more: a2c(**{"batch_size": 32, "lr": 2e-3} | more),
    "team": lambda **more: a2c(**{"batch_size": 32, "lr": 2e-3, "critic": "team"} | more),
    "klent": lambda **more: klent(**{"batch_size": 32, "gamma": 0.97} | more),
    "dqn": lambda **more: dqn(**{"batch_size": 32, "minibatch_size": 32, "warmup": 0} | more),
    "qmix": lambda **more: qmix(**{"batch_size": 32, "minibatch_size": 4, "warmup": 0} | more),
}
every_algorithm = pytest.mark.parametrize("algo", ALGORITHMS.values(), ids=ALGORITHMS)


@pytest.mark.parametrize(
    ("kind", "settings", "small", "large"),
    [
        (marl.A2C, {}, "microbatch_size", "batch_size"),
        (marl.PPO, {}, "minibatch_size", "batch_size"),
        (marl.PPO, {"batch_size": 500}, "microbatch_size", "minibatch_size"),
        (marl.DQN, {}, "microbatch_size", "minibatch_size"),
        (marl.DQN, {"batch_size": 8}, "minibatch_size", "replay_size"),
        (marl.DQN, {"minibatch_size": 8}, "batch_size", "replay_size"),
    ],
)
def test_contradictory_sizes_say_what_to_change(kind, settings, small, large):
    with pytest.raises(marl.SettingsError, match=f"lower {small} to at most 64, or raise {large}"):
        kind(**settings, **{small: 65, large: 64})


@every_algorithm
@pytest.mark.parametrize("net", [{}, {"recurrent": "gru", "frames": 2, "previous_reward": True}])
def test_policies_with_no_rows_or_one(algo, net):
    env = Timeline("a starts, b is born at 9, b dies at 10, the episode ends at 14")
    idle = policy_for(env, algo().head, **net)
    before, history = weights(idle), []
    options = {"net": marl.Net(**net), "policies": {"idle": idle}, "num_envs": 1, "device": "cpu"}
    with marl.Trainer(env, algo(batch_size=4), assign=str, **options) as trainer:
        trainer.train(30, lambda _, metrics: history.append(metrics))
    assert {metrics.get("policy/b/rows") for metrics in history} == {None, 0, 1}
    assert all(np.isfinite(list(metrics.values())).all() for metrics in history)
    assert all(weights(policy).isfinite().all() for policy in trainer.policies.values())
    assert torch.equal(weights(idle), before)


@every_algorithm
def test_a_loss_that_is_not_finite_never_reaches_the_weights(algo):
    seen = []

    def spoil(policy, rows, outputs):
        seen.append(weights(policy))
        return outputs.logits[:, 0] * (np.nan if len(seen) == 3 else 0)

    with (
        marl.Trainer(Noise, algo(extra_loss=spoil), num_envs=2) as trainer,
        pytest.raises(marl.TrainingError, match="not finite"),
    ):
        trainer.train(500)
    assert len(seen) == 3 and torch.equal(weights(trainer.policies["agent"]), seen[-1])


@every_algorithm
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_an_extra_loss_sees_the_infos_that_came_with_each_observation(algo, recurrent):
    ticks = []

    def check(policy, rows, outputs):
        assert (np.c_[rows.info("life"), rows.info("tick")] == rows["obs"][:, 2:4]).all()
        assert (rows["next_info_values"] == rows["next_obs"][:, [3, 2]]).all()
        ticks.extend(rows.info("tick")[:, 0])
        return (outputs.logits[:, 0] - outputs.logits[:, 1] - 50).square()

    env = Timeline("a dies at 3, a returns at 4, b waits at 2, c is truncated at 2, rewards are 0")
    net = marl.Net(info_keys=("tick", "life"), recurrent=recurrent)
    with marl.Trainer(env, algo(extra_loss=check), net=net, num_envs=2) as trainer:
        trainer.train(64)
    assert set(ticks) == {0, 1, 2, 3, 4, 5}
    chances = trainer.policies["agent"].probabilities(np.zeros(5), {"tick": 0, "life": 0})
    assert chances[0] > chances[1]


def test_an_extra_loss_must_be_per_row():
    algo = a2c(batch_size=6, extra_loss=lambda policy, rows, outputs: outputs.value.mean())
    with (
        marl.Trainer(Noise, algo, num_envs=2) as trainer,
        pytest.raises(marl.SettingsError, match="one value for each of the 6 rows"),
    ):
        trainer.train(1)


@every_algorithm
@pytest.mark.parametrize("scaled", ["pay", "brightness"])
def test_learning_is_the_same_at_any_scale(algo, scaled):
    found = []
    for factor in (1, 1000, 0.001):
        args = {"pay": 1, "brightness": 2}
        args[scaled] *= factor
        options = {"net": marl.Net(activation="tanh"), "num_envs": 2, "device": "cpu"}
        with marl.Trainer(Matching, algo(), env_args=args, **options) as trainer:
            # The first batch is played before there are statistics, so it must ignore its inputs.
            trainer.policies["agent"].network.actor.linears[-1].weight.data.zero_()
            trainer.train(200)
        obs = np.eye(4, dtype=np.float32) * args["brightness"]
        found.append(trainer.policies["agent"]({"obs": obs}).logits.detach())
    assert found[0].std() > 0.05
    assert_close(found[1], found[0], 1e-3)
    assert_close(found[2], found[0], 1e-3)


@every_algorithm
def test_the_callers_threads_and_random_streams_are_left_alone(algo):
    def streams():
        numpy_state = np.random.get_state()
        return torch.get_rng_state().tolist(), [*numpy_state[1], numpy_state[2]], random.getstate()

    threads, before = torch.get_num_threads(), streams()
    torch.set_num_threads(3)
    try:
        with marl.Trainer(Noise, algo(), net=marl.Net(recurrent="lstm"), num_envs=2) as trainer:
            trainer.train(32)
        marl.evaluate(Noise, trainer.policies, episodes=1)
        marl.Player(trainer.policies).act(*Noise().reset(seed=0))
        assert torch.get_num_threads() == 3 and streams() == before
    finally:
        torch.set_num_threads(threads)

"""What a run with `start_from` does to keep what it was given."""

from functools import partial

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import marl
from marl.policies.serialization import weights_of
from tests.learners.helpers import learner_for, update
from tests.policies.aiming import Aiming
from tests.policies.helpers import Noise, collect, policy_for


class Normed(marl.Network):
    def __init__(self, spec):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(spec.shapes["obs"][0], 8), nn.BatchNorm1d(8))
        self.choose, self.judge = nn.Linear(8, spec.logits), nn.Linear(8, 1)

    def forward(self, inputs, state):
        features = self.trunk(inputs["obs"])
        return marl.Outputs(features, self.choose(features), self.judge(features)[:, 0])


@pytest.mark.parametrize(
    ("env", "net", "algo", "critic"),
    [
        (Aiming, {"targets": "items"}, marl.PPO, "network.critic."),
        (Noise, {"recurrent": "gru"}, marl.A2C, "network.critic."),
        (Noise, {"network": Normed}, marl.PPO, "network.judge."),
    ],
)
def test_only_the_critic_learns_during_its_warm_up(env, net, algo, critic):
    policy = policy_for(env, **net)
    (batch,) = collect(env, policy, 64)
    learner = learner_for(policy, algo(batch_size=64, critic_warmup=100))

    def changed(steps):
        before = weights_of(learner.policy.frozen())
        update(learner, batch, steps)
        now = weights_of(learner.policy)
        return {name for name in now if (now[name] != before[name]).any()}

    warming = {name for name in changed(99) if not name.startswith("value_normaliser")}
    assert warming == {name for name, _ in policy.named_parameters() if name.startswith(critic)}
    assert changed(100) >= {name for name, _ in policy.named_parameters()}


def chance_of_the_right_item(policy):
    env = Aiming(4, 4, agents=32)
    views = env.reset(seed=0)[0].values()
    return torch.tensor([policy.probabilities(v)[n] for v, n in zip(views, env.right, strict=True)])


@pytest.mark.filterwarnings("ignore:the running episodes")
@pytest.mark.parametrize("critic", ["local", "central", "team"])
def test_the_pull_is_towards_the_start_also_after_a_resume(tmp_path, critic):
    make = partial(marl.Trainer, Aiming, net=marl.Net(targets="items"), num_envs=4, workers=0)
    with make(marl.PPO(batch_size=32), out=tmp_path / "start") as first:
        first.train(32)
    start = first.policies["agent"]
    algo = marl.PPO(batch_size=32, critic=critic)
    with make(algo, steps=1000, start_from=tmp_path / "start", out=tmp_path / "run") as trainer:
        trainer.train(32)
        before = chance_of_the_right_item(start)
        assert torch.equal(chance_of_the_right_item(trainer.policies["agent"]), before)
        trainer.train(64)
    with marl.Trainer.resume(tmp_path / "run") as resumed:
        resumed.train(64)
        reference = resumed._learner_group.learners["agent"]._reference
        assert torch.equal(chance_of_the_right_item(reference), before)
        assert not torch.equal(chance_of_the_right_item(resumed.policies["agent"]), before)
        assert resumed.algo.kl_coef.at(0) > resumed.algo.kl_coef.at(1000) > 0


@pytest.mark.parametrize(("smoothing", "low", "high"), [(0.0, 0, 0.002), (0.02, 0.015, 0.025)])
def test_a_clone_keeps_some_probability_for_what_its_player_never_does(
    tmp_path, smoothing, low, high
):
    """The optimum of -log p0 - s (log p0 + log p1) has p1 = s / (1 + 2 s)."""
    env = partial(Noise, Discrete(1), Discrete(2))
    marl.record(env, lambda obs, info: 0, episodes=4, workers=0, out=tmp_path / "games")
    settings = {"smoothing": smoothing, "steps": 3000, "batch_size": 16, "lr": 0.01}
    run = marl.imitate(tmp_path / "games", out=tmp_path / "run", **settings)
    assert low <= run.policies["main"].probabilities(0)[1] < high

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import marl
from marl.testing import Timeline
from tests.named import a2c, ppo
from tests.policies.helpers import FOUR, UNIT_BOX, Noise, shaken, weights
from tests.policies.test_spaces import SMALL_DQN, SMALL_PPO, assert_trains

SPACE = Dict(kind=Discrete(3, start=1), view=Box(0, 255, (32, 32), np.uint8))
RESTARTS = pytest.mark.filterwarnings("ignore:the running episodes")


class Reader(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.kinds, self.view = nn.Embedding(space["kind"].n, 4), nn.Linear(32, 4)

    def forward(self, obs):
        assert obs["view"].dtype == torch.float32 and obs["view"].max() <= 1
        return self.kinds(obs["kind"]) + self.view(obs["view"]).mean(dim=1)


class Rigid(nn.Linear):
    """Like many modules, it cannot take zero rows."""

    def forward(self, obs):
        return super().forward(obs.view(len(obs), -1) / 2**24)


def env():
    return Noise(obs=SPACE)


@RESTARTS
@pytest.mark.parametrize("algo", [SMALL_PPO, SMALL_DQN], ids=["ppo", "dqn"])
def test_it_trains_and_comes_back_from_a_checkpoint(algo, tmp_path):
    net = marl.Net(encoder=Reader, hidden=(8,), frames=2)
    trained = assert_trains(env, algo, net, out=tmp_path / "run")["agent"]
    assert torch.equal(weights(marl.load(tmp_path / "run")["agent"]), weights(trained))
    loaded = marl.load(tmp_path / "run", net=marl.Net(encoder=Reader))["agent"]
    assert torch.equal(weights(loaded), weights(trained))
    with marl.Trainer.resume(tmp_path / "run", env=env, net=net) as trainer:
        assert torch.equal(weights(trainer.policies["agent"]), weights(trained))
        trainer.train(24)
        assert not torch.equal(
            weights(trainer.policies["agent"].network.encoder), weights(trained.network.encoder)
        )


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda: module])
def test_snapshots_and_policies_never_share_the_module(wrap, tmp_path):
    module = nn.Linear(5, 3)
    original, net = weights(module), marl.Net(encoder=wrap(module))
    policy, obs = shaken(marl.Policy(UNIT_BOX, FOUR, net)), np.ones(5)
    marl.PolicyStore(tmp_path).add("old", policy)
    old, new = policy.probabilities(obs), shaken(policy, 1).probabilities(obs)
    assert (marl.PolicyStore(tmp_path, net=net)["old"].probabilities(obs) == old).all()
    assert (policy.probabilities(obs) == new).all() and (new != old).all()
    assert torch.equal(weights(module), original)


@RESTARTS
def test_fixed_weights_stay_fixed_after_a_resume(tmp_path):
    net = marl.Net(encoder=nn.Linear(5, 3).requires_grad_(False))
    with marl.Trainer(Noise, SMALL_PPO, net=net, num_envs=2, out=tmp_path / "run") as trainer:
        trainer.train(24)
    with marl.Trainer.resume(tmp_path / "run", env=Noise, net=net) as trainer:
        trainer.train(24)
    assert torch.equal(weights(trainer.policies["agent"].network.encoder), weights(net.encoder))


def test_the_team_critic_spares_it_a_team_with_nobody_left():
    algo = a2c(batch_size=8, microbatch_size=1, critic="team")
    assert_trains(Timeline("a dies at 2"), algo, marl.Net(encoder=Rigid(5, 3)))


def test_dropout_repeats_and_leaves_the_callers_random_stream_alone():
    net = marl.Net(encoder=nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.5)))
    results = []
    for _ in range(2):
        torch.rand(1)
        stream = torch.get_rng_state()
        results.append(weights(assert_trains(Noise, SMALL_PPO, net)["agent"]))
        assert torch.equal(torch.get_rng_state(), stream)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(nn.Linear(4, 3), "cannot read observations of Box"), (lambda: 3, "must give a torch module")],
)
def test_a_wrong_one_is_refused_at_the_start(encoder, message):
    with pytest.raises(marl.SettingsError, match=message):
        marl.Trainer(Noise, net=marl.Net(encoder=encoder))


def test_batch_norm_learns_its_statistics_and_survives_a_single_row():
    net = marl.Net(encoder=nn.BatchNorm1d(UNIT_BOX.shape[0]))
    for size, updates_statistics in ((1, False), (12, True)):
        algo = ppo(batch_size=24, minibatch_size=size, epochs=1)
        with marl.Trainer(Noise, algo, net=net, num_envs=2) as trainer:
            trainer.train(1)
        policy = trainer.policies["agent"]
        (norm,) = (part for part in policy.modules() if isinstance(part, nn.BatchNorm1d))
        assert weights(policy).isfinite().all()
        assert (norm.num_batches_tracked > 1) == updates_statistics

"""The same code on CUDA."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import marl
from tests.learners.helpers import flat, learner_for, update
from tests.learners.test_all_learners import every_algorithm
from tests.policies.helpers import FOUR, Noise, collect, masked_noise, policy_for, weights
from tests.policies.test_spaces import OBSERVATIONS
from tests.seams import parts

GPU = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore:the running episodes"),
]
NETS = [{}, {"recurrent": "gru"}, {"recurrent": "lstm", "frames": 2, "previous_action": True}]


@every_algorithm
@pytest.mark.parametrize("net", [*NETS, {"encoder": torch.nn.Linear(5, 8)}])
def test_train_save_load_and_resume(algo, net, tmp_path):
    run, net = tmp_path / "run", marl.Net(**net)
    with marl.Trainer(masked_noise, algo(), net=net, num_envs=2, device=GPU, out=run) as trainer:
        trainer.train(100)
    trained = trainer.policies["agent"]
    assert trained.device.type == GPU
    assert torch.equal(weights(marl.load(run, net)["agent"]), weights(trained).cpu())
    assert marl.evaluate(masked_noise, trainer.policies, episodes=2).episodes == 2
    for device in ("cpu", GPU):
        with marl.Trainer.resume(run, env=masked_noise, net=net, device=device) as trainer:
            assert np.isfinite(list(trainer.train(50).values())).all()


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algo", [marl.A2C(), marl.DQN(warmup=0, replay_ratio=3)])
def test_the_gradient_is_the_cpus(algo, net):
    policy = policy_for(masked_noise, "q" if isinstance(algo, marl.DQN) else "actor_critic", **net)
    (batch,) = collect(masked_noise, policy, 100)
    gradients = []
    for device in ("cpu", GPU):
        learner = learner_for(policy.to(device).train(), algo)
        update(learner, batch)
        gradients.append(flat(learner.step.gradients).cpu())
    # cuDNN's recurrent layers use TF32, which keeps ten bits.
    assert (gradients[1] - gradients[0]).norm() < 1e-2 * gradients[0].norm()


@pytest.mark.parametrize("critic", ["local", "team"])
def test_images_entities_and_mixed_actions(critic):
    def env():
        return Noise(OBSERVATIONS["nested"], Dict(aim=Box(0, 9, (2,)), key=FOUR))

    algo = marl.PPO(batch_size=32, kl_coef=0.1, critic=critic)
    with marl.Trainer(env, algo, num_envs=2, device=GPU) as trainer:
        assert np.isfinite(list(trainer.train(64).values())).all()


@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_frozen_recurrent_copy_keeps_its_weights_together():
    policy = policy_for(masked_noise, "actor_critic", recurrent="lstm").to(GPU).frozen()
    assert (
        len(
            {
                weight.untyped_storage().data_ptr()
                for weight in policy.network.memory.core.parameters()
            }
        )
        == 1
    )
    assert len(collect(masked_noise, policy, 10)[0]) >= 10


@pytest.mark.parametrize("algo", [parts.CuriousPPO(batch_size=64), marl.DQN(warmup=0)])
def test_own_parts(algo, tmp_path):
    options = {"net": parts.Counting, "device": GPU, "out": tmp_path, "snapshot_every": 64}
    with marl.League("churn/kuhn-v0", algo, **options) as league:
        league.train(200)
    with marl.League.resume(tmp_path) as league:
        assert np.isfinite(list(league.train(200).values())).all()


@every_algorithm
def test_a_league_plays_snapshots_from_disk(algo, tmp_path):
    options = {"capacity": 2, "snapshot_every": 64, "device": GPU, "out": tmp_path / "run"}
    with marl.League("churn/kuhn-v0", algo(), num_envs=4, **options) as league:
        league.train(600)
        assert len(league.store) > 2 and league.store.stats.loads > 0
        assert league.policies["main"].device.type == GPU

"""PPO and A2C, against a textbook loss in plain torch."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import Categorical, kl_divergence

import marl
from marl.kernels.gate import set_fused
from marl.testing import Timeline
from tests.learners.helpers import assert_same_gradient, flat, learner_for, update
from tests.named import a2c, ppo
from tests.policies.helpers import (
    assert_close,
    collect,
    lives_of,
    masked_noise,
    plain_mlp,
    policy_for,
    shaken,
)

MEMORIES = [None, "gru", "lstm"]


def plain_advantages(policy, batch, algo):
    """Advantages and value targets, in the order of the batch's rows."""
    centre, spread = policy.value_normaliser.units()
    found = {}
    for rows in lives_of([batch]).values():
        advantage = 0.0
        for row in reversed(rows):
            both = torch.tensor(np.stack([row.obs, row.next_obs]))
            now, then = (centre + spread * plain_mlp(policy.network.critic, both))[:, 0].tolist()
            error = row.reward + (0 if row.terminated else algo.gamma * then) - now
            advantage = error + algo.gamma * algo.gae_lambda * advantage
            found[row.life, row.t] = advantage, advantage + now
    return torch.tensor([found[key] for key in zip(batch["life"], batch["t"], strict=True)]).T


def plain_distribution(policy, batch):
    logits = plain_mlp(policy.network.actor, torch.tensor(batch["obs"]))
    return Categorical(logits=logits.masked_fill(~torch.tensor(batch["mask"]), -1e4))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("kind", ["a2c", "ppo", "ppo with a reference"])
def test_the_gradient_is_the_textbooks(kind, activation, fused):
    shared = {"lr": 0.0, "max_grad_norm": 1e9, "gamma": 0.9, "gae_lambda": 0.8, "batch_size": 200}
    shared |= {"entropy_coef": marl.Linear(0.4, 0.0, 1000), "value_coef": 0.7}
    kl_coef = 0.3 * (kind == "ppo with a reference")
    own = {"minibatch_size": 200, "epochs": 1, "clip": 0.2, "kl_coef": kl_coef}
    algo = a2c(**shared) if kind == "a2c" else ppo(**shared, **own)
    acted = policy_for(masked_noise, normalise="never", activation=activation)
    set_fused(acted, fused)
    acted.observe_targets(np.array([1.0, 7.0]), lambda sums: sums)
    _, batch = collect(masked_noise, acted, 20, 200)
    learner = learner_for(acted, algo)
    policy = shaken(learner.policy, 1, 0.1)  # So that ratios are far from 1.
    advantage, target = plain_advantages(policy, batch, algo)
    metrics = update(learner, batch, 750)

    distribution = plain_distribution(policy, batch)
    log_prob = distribution.log_prob(torch.tensor(batch["action"]))
    advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
    ratio = (log_prob - torch.tensor(batch["log_prob"])).exp()
    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    centre, spread = policy.value_normaliser.units()
    value = plain_mlp(policy.network.critic, torch.tensor(batch["obs"]))[:, 0]
    value_loss = 0.5 * (value - (target - centre) / spread).square()
    loss = -(log_prob * advantage if kind == "a2c" else surrogate)
    loss = loss + 0.7 * value_loss - 0.1 * distribution.entropy()
    loss = loss + kl_coef * kl_divergence(distribution, plain_distribution(acted, batch))

    expected = flat(torch.autograd.grad(loss.mean(), list(policy.parameters())))
    assert learner.step.count == 1
    assert_same_gradient(flat(learner.step.gradients), expected)
    assert_close(metrics["value_loss"], value_loss.mean())
    assert_close(metrics["entropy"], distribution.entropy().mean())
    assert_close(metrics["approx_kl"], (ratio - 1 - ratio.log()).mean())
    if kind != "a2c":
        assert (ratio < 0.8).any() and (ratio > 1.2).any()
        assert_close(metrics["policy_loss"], -surrogate.mean())
        assert_close(metrics["clipfrac"], ((ratio - 1).abs() > 0.2).float().mean())


def test_an_averaged_reference_moves_by_a_batchs_share_of_its_span():
    policy = policy_for(masked_noise)
    _, batch = collect(masked_noise, policy, 10, 100)
    pull = {"kl_coef": 0.1, "reference_every": 400, "average_reference": True}
    learner = learner_for(policy, ppo(lr=0.0, batch_size=100, **pull))
    first = flat(learner.policy.network.actor.parameters()).detach().clone()
    later = flat(shaken(learner.policy, 1, 0.1).network.actor.parameters()).detach().clone()
    update(learner, batch)
    assert_close(flat(learner._reference.network.actor.parameters()), 0.75 * first + 0.25 * later)


@pytest.mark.parametrize(("legal", "weight"), [(3, 3), (4, 4), (10, 4)])
def test_many_legal_actions_share_the_barrier_of_four(legal, weight):
    policy = marl.Policy(Box(0, 1, (1,)), Discrete(10))
    rows = {"obs": np.zeros((1, 1), np.float32), "mask": np.arange(10)[None] < legal}
    barrier = policy.distribution(rows, policy(rows)).log_barrier()
    assert barrier.item() == pytest.approx(weight * np.log(legal))


@pytest.mark.parametrize("recurrent", MEMORIES)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (a2c, {}),
        (ppo, {"minibatch_size": 50, "epochs": 2, "kl_coef": 0.1}),
        (marl.DQN, {"minibatch_size": 50, "warmup": 0, "replay_ratio": 1.5}),
    ],
)
def test_microbatches_bound_the_rows_and_change_nothing(kind, settings, recurrent):
    head = "dueling_q" if kind is marl.DQN else "actor_critic"
    # Several steps are taken, and at ReLU's kink a weight's last bit changes the next gradient.
    policy = policy_for(masked_noise, head, recurrent=recurrent, activation="tanh")
    _, batch = collect(masked_noise, policy, 10, 100)
    gradients = []
    for size in (None, 7, 23):
        sizes = []

        def note(policy, rows, outputs, sizes=sizes):
            sizes.append(len(rows))
            return torch.zeros(len(rows))

        shared = {"batch_size": 100, "sequence_length": 5, "max_grad_norm": 0.05}
        algo = kind(**settings, **shared, microbatch_size=size, extra_loss=note)
        learner = learner_for(policy, algo)
        update(learner, batch)
        gradients.append(flat(learner.step.gradients))
        assert max(sizes) <= size if size else len(sizes) == learner.step.count
        assert learner.step.norm > 0.05
        assert_same_gradient(gradients[-1], gradients[0])


@pytest.mark.parametrize("recurrent", MEMORIES[1:])
@pytest.mark.parametrize("length", [1, 3, 50])
def test_replayed_sequences_give_the_sampled_log_probabilities(recurrent, length):
    policy = policy_for(masked_noise, recurrent=recurrent, frames=2, previous_reward=True)
    for batch in collect(masked_noise, policy, 1, 17, 80):
        sequences = batch.sequences(length).shuffled(np.random.default_rng(0))
        rows = sequences.batch
        distribution = policy.distribution(rows, policy(rows, sequences.lengths))
        assert_close(distribution.log_prob_and_entropy(rows["action"])[0], rows["log_prob"])
    assert batch["terminated"].any() and batch["truncated"].any()


@pytest.mark.parametrize("recurrent", MEMORIES)
def test_an_update_sees_the_very_policy_that_acted(recurrent):
    """Though weights and input statistics move between batches, and lives run across cuts."""
    gaps = []

    def note(policy, rows, outputs):
        distribution = policy.distribution(rows, outputs)
        log_prob, _ = distribution.log_prob_and_entropy(rows["action"])
        gaps.append(np.abs(log_prob.detach().numpy() - rows["log_prob"]).max())
        return 0 * log_prob

    net = marl.Net(recurrent=recurrent, normalise="always")
    algo = a2c(batch_size=30, lr=0.01, extra_loss=note)
    with marl.Trainer(masked_noise, algo, net=net, num_envs=2, device="cpu") as trainer:
        metrics = trainer.train(200)
    assert len(gaps) == metrics["update"] and max(gaps[1:]) < 1e-5


@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        (a2c(batch_size=40), 1),
        (a2c(batch_size=40, microbatch_size=3), 1),
        (ppo(batch_size=40, minibatch_size=20, microbatch_size=3, epochs=3), 6),
    ],
)
def test_gradient_steps_per_batch(algo, steps):
    policy = policy_for(masked_noise)
    learner = learner_for(policy, algo)
    for number, batch in enumerate(collect(masked_noise, policy, 40, 40), start=1):
        update(learner, batch, 40 * number)
        assert learner.step.count == steps * number


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_lives_of_2_5_and_9_ticks_put_16_rows_in_the_loss(recurrent):
    seen = []

    def note(policy, rows, outputs):
        seen.extend(zip(rows["episode"], rows["life"], rows["t"], strict=True))
        return outputs.value * 0

    env = Timeline("a dies at 2, b dies at 5, c dies at 9")
    algo = ppo(batch_size=16, minibatch_size=5, epochs=1, extra_loss=note)
    with marl.Trainer(env, algo, net=marl.Net(recurrent=recurrent), num_envs=1) as trainer:
        trainer.train(16)
    assert sorted(seen) == [(0, life, t) for life, n in enumerate([2, 5, 9]) for t in range(n)]

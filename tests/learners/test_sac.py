import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import marl
from marl.algorithms.sac import loss as losses
from marl.algorithms.sac.learner import SACLearner
from marl.algorithms.sac.networks import PreparedNetworks
from marl.algorithms.sac.policy import SquashedPolicy, squashed_sample
from marl_envs.native import Kind
from tests.learners.helpers import assert_same_gradient, flat
from tests.learners.tasks import Task
from tests.policies.helpers import Noise, assert_close, plain_mlp, shaken, weights

ACTIONS = spaces.Box(np.float32([-1, 10]), np.float32([3, 11]))
QUICK = {"batch_size": 32, "minibatch_size": 32, "warmup": 0, "replay_ratio": 2}
EVERY_ROW = slice(None), slice(None)
TINY = marl.Net(hidden=(16, 8))


def noise():
    return Noise(action=ACTIONS)


class Aim(Task):
    """Give the number on show, from 1 to 5. Agents die at random, and others are born."""

    slots, ticks, features = 8, 20, 2

    def __init__(self, pay=1.0, wage=0.0):
        self.pay, self.wage = pay, wage
        self.kinds = [Kind("agent", spaces.Box(0, 9, (2,)), spaces.Box(0, 6, (1,)))]

    def step(self, worlds, orders):
        actions = np.zeros(self.flags.shape)
        for part in orders:
            actions[part.world, part.slot] = part.action[:, 0]
        self.tick[worlds] += 1
        self._advance(worlds, actions)

    def play(self, worlds, acted, actions, number, fate):
        reward = self.wage - self.pay * np.abs(actions - self.obs[worlds, :, 0])
        return ~acted, fate < 0.1, reward, np.stack([1 + 4 * number, 0 * fate], axis=-1)


class Recall(Aim):
    """The number, 2 or 4, is shown at birth only, and asked for at the second decision."""

    def play(self, worlds, acted, actions, number, fate):
        asked = self.obs[worlds, :, 1] > 0
        reward = -np.abs(actions - self.secret[worlds]) * asked
        self.secret[worlds] = np.where(acted, self.secret[worlds], 2 + 2 * (number < 0.5))
        obs = np.stack([self.secret[worlds] * ~acted, self.age[worlds] == 1], axis=-1)
        return ~acted, asked, reward, obs


def greedy_error(env, policies):
    """The mean distance from the right number, per decision that was paid."""
    lives = marl.evaluate(env, policies, episodes=8, greedy=True, seed=99).lives
    paid = [life["length"] // (2 if env is Recall else 1) for life in lives]
    return -sum(life["return"] for life in lives) / sum(paid)


def trained_learner(algo, net=TINY, steps=200):
    with marl.Trainer(noise, algo, net=net, num_envs=2) as trainer:
        trainer.train(steps)
        learner = trainer._learner_group.learners["agent"]
    for seed, module in enumerate((learner.trained, learner.target_critic)):
        shaken(module, seed)
    learner._share_statistics()
    return learner


def test_the_density_is_that_of_a_squashed_gaussian():
    logits, noise = torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(0)).double() / 2
    action, log_density = squashed_sample(logits, noise[:, :2])
    deviation = (-5 + 7 / (1 + 0.4 * (-logits[:, 2:]).exp())).exp()
    squashed = TransformedDistribution(Normal(logits[:, :2], deviation), TanhTransform())
    assert_close(log_density, squashed.log_prob(action).sum(dim=1))
    assert squashed_sample(torch.tensor([[90.0, 9.0]]), torch.ones(1, 1))[1].isfinite().all()


def test_the_losses_on_hand_worked_numbers():
    q, log_density = torch.tensor([[1.0, 5.0], [2.0, 3.0]]), torch.tensor([-2.0, 4.0])
    assert losses.soft_value(q, log_density, 0.5).tolist() == [2, 1]
    assert losses.actor_loss(q, log_density, 0.5).tolist() == [-2, -1]
    assert losses.critic_loss(q, torch.tensor([0.0, 1.0])).tolist() == [2.5, 10]
    assert losses.temperature_loss(torch.tensor(3.0), log_density, -1).tolist() == [9, -9]


def test_targets_equal_a_plain_reference_through_deaths_truncation_and_cuts(monkeypatch):
    rows, remember = {}, SACLearner.remember

    def noted(learner, rollout):
        rows.update({(row.life, row.t): row for row in rollout.batch.transitions()})
        remember(learner, rollout)

    monkeypatch.setattr(SACLearner, "remember", noted)
    learner = trained_learner(marl.SAC(**QUICK | {"batch_size": 5}, gamma=0.9), steps=120)
    columns, policy = learner.replay.table.columns, learner.policy
    starts = np.flatnonzero(columns["next"] >= 0)
    noises = copy.deepcopy(learner.rng).standard_normal((len(starts), 2, 2), np.float32)
    centre, spread = learner.critic.value_normaliser.units()
    learner._temperature_unit = learner.reward_units.units()[1] / spread
    learner.loss(learner.replayed(starts), None, EVERY_ROW)
    temperature = learner.log_temperature.exp().item() * np.std([r.reward for r in rows.values()])

    expected, endings = [], set()
    for start, drawn in zip(starts, torch.from_numpy(noises), strict=True):
        life, t = columns["life"][start], columns["t"][start]
        path = [rows[life, t + k] for k in range(3) if (life, t + k) in rows]
        target = sum(0.9**k * row.reward for k, row in enumerate(path))
        if not path[-1].terminated:
            outputs = policy({"obs": path[-1].next_obs[None]})
            action, log_density = squashed_sample(outputs.logits, drawn[:1])
            inputs = torch.cat([outputs.features, action], dim=1)
            q = min(plain_mlp(head, inputs).item() for head in learner.target_critic.heads)
            bonus = temperature * (-log_density.item() - learner.entropy)
            target += 0.9 ** len(path) * (centre + spread * q + bonus)
        expected.append(target)
        endings.add((path[-1].terminated, path[-1].truncated, len(path) < 3))
    assert {(True, False, True), (False, True, True), (False, False, True)} <= endings
    assert_close(centre + spread * learner._found[-1][1], np.array(expected), 1e-4)


@pytest.mark.parametrize("net", [TINY, marl.Net(activation="tanh", frames=2, previous_action=True)])
@pytest.mark.parametrize("compiles", [False, True])
def test_each_loss_trains_only_its_own_weights(net, compiles):
    learner = trained_learner(marl.SAC(**QUICK), net)
    drawn = learner.replayed(np.flatnonzero(learner.replay.table.columns["next"] >= 0))
    critics = learner.critic, learner.target_critic
    prepared = PreparedNetworks.of(learner.policy, *critics, learner.step, drawn)
    with torch.no_grad():
        in_torch, _ = learner.estimates(drawn, *EVERY_ROW)
        for pair in zip(prepared.estimates(slice(None)), in_torch, strict=True):
            assert_close(*pair, 1e-4)
    learner.step._max_norm = np.inf
    learner.step(
        [EVERY_ROW], lambda part: learner.loss(drawn, prepared if compiles else None, part), 0.0
    )
    stepped = dict(zip(learner.trained.parameters(), learner.step.gradients, strict=True))
    policy, heads, log_temperature = learner.policy, learner.critic.heads, learner.log_temperature
    outputs, temperature = policy(drawn.batch), log_temperature.exp().item()

    def q(action):
        inputs = torch.cat([outputs.features, action], dim=1)
        return [plain_mlp(head, inputs)[:, 0] for head in heads]

    action, log_density = squashed_sample(outputs.logits, drawn.noise[1])
    own_losses = {
        heads: sum(0.5 * (each - learner._found[-1][1]) ** 2 for each in q(drawn.action)),
        policy: temperature * learner._temperature_unit * log_density - torch.minimum(*q(action)),
        learner.trained[2]: -log_temperature * (log_density.detach() - 2),
    }
    for module, own in own_losses.items():
        expected = torch.autograd.grad(own.mean(), list(module.parameters()), retain_graph=True)
        assert_same_gradient(flat(map(stepped.get, module.parameters())), flat(expected))


def test_a_frozen_layer_stays_and_the_others_learn_as_in_torch():
    def trained(fused):
        with marl.Trainer(noise, marl.SAC(**QUICK), net=TINY, num_envs=2, fused=fused) as trainer:
            first = trainer.policies["agent"].network.actor.linears[0].requires_grad_(False)
            before = weights(first)
            trainer.train(100)
        assert torch.equal(weights(first), before)
        return weights(trainer.policies["agent"])

    assert_close(trained(True), trained(False), 1e-4)


@pytest.mark.parametrize("args", [{}, {"pay": 1e4}, {"pay": 1e-4}])
def test_it_learns_under_churn_at_any_scale_and_tunes_its_entropy(args):
    algo = marl.SAC(minibatch_size=64, replay_ratio=8, lr=5e-3, warmup=256, gamma=0.5)
    with marl.Trainer(Aim, algo, net=marl.Net(hidden=(32, 32)), env_args=args) as trainer:
        metrics = trainer.train(6000)
    assert greedy_error(Aim, trainer.policies) < 0.15
    assert metrics["policy/agent/entropy"] == pytest.approx(-1, abs=0.3)


def test_a_memory_recalls_what_a_plain_net_cannot():
    quick = {"minibatch_size": 128, "replay_ratio": 6, "lr": 1e-2, "warmup": 256, "burn_in": 0}
    errors, algo = [], marl.SAC(gamma=0.0, n_step=1, temperature=0.05, **quick)
    for recurrent in ("gru", None):
        net = marl.Net(hidden=(32,), recurrent=recurrent, memory_size=16)
        with marl.Trainer(Recall, algo, net=net) as trainer:
            trainer.train(7000)
        errors.append(greedy_error(Recall, trainer.policies))
    assert errors[0] < 0.3 and errors[1] > 0.9


class Echo(Aim):
    """The reward is the mean of the numbers that an agent's teammates see."""

    slots = 3

    def play(self, worlds, acted, actions, number, fate):
        seen = self.obs[worlds, :, 0] * acted
        mates = np.maximum(acted.sum(axis=1, keepdims=True) - 1, 1)
        reward = (seen.sum(axis=1, keepdims=True) - seen) / mates
        return ~acted, fate < 0.1, reward, np.stack([1 + 4 * number, 0 * fate], axis=-1)


def test_a_central_critic_finds_the_teammates_of_rows_in_a_ring_that_wraps():
    errors, settings = {}, {"replay_size": 600, "minibatch_size": 64, "replay_ratio": 3}
    for critic in ("central", "local"):
        algo = marl.SAC(critic=critic, gamma=0.0, n_step=1, lr=1e-2, warmup=0, **settings)
        with marl.Trainer(Echo, algo, net=marl.Net(hidden=(16,))) as trainer:
            errors[critic] = trainer.train(3000)["policy/agent/td_loss"]
            if team := trainer._learner_group.learners["agent"].critic.team:
                assert len(team.history) < 1600
    assert errors["central"] < 0.05 and errors["local"] > 0.4


def test_microbatches_change_nothing():
    found = []
    for size in (None, 7):
        algo = marl.SAC(**QUICK, microbatch_size=size, critic="central")
        with marl.Trainer(noise, algo, net=marl.Net(activation="tanh"), num_envs=2) as trainer:
            trainer.train(64)
        found.append(weights(trainer.policies["agent"]))
    assert_close(*found, 1e-4)


def test_a_stored_policy_plays_as_it_did(tmp_path):
    with marl.Trainer(noise, marl.SAC(**QUICK), net=TINY, out=tmp_path, num_envs=2) as trainer:
        trainer.train(100)
    obs = {"agent_0": np.ones(5, np.float32)}
    action = marl.Player(trainer.policies, greedy=True).act(obs, {})["agent_0"]
    assert ACTIONS.contains(action)
    loaded = marl.Player(marl.load(tmp_path), greedy=True)
    assert loaded.act(obs, {})["agent_0"].tolist() == action.tolist()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (spaces.Discrete(3), "needs a Box"),
        (spaces.Tuple([ACTIONS, spaces.Discrete(2)]), "needs a Box"),
        (spaces.Box(0, np.inf, (2,)), "leaves open"),
    ],
)
def test_other_action_spaces_are_refused_with_the_cause(action, cause):
    with pytest.raises(marl.SettingsError, match=cause):
        marl.Trainer(Noise, marl.SAC(), env_args={"action": action}).train(1)


@pytest.mark.parametrize(
    ("algo", "kind"), [(marl.PPO(), SquashedPolicy), (marl.SAC(), marl.Policy)]
)
def test_a_policy_of_the_other_kind_is_refused(algo, kind):
    policy = kind(noise().obs, ACTIONS)
    with pytest.raises(marl.SettingsError, match="cannot train 'agent'"):
        marl.Trainer(noise, algo, policies={"agent": policy}).train(1)

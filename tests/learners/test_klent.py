import dataclasses

import numpy as np
import pytest
import torch

import marl
from marl.algorithms.klent.learner import expected_sarsa_returns, regularised_greedy
from marl.data.batch import with_columns
from marl.kernels.gate import set_fused
from marl.policies.policy import seeded
from marl_envs import make_native
from tests.learners.helpers import assert_same_gradient, flat, learner_for, update
from tests.policies.helpers import plain_mlp, shaken

GAME = "fast/tictactoe-v3"


def test_the_improved_policy_by_hand():
    log_p, advantage = torch.tensor([[0.2, 0.8, 1.0]]).log(), torch.tensor([[np.log(16), 0, 9]])
    legal = torch.tensor([[True, True, False]])
    # With a = b = 1 the odds are the roots of p * exp(A), which are 3.2 and 0.8.
    found = regularised_greedy(log_p, advantage.float(), legal, 1.0, 1.0)
    np.testing.assert_allclose(found, [[2 / 3, 1 / 3, 0]], atol=1e-6)


def test_returns_by_hand():
    reward, value, advantage = np.array([[1.0, 2, 0], [5, 3, 10], [7, -1, 99]])
    following, ended = np.array([1, 2, -1]), np.zeros(3, np.bool_)
    found = expected_sarsa_returns(reward, value, advantage, following, ended, 0.5, 0.2)
    assert found[:2] == pytest.approx([1 + 0.5 * (3 + 0.2 * (7 - 2)), 2 + 0.5 * 10])
    ended[1] = True
    found = expected_sarsa_returns(reward, value, advantage, following, ended, 0.5, 0.2)
    assert found[:2] == pytest.approx([1 + 0.5 * 3, 2])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Watched(marl.KLENT):
    batches = []  # noqa: RUF012

    def rewards(self, policy, batch):
        self.batches.append(batch)
        return batch["reward"]


def one_batch(**options):
    algo = Watched(batch_size=3000, opening_moves=4)
    with marl.League(GAME, algo, num_envs=64, device="cpu", **options) as league:
        league.train(1)
    return league.policies["main"], algo.batches.pop()


def test_openings_have_each_length_equally_often_and_only_in_self_play():
    _, batch = one_batch(matchmaking="latest")
    moves = 9 - batch["mask"].sum(axis=1)
    # The other player's row is left out if a random move follows, as in openings of 2, 3 and 4.
    left_out = [batch["in_opening"][moves == ply].mean() for ply in range(5)]
    assert left_out == pytest.approx([0.3, 0.2, 0.1, 0, 0], abs=0.07)
    uniform = np.isclose(batch["log_prob"], -np.log(9 - moves), atol=1e-6)
    # Only one of the two players is random.
    at_random = [uniform[moves == ply].mean() for ply in range(1, 5)]
    assert at_random == pytest.approx([0.3, 0.2, 0.1, 0], abs=0.07)
    assert not batch["in_opening"][batch["epsilon"] == 1].any()
    assert not one_batch(matchmaking="uniform")[1]["in_opening"].any()


def test_agents_keep_their_own_id_codes_with_openings():
    _, batch = one_batch(matchmaking="latest", net=marl.Net(agent_id=True))
    second = (9 - batch["mask"].sum(axis=1)) % 2 == 1
    codes = [np.unique(batch["agent_id"][seat], axis=0) for seat in (second, ~second)]
    assert [len(each) for each in codes] == [1, 1] and (codes[0] != codes[1]).any()


def test_the_compiled_update_equals_the_plain_one_and_ignores_the_returns_of_openings():
    policy, batch = one_batch(matchmaking="latest")

    def gradient(batch, fused=True, **settings):
        set_fused(policy, fused)
        with seeded(0):
            learner = learner_for(policy, marl.KLENT(lr=0, td_lambda=0, **settings))
            torch.nn.init.normal_(learner.advantages.linears[-1].weight, std=0.05)
        metrics = update(learner, batch)
        return flat(learner.step.gradients), metrics

    (found, logged), (expected, plain) = (
        gradient(batch),
        gradient(batch, False, microbatch_size=300),
    )
    assert_same_gradient(found, expected)
    assert logged == pytest.approx(plain, rel=1e-4)

    spoilt = with_columns(batch, reward=batch["reward"] + 9 * batch["in_opening"])
    assert_same_gradient(gradient(spoilt)[0], gradient(batch)[0])


def test_the_gradient_is_that_of_the_published_loss():
    policy, batch = one_batch(matchmaking="latest")
    algo = marl.KLENT(lr=0, epochs=1, minibatch_size=2**20, max_grad_norm=1e9)
    learner = learner_for(policy, algo)
    head, network = shaken(learner.advantages, 1, 0.05), learner.policy.network
    seen, loss = [], learner._loss
    learner._loss = lambda *given: seen.append(given) or loss(*given)
    learner.step.count = 1
    learner.observe_inputs = lambda batch: None
    update(learner, batch)

    ((_, entropy_coef, kl_coef, (rows, _)),) = seen
    features, legal = network.encoder.encode(rows["obs"]), torch.tensor(rows["mask"])
    log_p = plain_mlp(network.actor, features).masked_fill(~legal, -1e9).log_softmax(dim=1)
    advantage, old = plain_mlp(head, features), log_p.detach()
    q = plain_mlp(network.critic, features) + advantage - (old.exp() * advantage).sum(1, True)
    error = q[np.arange(len(rows)), rows["action"]] - torch.tensor(rows["target"])
    wanted = ((kl_coef * old + q.detach()) / (entropy_coef + kl_coef)).softmax(dim=1)
    total = 0.5 * error**2 * torch.tensor(~rows["in_opening"]) - (wanted * log_p).sum(dim=1)
    expected = torch.autograd.grad(total.mean(), [*network.parameters(), *head.parameters()])
    assert_same_gradient(flat(learner.step.gradients), flat(expected))


def test_it_refuses_continuous_actions():
    env = make_native("fast/simple_spread-v4", continuous_actions=True).kinds[0]
    with pytest.raises(marl.SettingsError, match="KLENT needs Discrete actions"):
        marl.KLENT().check_policy("main", marl.Policy(env.observation_space, env.action_space))

"""Acting in numpy and learning in torch describe the same distribution."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from torch.distributions import Categorical, Normal, kl_divergence

import marl
from marl.policies.distribution import Distribution, sample_actions
from marl.worlds.codecs import ActionCodec
from tests.policies.helpers import UNIT_BOX, Noise, assert_close, collect

MIXED = ActionCodec(Tuple([Box(-1, 1, (2,)), MultiDiscrete([2, 3])]))
MASK = np.array([1, 1, 1, 0, 1], bool)


def plain_parts(outputs, log_std):
    logits = outputs[:, :5].masked_fill(~torch.tensor(MASK), -np.inf)
    choices = [Categorical(logits=part) for part in logits.split([2, 3], dim=1)]
    return [*choices, *(Normal(outputs[:, 5 + i], log_std[i].exp()) for i in range(2))]


def test_mixed_actions_against_torch_distributions():
    rng, mask = np.random.default_rng(0), np.tile(MASK, (20, 1))
    outputs = torch.from_numpy(rng.standard_normal((2, 20, 7), np.float32))
    log_std = torch.tensor([[-1.0, 0.5], [0.0, 0.2]])
    ours, other = (Distribution(MIXED, outputs[i], log_std[i], mask, True) for i in range(2))
    plain, plain_other = (plain_parts(outputs[i], log_std[i]) for i in range(2))
    actions, sampled = sample_actions(
        MIXED, outputs[0].numpy(), log_std[0].numpy(), mask, np.zeros(20), False, rng
    ).values()
    expected = sum(part.log_prob(torch.tensor(actions[:, i])) for i, part in enumerate(plain))
    log_prob, entropy = ours.log_prob_and_entropy(actions)
    assert_close(sampled, expected)
    assert_close(log_prob, expected)
    assert_close(entropy, sum(part.entropy() for part in plain))
    assert_close(ours.kl(other), sum(map(kl_divergence, plain, plain_other)))


def draw(codec, outputs, log_std, mask, epsilon, greedy, rows=40_000):
    outputs, mask = np.tile(np.float32(outputs), (rows, 1)), np.tile(mask, (rows, 1))
    rng = np.random.default_rng(0)
    decided = sample_actions(codec, outputs, log_std, mask, np.full(rows, epsilon), greedy, rng)
    return decided["action"], decided["log_prob"]


def test_draws_have_the_stated_frequencies():
    outputs, log_std = [0, np.log(3), 0, 9, np.log(4), 2, -1], np.log(np.float32([0.5, 2]))
    actions, _ = draw(MIXED, outputs, log_std, MASK, 0.0, False)
    assert actions.mean(axis=0) == pytest.approx([0.75, 2 * 0.8, 2, -1], abs=0.03)
    assert actions[:, 2:].std(axis=0) == pytest.approx([0.5, 2], rel=0.02)
    assert 1 not in actions[:, 1]
    assert (draw(MIXED, outputs, log_std, MASK, 0.0, True)[0] == [1, 2, 2, -1]).all()


def test_exploring_replaces_the_whole_action():
    codec = ActionCodec(MultiDiscrete([2, 3]))
    actions, log_prob = draw(codec, [0, 1, 0, 9, 1], None, MASK, 0.4, True)
    chances = {(0, 0): 0.1, (0, 2): 0.1, (1, 0): 0.1, (1, 2): 0.7}
    for action, chance in chances.items():
        taken = (actions == action).all(axis=1)
        assert taken.mean() == pytest.approx(chance, abs=0.01)
        assert np.exp(log_prob[taken]) == pytest.approx(chance)


@pytest.mark.parametrize("head", ["q", "dueling_q"])
@pytest.mark.parametrize(
    ("mask", "chances"), [([0, 1, 1], [0, 0.95, 0.05]), ([0, 0, 0], np.array([28, 1, 1]) / 30)]
)
def test_epsilon_is_spread_over_legal_actions(head, mask, chances):
    policy = marl.Policy(UNIT_BOX, Discrete(3), head=head)
    policy.network.actor.linears[-1].bias.data[:] = torch.tensor([2, 1, 0])
    policy.evaluation_epsilon = 0.1
    assert policy.probabilities(np.zeros(5), {"action_mask": mask}) == pytest.approx(chances)


def test_box_actions_start_inside_their_bounds():
    low, high = np.float32([100, 5, -np.inf, -np.inf, 7]), np.float32([300, np.inf, -9, np.inf, 7])
    space = Box(low, high)
    policy = marl.Policy(UNIT_BOX, space)
    (batch,) = collect(lambda: Noise(action=space), policy, 300)
    actions = batch["action"]
    assert (((actions > low) & (actions < high)).mean(axis=0)[:4] > 0.6).all()
    assert actions[:, 0].std() == pytest.approx(100, rel=0.15)
    log_prob, _ = policy.distribution(batch, policy(batch)).log_prob_and_entropy(actions)
    assert_close(log_prob, batch["log_prob"])

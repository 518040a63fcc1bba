"""The compiled paths equal plain torch, in outputs and in gradients."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import marl
from marl.kernels import dense, layers
from marl.policies.distribution import Distribution
from marl.policies.memory import Memory
from marl.policies.mlp import MLP
from marl.policies.policy import seeded_build
from marl.policies.set_encoders import pool
from marl.policies.stack import Stack
from marl.worlds.codecs import ActionCodec
from tests.policies.helpers import assert_close, plain_mlp, shaken

WIDTHS = [(5, 3), (1, 1, 1), (7, 13, 65, 3), (17, 64, 64, 5), (100, 80, 17), (131, 144, 7, 70)]


def floats(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def assert_same_function(found, expected, wrt, rng):
    weight = floats(rng, *expected.shape) / max(len(expected), 1)
    assert_close(found, expected)
    gradients = (torch.autograd.grad((y * weight).sum(), wrt) for y in (found, expected))
    for one, other in zip(*gradients, strict=True):
        assert_close(one, other)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("rows", [0, 1, 137])
def test_mlp(widths, activation, rows):
    rng = np.random.default_rng(0)
    mlp = shaken(seeded_build(lambda: MLP(widths, activation, 1.0), 0), size=0.05)
    inputs = floats(rng, widths[0], rows).T.requires_grad_()
    assert_same_function(mlp(inputs), plain_mlp(mlp, inputs), [inputs, *mlp.parameters()], rng)


@pytest.mark.parametrize("widths", [*WIDTHS[-2:], (97, 5)])
@pytest.mark.parametrize("rows", [1, 137])
@pytest.mark.parametrize("density", [0.0, 0.1, 0.9])
@pytest.mark.parametrize("standardised", [False, True])
def test_mlp_on_inputs_that_are_mostly_zeros(widths, rows, density, standardised):
    rng = np.random.default_rng(0)
    mlp = shaken(seeded_build(lambda: MLP(widths, "tanh", 1.0), 0), size=0.05)
    inputs = floats(rng, rows, widths[0]) * torch.tensor(rng.random((rows, widths[0])) < density)
    inputs = (inputs + standardised * floats(rng, widths[0])).requires_grad_()
    if rows > 1:
        assert (layers.sparse_form(inputs.detach().numpy()) is layers.DENSE) == (density > 0.5)
    assert_same_function(mlp(inputs), plain_mlp(mlp, inputs), [inputs, *mlp.parameters()], rng)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("widths", [(5, 9), (17, 33, 20, 70)])
def test_mlp_at_listed_outputs(widths, fused):
    rng = np.random.default_rng(0)
    mlp = shaken(seeded_build(lambda: MLP(widths, "tanh", 1.0), 0), size=0.05)
    mlp.fused, inputs = fused, floats(rng, 40, widths[0]).requires_grad_()
    listed = torch.tensor(rng.integers(-1, widths[-1], (40, 6)))
    expected = plain_mlp(mlp, inputs).gather(1, listed.clamp(min=0)) * (listed >= 0)
    assert_same_function(mlp.at(inputs, listed), expected, [inputs, *mlp.parameters()], rng)


def test_pooling():
    rng = np.random.default_rng(0)
    members, owners = floats(rng, 9, 4).round().requires_grad_(), torch.tensor([0, 3, 1] * 3)
    # Torch lets a maximum of exactly 0 tie with the empty row that it is written into.
    both = [pool(members + 0.5, owners, 5, fused) for fused in (True, False)]
    assert_same_function(*both, [members], rng)


def test_tanh_over_its_whole_range():
    values = np.r_[np.linspace(-12, 12, 20_001), 1e-20, 1e30, -np.inf].astype(np.float32)
    found = values[:, None].copy()
    dense.activate(found.reshape(-1), found.size, False)
    np.testing.assert_allclose(found[:, 0], np.tanh(values), rtol=1e-6)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nan_is_not_hidden(activation):
    mlp = seeded_build(lambda: MLP((3, 16, 2), activation, 1.0), 0)
    assert mlp(torch.tensor([[0, np.nan, 0]])).isnan().all()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(("rows", "options"), [(1, 1), (30, 2), (30, 21)])
def test_categorical(fused, masked, rows, options):
    rng = np.random.default_rng(0)
    logits, actions = (3 * floats(rng, rows, options)).requires_grad_(), rng.choice(options, rows)
    mask = rng.random((rows, options)) < (0.5 if masked else 1)
    mask[np.arange(rows), actions] = True
    ours = Distribution(
        ActionCodec(Discrete(options)), logits, None, mask if masked else None, fused
    )
    plain = torch.distributions.Categorical(logits=logits.masked_fill(~torch.tensor(mask), -np.inf))
    expected = torch.stack([plain.log_prob(torch.tensor(actions)), plain.entropy()], dim=1)
    found = torch.stack(ours.log_prob_and_entropy(actions), dim=1)
    assert_same_function(found, expected, [logits], rng)


@pytest.mark.parametrize(
    "space",
    [Box(-1, 1, (3,)), MultiDiscrete([2, 4]), Tuple([Box(0, 1, (2,)), Discrete(3)])],
    ids=str,
)
def test_any_action_space_and_illegal_actions_too(space):
    rng, codec = np.random.default_rng(0), ActionCodec(space)
    outputs = floats(rng, 30, codec.mask_width + codec.reals).requires_grad_()
    log_std = (0.3 * floats(rng, codec.reals)).requires_grad_() if codec.reals else None
    mask, actions = rng.random((30, codec.mask_width)) < 0.7, codec.random(30, None, rng)
    both = [
        torch.stack(
            Distribution(codec, outputs, log_std, mask, fused).log_prob_and_entropy(actions)
        )
        for fused in (True, False)
    ]
    wrt = [outputs, log_std] if codec.reals else [outputs]
    assert_same_function(*(each.T.clamp(min=-100) for each in both), wrt, rng)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("bound", [1, 100])
def test_each_row_of_a_stack_runs_its_own_policy(widths, activation, bound):
    rng = np.random.default_rng(0)
    space = Box(-bound, bound, widths[:1], np.float32)
    net = marl.Net(hidden=widths[1:-1], activation=activation)

    def make(seed):
        policy = shaken(marl.Policy(space, Discrete(widths[-1]), net, seed=seed), seed, 0.05)
        seen = rng.normal(seed, 1 + seed, (20, widths[0])).astype(np.float32)
        policy.network.encoder.observe([seen], (), lambda sums: sums)
        return policy

    policies = {member: make(member) for member in (4, 0, 9, 2)}
    stack = Stack(policies[0].network)
    for member, policy in policies.items():
        stack.put(member, policy.network)
    policies[9] = make(1)
    stack.put(9, policies[9].network)

    obs = rng.uniform(-bound, bound, (40, widths[0])).astype(np.float32)
    obs[rng.random(obs.shape) < 0.4] = 0
    members = rng.choice(list(policies), len(obs))
    found = stack.logits(obs, members)
    for member, policy in policies.items():
        own = members == member
        assert_close(
            found[own], plain_mlp(policy.network.actor, policy.network.encoder.encode(obs[own]))
        )
    assert stack.logits(obs[:0], members[:0]).shape == (0, widths[-1])


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("sequences", [1, 5, 150])
def test_the_memory_against_torchs_own(kind, sequences):
    rng = np.random.default_rng(0)
    memory, lengths = seeded_build(lambda: Memory(7, 32, kind), 0), rng.integers(1, 6, sequences)
    rows = floats(rng, lengths.sum(), 7).requires_grad_()
    state = floats(rng, sequences, memory.state_size).requires_grad_()
    found = []
    for memory.fused in (True, False):
        found.append(torch.cat([part.flatten() for part in memory(rows, state, lengths)])[:, None])
    assert_same_function(*found, [rows, state, *memory.parameters()], rng)

"""Kernels check no bounds, so a bad index or shape must be refused before it reaches one."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import marl
from marl.algorithms.common.losses import advantages
from marl.kernels.gate import set_fused
from marl.policies.set_encoders import pool
from marl.policies.stack import Stack

PAIR, FOUR, ROWS = Box(-1, 1, (2,)), Discrete(4), {"obs": np.zeros((3, 2), np.float32)}
REFUSED = (ValueError, IndexError, RuntimeError)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("space", "actions", "cause"),
    [
        (FOUR, [4, 1, 2], "the action 4 is outside"),
        (FOUR, [0, -1, 2], "the action -1 is outside"),
        (FOUR, [0, 1.5, 2], "the action 1.5 is outside"),
        (FOUR, [0, 1], r"shape \[3\], not \[2\]"),
        (FOUR, [0] * 900, r"shape \[3\], not \[900\]"),
        (MultiDiscrete([2, 3]), [[0, 0], [2, 0], [0, 0]], r"the action \[2 0\] is outside"),
        (Tuple([FOUR, PAIR]), [[9, 0.0, 0]] * 3, "is outside"),
        (PAIR, [[0.0]] * 3, r"shape \[3, 2\], not \[3, 1\]"),
    ],
)
def test_actions(space, actions, cause, fused):
    set_fused(policy := marl.Policy(PAIR, space), fused)
    with pytest.raises(ValueError, match=cause):
        policy.distribution(ROWS, policy(ROWS)).log_prob_and_entropy(np.array(actions))


@pytest.mark.parametrize("shape", [(2, 4), (3, 2), (4,)])
def test_masks(shape):
    policy = marl.Policy(PAIR, FOUR)
    with pytest.raises(ValueError, match="the action mask must have the shape"):
        policy.distribution({"mask": np.ones(shape, np.bool_)}, policy(ROWS))


def test_logits_of_a_subclass():
    class Narrow(marl.Policy):
        def forward(self, *args, **kwargs):
            outputs = super().forward(*args, **kwargs)
            return marl.Outputs(outputs.features, outputs.logits.repeat(1, 50))

    policy = Narrow(PAIR, FOUR)
    for call in (
        lambda: policy.distribution(ROWS, policy(ROWS)),
        lambda: policy.probabilities(np.zeros(2)),
    ):
        with pytest.raises(ValueError, match="logits must have the shape"):
            call()


@pytest.mark.parametrize(
    ("space", "net", "obs"),
    [
        (PAIR, {}, np.zeros((3, 500), np.float32)),
        (PAIR, {}, np.zeros((3, 1), np.float32)),
        (PAIR, {"normalise": "never"}, np.zeros((3, 500), np.float32)),
        (FOUR, {}, np.array([0, 4])),
        (FOUR, {}, np.array([0, -1])),
        (MultiDiscrete([2, 3]), {}, np.array([[2, 0], [0, 0]])),
        (Box(0, 1, (3, 3, 2), np.int8), {"patterns": 16}, np.ones((2, 3, 3, 9), np.int8)),
    ],
)
def test_observations(space, net, obs):
    with pytest.raises(REFUSED, match=r"shape|options"):
        marl.Policy(space, FOUR, marl.Net(**net))({"obs": obs})


@pytest.mark.parametrize(
    ("lengths", "state"),
    [([2, 900], (2, 16)), ([1, 1], (2, 16)), ([4, -1], (2, 16)), ([1, 2], (1, 16)), ([3], (1, 2))],
)
def test_sequences(lengths, state):
    policy = marl.Policy(PAIR, FOUR, marl.Net(recurrent="gru", memory_size=16))
    with pytest.raises(REFUSED, match=r"lengths|the state"):
        policy(ROWS, np.array(lengths), state=torch.zeros(state))


def test_weights_of_another_shape():
    policy = marl.Policy(PAIR, FOUR)
    stack = Stack(policy.network)
    policy.network.actor.linears[1].weight.data = torch.zeros(2, 2)
    for call in (lambda: policy(ROWS), lambda: stack.put(0, policy.network)):
        with pytest.raises(REFUSED, match="shape"):
            call()


@pytest.mark.parametrize(("width", "members"), [(900, [2]), (2, [0]), (2, [3]), (2, [2, 2])])
def test_stacks(width, members):
    network = marl.Policy(PAIR, FOUR).network
    stack = Stack(network)
    stack.put(2, network)
    with pytest.raises((ValueError, IndexError)):
        stack.logits(np.zeros((1, width), np.float32), np.array(members))


def test_owners_and_listed_outputs():
    with pytest.raises(IndexError, match="from 0 to 1, but one is 2"):
        pool(torch.zeros(2, 3), torch.tensor([0, 2]), 2, fused=True)
    with pytest.raises(IndexError, match="from -1 to 3, but one is 4"):
        marl.Policy(PAIR, FOUR).network.actor.at(torch.zeros(1, 2), torch.tensor([[4]]))


@pytest.mark.parametrize(("values", "following"), [(3, [1, 3, -1]), (2, [1, 2, -1]), (3, [1, -1])])
def test_links_between_records(values, following):
    with pytest.raises((ValueError, IndexError), match="must"):
        advantages(np.zeros(3), np.zeros(values), np.array(following), np.zeros(3, bool), 1.0, 1.0)

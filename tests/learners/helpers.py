"""Learners on their own, fed with a sampler's batches."""

import copy

import torch

import marl
from marl.learners.communicator import Communicator
from marl.learners.dqn import DQNLearner
from marl.learners.on_policy import OnPolicyLearner


def learner_for(policy, algo):
    """Trains a copy of the policy."""
    kind = DQNLearner if isinstance(algo, marl.DQN) else OnPolicyLearner
    return kind("main", copy.deepcopy(policy), algo, Communicator(), 0)


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_gradient(found, expected):
    assert expected.norm() > 0.01
    assert (found - expected).norm() <= 1e-5 * expected.norm()

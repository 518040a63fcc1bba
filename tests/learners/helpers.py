"""Learners on their own, fed with a sampler's batches."""

import copy

import torch

from marl.algorithms.common.learner import LearnerContext
from marl.algorithms.common.update import run_update
from marl.distributed.communicator import Communicator
from marl.sampling.rollout_loop import Rollout
from marl.settings.task import Task


def learner_for(policy, algo, comm=None):
    """Trains a copy of the policy."""
    own = copy.deepcopy(policy)
    return algo.make_learner(
        LearnerContext("main", own, algo.for_task(Task()), comm or Communicator(), 0)
    )


def update(learner, batch, steps=0):
    return run_update(learner, {"main": Rollout(batch)}, steps)


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_gradient(found, expected):
    assert expected.norm() > 0.01
    assert (found - expected).norm() <= 1e-5 * expected.norm()

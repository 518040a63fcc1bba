"""Muon, against its definition in terms of singular values."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from marl.algorithms.common import muon
from marl.algorithms.common.step import GradientStep
from marl.distributed.communicator import Communicator
from marl.policies.mlp import MLP
from marl.policies.policy import seeded_build
from tests.policies.helpers import weights

ROWS = torch.from_numpy(np.random.default_rng(0).standard_normal((5, 11, 3), np.float32))


def by_svd(matrix):
    """Newton-Schulz iterations keep the singular vectors, and put the values through a quintic."""
    left, values, right = np.linalg.svd(np.float64(matrix), full_matrices=False)
    values = values / (np.linalg.norm(values) + 1e-6)
    for _ in range(muon._ITERATIONS):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(2, 2), (5, 3), (3, 37), (64, 64), (130, 17), (9, 200)])
@pytest.mark.parametrize("scale", [0.0, 1e-3, 1e4])
def test_both_forms_equal_the_svd(shape, scale):
    rng = np.random.default_rng(0)
    direction, before = scale * rng.standard_normal(shape, "f4"), rng.standard_normal(shape, "f4")
    direction[-1] = 0  # A dead unit.
    expected, weight = by_svd(direction), before.flatten()
    assert muon.orthogonalised(torch.tensor(direction)).numpy() == pytest.approx(expected, abs=2e-4)
    muon.compiled_step(weight, direction.ravel(), shape[0], 0.5)
    assert weight.reshape(shape) == pytest.approx(before - 0.5 * expected, abs=2e-4)


def test_weak_directions_move_about_as_far_as_strong_ones():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.standard_normal((9, 4)), full_matrices=False)
    moved = muon.orthogonalised(torch.tensor(left * [20, 8, 3, 1] @ right)).numpy()
    assert left.T @ moved @ right.T == pytest.approx(np.eye(4), abs=0.35)


def layers(fused):
    module = seeded_build(lambda: MLP((3, 6, 4, 1), "tanh", 1.0), 0)
    module.fused = fused
    return module


def filters():
    parts = nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1)
    return nn.Sequential(*parts)


def error_of(module):
    return lambda rows: (module(rows)[:, 0] - rows[:, 0]).square()


@pytest.mark.parametrize(
    "build",
    [lambda: layers(True), lambda: layers(False), lambda: seeded_build(filters, 0)],
    ids=["compiled", "torch", "convolution"],
)
def test_a_step_moves_matrices_by_nesterov_momentum_and_the_rest_by_adam(build):
    ours, plain, lr, momentum = build(), build(), 0.02, 0.7
    plain.fused = False
    step = GradientStep("main", ours, Communicator(), 0.5, "muon", momentum)
    running = {each: 0.0 for each in plain.parameters() if each.dim() > 1 and len(each) > 1}
    rest = [each for each in plain.parameters() if each not in running]
    adam = torch.optim.Adam(rest, lr, betas=(momentum, 0.999), eps=1e-5)
    for rows in ROWS:
        plain.zero_grad()
        error_of(plain)(rows).mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
        for matrix in running:
            gradient = matrix.grad.flatten(1).numpy()
            running[matrix] = momentum * running[matrix] + (1 - momentum) * gradient
            ahead = momentum * running[matrix] + (1 - momentum) * gradient
            matrix.data -= muon.STEP_SCALE * lr * torch.tensor(by_svd(ahead)).view_as(matrix)
        step(rows.split([4, 7]), error_of(ours), lr)
        torch.testing.assert_close(weights(ours), weights(plain), atol=2e-4, rtol=0)


def test_a_restored_step_keeps_its_momentum():
    first = layers(True)
    step = GradientStep("main", first, Communicator(), 0.5, "muon")
    step(ROWS[:3], error_of(first), 0.1)
    second = copy.deepcopy(first)
    restored = GradientStep("main", second, Communicator(), 0.5, "muon")
    restored.load_state_dict(step.state_dict())
    step(ROWS[3:], error_of(first), 0.1)
    restored(ROWS[3:], error_of(second), 0.1)
    assert torch.equal(weights(first), weights(second))

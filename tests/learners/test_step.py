"""The one gradient step, against torch's own optimiser."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import marl
from marl.algorithms.common.step import GradientStep, microbatches
from marl.distributed.communicator import Communicator
from marl.policies.mlp import MLP
from marl.policies.policy import seeded_build
from tests.policies.helpers import assert_close, weights

ROWS = torch.from_numpy(np.random.default_rng(0).standard_normal((6, 11, 3), np.float32))


def network():
    return seeded_build(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), 0)


def error_of(module):
    return lambda rows: (module(rows)[:, 0] - rows[:, 0]).square()


@pytest.mark.parametrize("max_norm", [0.05, 100.0])
@pytest.mark.parametrize("sizes", [[11], [1, 7, 3]])
@pytest.mark.parametrize("compiled", [True, False])
def test_it_is_adam_with_one_clip_of_the_mean_gradient(max_norm, sizes, compiled):
    ours, plain = (seeded_build(lambda: MLP((3, 4, 1), "tanh", 1.0), 0) for _ in range(2))
    ours.fused, plain.fused = compiled, False
    step = GradientStep("main", ours, Communicator(), max_norm)
    adam = torch.optim.Adam(plain.parameters(), eps=1e-5)
    for number, rows in enumerate(ROWS):
        lr = adam.param_groups[0]["lr"] = 0.1 / (1 + number)
        adam.zero_grad()
        error_of(plain)(rows).mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
        adam.step()
        step(rows.split(sizes), error_of(ours), lr)
        assert step.norm == pytest.approx(norm.item(), rel=1e-4)
        assert_close(weights(ours), weights(plain))


def test_a_restored_step_carries_on_exactly():
    first = network()
    step = GradientStep("main", first, Communicator(), 0.5)
    step(ROWS[:3], error_of(first), 0.1)
    second = copy.deepcopy(first)
    restored = GradientStep("main", second, Communicator(), 0.5)
    restored.load_state_dict(step.state_dict())
    step(ROWS[3:], error_of(first), 0.1)
    restored(ROWS[3:], error_of(second), 0.1)
    assert torch.equal(weights(first), weights(second)) and restored.count == 2


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: loss * np.nan, lambda loss: loss + np.inf, lambda loss: (loss * 0).sqrt()],
    ids=["nan", "infinite loss", "finite loss, nan gradient"],
)
def test_a_bad_or_empty_step_changes_nothing(spoil):
    module, twin = network(), network()
    step, clean = (GradientStep("main", each, Communicator(), 0.5) for each in (module, twin))
    with pytest.raises(marl.TrainingError, match=r"'main'.*not finite"):
        step(ROWS, lambda rows: spoil(error_of(module)(rows)), 0.1)
    step([], error_of(module), 0.1)
    assert torch.equal(weights(module), weights(twin)) and step.count == 0
    step(ROWS, error_of(module), 0.1)
    clean(ROWS, error_of(twin), 0.1)
    assert torch.equal(weights(module), weights(twin))


def test_microbatches_hold_whole_sequences():
    lengths = np.array([3, 1, 4, 9, 2, 2, 1])
    groups = [lengths[part].tolist() for part in microbatches(lengths, 4)]
    assert groups == [[3, 1], [4], [9], [2, 2], [1]]


class Slope(torch.autograd.Function):
    """The identity, whose backward pass starts another one, as an implicit layer's does."""

    @staticmethod
    def forward(ctx, values, module):
        ctx.module = module
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            torch.autograd.grad(ctx.module(ROWS[0]).sum(), list(ctx.module.parameters()))
        return gradient, None


def penalised(module, rows):
    rows = rows.clone().requires_grad_()
    (slope,) = torch.autograd.grad(module(rows).sum(), rows, create_graph=True)
    return slope.square().sum(dim=1) + module(rows)[:, 0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda module, rows: (module(rows) * module(2 * rows))[:, 0],
        lambda module, rows: module(rows)[:, 0] + module.linears[0].weight.square().sum(),
        lambda module, rows: Slope.apply(module(rows)[:, 0], module),
        lambda module, rows: module.frozen_call(module(rows).expand(-1, 3))[:, 0],
        penalised,
    ],
    ids=["two passes", "weight decay", "nested backward", "frozen pass", "gradient penalty"],
)
@pytest.mark.parametrize("change", [None, "hook", "frozen layer"])
def test_compiled_layers_give_torchs_gradient_whatever_the_loss_does(loss, change):
    found = []
    for fused in (True, False):
        module = seeded_build(lambda: MLP((3, 4, 1), "tanh", 1.0), 0)
        module.fused = fused
        if change == "hook":
            module.linears[1].weight.register_hook(lambda gradient: 3 * gradient)
        trained = module.linears[1] if change == "frozen layer" else module
        step = GradientStep("main", trained, Communicator(), 100.0)
        step(ROWS[:2], functools.partial(loss, module), 0.1)
        found.append(torch.cat([gradient.flatten() for gradient in step.gradients]))
    assert found[1].norm() > 0.1
    assert_close(*found)

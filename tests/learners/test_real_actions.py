"""A Gaussian's spread stays within a Box's bounds, however wide they are."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

import marl
from marl.kernels.gate import set_fused
from marl.policies.serialization import policy_from_tree, policy_to_tree
from marl.runs.migrations import upgrade_policy
from tests.learners.helpers import learner_for, update
from tests.named import ppo
from tests.policies.helpers import UNIT_BOX, Noise, collect
from tests.training.runs import SMALL

NET = marl.Net(hidden=(8,))
SEEN = {"obs": np.zeros((1, 5), np.float32)}


def box(low, high):
    return Box(np.float32(low), np.float32(high))


def test_the_overshoot_is_worked_by_hand():
    policy = marl.Policy(UNIT_BOX, Tuple([Discrete(2), box([2, -np.inf], [6, np.inf])]), NET)
    with torch.no_grad():
        policy.log_std[:] = np.log(0.5)
    outputs = marl.Outputs(torch.zeros(2, 1), torch.tensor([[9.0, 9, 4, 99], [9, 9, 7, 99]]))
    # The deviation is 1, and a uniform action's variance is 4/3. The open part costs nothing.
    expected = [1 / 2 / (4 / 3), (1 + 3**2) / 2 / (4 / 3)]
    assert policy.overshoot(outputs).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("start", [-2.0, 0.2])
def test_the_entropy_bonus_alone_leads_to_the_spread_of_a_uniform_action(start, fused):
    actions = box([2, -np.inf], [6, np.inf])
    set_fused(policy := marl.Policy(UNIT_BOX, actions, NET), fused)
    with torch.no_grad():
        policy.log_std[:] = start
    (batch,) = collect(lambda: Noise(action=actions), policy, 24)
    algo = ppo(entropy_coef=1e4, lr=0.05, momentum=0.5, epochs=100, max_grad_norm=1e9)
    update(learner := learner_for(policy, algo), batch)
    bounded, unbounded = learner.policy.log_std.tolist()
    assert np.exp(bounded) == pytest.approx(3**-0.5, rel=0.05) and unbounded > start + 1


@pytest.mark.parametrize(("low", "high"), [(0, 2e7), (-3e12, 1e12), (1e24, 3e24)])
def test_wide_bounds_are_played_and_learned_as_narrow_ones(low, high):
    def trained(low, high):
        env_args, algo = {"action": box([low], [high])}, ppo(batch_size=48, lr=0.01)
        policies = {"agent": marl.Policy(UNIT_BOX, env_args["action"], NET)}
        with marl.Trainer(Noise, algo, policies=policies, env_args=env_args, **SMALL) as trainer:
            trainer.train(90)
        stored = policy_from_tree(policy_to_tree(trainer.policies["agent"]), "agent", None)
        (rows,) = collect(lambda: Noise(**env_args), stored, 100)
        return (rows["action"] - np.float64(low)) / (high - low)

    assert trained(low, high) == pytest.approx(trained(-1, 1), abs=1e-3)


def test_a_policy_of_an_earlier_format_keeps_its_units():
    tree = policy_to_tree(marl.Policy(UNIT_BOX, box([0], [2e7]), NET))
    assert policy_from_tree(tree, "new", None)(SEEN).logits.item() == pytest.approx(1e7, rel=0.1)
    del tree["widest_bound"]
    upgrade_policy(tree)
    stored_again = policy_to_tree(policy_from_tree(tree, "old", None))
    assert policy_from_tree(stored_again, "old", None)(SEEN).logits.item() < 2

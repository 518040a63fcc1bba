import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import marl
from marl.policies.normaliser import InputNormaliser, Moments, PopArt
from tests.policies.helpers import FOUR, Noise, assert_close, policy_for


def alone(sums):
    return sums


def test_moments_in_pieces_are_those_of_the_whole():
    values = np.random.default_rng(0).normal([1e6, 0], [1, 1e-3], (100, 2))
    moments = Moments(2)
    for piece in np.split(values, [0, 1, 40, 40]):
        moments.update(piece, alone)
    assert moments.mean.numpy() == pytest.approx(values.mean(axis=0))
    assert moments.variance.numpy() == pytest.approx(values.var(axis=0))


def test_chosen_columns_are_standardised_and_clipped():
    normaliser = InputNormaliser(np.array([True, False, True]))
    normaliser.observe(np.float32([[8, 50, 0.1], [12, 70, 0.1]]), alone)
    found = normaliser(torch.tensor([[13, 1000, 0.1], [-1000, -3, 0.1]]))
    assert_close(found, [[1.5, 1000, 0], [-5, -3, 0]])


@pytest.mark.parametrize(
    ("mode", "copies", "expected"),
    [
        ("auto", 31, [3, 1, 1]),
        ("auto", 32, [1, 1, 1]),
        ("always", 32, [3, 1, 1]),
        ("never", 1, [1, 10, 0.01]),
    ],
)
def test_which_columns_are_chosen(mode, copies, expected):
    space = Box(np.float32([-1, 0, 0] * copies), np.float32([1, 10, 0.01] * copies))
    encoder = marl.Policy(space, FOUR, marl.Net(normalise=mode)).network.encoder
    encoder.observe([np.float32([[0, 0, 0] * copies, [0.5, 10, 0.01] * copies])], (), alone)
    assert_close(encoder.encode(space.high[None])[0], expected * copies)


@pytest.mark.parametrize(
    ("gamma", "terminated", "expected"),
    [(0.9, [0, 0], -20), (0.9, [0, 1], -4 / 1.1), (0.5, [1, 1], -2), (1.0, [0, 0], -200)],
)
def test_an_untrained_critic_starts_at_the_constant_that_fits(gamma, terminated, expected):
    normaliser = PopArt()
    normaliser.guess(np.array([-1.0, -3.0]), np.array(terminated, bool), gamma, alone)
    assert normaliser.units()[0] == pytest.approx(expected)
    normaliser.observe(np.array([4.0, 6.0]), alone)
    normaliser.guess(np.array([9.0]), np.array([True]), gamma, alone)
    assert normaliser.units() == (5, 1)


@pytest.mark.parametrize("head", ["actor_critic", "q", "dueling_q"])
def test_values_survive_a_change_of_units(head):
    policy, rng = policy_for(Noise, head), np.random.default_rng(0)
    rows = {"obs": rng.uniform(-1, 1, (9, 5)).astype(np.float32)}

    def values():
        outputs, (centre, spread) = policy(rows), policy.value_normaliser.units()
        return centre + spread * (outputs.value if head == "actor_critic" else outputs.logits)

    policy.observe_targets(rng.normal(3, 2, 50), alone)
    before, logits = values(), policy(rows).logits
    policy.observe_targets(rng.normal(-40, 9, 200), alone)
    assert policy.value_normaliser.units()[1] > 9
    assert_close(values(), before)
    assert torch.equal(policy(rows).logits, logits) == (head == "actor_critic")


def test_an_untrained_critic_starts_at_the_mean_target():
    policy = marl.Policy(Noise().obs, FOUR)
    policy.observe_targets(np.array([99.0, 101.0]), alone)
    assert policy.value_normaliser.units() == (100, 1)
    assert policy({"obs": np.ones((1, 5), np.float32)}).value == 0


def test_overflow_is_refused_and_changes_nothing():
    moments = Moments(1)
    with pytest.raises(marl.TrainingError, match="too large"):
        moments.update(np.array([[1e200], [-1e200]]), alone)
    assert (moments.count, moments.mean, moments.variance) == (0, 0, 1)


def test_brightening_never_merges_the_values_of_a_channel_with_a_low_bound():
    high = np.broadcast_to(np.array([255, 10], np.uint8), (32, 32, 2))
    policy = marl.Policy(Box(0, high, dtype=np.uint8), FOUR)
    pictures = np.zeros((2, 32, 32, 2), np.uint8)
    pictures[0, ..., 1], pictures[1, ..., 1] = 6, 10
    policy.observe_inputs({"obs": pictures, "t": np.zeros(2)}, lambda sums: sums)
    assert not torch.equal(*policy({"obs": pictures}).features)

"""Envs wrapped by SuperSuit train unchanged."""

import dataclasses

import pytest
import supersuit as ss
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.butterfly import cooperative_pong_v6

from tests.policies.test_spaces import SMALL_PPO, assert_trains


def test_pixels_reduced_resized_and_stacked():
    def env():
        grey = ss.color_reduction_v0(
            cooperative_pong_v6.parallel_env(max_cycles=9, render_mode="rgb_array"), mode="B"
        )
        return ss.frame_stack_v2(ss.resize_v1(grey, 40, 32), 3)

    # Pong pays a constant. With a discount, the critic's first guess would leave nothing to learn.
    (policy,) = assert_trains(env, dataclasses.replace(SMALL_PPO, gamma=1.0)).values()
    assert policy.observation_space == Box(0, 255, (32, 40, 3), "uint8")


@pytest.mark.parametrize("form", ["parallel_env", "env"])
def test_stacked_vectors(form):
    policies = assert_trains(
        lambda: ss.frame_stack_v1(getattr(simple_spread_v4, form)(max_cycles=5), 2), SMALL_PPO
    )
    assert policies["agent"].observation_space.shape == (36,)


def test_padding_and_an_indicator_let_unlike_agents_share_a_policy():
    def env():
        unlike = simple_speaker_listener_v4.parallel_env(max_cycles=5)
        return ss.agent_indicator_v0(ss.pad_action_space_v0(ss.pad_observations_v0(unlike)))

    (policy,) = assert_trains(env, SMALL_PPO, assign={"*": "both"}).values()
    assert policy.observation_space.shape == (11 + 2,) and policy.action_space == Discrete(5)

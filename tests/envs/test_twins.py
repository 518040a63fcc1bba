"""The particle and foraging twins, against the envs that they copy."""

import numpy as np
import pytest

from marl.testing import assert_same_env
from marl_envs import numpy_rng
from tests.envs.twins import PARTICLES, Forgetful, foraging_arguments, particle_arguments

FORAGING = "fast/Foraging-8x8-2p-2f-coop-v3"


@pytest.mark.parametrize("seed", [0, 1, 2**31 - 1, 2**32, 2**63 - 1])
def test_the_compiled_generator_draws_as_numpy_does(seed):
    ours, numpys = numpy_rng.default_rng(seed), np.random.default_rng(seed)
    for size in range(1, 40):
        assert numpy_rng.integers(ours, 3, 3 + size) == numpys.integers(3, 3 + size)
        assert numpy_rng.uniform(ours, -0.9, 0.9) == numpys.uniform(-0.9, 0.9)
        assert numpy_rng.permutation(ours, size).tolist() == numpys.permutation(size).tolist()
        assert numpy_rng.integers(ours, 0, 3 * 2**30) == numpys.integers(3 * 2**30)  # often redrawn


@pytest.mark.parametrize("twin", PARTICLES)
def test_particles_play_as_mpe2_over_random_arguments(twin):
    assert_same_env(twin, PARTICLES[twin], ticks=60)
    for seed in range(4 if "speaker" in twin or "reference" in twin else 16):
        arguments = particle_arguments(twin, np.random.default_rng(seed))
        assert_same_env(twin, PARTICLES[twin], arguments, ticks=30, seed=seed)


def test_foraging_plays_as_lbforaging_over_random_arguments():
    for seed in range(30):
        arguments = foraging_arguments(np.random.default_rng(seed))
        assert_same_env(FORAGING, Forgetful, arguments, ticks=80, seed=seed)

"""The particle and foraging twins, against the envs that they copy."""

import numpy as np
import pytest

from marl.errors import SettingsError
from marl.testing import assert_same_env
from marl.worlds import EnvSource
from marl_envs import Orders, make_native, numpy_rng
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
    for seed in range(4 if "speaker" in twin or "reference" in twin else 12):
        arguments = particle_arguments(twin, np.random.default_rng(seed))
        assert_same_env(twin, PARTICLES[twin], arguments, ticks=30, seed=seed)


def test_foraging_plays_as_lbforaging_over_random_arguments():
    for seed in range(30):
        arguments = foraging_arguments(np.random.default_rng(seed))
        assert_same_env(FORAGING, Forgetful, arguments, ticks=80, seed=seed)


@pytest.mark.parametrize(
    ("twin", "arguments"),
    [
        ("fast/simple_spread-v4", {"N": 1}),
        ("fast/simple_tag-v4", {"num_adversaries": 6, "num_obstacles": 0}),
    ],
)
def test_success_ends_the_episode_as_in_mpe2(twin, arguments):
    arguments = arguments | {"terminate_on_success": True, "max_cycles": 5}
    env, seeds = make_native(twin, **arguments), np.arange(500)
    env.allocate(len(seeds))
    env.reset(seeds, seeds)
    env.step(seeds, [])  # Nobody moves in the first tick, whatever the actions.
    lucky = env.observe(seeds).done
    assert 0 < len(lucky) < 100
    assert_same_env(twin, PARTICLES[twin], arguments, ticks=12, seed=int(lucky[0]))


@pytest.mark.parametrize("task", ["8x8-2p-2f-coop", "2s-10x10-3p-3f", "2s-5x5-4p-1f-coop"])
def test_a_foraging_id_means_what_it_means_to_lbforaging(task):
    original = f"lbforaging:Foraging-{task}-v3"
    assert_same_env(f"fast/Foraging-{task}-v3", original, ticks=110, fresh=True)


@pytest.mark.parametrize(
    ("task", "v1", "levels"),
    [("", False, {1, 2, 3, 4}), ("", True, {1, 2, 3}), ("-coop", False, {4}), ("-coop", True, {4})],
)
def test_food_levels_by_the_rule_of_each_version(task, v1, levels):
    name, seeds = f"fast/Foraging-8x8-2p-2f{task}-v3", np.arange(100)
    env = make_native(name, min_player_level=2, v1_food_levels=v1)
    env.allocate(len(seeds))
    env.reset(seeds, seeds)
    assert set(env.observe(seeds).groups[0].obs[:, [2, 5]].ravel()) == levels


def play(env, worlds, ticks):
    """What these worlds report. An action depends on the tick, the world and the slot alone."""
    reported = []
    for tick in range(ticks):
        orders = []
        for group in env.observe(worlds).groups:
            action = (tick * tick + group.world + 2 * group.slot) % env.kinds[
                group.kind
            ].action_space.n
            orders.append(
                Orders(kind=group.kind, world=group.world, slot=group.slot, action=action)
            )
        env.step(worlds, orders)
        for group in env.observe(worlds).groups:
            columns = group.world, group.slot, group.number, group.flags, group.reward, group.obs
            reported += np.column_stack(columns).tolist()
    return reported


@pytest.mark.parametrize("twin", [*PARTICLES, FORAGING])
def test_worlds_are_independent_and_resume_exactly(twin):
    every, some = np.arange(4), np.array([1, 3])
    env, resumed = make_native(twin), make_native(twin)
    env.allocate(4), resumed.allocate(4)
    env.reset(every, every + 7)
    play(env, every, 5)
    resumed.restore(env.save())
    expected = [row for row in play(env, every, 20) if row[0] in some]
    assert play(resumed, some, 20) == expected
    picture = resumed.render(1)
    assert np.array_equal(picture, env.render(1))
    assert picture.dtype == np.uint8 and not np.array_equal(picture, resumed.render(3))


@pytest.mark.parametrize(
    ("twin", "arguments"),
    [
        ("fast/simple_spread-v4", {"curriculum": True}),
        ("fast/simple_spread-v4", {"continuous_actions": "false"}),
        ("fast/simple_spread-v4", {"radius": 0}),
        ("fast/simple_tag-v4", {"knn_mode": "nearest"}),
        ("fast/simple_tag-v4", {"num_good": 0}),
        ("fast/simple_reference-v3", {"benchmark_data": True}),
        ("fast/simple_speaker_listener-v4", {"local_ratio": 0.5}),
        (FORAGING, {"grid_observation": True}),
        (FORAGING, {"field_size": (8, 10)}),
        (FORAGING, {"players": 65}),
        (FORAGING, {"max_player_level": [2, 2, 2]}),
        (FORAGING, {"min_food_level": 3, "force_coop": False}),
        (FORAGING, {"v1_food_levels": True, "max_food_level": 3}),
    ],
)
def test_what_a_twin_cannot_do_is_refused_by_name(twin, arguments):
    name = next(iter(arguments))
    with pytest.raises(SettingsError, match=f"(Error: .*|no setting '){name}"):
        EnvSource(twin, arguments).make()

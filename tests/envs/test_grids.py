"""What skirmish, the ecosystem and frontier all promise."""

import hashlib
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pettingzoo
import pytest
from pettingzoo import test as official

from marl_envs import ACTS, BORN, ENDED, TERMINATED, TRUNCATED, make_native
from marl_envs.rng import below, new_streams, uniform
from tests.envs.driving import (
    ECOSYSTEM,
    FRONTIER,
    SKIRMISH,
    entries,
    orders_for,
    run,
    scramble,
    started,
)

SMALL = {SKIRMISH: {"max_cycles": 60}, ECOSYSTEM: {"size": 10, "predators": 4, "max_cycles": 60}}
SMALL[FRONTIER] = {"max_cycles": 60}
each = pytest.mark.parametrize("env_id", list(SMALL))


def face(api, env_id, **settings):
    return pettingzoo.make(api, env_id, **SMALL[env_id], **settings)


@each
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoo_accepts_both_faces(env_id):
    official.parallel_api_test(face("parallel", env_id), num_cycles=100)
    official.parallel_seed_test(lambda: face("parallel", env_id))
    official.api_test(face("aec", env_id), num_cycles=100)
    official.seed_test(lambda: face("aec", env_id), num_cycles=30)
    if env_id != FRONTIER:
        official.state_test(face("aec", env_id), face("parallel", env_id))


def as_row(obs):
    if not isinstance(obs, dict):
        return obs[None]
    return np.array([tuple(obs.values())], [(key, "f4", part.shape) for key, part in obs.items()])


def scrambled(obs, info):
    return scramble(as_row(obs), info["action_mask"][None] > 0)[0]


@each
def test_faces_agree_with_the_arrays_tick_for_tick(env_id):
    native = started(env_id, [9, 5], **SMALL[env_id])
    parallel, aec = face("parallel", env_id), face("aec", env_id)
    obs, infos = parallel.reset(seed=5)
    aec.reset(seed=5)
    rewards, terminated, truncated = (dict.fromkeys(obs, blank) for blank in (0.0, False, False))
    for tick in run(native, [1]):
        expected = {
            f"{native.teams[team]}_{number}": (flags & ENDED, *rest)
            for (team, number), (flags, *rest) in entries(tick, 1).items()
        }
        assert expected == {
            agent: (
                TERMINATED * terminated[agent] + TRUNCATED * truncated[agent],
                rewards[agent],
                as_row(obs[agent]).tobytes(),
                infos[agent]["action_mask"].tobytes(),
            )
            for agent in obs
        }
        for _ in range(len(expected)):
            agent = aec.agent_selection
            seen, reward, ended, cut, info = aec.last()
            flags = TERMINATED * ended + TRUNCATED * cut
            assert expected.pop(agent)[:3] == (flags, reward, as_row(seen).tobytes())
            aec.step(None if flags else scrambled(seen, info))
        if parallel.agents:
            assert parallel.outcome() is None
            actions = {agent: scrambled(obs[agent], infos[agent]) for agent in parallel.agents}
            obs, rewards, terminated, truncated, infos = parallel.step(actions)
    assert parallel.agents == aec.agents == []
    scores = dict(zip(native.teams, native.outcome(np.array([1]))[0], strict=True))
    assert parallel.outcome() == aec.outcome() == scores


@each
def test_ticks_keep_the_protocol(env_id):
    env = started(env_id, range(8), **SMALL[env_id])
    living, ids, late_births, early_deaths = {}, set(), 0, 0
    for time, tick in enumerate(run(env, range(8))):
        listed = {}
        for group in tick.groups:
            assert (np.diff(group.world) >= 0).all()
            assert (np.abs(group.obs.view(np.float32)) <= 1).all()
            assert env_id == FRONTIER or (group.reward >= 0).all()
            columns = (group.world, group.slot, group.team, group.number, group.flags)
            for world, slot, team, number, flags in np.column_stack(columns).tolist():
                agent = (world, team, number)
                assert (world, slot) not in listed
                assert bool(flags & ACTS) != bool(flags & ENDED)
                assert not (world in tick.done and flags & ACTS)
                if flags & BORN:
                    assert (world, slot) not in living and agent not in ids
                    ids.add(agent)
                    late_births += time > 0
                else:
                    assert living.pop((world, slot)) == agent
                early_deaths += bool(flags & ENDED) and world not in tick.done
                listed[world, slot] = agent if flags & ACTS else None
        assert not living, "a life had no entry"
        living = {place: agent for place, agent in listed.items() if agent}
    assert late_births > 0 and early_deaths > 0 and not living


@each
def test_a_world_ignores_its_neighbours_and_its_past(env_id):
    alone = [entries(tick, 0) for tick in run(started(env_id, [7], **SMALL[env_id]), [0])]
    env, worlds = started(env_id, [1, 2, 3], **SMALL[env_id]), np.arange(3)
    list(itertools.islice(run(env, worlds), 25))
    env.reset(np.array([1]), np.array([7]))
    together = [entries(tick, 1) for tick in run(env, worlds)]
    assert [tick for tick in together if tick] == alone
    assert alone[0] != entries(started(env_id, [8], **SMALL[env_id]).observe(worlds[:1]), 0)


@each
def test_restore_resumes_exactly(env_id):
    env, worlds = started(env_id, [1, 2], **SMALL[env_id]), np.arange(2)
    for _ in range(20):
        env.step(worlds, orders_for(env.observe(worlds)))
    saved = env.save()
    future = [entries(tick, 1) for tick in run(env, worlds)]
    fresh = make_native(env_id, **SMALL[env_id])
    fresh.allocate(2)
    fresh.restore(saved)
    assert [entries(tick, 1) for tick in run(fresh, worlds)] == future
    fresh.allocate(3)
    with pytest.raises(ValueError, match="number of worlds"):
        fresh.restore(saved)


@each
def test_a_pickled_face_plays_on(env_id):
    env = face("parallel", env_id)
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    actions = dict.fromkeys(env.agents, (1, 1) if env_id == FRONTIER else 1)
    np.testing.assert_equal(twin.step(actions), env.step(actions))


@pytest.mark.parametrize(
    ("env_id", "digest"),
    [
        (SKIRMISH, "58807ed93f93e568"),
        (ECOSYSTEM, "f02c868a7c7bcf85"),
        (FRONTIER, "0b7ebd3fbbf9dc94"),
    ],
)
def test_a_recorded_episode_pins_the_version(env_id, digest):
    """Once released, a change that moves a digest needs a new version in the env's id."""
    record = hashlib.sha256()
    for tick in run(started(env_id, range(4)), range(4)):
        for group in tick.groups:
            for column in (group.team, group.number, group.flags, group.mask):
                record.update(column.astype("<i8").tobytes())
            for column in (group.obs.view(np.float32), group.reward):
                record.update(np.rint(column.astype(float) * 1009).astype("<i8").tobytes())
    assert record.hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        (SKIRMISH, {}),
        (SKIRMISH, {"units": 1000}),
        (ECOSYSTEM, {}),
        (ECOSYSTEM, {"size": 2}),
        (FRONTIER, {}),
    ],
)
def test_frames_keep_their_size_and_follow_the_play(env_id, settings):
    env = started(env_id, [0], **settings)
    first, second = (env.render(0) for _ in itertools.islice(run(env, [0]), 2))
    assert first.dtype == np.uint8 and first.shape == second.shape and first.shape[2] == 3
    board = slice(first.shape[0] // 2, None)
    assert (first[board] != second[board]).any()


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        (SKIRMISH, {"units": 0}, "units must be a whole number from 1"),
        (SKIRMISH, {"units": True}, "units"),
        (SKIRMISH, {"max_cycles": 2.5}, "max_cycles"),
        (SKIRMISH, {"respawn_delay": 0}, "respawn_delay"),
        (ECOSYSTEM, {"size": "big"}, "size"),
        (ECOSYSTEM, {"cover": float("nan")}, "cover must be a number from 0 to 1"),
        (ECOSYSTEM, {"predators": 0}, "predators"),
        (ECOSYSTEM, {"size": 3, "prey": 6, "predators": 4}, "do not fit"),
        (FRONTIER, {"units": 2}, "units must be a whole number from 3"),
        ("churn/skirmsh-v0", {}, "Did you mean 'churn/skirmish-v0'"),
    ],
)
def test_bad_settings_are_named(env_id, settings, message):
    with pytest.raises(ValueError, match=message):
        make_native(env_id, **settings)


def test_importing_the_package_is_light():
    code = "import sys, marl_envs; print({'numba', 'torch', 'marl', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_streams_are_splitmix64_and_separate():
    streams = new_streams(2)
    assert {below(streams, 1, 3) for _ in range(100)} == {0, 1, 2}
    for published in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F):
        assert uniform(streams, 0) == (published >> 11) / 2**53

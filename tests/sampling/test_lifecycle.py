"""The sampler, held to the plain reference of marl.testing for the rules in docs/lifecycle.md."""

import warnings
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marl
from marl.sampling.episodes import Episodes
from marl.testing import Timeline, assert_transitions, timelines
from marl.testing.values import fingerprint

STYLES = ("parallel", "aec", "rllib")
pytestmark = pytest.mark.filterwarnings("ignore:env .*the agent (left|has ended)")


def collect(timeline, style, cuts, policies=None, **options):
    """The rows of each cut. The env insists on the types that we promise it."""
    env = getattr(Timeline(f"{timeline.text}, the env is strict", timeline.name), f"{style}_env")
    with marl.Sampler(env, policies or {"main": marl.Random()}, **options) as sampler:
        return [
            [row for batch in sampler.collect(cut).values() for row in batch.transitions()]
            for cut in cuts
        ]


def joined(cuts):
    return [row for cut in cuts for row in cut]


def in_order(rows):
    rows = sorted(rows, key=lambda row: (row.life, row.t))
    return [fingerprint([getattr(row, field.name) for field in fields(row)]) for row in rows]


@pytest.mark.parametrize("style", STYLES)
def test_every_scenario(churn_scenario, style):
    cuts = [1, 2, 5 * churn_scenario.decisions]
    rows = joined(collect(churn_scenario, style, cuts, num_envs=2, keep_infos=True))
    assert_transitions(rows, churn_scenario)
    assert all(row.info is not None and row.next_info is not None for row in rows)
    assert {(row.world, row.episode) for row in rows} >= {(0, 0), (0, 1), (1, 0), (1, 1)}


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    timeline=timelines(mixed_spaces=True),
    cuts=st.lists(st.integers(1, 12), max_size=8),
    num_envs=st.integers(1, 3),
    keep_infos=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_random_timelines_in_random_cuts(style, timeline, cuts, num_envs, keep_infos, seed):
    options = {"num_envs": num_envs, "keep_infos": keep_infos, "seed": seed}
    cuts = [*cuts, num_envs * (timeline.decisions + 1)]
    pieces = collect(timeline, style, cuts, **options)
    assert all(len(piece) >= cut for piece, cut in zip(pieces, cuts, strict=True))
    rows = joined(pieces)
    assert_transitions(rows, timeline)
    (at_once,) = collect(timeline, style, [len(rows)], **options)
    assert in_order(rows) == in_order(at_once)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(timeline=timelines(), cut=st.integers(1, 5))
def test_each_life_keeps_its_own_policy_and_memory(style, timeline, cut):
    def new_bot(agent, rng):
        seen = set()

        def bot(obs, info):
            tag, _, life = (obs["observation"] if isinstance(obs, dict) else obs)[:3]
            seen.add((tag, life))
            assert len(seen) == 1
            return 0

        return bot

    def assign(agent):
        return "bot" if str(agent)[-1] in "ac02" else "random"

    policies = {"bot": marl.Scripted.per_life(new_bot), "random": marl.Random()}
    cuts = [cut] * 4 + [4 * timeline.decisions]
    rows = joined(collect(timeline, style, cuts, policies, assign=assign, num_envs=2))
    assert_transitions(rows, timeline)
    assert all(row.policy == assign(row.agent) for row in rows)
    assert all(row.action == 0 for row in rows if row.policy == "bot")


@pytest.mark.parametrize("style", STYLES)
def test_a_recurrent_network_gives_the_same_rows_in_cuts_of_one(style):
    timeline = Timeline(
        "a waits from 1 to 2, b is born at 1, c dies at 2, c returns at 3, d vanishes at 2, "
        "masks are in observations"
    )
    env = timeline()
    net = marl.Net(hidden=(8,), recurrent="gru", frames=2)
    policies = {"main": marl.Policy(env.observation_space("a"), env.action_space("a"), net)}
    rows = joined(collect(timeline, style, [1] * 40, policies, num_envs=2))
    assert_transitions(rows, timeline)
    (at_once,) = collect(timeline, style, [len(rows)], policies, num_envs=2)
    assert in_order(rows) == in_order(at_once)


@pytest.mark.parametrize("style", STYLES)
def test_workers_give_the_same_rows(style):
    timeline = Timeline(
        "a waits at 1, b is born at 1 with other spaces, c dies at 2 unseen, c returns at 3, "
        "ids are mixed, masks are in infos, buffers are reused"
    )
    here, there = (
        joined(collect(timeline, style, [7, 70], num_envs=3, workers=workers, keep_infos=True))
        for workers in (0, 2)
    )
    assert_transitions(there, timeline)
    assert in_order(there) == in_order(here)


def test_a_tick_in_which_everyone_waits():
    timeline = Timeline("a and b wait from 1 to 2, b waits at 0")
    for style in ("parallel", "rllib"):
        assert_transitions(joined(collect(timeline, style, [1] * 12, num_envs=1)), timeline)


def test_lives_of_2_5_and_9_ticks_give_16_rows_in_one_episode():
    timeline = Timeline("a dies at 2, b dies at 5, c dies at 9")
    first, second = collect(timeline, "parallel", [16, 1], num_envs=1)
    assert sorted(row.agent for row in first) == ["a"] * 2 + ["b"] * 5 + ["c"] * 9
    assert {row.episode for row in first} == {0} and {row.episode for row in second} == {1}


def test_the_tick_cap_truncates_an_episode_that_goes_on():
    capped = Timeline("a starts, b dies at 2, c is born at 3, the episode is truncated at 4")
    endless = Timeline("a starts, b dies at 2, c is born at 3, the episode ends at 100000")
    assert_transitions(joined(collect(endless, "parallel", [40], max_ticks=4)), capped)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a starts, b vanishes at 1, c vanishes at 2", 1),
        ("a starts, b and c die at 1, b and c linger until 3", 1),
        ("a starts, b dies at 1, b returns at 2, c waits at 1", 0),
    ],
)
def test_sloppy_envs_get_one_warning(text, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        collect(Timeline(text), "parallel", [50, 50])
    assert len(caught) == count


def test_masks_hold_under_exploration():
    timeline = Timeline("a starts, b is born at 1, masks are in infos")
    policies, exploration = {"main": marl.Scripted(lambda obs, info: 0)}, marl.EpsilonGreedy(0.5)
    rows = joined(collect(timeline, "parallel", [200], policies, exploration=exploration))
    assert_transitions(rows, timeline)
    assert np.unique([row.action for row in rows]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("style", STYLES)
def test_bad_data_is_an_error_that_says_where(broken_scenario, style):
    with pytest.raises(marl.EnvError, match=r"env .*tick \d+, seed \d+") as failure:
        collect(broken_scenario, style, [100])
    if "raises" in broken_scenario.name:
        assert "Traceback" in str(failure.value)
    else:
        assert "agent 'b'" in str(failure.value)


def test_a_worlds_seed_does_not_depend_on_how_many_are_reset_with_it():
    episodes, worlds = Episodes(20, 3, 40, seed=5), np.arange(20)
    alone = [episodes.seeds(worlds[world : world + 1], 7).item() for world in worlds]
    assert alone == episodes.seeds(worlds, 7).tolist()


def test_an_episode_starts_with_the_seed_that_was_foretold():
    episodes, worlds = Episodes(20, 3, 40, seed=5), np.arange(0, 20, 3)
    for number in range(3):
        assert episodes.start(worlds).tolist() == episodes.seeds(worlds, number).tolist()

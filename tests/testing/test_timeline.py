import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from pettingzoo.test import api_test, parallel_api_test

from marl.errors import SettingsError
from marl.testing import SCENARIOS, Timeline, assert_transitions, timelines
from tests.testing.collectors import PLAYERS, play


def test_the_parallel_env_tells_the_story():
    env = Timeline("b is born at 2, a dies at 3, a returns at 5")()
    env.reset(seed=7)
    listed, flagged = [list(env.agents)], []
    while env.agents:
        obs, _, ends, cuts, infos = env.step(dict.fromkeys(env.agents, 2))
        listed.append(sorted(env.agents))
        flagged.append(([a for a in ends if ends[a]], sorted(a for a in cuts if cuts[a])))
    assert ["".join(agents) for agents in listed] == ["a", "a", "ab", "b", "b", "ab", "ab", ""]
    quiet = ([], [])
    assert flagged == [quiet, quiet, (["a"], []), quiet, quiet, quiet, ([], ["a", "b"])]
    assert obs["a"].tolist() == [7, 0, 2, 7, 2]
    assert infos["a"] == {"tag": 7, "life": 2, "tick": 7}


@pytest.mark.filterwarnings("ignore")
def test_clean_timelines_pass_pettingzoos_own_tests():
    timeline = Timeline("a starts, b is born at 2, c dies at 3, masks are in observations")
    parallel_api_test(timeline.parallel_env())
    api_test(timeline.aec_env())


@pytest.mark.parametrize("style", PLAYERS)
def test_a_plain_collector_gets_every_scenario_right(churn_scenario, style):
    rows = play(churn_scenario, style, seed=0) + play(churn_scenario, style, seed=1)
    assert len(rows) == 2 * churn_scenario.decisions
    assert_transitions(rows, churn_scenario)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(timelines(mixed_spaces=True))
def test_random_timelines_are_the_same_game_in_every_style(timeline):
    for style in PLAYERS:
        assert_transitions(play(timeline, style, seed=3), timeline)
    assert eval(repr(timeline)) == timeline == pickle.loads(pickle.dumps(timeline))


def test_every_rule_has_a_scenario():
    rules = {name.partition("-")[0] for name in SCENARIOS}
    assert rules == {f"L{number}" for number in range(1, 21) if number != 19}


def test_text_may_have_lines_and_comments():
    text = """
        a and b start   # the veterans, who stay
        c is born at tick 1; c dies at 2.
    """
    assert Timeline(text) == Timeline("a and b start, c is born at tick 1, c dies at 2")


def test_quirks_show_in_what_the_env_returns():
    env = Timeline(
        "a and b start, c dies at 1, c lingers until 2, buffers are reused, ids are mixed, "
        "there are extra keys, a gets 0 at 1, zero rewards are omitted, types are loose"
    )()
    first, first_infos = env.reset(seed=0)
    agents = env.agents
    obs, rewards, ends, _, infos = env.step(dict.fromkeys(agents, 0))
    assert env.agents is agents and agents == [0, "b", ("c", 2)]
    assert obs[0] is first[0] and infos[0] is first_infos[0] and isinstance(obs[0], list)
    assert 0 not in rewards and type(rewards["b"]) is np.float32
    assert ends["c", 2] and ends["__all__"] and "common" in obs


def test_keys_are_shuffled():
    env = Timeline("a and b and c start, keys are shuffled")()
    assert len({tuple(env.reset(seed=seed)[0]) for seed in range(20)}) > 2


def test_the_rllib_env_ends_survivors_by_all_alone():
    env = Timeline("a starts, b is born at 1, the episode is truncated at 1").rllib_env()
    env.reset(seed=0)
    obs, _, ends, cuts, _ = env.step({"a": 0})
    assert set(obs) == {"a", "b"} and cuts == {"__all__": True} and not any(ends.values())


@pytest.mark.parametrize(
    ("text", "actions", "words"),
    [
        ("a and b start", {"a": 0}, "no action was given for \\['b'\\]"),
        ("a starts, b waits at 0", {"a": 0, "b": 0}, "must not act now"),
        ("a starts", {"a": 4}, "is outside"),
        ("a starts", {"a": 1.0}, "wrong type"),
        ("a starts", {"a": np.array([1])}, "wrong type"),
        ("a starts, the env is strict", {"a": np.int64(1)}, "wrong type"),
        ("a starts with continuous actions", {"a": np.zeros(2)}, "wrong type"),
        ("a starts with continuous actions", {"a": np.float32([0, 2])}, "is outside"),
        ("a starts with shifted actions", {"a": 3}, "is outside"),
        ("a starts, masks are in infos", {"a": 2}, "is masked"),
    ],
)
@pytest.mark.parametrize("style", ["parallel", "rllib"])
def test_wrong_actions_raise(text, actions, words, style):
    env = getattr(Timeline(text), f"{style}_env")()
    env.reset(seed=0)
    with pytest.raises(AssertionError, match=words):
        env.step(actions)


@pytest.mark.parametrize("style", PLAYERS)
def test_a_finished_or_unstarted_env_cannot_be_stepped(style):
    env = getattr(Timeline("a dies at 1"), f"{style}_env")()
    for _ in range(2):
        with pytest.raises(AssertionError, match="no episode running"):
            env.step({})
        PLAYERS[style](env)


def test_a_dead_agents_turn_takes_none():
    env = Timeline("a dies at 1").aec_env()
    env.reset(seed=0)
    env.step(0)
    with pytest.raises(AssertionError, match="must be None"):
        env.step(0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a dyes at 3", "cannot read 'a dyes at 3'.*'a dies at 3'"),
        ("", "no agent at tick 0"),
        ("a is born at 2", "no agent at tick 0"),
        ("a dies at 3, a returns at 5", "'a returns at 5'.*over at 3, when nobody is left"),
        ("b starts, a returns at 2", "has not ended"),
        ("b starts, a dies at 2, a returns at 2", "earlier tick"),
        ("a dies at 2, a dies at 3", "already ended at 2"),
        ("a dies at 0", "tick 0 is the reset"),
        ("a dies at 5, the episode ends at 4", "over at 4"),
        ("b starts, a dies at 2, a waits at 3", "not alive then"),
        ("a waits from 3 to 2", "must ascend"),
        ("a dies at 999999999", "at most 100,000"),
        ("a lingers until 2", "must die or be truncated"),
        ("a has an empty mask at 1", "there are no masks"),
        ("a starts, ids are ints, ids are tuples", "only one of"),
        (None, "a timeline is a text"),
    ],
)
def test_bad_text_is_explained(text, words):
    with pytest.raises(SettingsError, match=words):
        Timeline(text)


def test_a_turn_based_env_needs_a_mover_in_every_tick():
    timeline = Timeline("a waits at 1")
    assert_transitions(play(timeline), timeline)
    with pytest.raises(SettingsError, match="everyone waits at 1"):
        timeline.aec_env()

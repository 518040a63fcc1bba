import copy
import json

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import marl.testing
from marl.errors import SettingsError
from marl.testing import Timeline, assert_env_ok, check_env
from marl.testing.findings import KINDS
from marl.testing.values import observation_problem
from marl.worlds.trial import _Comparison
from marl_envs.registry import NATIVE_ENVS
from tests.testing.planted import Pond

PLANTED = {
    "silent": ("fault", "silent-removal", "fish_1", 3),
    "lingers": ("fault", "lingering", "fish_1", 3),
    "nan": ("fault", "not-finite", "fish_0", 5),
    "late nan": ("fault", "not-finite", "fish_0", 5),
    "nan reward": ("fault", "not-finite", "fish_0", 5),
    "shape": ("fault", "wrong-shape", "fish_0", 5),
    "bounds": ("fault", "outside-space", "fish_0", 5),
    "vector reward": ("fault", "bad-reward", "fish_0", 5),
    "mask": ("fault", "bad-mask", "fish_0", 5),
    "raises": ("fault", "raised", None, 5),
    "old api": ("fault", "broken-api", None, 0),
    "no space": ("fault", "broken-api", "fish_0", 0),
    "nobody": ("fault", "broken-api", None, 0),
    "ignored seed": ("fault", "ignored-seed", "fish_0", 0),
    "leak": ("fault", "state-leak", "fish_0", 5),
    "shared": ("fault", "shared-state", None, 2),
    "duplicate": ("fault", "duplicate-id", "fish_0", 4),
    "id taken": ("fault", "duplicate-id", "fish_0", 6),
    "unlisted": ("fault", "unlisted", "fish_2", 4),
    "never": ("fault", "never-observed", "fish_2", 8),
    "unseen": ("fault", "missing-action", "fish_2", 5),
    "dead parent": ("fault", "bad-parent", "fish_2", 4),
    "own parent": ("fault", "bad-parent", "fish_2", 4),
    "two parents": ("fault", "bad-parent", "fish_2", 4),
    "late": ("note", "late-observation", "fish_2", 5),
    "blank": ("note", "placeholder-observation", "fish_2", 4),
    "ghost": ("note", "surplus-observation", "fish_1", 4),
    "stillborn": ("note", "stillborn", "fish_2", 4),
    "no flag": ("note", "missing-entry", "fish_2", 4),
    "possible": ("note", "impossible-id", "fish_2", 4),
    "frog": ("note", "unlike-parent", "frog_0", 4),
    "cut": ("note", "early-truncation", "fish_1", 3),
    "global": ("note", "global-generator", None, 0),
    "reused buffer": ("note", "reused-buffer", "fish_0", 1),
    "return": ("note", "returning-id", "fish_1", 4),
    "stray": ("note", "stray-reward", "fish_1", 5),
    "id counter": ("note", "unrepeatable-ids", "fish_6", 4),
    "text actions": ("note", "unsupported-space", "fish_0", 0),
}


TESTED_APART = {
    "no-churn",
    "terminated-on-time",
    "rewards-disagree",
    "wrong-last",
    "cut-short",
    "idle-seat",
    "unused-mask",
    "untried-sharing",
    "crashed",
    "hung",
}


def summary(finding):
    return finding.severity, finding.kind, finding.agent, finding.tick


def kinds(report):
    return {finding.kind for finding in report.findings} - {"no-churn"}


def test_every_kind_is_planted():
    assert {kind for _, kind, _, _ in PLANTED.values()} == set(KINDS) - TESTED_APART


@pytest.mark.parametrize("plant", PLANTED)
def test_a_planted_fault_is_found_and_can_be_replayed(plant):
    report = check_env(Pond, {"plant": plant}, ticks=40, seed=10)
    finding, *others = (finding for finding in report.findings if finding.kind != "no-churn")
    assert summary(finding) == PLANTED[plant]
    assert [other.kind for other in others] == (["state-leak"] if plant == "late nan" else [])
    assert report.ok == (finding.severity == "note")
    assert finding.fix in str(report) and finding.replay in str(report)
    again = eval(finding.replay, {"marl": marl, "env": Pond}).findings[0]
    assert (summary(again), again.seed) == (summary(finding), finding.seed)


@pytest.mark.parametrize("plant", [None, "float64"])
def test_a_clean_env_passes_and_its_population_is_counted(plant):
    report = assert_env_ok(Pond, {"plant": plant}, ticks=16)
    assert report.to_json() == {
        "ok": True,
        "env": "Pond",
        "seed": 0,
        "ticks": 16,
        "episodes": 2,
        "population": {
            "lives": 6,
            "births": 2,
            "deaths": 2,
            "peak": 2,
            "shortest_life": 3,
            "mean_life": (3 + 4 + 8) / 3,
            "longest_life": 8,
        },
        "findings": [],
    }


@pytest.mark.parametrize(
    ("story", "unseen"),
    [
        ("a starts", "no birth and no death"),
        ("a starts, b dies at 1", "no birth during"),
        ("a starts, b is born at 1", "no death during"),
    ],
)
def test_a_check_says_which_churn_it_never_met(story, unseen):
    (note,) = assert_env_ok(Timeline(story), ticks=10).findings
    assert note.kind == "no-churn" and unseen in note.message


@pytest.mark.parametrize(
    ("ending", "noted"), [("ends at 20", True), ("is truncated at 20", False), ("ends at 9", False)]
)
def test_a_time_limit_that_terminates_is_noted(ending, noted):
    report = check_env(Timeline(f"a starts, the episode {ending}"), ticks=60)
    assert kinds(report) == ({"terminated-on-time"} if noted else set())


def test_a_crash_is_blamed_on_a_missing_observation_only_if_that_caused_it():
    (finding,) = check_env(Pond, {"plant": "unseen"}).findings
    assert "At tick 4 it was in env.agents but had no observation" in finding.message
    waits = Timeline("a starts, b is born at 1, b waits at 1, the env raises at 2")
    assert kinds(check_env(waits)) == {"raised"}


@pytest.mark.parametrize("style", ["parallel", "aec"])
def test_newborns_may_wait_and_even_die_unobserved_if_others_hatch(style):
    egg = "rewards are 0, a starts, b is born at 1, b waits from 1 to 4, b dies at 5"
    hatched = "c is born at 1, c waits from 1 to 2"
    barren, fertile = (getattr(Timeline(s), f"{style}_env") for s in (egg, f"{egg}, {hatched}"))
    assert kinds(check_env(barren, ticks=12)) == {"never-observed"}
    assert check_env(fertile, ticks=12).ok


def test_the_default_is_1000_ticks_and_repeats_are_counted():
    (finding,) = check_env(Pond, {"plant": "silent"}).findings
    assert finding.count == 1000 // 8


def test_assert_env_ok_shows_the_envs_own_traceback():
    with pytest.raises(AssertionError, match=r"(?s)planted\.py.*the pond is dry") as failure:
        assert_env_ok(Pond, {"plant": "raises"})
    assert "checker.py" not in str(failure.value)


def test_an_env_object_can_be_checked():
    assert check_env(Pond(), ticks=20).ok
    assert not check_env(Pond("leak"), ticks=20).ok
    assert not check_env(Pond("ignored seed"), ticks=20).ok


def test_the_report_is_plain_json_whatever_the_ids():
    for ids in ("ints", "tuples", "numpy strings"):
        report = check_env(Timeline(f"a starts, b vanishes at 1, ids are {ids}"), ticks=5).to_json()
        assert json.loads(json.dumps(report)) == report and not report["ok"]


@pytest.mark.parametrize("style", ["parallel", "aec", "rllib"])
def test_scenarios_have_only_the_faults_that_they_describe(churn_scenario, style, monkeypatch):
    def with_no_fork(source, ticks, seed, *, seconds, timeout):
        return _Comparison(source, seed, lambda *_: None).judge(ticks, seconds, True)

    monkeypatch.setattr("marl.testing.checker.try_env", with_no_fork)
    report = check_env(getattr(churn_scenario, f"{style}_env"), ticks=15)
    rule = churn_scenario.name.partition("-")[0]
    expected = set()
    if rule == "L8" and style != "rllib":
        expected = {"silent-removal"}
    elif rule == "L9" and style == "parallel":
        expected = {"lingering"}
    assert {finding.kind for finding in report.faults} == expected
    assert ("stray-reward" in kinds(report)) == (rule == "L2")
    assert ("reused-buffer" in kinds(report)) == (rule == "L14")


@pytest.mark.parametrize("style", ["parallel", "aec", "rllib"])
def test_broken_scenarios_fail_in_every_style(broken_scenario, style):
    assert len(check_env(getattr(broken_scenario, f"{style}_env"), ticks=20).faults) == 1


def test_the_dead_may_not_linger_in_a_turn_based_env():
    class KeepsTheDead(BaseWrapper):
        agents = property(lambda self: ["a", "b"] if self.env.agents else [])
        terminations = property(lambda self: {"b": True} | self.env.terminations)

    timeline = Timeline("a starts, b dies at 1")
    assert kinds(check_env(lambda: KeepsTheDead(timeline.aec_env()), ticks=9)) == {"lingering"}


class Arm(gymnasium.Env):
    """One agent, though both of its spaces are Tuples."""

    def __init__(self, reward=0.0):
        self.reward = reward
        self.observation_space = self.action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        return (0, 0), {}

    def step(self, action):
        return action, self.reward, False, False, {}


def test_rewards_tell_how_many_agents_a_gymnasium_env_has():
    assert assert_env_ok(Arm, ticks=5).population.peak == 1
    assert assert_env_ok(Arm, {"reward": [0, 1]}, ticks=5).population.peak == 2
    assert kinds(check_env(Arm, {"reward": [0, np.inf]}, ticks=5)) == {"not-finite"}


@pytest.mark.parametrize(
    ("obs", "kind"),
    [
        ({"at": 2, "seen": ([1, 0], [0, 1])}, None),
        ({"at": 0, "seen": ()}, "outside-space"),
        ({"at": 1.5, "seen": ()}, "outside-space"),
        ({"at": 1, "seen": ([1, 2],)}, "outside-space"),
        ({"at": 1, "seen": ([1],)}, "wrong-shape"),
        ({"at": "left", "seen": ()}, "wrong-shape"),
        ({"at": 1}, "wrong-shape"),
    ],
)
def test_nested_observations_are_judged_part_by_part(obs, kind):
    seen = spaces.Sequence(spaces.MultiBinary(2))
    problem = observation_problem(obs, spaces.Dict(at=spaces.Discrete(2, start=1), seen=seen))
    assert (problem and problem[0]) == kind


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        ("mpe/simple_spread-v4", {"continuous_actions": True, "max_cycles": 10}),
        ("magent2.environments.battle_v4", {"map_size": 12, "max_cycles": 10}),
        ("classic/tictactoe-v3", None),
        ("CartPole-v1", None),
        ("pettingzoo.test.example_envs.generated_agents_parallel_v0", None),
        ("pettingzoo.test.example_envs.generated_agents_env_v0", None),
    ],
)
def test_real_envs_pass(env, env_args):
    assert assert_env_ok(env, env_args, ticks=60).ticks == 60


def test_lbforaging_really_leaks_its_old_positions():
    """Its reset keeps new players off the cells where the last episode left them."""
    name = "lbforaging:Foraging-5x5-2p-1f-v3"
    env = gymnasium.make(name, disable_env_checker=True)
    assert not np.array_equal(env.reset(seed=0)[0], env.reset(seed=0)[0])
    assert kinds(check_env(name, ticks=60)) == {"state-leak"}

    class Mended(gymnasium.Wrapper):
        def reset(self, **arguments):
            for player in self.unwrapped.players:
                player.position = None
            self.unwrapped.field[:] = 0
            return self.env.reset(**arguments)

    assert assert_env_ok(Mended(env), ticks=60).population.peak == 2


def test_knights_archers_zombies_really_leaks_its_spawn_timer():
    name = "butterfly/knights_archers_zombies-v11"
    assert kinds(check_env(name, ticks=30)) == {"state-leak"}

    class Mended(BaseParallelWrapper):
        def reset(self, seed=None, options=None):
            self.unwrapped.zombie_spawn_interval = copy.copy(fresh_timer)
            return self.env.reset(seed, options)

    env = pettingzoo.make("parallel", name)
    fresh_timer = env.unwrapped.zombie_spawn_interval
    assert assert_env_ok(Mended(env), ticks=30).population.peak == 4


@pytest.mark.parametrize("env", NATIVE_ENVS)
def test_our_own_envs_pass(env):
    assert assert_env_ok(env, ticks=40).population.lives > 1


@pytest.mark.parametrize("settings", [{"ticks": 0}, {"ticks": 2.5}, {"seed": -1}, {"seed": None}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        check_env(Pond, **settings)


class Tensor:
    """As torch's and JAX's are: numbers, but no numpy array."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize(("plant", "faults"), [(None, []), ("ignored seed", ["ignored-seed"])])
def test_observations_that_are_tensors_must_repeat_too(plant, faults):
    class OfTensors(Pond):
        def observe(self, agent):
            return Tensor(super().observe(agent))

    assert [fault.kind for fault in check_env(OfTensors(plant), ticks=10).faults] == faults


def test_a_replay_has_the_mask_and_the_arguments_of_its_check():
    source = marl.worlds.EnvSource(Pond, {"plant": "bounds"}, mask="legal")
    (finding, *_) = check_env(source, ticks=10).faults
    called = []
    replay = finding.replay.replace("marl.testing.check_env", "call")
    eval(replay, {"marl": marl, "call": lambda *given, **_: called.extend(given)})
    assert (called[0].mask.given, called[1]) == ("legal", {"plant": "bounds"})

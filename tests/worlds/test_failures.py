"""Envs that exit, fail to close, or have a bug in their constructor."""

import os
import sys
from contextlib import closing

import pytest
from pettingzoo import utils

from marl import EnvError, SettingsError
from marl.testing import assert_env_ok, check_env
from marl.worlds import EnvSource, open_worlds
from tests.worlds.envs import Counter, Script, frame
from tests.worlds.play import play


def quitting_in(method, failure=sys.exit, reward=0.0):
    ending = frame("", "a", paid={"a": reward}, dead="a")
    env = type("Quitter", (Script,), {method: lambda *_, **__: failure()})
    return lambda: env(frame("a"), ending)


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "observation_space", "outcome"])
def test_an_exit_is_an_error(method):
    with pytest.raises(EnvError, match=r"the env called sys\.exit\(\), with exit code 0"):
        play(quitting_in(method), 2)


def test_an_exit_in_a_native_env_a_call_or_an_import_is_an_error(tmp_path):
    with pytest.raises(EnvError, match="with the message 'bye'"):
        play(Counter, 2, args={"on_step": lambda: sys.exit("bye")})
    with (
        closing(open_worlds(EnvSource(quitting_in("level")), 1)) as worlds,
        pytest.raises(EnvError, match=r"in level\(\): the env called sys\.exit"),
    ):
        worlds.call("level")
    (tmp_path / "parses_flags.py").write_text("raise SystemExit(2)")
    with pytest.raises(EnvError, match=r"importing env .* exit code 2"):
        EnvSource(tmp_path / "parses_flags.py")


@pytest.mark.parametrize("failure", [sys.exit, lambda: 1 / 0])
def test_a_failed_close_is_reported_and_hides_nothing(failure):
    with (
        pytest.warns(UserWarning, match=r"close\(\) of the env Quitter") as caught,
        pytest.raises(EnvError, match="reward"),
    ):
        play(quitting_in("close", failure, float("nan")), 2, count=2)
    assert len(caught) == 2


def test_the_checker_reports_exits():
    faults = check_env(quitting_in("close", reward=float("nan")), ticks=3).faults
    assert [fault.kind for fault in faults] == ["not-finite", "raised"]
    assert "close() of the env" in faults[1].message
    (fault,) = check_env(quitting_in("step"), ticks=3).faults
    assert fault.kind == "raised" and "SystemExit" in fault.message


def helper(needed):
    return int(needed)


@pytest.mark.parametrize("bug", [lambda: os.path([]), lambda: helper(), lambda: helper("x")])
def test_a_bug_in_a_constructor_is_not_blamed_on_its_arguments(bug):
    def build(mode):
        return bug()

    with pytest.raises(EnvError, match=r"(?s)making env build.*test_failures\.py.*in build"):
        EnvSource(build, {"mode": "teams"}).make()


def test_a_constructor_that_refuses_its_arguments_says_where():
    def build(size):
        if size < 0:
            raise ValueError("too small")

    with pytest.raises(SettingsError, match=r"refuses.*too small \(.*test_failures\.py.*build\)"):
        EnvSource(build, {"size": -1}).make()
    with pytest.raises(SettingsError, match="missing 1 required"):
        EnvSource(build).make()


SELECTOR = utils.agent_selector


@pytest.mark.parametrize("method", ["__init__", "reset"])
@pytest.mark.parametrize("call", [lambda: utils.agent_selector(["a"]), lambda: SELECTOR(["a"])])
def test_the_old_agent_selector_is_named_with_its_remedy(method, call):
    remedy = "is a module.*import AgentSelector"
    with pytest.raises(EnvError, match=remedy):
        play(quitting_in(method, call), 1)
    with pytest.raises((EnvError, AssertionError), match=remedy):
        assert_env_ok(quitting_in(method, call), ticks=2)

"""What a little random play finds in envs whose answers can be worked out by hand."""

import os
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import marl
from marl.settings.run import RunSettings
from marl.testing import Timeline
from marl.training.survey import survey
from marl.worlds import EnvSource
from marl.worlds.child import attempts
from tests import remembered
from tests.league.sticks import Sticks
from tests.learners.tasks import Matching, Task
from tests.training.envs import Arena


@pytest.fixture(autouse=True)
def every_survey_is_played(monkeypatch):
    monkeypatch.setattr("marl.training.survey.attempts", attempts)
    monkeypatch.setattr("marl.training.survey._play", remembered._play)


def surveyed(env, env_args=None, teams=None, **settings):
    return survey(EnvSource(env, env_args), RunSettings(**settings), teams, rivals=True)


def assert_found(task, **expected):
    assert {name: getattr(task, name) for name in expected} == pytest.approx(expected, rel=0.02)


def test_agents_that_move_at_once_and_die_one_by_one():
    # Lives of 3, 5 and 4 ticks make 12 decisions in 5 ticks.
    task = surveyed(Arena, {"sizes": {"blue_0": 5}}, steps=777)
    assert_found(task, steps=777, ticks=5, agents=2.4, movers=2.4, life=5, inputs=5, team_size=2)
    assert not (task.turn_based or task.time_limited or task.native or task.warm_start)


def test_the_runs_own_cap_and_teams_count():
    task = surveyed(Arena, teams={"red_0": "a", "red_1": "b", "blue_0": "c"}, max_ticks=2)
    assert_found(task, ticks=2, agents=3, movers=3, team_size=1)
    assert task.time_limited


def test_a_player_that_waits_for_its_turn_is_alive():
    task = surveyed(Sticks, {"sticks": 1})
    assert_found(task, ticks=1, agents=2, movers=1, inputs=2, team_size=1)
    assert task.turn_based and not task.time_limited


def test_native_envs():
    task = surveyed(Matching, {"mortality": 0})
    assert_found(task, ticks=50, agents=8, movers=8, life=50, inputs=4)
    assert task.native and task.time_limited
    board = surveyed("fast/tictactoe-v3")
    assert_found(board, agents=2, movers=1, team_size=1)
    assert board.native and board.turn_based and board.ticks == pytest.approx(7.63, abs=0.6)


def test_an_endless_episode_counts_as_a_long_one():
    task = surveyed(Arena, {"lives": {"a_0": 10**9}})
    assert task.ticks >= 500 and not task.time_limited


class Restless(Arena):
    """Its episodes' lengths come from the global generators."""

    def reset(self, seed=None, options=None):
        draws = random.randint(1, 9), np.random.randint(1, 9), int(torch.randint(1, 9, ()))
        self.lives = dict(zip(("a_0", "b_0", "c_0"), draws, strict=True))
        return super().reset(seed)


def test_it_leaves_no_trace_and_depends_on_no_seed(tmp_path):
    arguments, found = {"notes": tmp_path, "actions": []}, []
    for seed in (1, 2):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        found.append(surveyed(Restless, arguments, seed=seed))
        assert random.random() == random.Random(seed).random()
        assert np.random.random() == np.random.RandomState(seed).random()
    assert found[0] == found[1] and 4 < found[0].ticks < 9
    assert not arguments["actions"] and not list(tmp_path.iterdir())


class Faulty(Arena):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, actions):
        if self.now == 1:
            if self.fault == "hang":
                signal.pause()
            if self.fault == "crash":
                os._exit(3)
            raise ZeroDivisionError
        return super().step(actions)


@pytest.mark.parametrize("fault", ["raise", "crash", "hang"])
def test_a_fault_ends_it_in_silence_with_what_was_seen(fault, capfd):
    task = surveyed(Faulty, {"fault": fault}, timeout=1 if fault == "hang" else 300)
    assert_found(task, agents=3, movers=3, team_size=2)
    assert not task.turn_based and capfd.readouterr() == ("", "")


class Pensions(Task):
    """Slot 0 dies in tick 2 of 4. `strays` says at which (episode, tick) its id is paid."""

    slots, ticks = 2, 4

    def __init__(self, strays):
        super().__init__()
        self.strays, self.episode = strays, -1

    def play(self, worlds, acted, actions, *dice):
        tick = self.tick[worlds, None]
        self.episode += int(tick.item() == 0)
        return tick == 0, (tick == 2) & [True, False], 0, 0

    def observe(self, worlds):
        tick = super().observe(worlds)
        if (self.episode, self.tick.item()) in self.strays:
            tick.strays = [(0, "agent_0", 1.0)]
        return tick


@pytest.mark.parametrize(
    ("when", "after_death"), [((0, 3), True), ((0, 4), True), ((1, 0), False), ((1, 1), False)]
)
def test_only_a_reward_after_a_death_in_the_same_episode_pays_the_dead(when, after_death):
    task = survey(EnvSource(Pensions, {"strays": [when]}), RunSettings())
    assert task.ticks == 4 and task.pays_the_dead == after_death


@pytest.mark.parametrize(
    ("script", "credit"),
    [
        ("c dies at 1, a gets 5 at 2, b gets 5 at 2", "linear(1.5, 0, 500)"),
        ("c dies at 1, a gets 5 at 2, b gets 5 at 2, d is born at 2", "linear(1.5, 0, 500)"),
        ("c dies at 1, a gets 5 at 2", "linear(6, 0, 1000)"),
        ("c starts, a gets 5 at 2, b gets 5 at 2, c gets 5 at 2", "linear(6, 0, 1000)"),
        ("c dies at 1", "linear(6, 0, 1000)"),  # A wage for staying alive is each agent's own.
    ],
)
def test_own_credit_is_small_where_teammates_share_their_reward_and_die(script, credit):
    env = Timeline(f"rewards are 1, a and b start, {script}, the episode ends at 3")
    task = surveyed(env, teams={"*": "us"}, steps=1000)
    chosen = marl.PPO().for_task(replace(task, agents=3))
    assert chosen.own_credit == marl.PPO(own_credit=credit).own_credit


def test_a_trainer_looks_for_a_shared_reward_within_its_own_teams():
    script = "rewards are 1, a and b start, c dies at 1, a gets 5 at 2, b gets 5 at 2"
    env, algo = Timeline(f"{script}, the episode ends at 3"), marl.PPO(critic="team")
    with marl.Trainer(env, algo, teams={"*": "us"}, num_envs=1) as trainer:
        assert trainer.algo.own_credit.start == 1.5


def test_teams_with_different_constant_wages_share_no_reward():
    wages = ", ".join(f"{agent} gets 5 at {tick}" for agent in "ab" for tick in (1, 2))
    env = Timeline(f"rewards are 1, a and b and c and d start, {wages}, the episode ends at 2")
    assert not surveyed(env, teams={"[ab]": "rich", "*": "poor"}).shared_reward

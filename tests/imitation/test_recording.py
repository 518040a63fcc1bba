"""What marl.record and marl.Recorder store, held to the plain reference of marl.testing."""

import os
import signal

import numpy as np
import pytest

import marl
from marl.data.archive import read_archive
from marl.testing import BROKEN_SCENARIOS, SCENARIOS, Timeline, assert_transitions
from tests.imitation.envs import Signs, first, largest, stored_lives

pytestmark = pytest.mark.filterwarnings(
    "ignore:env .*the agent (left|has ended)", "ignore::marl.evaluation.referee.ResultWarning"
)


def transitions(folder):
    return [
        {
            "world": life["game"],
            "episode": 0,
            "agent": life["agent"],
            "t": t,
            "obs": life["obs"][t],
            "action": action,
            "reward": life["reward"][t],
            "next_obs": life["obs"][t + 1],
            "terminated": t + 1 == len(life["action"]) and life["ending"] == "terminated",
            "truncated": t + 1 == len(life["action"]) and life["ending"] == "truncated",
        }
        for life in stored_lives(folder)
        for t, action in enumerate(life["action"])
    ]


def legal_action(env, agent, obs, info):
    holder = obs if isinstance(obs, dict) else info or {}
    mask = holder.get("action_mask")
    usable = mask is not None and np.any(mask)
    return env.action_space(agent).sample(np.array(mask, np.int8) if usable else None)


def play_parallel(env, seed, ticks=None):
    obs, infos = env.reset(seed=seed)
    while env.agents and ticks != 0:
        seen = [agent for agent in env.agents if obs.get(agent) is not None]
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        actions |= {a: legal_action(env, a, obs[a], infos.get(a)) for a in seen}
        wanted = env.unwrapped._actors() + env.unwrapped._lingering()
        obs, _, dead, cut, infos = env.step({agent: actions[agent] for agent in wanted})
        ticks = ticks and ticks - 1
        if all(dead.get(agent) or cut.get(agent) for agent in env.agents):
            break


def play_turns(env, seed, moves=None):
    """Returns what the loop saw."""
    env.reset(seed=seed)
    turns = []
    for agent in env.agent_iter(moves or 2**30):
        obs, reward, dead, cut, info = env.last()
        turns.append((agent, reward, dead, cut))
        env.step(None if dead or cut else legal_action(env, agent, obs, info))
    return turns


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)


def test_record_in_every_scenario(churn_scenario, tmp_path, monkeypatch):
    monkeypatch.setattr("marl.imitation.record._SECONDS_BETWEEN_WRITES", 0)
    marl.record(churn_scenario, "random", episodes=3, num_envs=2, workers=0, out=tmp_path)
    rows = transitions(tmp_path)
    assert len(rows) == 3 * churn_scenario.decisions
    assert_transitions(rows, churn_scenario)


@pytest.mark.parametrize("style", ["parallel", "aec"])
def test_a_recorder_in_every_scenario(churn_scenario, style, tmp_path):
    make = getattr(churn_scenario, f"{style}_env")
    env = marl.Recorder(make(), tmp_path)
    for seed in range(2):
        if style == "aec":
            assert play_turns(env, seed) == play_turns(make(), seed)
        else:
            play_parallel(env, seed)
    rows = transitions(tmp_path)  # With no close: a game is on disk once it has ended.
    assert len(rows) == 2 * churn_scenario.decisions
    assert_transitions(rows, churn_scenario)


def summary(folder):
    return [(life["agent"], life["reward"], life["ending"]) for life in stored_lives(folder)]


def test_a_game_that_is_left_keeps_every_decision(tmp_path):
    text = "rewards are 1, a and b start, b waits from 1 to 4, c dies at 1, d is born at 3"
    with marl.Recorder(Timeline(text)(), tmp_path) as env:
        play_parallel(env, 0, ticks=3)
    assert sorted(summary(tmp_path)) == [
        ("a", [1, 1, 1], "truncated"),
        ("b", [3], "truncated"),
        ("c", [1], "terminated"),
    ]


def test_a_game_of_turns_that_is_left_before_a_dead_step(tmp_path):
    env = marl.Recorder(Timeline("rewards are 1, a and b start, b dies at 1").aec_env(), tmp_path)
    play_turns(env, 0, moves=2)
    env.reset()
    assert summary(tmp_path) == [("a", [1], "truncated"), ("b", [1], "terminated")]


def test_the_loser_of_a_real_game_gets_its_loss_and_masks_are_kept(tmp_path):
    env = marl.Recorder("classic/tictactoe-v3", tmp_path, player={"*_1": "x", "*_2": "o"})
    env.reset(seed=0)
    for move in (0, 3, 1, 4, 2):
        env.step(move)
    x, o = stored_lives(tmp_path)
    assert (x["player"], x["action"], x["reward"]) == ("x", [0, 1, 2], [0, 0, 1])
    assert (o["player"], o["action"], o["reward"]) == ("o", [3, 4], [0, -1])
    assert o["mask"] == [[0, 1, 1, 1, 1, 1, 1, 1, 1], [0, 0, 1, 0, 1, 1, 1, 1, 1]]


def test_an_endless_game_is_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("marl.imitation.recorder._MOST_BYTES_HELD", 10_000)
    env = marl.Recorder(Signs(ticks=None), tmp_path)
    seen = [env.reset(seed=0)[0]["red_0"]]
    for _ in range(9):
        seen.append(env.step(dict.fromkeys(env.agents, 1))[0]["red_0"])
    assert len(stored_lives(tmp_path)) > 3
    env.close()
    pieces = [life for life in stored_lives(tmp_path) if life["agent"] == "red_0"]
    assert [life["ending"] for life in pieces] == ["continues"] * (len(pieces) - 1) + ["truncated"]
    assert np.array_equal([obs for life in pieces for obs in life["obs"][:-1]], seen[:-1])


def test_a_refused_action_leaves_the_game_as_it_was(tmp_path):
    with marl.Recorder(Signs(), tmp_path) as env:
        env.reset(seed=0)
        with pytest.raises(marl.SettingsError, match="action of agent 'red_0' is outside"):
            env.step({"red_0": 0, "blue_0": 1})
        env.step({"red_0": 3, "blue_0": 1})
    assert [life["action"] for life in stored_lives(tmp_path)] == [[3], [1]]


def test_bad_data_from_the_env_is_named_and_earlier_games_stay(tmp_path):
    play_parallel(marl.Recorder(SCENARIOS["L3-death"](), tmp_path), 0)
    with marl.Recorder(BROKEN_SCENARIOS["L19-nan-observation"](), tmp_path) as env:  # noqa: SIM117
        with pytest.raises(marl.EnvError, match=r"seed 77.*'b'|'b'.*seed 77"):
            play_parallel(env, 77)
    assert len(transitions(tmp_path)) == SCENARIOS["L3-death"].decisions


def test_a_second_call_adds_other_games_and_another_env_is_refused(tmp_path):
    for _ in range(2):
        marl.record(Signs, largest, episodes=3, out=tmp_path)
    with pytest.raises(marl.StorageError, match=r"Box\(0.0, 10.0.*000000.safetensors.*one env"):
        marl.record(Signs, "random", env_args={"action": "box"}, out=tmp_path)
    starts = {life["obs"][0].tobytes() for life in stored_lives(tmp_path)}
    assert len(starts) == 2 * 3 * 3


def test_the_opponent_is_stored_under_its_name_in_brackets(tmp_path):
    result = marl.record(Signs, largest, against=first, episodes=2, out=tmp_path)
    assert (
        result.mean_return == marl.evaluate(Signs, largest, against=first, episodes=2).mean_return
    )
    lives = stored_lives(tmp_path)
    assert {(life["player"], life["agent"]) for life in lives} == {
        (player, agent)
        for player in ("largest", "(first)")
        for agent in ("red_0", "red_1", "blue_0")
    }
    for life in lives:
        bot = largest if life["player"] == "largest" else first
        assert life["action"] == [bot(obs, {}) for obs in life["obs"][:-1]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_during_a_write_leaves_the_earlier_games_whole(tmp_path):
    timeline = SCENARIOS["L3-death"]
    if not (child := os.fork()):
        try:
            env = marl.Recorder(timeline(), tmp_path)
            play_parallel(env, 0)
            os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
            play_parallel(env, 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    play_parallel(marl.Recorder(timeline(), tmp_path), 2)
    assert len(list(tmp_path.iterdir())) == 3  # One is the draft.
    rows = transitions(tmp_path)
    assert len(rows) == 2 * timeline.decisions
    assert_transitions(rows, timeline)


def test_an_info_that_is_none_is_stored_as_absent(tmp_path):
    class Late(Signs):
        def news(self, agents):
            obs, _ = super().news(agents)
            return obs, {a: {"hint": [self.tick, 7] if self.tick % 2 else None} for a in agents}

    marl.record(Late, first, out=tmp_path, episodes=1, num_envs=1)
    (path,) = tmp_path.glob("*.safetensors")
    stored = read_archive(path)["rows"]["0"]["infos"]["hint"]
    assert stored[:4].tolist() == [[0, 0], [1, 7], [0, 0], [3, 7]]

"""Config files and the progress display, from Python."""

from dataclasses import replace
from enum import IntEnum

import pytest

import marl
from marl.runs.config_file import config_text
from marl.runs.run_config import RunConfig
from marl.training.progress import Progress
from tests.named import a2c
from tests.training.envs import Arena
from tests.training.runs import QUICK, SMALL, weights

FILE = 'env = "churn/rps-v0"\nnum_envs = 2\nhidden = [8]\n[ppo]\nbatch_size = 32\nlr = 0.5\n'
PHASES = {"time/env": 0.0, "time/act": 0.0, "time/learn": 1.0, "time/other": 0.0}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "c.toml").write_text(FILE)
    return tmp_path / "c.toml"


def test_a_runs_own_config_repeats_it(tmp_path):
    with marl.Trainer(Arena, QUICK, seed=3, assign={"*": "all"}, out=tmp_path, **SMALL) as first:
        first.train(1)
    with marl.Trainer.from_config(tmp_path / "config.toml") as second:
        second.train(1)
    assert weights(second.policies) == weights(first.policies) != {}


class WiderNet(marl.Net):
    lr: int | None = 2  # Its own, though PPO has a setting of this name.


def test_a_net_with_a_field_of_its_own_is_read_back(tmp_path):
    net = WiderNet(hidden=(8,), lr=None)
    marl.Trainer(Arena, QUICK, net=net, out=tmp_path, num_envs=1).close()
    with marl.Trainer.from_config(tmp_path / "config.toml", frames=2) as again:
        assert {p.net for p in again.policies.values()} == {replace(net, frames=2)}
        assert again.algo == QUICK


def test_single_settings_change_the_file_and_objects_replace_its_tables(config):
    with marl.Trainer.from_config(config, epochs=2, recurrent="gru") as trainer:
        assert (trainer.algo.batch_size, trainer.algo.lr, trainer.algo.epochs) == (32, 0.5, 2)
        assert {p.net for p in trainer.policies.values()} == {
            marl.Net(hidden=(8,), recurrent="gru")
        }
    with marl.League.from_config(config, algo=a2c(), net=marl.Net(frames=2)) as league:
        net = league.policies["main"].net
        assert (league.algo, net.frames) == (a2c(), 2) and net.hidden != (8,)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lrr": 1}, "did you mean 'lr'"),
        ({"capacity": 2}, "only a league takes capacity"),
        ({"algo": {"a": marl.PPO()}, "lr": 1}, "lr cannot change algo="),
    ],
)
def test_a_wrong_change_is_named(config, changes, cause):
    with pytest.raises(marl.SettingsError, match=cause):
        marl.Trainer.from_config(config, **changes)


def test_what_a_config_could_not_hold_is_given_again(tmp_path):
    marl.Trainer(lambda: Arena(), QUICK, out=tmp_path, **SMALL).close()
    with pytest.raises(marl.SettingsError, match="whose env could not be stored"):
        marl.Trainer.from_config(tmp_path / "config.toml")
    marl.Trainer.from_config(tmp_path / "config.toml", env=lambda: Arena()).close()


@pytest.mark.parametrize(
    "units", [[{"speed": 1, "limit": None}], [[{"rule": len}]], IntEnum("Units", "FEW").FEW]
)
def test_an_env_argument_that_a_config_would_change_is_listed_as_unstored(tmp_path, units):
    (tmp_path / "c.toml").write_text(config_text(RunConfig(env="a", env_args={"units": units})))
    with pytest.raises(marl.SettingsError, match=r"whose env_args\.units could not be stored"):
        marl.Trainer.from_config(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(False, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_progress_is_shown_where_someone_watches(capsys, monkeypatch, terminal, progress, shown):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    with marl.League("churn/kuhn-v0", num_envs=2, batch_size=32) as league:
        league.train(1, progress=progress)
    out = capsys.readouterr().out
    said = [f"{type(league.algo).__name__} league on churn/kuhn-v0", "Chose ", "decisions (100%)"]
    assert all(part in out for part in said) if shown else out == ""


def test_a_loop_of_short_calls_shows_one_panel(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr("marl.training.progress._QUIET_SECONDS", 1e9)
    with marl.Trainer(Arena, QUICK, **SMALL) as trainer:
        trainer.train(1)
        assert capsys.readouterr().out
        trainer.train(1)
        assert not capsys.readouterr().out


def test_the_display_weighs_returns_by_lives_and_shows_whole_episodes():
    progress = Progress(0, 1000)
    # One life ends early with 0 and nine end with 1. Then the next episode's short life ends.
    for steps, (lives, earned, episodes) in enumerate([(1, 0.0, 0), (9, 1.0, 1), (1, 0.0, 0)], 1):
        line = {"policy/a/rows": 1, "policy/a/lives": lives, "policy/a/return": earned}
        progress.add({"steps": steps, "episodes": episodes, **line, **PHASES})
    assert "a: return 0.9," in progress.line()

"""marl record, marl imitate and marl play --record."""

import io
import tomllib
from pathlib import Path

from tests.imitation import envs

HOME = envs.__file__


def test_from_a_bot_to_a_league(cli, blank_charts):
    played = cli(f"record {HOME}:Signs --player {HOME}:largest --against random --episodes 20")
    assert "Added 40 games" in played.out and "marl imitate games" in played.out
    fitted = cli("imitate games --out clone --hidden 12 --frames 2 --steps 500")
    assert "held-out agreement" in fitted.out and "marl eval clone" in fitted.out
    assert cli("eval clone --episodes 2 --json").json["episode_return"] == {"main": 11}
    assert cli("report clone").status == 0
    league = cli(f"league {HOME}:Signs --start-from clone --steps 0 --num-envs 2 --out league")
    assert league.status == 0 and "start_from" not in league.err
    net = tomllib.loads(Path("league/config.toml").read_text())["net"]
    assert (net["hidden"], net["frames"]) == ([12], 2)


def test_what_is_missing_is_named(cli):
    assert "--player" in cli(f"record {HOME}:Signs").err
    assert "needs a folder of games" in cli("imitate").err
    assert "there are no games in" in cli("imitate games").err
    assert not list(Path().iterdir())


def test_a_person_is_recorded_also_in_a_game_that_is_left(cli, monkeypatch):
    for typed in ("4\nq\n", "8\nq\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert cli("play random --env classic/tictactoe-v3 --record games").status == 0
    lives = envs.stored_lives(Path("games"))
    assert [life["player"] for life in lives] == ["person", "(random)"] * 2
    assert [life["action"] for life in lives[::2]] == [[4], [8]]
    assert cli("imitate games --out clone --steps 10").status == 0
    assert cli("eval clone --episodes 2").status == 0

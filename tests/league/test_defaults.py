import tomllib

import pytest

import marl
from marl.cli import main
from tests.league.sticks import Sticks

STICKS = "tests.league.sticks:Sticks"


def printed(capfd, *words):
    assert main(["league", *words, "--print-config"]) == 0
    return tomllib.loads(capfd.readouterr().out)


def test_the_method_follows_the_kind_of_game(capfd):
    board = printed(capfd, "fast/tictactoe-v3")
    assert (board["algo"], board["klent"]["opening_moves"], board["num_envs"]) == ("klent", 6, 512)
    assert board["net"] == printed(capfd, STICKS, "--algo", "klent")["net"]
    assert printed(capfd, STICKS, "--hidden", "64", "64")["net"]["hidden"] == [64, 64]
    assert printed(capfd, STICKS)["algo"] == "klent"
    for hidden in (["churn/kuhn-v0"], [STICKS, "--env-arg", "blind=true"]):
        assert printed(capfd, *hidden)["ppo"]["kl_coef"] > 0
    assert printed(capfd, "churn/skirmish-v0")["ppo"]["critic"] == "team"
    assert printed(capfd, "churn/rps-v0") == printed(capfd, "churn/rps-v0", "--algo", "ppo")


def test_the_method_rests_on_the_declaration_however_the_run_is_carried_out(capfd):
    def method(*words):
        config = printed(capfd, STICKS, *words)
        return config["algo"], config[config["algo"]]["gamma"]

    assert method("--env-arg", "declares=false")[0] == "ppo"
    for game in ([], ["--env-arg", "blind=true"]):
        assert method(*game) == method(*game, "--worker-restarts", "1")


def test_only_a_game_that_is_won_or_lost_is_discounted(capfd):
    # A random game of tic-tac-toe lasts 7.6 moves.
    assert printed(capfd, "fast/tictactoe-v3")["klent"]["gamma"] == pytest.approx(0.77, abs=0.03)
    assert printed(capfd, "tests.search.games:Coins")["klent"]["gamma"] == 1


@pytest.mark.parametrize("flags", ["--lr 1e-3", "--clip 0.2", "--batch-size 2048"])
def test_a_setting_of_an_algorithm_still_means_ppo(flags, capfd):
    assert printed(capfd, STICKS, *flags.split()) == printed(capfd, STICKS, "--algo", "ppo")


def test_what_the_user_gives_is_kept_and_the_choice_is_said_and_stored(tmp_path, capfd):
    flags = f"--num-envs 3 --hidden 8 --matchmaking uniform --steps 0 --workers 0 --out {tmp_path}"
    assert main(["league", STICKS, *flags.split()]) == 0
    assert "Chose KLENT with random openings" in capfd.readouterr().out
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (stored["algo"], stored["num_envs"], stored["matchmaking"]) == ("klent", 3, "uniform")
    assert stored["net"]["hidden"] == [8]

    with marl.League(Sticks, policies={"main": new_policy()}) as league:
        assert "policy/main/clipfrac" in league.train(1)


def new_policy():
    return marl.Policy(Sticks().observation_space(0), Sticks().action_space(0))


def test_with_no_settings_a_league_wins_wherever_a_win_can_be_forced():
    env_args = {"sticks": 10, "prize": 1000.0}
    with marl.League(Sticks, env_args=env_args) as league:
        before = marl.exploit(Sticks, league.policies, env_args=env_args, greedy=True)
        league.train(16_000)
    after = marl.exploit(Sticks, league.policies, env_args=env_args, greedy=True)
    assert (before.win_rate["player_1"], after.win_rate["player_1"]) == (1, 0)

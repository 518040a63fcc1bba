"""Every form of a player is taken everywhere, and plays each agent as it did in training."""

import shutil

import numpy as np
import pytest

import marl
from marl.league import tournament
from tests.evaluation import games
from tests.league.bids import SIGHT, WIDE_SIGHT, Bids
from tests.league.players import NET, Named, bidder, bot, league, still

pytestmark = pytest.mark.filterwarnings("ignore:.*1 distinct game", "ignore:the running episodes")
ONE = {"num_envs": 1}
SQUADS = {"agents": ("red_0", "red_1", "blue_0", "blue_1")}
ASSIGN = {"*_0": "captain", "*_1": "mate"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    options = {"eval_every": 1, "eval_episodes": 1, "algo": still(2)}
    with league(bid=7, out=folder / "league", **options, **ONE) as run:
        run.train(1)
    policies = {"captain": bidder(6), "mate": bidder(1)}
    options = {"policies": policies, "assign": ASSIGN, "env_args": SQUADS}
    marl.Trainer(Bids, still(), out=folder / "squads", **options, **ONE).close()
    return folder


FORMS = {
    "policy": lambda runs: bidder(7),
    "dict": lambda runs: {"main": bidder(7)},
    "function": lambda runs: games.seven,
    "file": lambda runs: f"{games.__file__}:seven",
    "run": lambda runs: runs / "league",
    "best": lambda runs: f"{runs}/league/best",
    "snapshot": lambda runs: f"{runs}/league/pool/main@0",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_taken_everywhere(form, runs):
    player = FORMS[form](runs)
    assert [*marl.evaluate(Bids, player, episodes=1).mean_return.values()] == [7]
    assert marl.evaluate(Bids, bot(6), against=player, episodes=1).win_rate == {"player": 0}
    standings = tournament(Bids, {"it": player, "six": bot(6)}, games=2, **ONE)
    assert standings.payoff.result("it", "six").mean_margin == 1
    assert marl.Player(player).act({"red_0": np.ones(2, np.float32)}) == {"red_0": 7}
    options = {"opponents": {"it": player}}
    options |= {"eval_every": 1, "eval_episodes": 1, "eval_against": {"that": player}}
    with league(bid=3, algo=still(2), matchmaking=Named(it=1), **options, **ONE) as run:
        assert run.train(2)["eval/main/against/that/win_rate"] == 0
    assert run.payoff.result("main", "it").mean_margin == -4
    with marl.Trainer(Bids, still(2), policies={"red": bidder(1), "blue": player}, **ONE) as run:
        assert run.train(2)["episode_return"] == 8


def test_each_life_gets_its_own_instance_of_a_class():
    result = marl.evaluate(Bids, games.Rising, env_args={"lengths": (3,)}, episodes=2, **ONE)
    assert result.mean_return == {"Rising": 0 + 1 + 2}


def test_an_envs_own_bots_go_by_name():
    options = {"episodes": 1, "max_ticks": 2}
    result = marl.evaluate("churn/skirmish-v0", "hunter", against="raider", **options)
    assert all(own.mean_return.keys() == {"hunter", "(raider)"} for own in result.by_team.values())
    with pytest.raises(marl.SettingsError, match="did you mean 'hunter'"):
        marl.evaluate("churn/skirmish-v0", "huntr")


def test_a_run_plays_each_agent_by_its_own_assign(runs):
    run, options = runs / "squads", {"env_args": SQUADS} | ONE
    assert marl.evaluate(Bids, run, episodes=1, **options).mean_return == {"captain": 6, "mate": 1}
    standings = tournament(Bids, [run, games.seven], games=2, **options)
    assert standings.returns == {"squads": {"red": 7, "blue": 7}, "seven": {"red": 14, "blue": 14}}
    mixed = marl.evaluate(Bids, {"red": run, "blue": bot(2)}, episodes=1, **options)
    assert mixed.episode_return == {"red": 7, "blue": 4}


def test_an_opponents_assign_outlasts_its_folder_in_a_resumed_league(runs, tmp_path):
    old = shutil.copytree(runs / "squads", tmp_path / "old")
    options = {"opponents": [old], "matchmaking": "uniform", "env_args": SQUADS}
    league(bid=3, algo=still(32), out=tmp_path / "new", **options, **ONE).close()
    shutil.rmtree(old)
    with marl.League.resume(tmp_path / "new") as run:
        run.train(32)
    assert run.payoff.result("main", "old").mean_margin == 6 - 7


def test_a_resume_finds_named_bots_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "own_bots.py").write_text("def five(obs, info):\n    return 5\n")
    monkeypatch.chdir(tmp_path)
    options = {"opponents": "own_bots.py:five", "eval_against": "own_bots.py:five"}
    options |= {"eval_every": 1, "eval_episodes": 1, "matchmaking": "uniform"}
    league(bid=3, algo=still(32), out=tmp_path / "run", **options, **ONE).close()
    monkeypatch.chdir(tmp_path.parent)
    with marl.League.resume(tmp_path / "run") as run:
        assert run.train(32)["eval/main/against/own_bots.py:five/win_rate"] == 0
    assert run.payoff.result("main", "five").mean_margin == -2


def test_a_trainers_resume_finds_its_named_bot_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "trainers_bots.py").write_text("def five(obs, info):\n    return 5\n")
    monkeypatch.chdir(tmp_path)
    policies = {"red": bidder(3), "blue": "trainers_bots.py:five"}
    marl.Trainer(Bids, still(), policies=policies, out="run", **ONE).close()
    monkeypatch.chdir(tmp_path.parent)
    for again, bid in (({}, 5), ({}, 5), ({"policies": {"blue": bot(2)}}, 2)):
        with marl.Trainer.resume(tmp_path / "run", **again) as run:
            run.train(1)
            assert marl.evaluate(Bids, run.policies, episodes=1).mean_return["blue"] == bid
    with pytest.raises(marl.SettingsError, match=r"the scripted \['blue'\]"):
        marl.Trainer.resume(tmp_path / "run")


def test_agents_beyond_max_policies_keep_their_policy_against_an_opponent(tmp_path):
    game = {"env_args": {"agents": ("a_0", "b_0", "c_0")}} | ONE
    with pytest.warns(UserWarning, match="share the policy 'a'"):
        policies = {"b": bidder(2), "a": bidder(5)}
        marl.Trainer(Bids, still(), policies=policies, max_policies=2, out=tmp_path, **game).close()
    result = marl.evaluate(Bids, tmp_path, against=bot(0), episodes=1, teams=str, **game)
    assert result.by_team["c_0"].mean_return == {"a": 5, "(player)": 0}


def test_a_run_never_sends_the_random_opponent_that_it_trained_against(tmp_path):
    policies = {"blue": marl.Random(), "red": bidder(7)}
    marl.Trainer(Bids, still(), net=NET, policies=policies, out=tmp_path, **ONE).close()
    standings = tournament(Bids, {"run": tmp_path, "bot": bot(0)}, games=8, **ONE)
    assert standings.returns["run"] == {"red": 7, "blue": 7}
    assert [*marl.evaluate(Bids, tmp_path, against="random", episodes=1).by_team] == ["red"]


def test_a_dict_by_team_is_one_opponent():
    options = {"opponents": {"red": bidder(1), "blue": bidder(5)}, "matchmaking": Named(player=1)}
    with league(bid=3, algo=still(8), **options, **ONE) as run:
        run.train(8)
    assert run.payoff.result("main", "player")[:3] == (4, 0, 4)


def test_a_leagues_policies_are_played_by_its_main():
    policies = {"main_exploiter": bidder(1), "main": bidder(4)}
    assert marl.evaluate(Bids, policies, episodes=1).mean_return == {"main": 4}


def test_turns_on_each_team_are_pooled_by_lives():
    game = {"env_args": {"agents": ("red_0", "red_1", "red_2", "blue_0")}, "episodes": 1}
    red, blue = bidder(1), bidder(5)
    assign = {"red_*": "both", "blue_*": "both"}
    with pytest.warns(UserWarning, match="cannot be compared"):
        by_id = marl.Scripted.per_life(lambda agent, rng: lambda *_: 1 if "red" in agent else 5)
        result = marl.evaluate(Bids, {"both": by_id}, assign, against=bot(0), **game)
        apart = marl.evaluate(Bids, {"red": red, "blue": blue}, against=bot(0), **game)
    assert (result.episodes, result.mean_return) == (2, {"both": (3 * 1 + 5) / 4})
    assert (result.episode_return, result.population) == ({"both": 4}, {"both": 2})
    assert apart.episode_return == {"red": 3, "blue": 5}


def test_a_player_takes_only_the_teams_that_it_and_its_opponent_can_share():
    game = {"env_args": {"wide": ("red_0",)}, "episodes": 1, "outcome": lambda e: e.returns}
    result = marl.evaluate(Bids, bot(3), against=bidder(1, WIDE_SIGHT), **game)
    assert [*result.by_team] == ["blue"]
    with pytest.raises(marl.SettingsError, match="cannot play the team 'red'"):
        marl.evaluate(Bids, bidder(1, SIGHT), against=bidder(1, SIGHT), **game)


@pytest.mark.parametrize(
    ("player", "message"),
    [
        (3, "policies is not a policy: 3"),
        ("", "has '', but takes random"),
        ("randm", "did you mean 'random'"),
        ("nowhere.py:bot", "there is no file"),
        ({"a": None}, r"policies\['a'\] is not a policy"),
        ({}, "can play no team"),
    ],
)
def test_what_is_no_player_is_refused(player, message):
    with pytest.raises(marl.SettingsError, match=message):
        marl.evaluate(Bids, player, against="random", episodes=1)

from collections import Counter

import pytest

import marl
from marl.league import Uniform, tournament
from tests.league.bids import WIDE_SIGHT, Bids, LowestWins
from tests.league.players import bidder, bot, league, stocked


def test_known_winners_with_seats_swapped():
    games = []
    players = {"low": bot(1), "high": bidder(6), "middle": {"main": bidder(3)}}
    standings = tournament(lambda: Bids(lengths=(1, 3), log=games.append), players, games=5)
    seatings = Counter((bids["red_0"][0], bids["blue_0"][0]) for bids in games)
    assert seatings == {(a, b): 3 for a in (1, 3, 6) for b in (1, 3, 6) if a != b}
    assert standings.payoff.result("middle", "low")[:3] == (6, 0, 0)
    ratings = standings.ratings
    assert 0 == ratings["low"] < ratings["middle"] < ratings["high"]
    assert standings.equilibrium == pytest.approx({"low": 0, "middle": 0, "high": 1})
    assert tournament(LowestWins, players).equilibrium["low"] == pytest.approx(1)


def test_a_store_is_played_with_few_loads(tmp_path):
    stocked(tmp_path, {f"s{number}": number % 8 for number in range(12)})
    store = marl.PolicyStore(tmp_path / "pool", capacity=6)
    payoff = tournament(Bids, {"run": store}, games=2, num_envs=4).payoff
    assert [result.games for *_, result in payoff.pairs()] == [2] * 66
    assert payoff.result("run/s7", "run/s10").mean_margin == 5
    assert store.stats.loads <= 12 + 8 + 4  # One pass for each block of four.


def test_the_store_of_a_running_league_can_be_entered():
    options = {"capacity": 1, "snapshot_every": 64, "env_args": {"lengths": (100,)}}
    with league(bid=2, matchmaking=Uniform(), **options) as run:
        run.train(128)
        players = {"run": (run.store, ["main@1", "main@2"]), "bot": bot(1)}
        assert tournament(Bids, players, games=2).payoff.result("run/main@2", "bot").wins == 2
        run.train(400)


def test_unlike_teams_meet_only_across_sides():
    players = {"r1": bidder(1, WIDE_SIGHT), "r5": bidder(5, WIDE_SIGHT), "b3": bidder(3)}
    options = {"env_args": {"wide": ("red_0",)}, "outcome": lambda episode: episode.returns}
    payoff = tournament(Bids, players, games=4, **options).payoff
    assert sorted(payoff.to_json()) == [["b3", "r1", 4, 0, 0, 8], ["b3", "r5", 0, 0, 4, -8]]


@pytest.mark.parametrize(
    ("players", "options", "message"),
    [
        ({"a": bot(1)}, {}, "two players or more"),
        ({1: bot(1), 2: bot(2)}, {}, "players must be a list, or a dict"),
        ({"a": bot(1), "b": "runs/x"}, {}, "is not a policy"),
        ({"a": bot(1), "b": bot(2), "c": bidder(1, WIDE_SIGHT)}, {}, "'c' can play no game"),
        ({"a": bot(1), "b": bot(2)}, {"games": 0}, "games must be"),
        ({"a": bot(1), "b": bot(2)}, {"outcome": 1}, "outcome must be"),
    ],
)
def test_bad_input(players, options, message):
    with pytest.raises(marl.SettingsError, match=message):
        tournament(Bids, players, **options)


def test_a_missing_snapshot_is_named(tmp_path):
    with pytest.raises(marl.SettingsError, match="no snapshot 'main@2'; did you mean 'main@1'"):
        tournament(Bids, {"run": (stocked(tmp_path, {"main@1": 1}), ["main@2"]), "bot": bot(1)})


@pytest.mark.parametrize("copied", [False, True])
def test_snapshots_of_one_teams_learner_play_only_that_team(tmp_path, copied):
    policies = {"red": bidder(2), "blue": bidder(6)}
    with league(policies=policies, symmetric=False) as run:
        store = stocked(tmp_path, {"red@0": 2, "blue@0": 6}) if copied else run.store
    games = []
    tournament(lambda: Bids(log=games.append), {"run": store, "bot": bot(4)}, games=2)
    assert {(bids["red_0"][0], bids["blue_0"][0]) for bids in games} == {(2, 6), (2, 4), (4, 6)}

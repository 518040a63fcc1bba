"""Snapshots, credit, fading results, and exploiters."""

from collections import Counter

import numpy as np
import pytest
import torch

import marl
from marl.league import PFSP, Latest, Matchmaker, Uniform
from tests.league.bids import Bids
from tests.league.players import Named, bidder, bot, games_of, league, set_bid, still
from tests.named import a2c


def bid_of(policy):
    return int(policy.probabilities(np.ones(2, np.float32)).argmax())


def test_games_between_two_snapshots_are_credited_to_the_later():
    options = {"opponents": {"main": {"three": bot(3)}}, "matchmaking": Named(three=1)}
    with league(snapshot_every=128, **options) as run:
        for bid in (1, 5, 3):
            set_bid(run.policies["main"], bid)
            run.train(128)
        results = [run.payoff.result(f"main@{k}", "three")[:3] for k in range(4)]
        assert results == [(0, 0, 0), (0, 0, 128), (128, 0, 0), (0, 128, 0)]
        assert [bid_of(run.store[name]) for name in run.store] == [0, 1, 5, 3]
        ratings = run.ratings()
        assert ratings["main@1"] == 0 < ratings["three"] < ratings["main@2"]
        assert ratings["main"] == ratings["main@3"] == pytest.approx(ratings["three"], abs=1)


def test_stale_results_fade_with_a_half_life_of_two_snapshots():
    class Watcher(Named):
        def weights(self, field):
            place = field.names.index("strong")
            self.seen = field.games[place], field.win_rate[place]
            return super().weights(field)

    watcher = Watcher(strong=1)
    opponents = {"main": {"strong": bot(7), "weak": bot(0)}}
    with league(bid=3, matchmaking=watcher, opponents=opponents, snapshot_every=64) as run:
        run.train(128)
        watcher.shares = {"weak": 1}
        run.train(128)
        games, rate = watcher.seen
        run.train(128)
        assert watcher.seen[0] == pytest.approx(games / 2)
        run.train(1280)
        assert rate < 0.02 and watcher.seen[1] > 0.45
        assert run.payoff.result("main@1", "strong").losses == 64


def test_pfsp_turns_to_the_opponent_that_wins():
    opponents = {"main": {"strong": bot(7), "weak": bot(0)}}
    with league(bid=3, matchmaking=PFSP(), opponents=opponents) as run:
        metrics = run.train(600)
    played = games_of(run.payoff, "main")
    assert played["strong"] > 10 * played["weak"] > 0
    score = played["weak"] + played["main@0"] / 2
    assert metrics["policy/main/win_rate"] == pytest.approx(score / played.total(), abs=1e-4)


def test_a_main_exploiter_is_snapshotted_when_it_wins_and_then_copies_the_main():
    policies = {"main": bidder(3), "main_exploiter": bidder(3)}
    with league(policies=policies, main_exploiters=1, matchmaking=Latest()) as run:
        run.train(300)
        assert list(run.store) == ["main@0"]
        assert games_of(run.payoff, "main_exploiter").keys() == {"main"}
        set_bid(run.policies["main_exploiter"], 6)
        set_bid(run.policies["main"], 4)
        run.train(1000, lambda run, _: len(run.store) == 1)
        assert list(run.store) == ["main@0", "main_exploiter@0"]
        rated = run.payoff.result("main_exploiter@0", "main")
        assert rated.wins == rated.games >= 20  # Not the draws of its first 300 decisions.
        assert bid_of(run.store["main_exploiter@0"]) == 6
        assert bid_of(run.policies["main_exploiter"]) == 4
        run.train(200)
        assert len(run.store) == 2


def test_a_league_exploiter_times_out_and_is_reset_a_quarter_of_the_time():
    resets = []

    def note_reset(run, metrics):
        resets.append(bid_of(run.policies["league_exploiter"]) == 3)
        set_bid(run.policies["league_exploiter"], 1)

    policies = {"main": bidder(3), "league_exploiter": bidder(0)}
    options = {"league_exploiters": 1, "exploiter_timeout": 1, "matchmaking": Latest()}
    options |= {"exploiter_share": 0.5}
    with league(policies=policies, algo=still(8), **options) as run:
        run.train(10**6, lambda *both: note_reset(*both) or len(resets) <= 80)
        assert len(run.store) == 1 + len(resets)
    assert 9 <= sum(resets[1:]) <= 32  # Three standard deviations around 20.


def test_a_league_exploiter_must_beat_every_player_and_not_their_mean():
    opponents = {"main": {"hard": bot(5), **{f"easy{n}": bot(0) for n in range(30)}}}
    options = {"league_exploiters": 1, "exploiter_share": 0.9, "matchmaking": Latest()}
    policies = {"main": bidder(0), "league_exploiter": bidder(4)}
    with league(policies=policies, opponents=opponents, **options) as run:
        run.train(64)
        results = [
            run.payoff.result("league_exploiter", n)
            for n in run.payoff.opponents("league_exploiter")
        ]
        assert sum(each.wins for each in results) > 0.9 * sum(each.games for each in results)
        run.train(256)
        assert list(run.store) == ["main@0"]
        set_bid(run.policies["league_exploiter"], 6)
        run.train(900, lambda run, _: len(run.store) == 1)
        assert list(run.store) == ["main@0", "league_exploiter@0"]


def test_an_exploiter_with_another_network_is_never_reset():
    own = bidder(6, net=marl.Net(hidden=(5,), normalise="auto"))
    with league(policies={"main": bidder(3), "main_exploiter": own}, main_exploiters=1) as run:
        run.train(400)
        assert "main_exploiter@1" in run.store and bid_of(run.policies["main_exploiter"]) == 6


def test_a_reset_exploiter_has_its_own_copy_of_the_mains_team_critic():
    options = {"main_exploiters": 1, "exploiter_timeout": 1, "policies": None}
    with league(algo=a2c(batch_size=32, critic="team"), **options) as run:
        run.train(64)
        learners = run._learner_group.learners
        own, mains = (learners[n].state_dict()["team"] for n in ("main_exploiter", "main"))
        np.testing.assert_equal(own["weights"], mains["weights"])
        assert not np.shares_memory(*(x["weights"][max(x["weights"])] for x in (own, mains)))
        assert np.isfinite(run.train(64)["policy/main_exploiter/value_loss"])


def test_a_matchmaker_sees_the_field_and_cannot_spoil_it():
    class Spy(Matchmaker):
        def weights(self, field):
            self.field = field
            return field.snapshot

    spy, opponents = Spy(), {"red": {"bot": bot(0)}}
    options = {"main_exploiters": 1, "snapshot_every": 64, "policies": {"main": bidder(7)}}
    with league(matchmaking=spy, opponents=opponents, **options) as run:
        run.train(64)
    assert list(spy.field.names) == ["main", "main_exploiter", "bot", "main@0", "main@1"]
    assert spy.field.live.tolist() == [True, True, False, False, False]
    assert spy.field.own.tolist() == spy.field.main.tolist() == [True, False, False, True, True]
    with pytest.raises(ValueError, match="read-only"):
        spy.field.live[0] = False


def test_payoff_games_measure_each_snapshot_in_one_extra_set_of_worlds():
    made = []
    options = {"matchmaking": Uniform(), "snapshot_every": 64, "payoff_games": 6, "capacity": 1}
    with league(lambda: made.append(1) or Bids(lengths=(1, 3)), **options) as run:
        worlds = len(made)
        for bid in (2, 1, 2):
            set_bid(run.policies["main"], bid)
            run.train(64 - run.steps % 64)
        assert len(made) == worlds
    results = {(a, b): result[:3] for a, b, result in run.payoff.pairs() if "main" not in (a, b)}
    wins, draws, losses = (6, 0, 0), (0, 6, 0), (0, 0, 6)
    assert results == {
        ("main@0", "main@1"): losses,
        ("main@0", "main@2"): losses,
        ("main@0", "main@3"): losses,
        ("main@1", "main@2"): wins,
        ("main@1", "main@3"): draws,
        ("main@2", "main@3"): losses,
    }
    shares = run.equilibrium()
    assert shares["main@1"] + shares["main@3"] == pytest.approx(1)


def test_a_snapshot_does_not_follow_its_learner():
    with league(algo=a2c(batch_size=32), policies=None) as run:
        before = {key: value.clone() for key, value in run.store["main@0"].state_dict().items()}
        run.train(64)
        torch.testing.assert_close(run.store["main@0"].state_dict(), before, rtol=0, atol=0)
        assert not torch.equal(run.policies["main"].state_dict()[key := max(before)], before[key])


def test_a_snapshot_with_no_games_is_rated_like_the_one_before():
    matchmaker = Named(**{"main@0": 1})
    with league(matchmaking=matchmaker, snapshot_every=64) as run:
        set_bid(run.policies["main"], 5)
        run.train(64)
        matchmaker.shares = {"main": 1}
        run.train(256)
        ratings = run.ratings()
    played, unplayed = ratings["main@2"], ratings["main@4"]
    assert ratings["main"] == unplayed == played > 500
    assert unplayed.games == 0 and unplayed.low < played.low < played.high < unplayed.high


def test_a_reset_exploiter_is_not_credited_with_games_that_it_had_half_won():
    policies = {"main": bidder(1), "main_exploiter": bidder(1)}
    options = {"main_exploiters": 1, "exploiter_timeout": 60, "matchmaking": Latest()}
    options |= {"exploiter_share": 0.5}
    with league(policies=policies, env_args={"lengths": (40,)}, algo=still(8), **options) as run:
        set_bid(run.policies["main_exploiter"], 7)
        run.train(10**4, lambda run, _: len(run.store) == 1)
        assert run.train(8)["league/games"] == 0
        run.train(10**4, lambda _, metrics: metrics["league/games"] < 4)
    assert not list(run.payoff.pairs())


def test_a_main_learns_from_an_exploiters_games_too():
    games, policies = [], {"main": bidder(3), "main_exploiter": bidder(1)}
    options = {"opponents": {"main": {"bot": bot(0)}}, "matchmaking": Named(bot=1)}
    options |= {"main_exploiters": 1, "policies": policies}
    with league(lambda: Bids(log=games.append), **options) as run:
        set_bid(run.policies["main"], 4)
        metrics = run.train(64)
    pairs = Counter(frozenset(bids[0] for bids in game.values()) for game in games)
    assert pairs.keys() == {frozenset({4, 0}), frozenset({4, 1})}  # It plays as it is now.
    assert metrics["policy/main/rows"] == pairs.total()
    assert metrics["policy/main_exploiter/rows"] == pairs[frozenset({4, 1})]


def test_a_main_turns_to_an_exploiter_that_lost_for_most_of_its_life():
    class Watcher(Named):
        def weights(self, field):
            self.rates = dict(zip(field.names, field.win_rate, strict=True))
            return super().weights(field)

    watcher, policies = Watcher(main=1), {"main": bidder(3), "main_exploiter": bidder(1)}
    options = {"main_exploiters": 1, "exploiter_timeout": 300, "matchmaking": watcher}
    options |= {"exploiter_share": 0.5}
    with league(policies=policies, **options) as run:
        rows = []
        run.train(
            10**4, lambda _, m: rows.append(m["policy/main_exploiter/rows"]) or sum(rows) < 230
        )
        set_bid(run.policies["main_exploiter"], 6)
        run.train(10**4, lambda run, _: len(run.store) == 1)
    assert run.ratings()["main_exploiter@0"] > run.ratings()["main@0"] + 300
    assert watcher.rates["main_exploiter@0"] <= 0.5


@pytest.mark.parametrize(("given", "share"), [({}, 0.2), ({"exploiter_share": 0.6}, 0.6)])
def test_exploiters_start_their_share_of_the_games(given, share):
    options = {"main_exploiters": 1, "league_exploiters": 1, "exploiter_win_rate": 1.0, **given}
    options |= {"opponents": {"main": {"bot": bot(0)}}, "matchmaking": Named(bot=1)}
    with league(bid=7, algo=still(200), **options) as run:
        metrics = run.train(200)
    rows = [metrics[f"policy/{n}/rows"] for n in ("main", "main_exploiter", "league_exploiter")]
    games = rows[0] + rows[2]  # The main has a row in each game but the league exploiter's.
    assert rows[1:] == pytest.approx([games * share / 2] * 2, abs=1)


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_an_exploiters_last_games_stay_with_the_snapshot_of_the_main_that_played_them(tmp_path):
    policies = {"main": bidder(3), "main_exploiter": bidder(6)}
    options = {"main_exploiters": 1, "matchmaking": Latest(), "exploiter_timeout": 10}
    with league(policies=policies, snapshot_every=1, out=tmp_path, **options) as run:
        run.train(1)
        first = run.payoff.result("main_exploiter", "main@1")
        assert first.games and "main_exploiter@0" not in run.store
    with marl.League.resume(tmp_path) as run:
        run.train(1)
        assert run.payoff.result("main_exploiter@0", "main@1") == first
        second = run.payoff.result("main_exploiter@0", "main@2")
        assert not run.payoff.result("main_exploiter@0", "main").games
        pool = run._scheme.pool
        seen_by_matchmaking = pool.recent_results("main")[1, pool.numbers["main_exploiter@0"]]
        assert seen_by_matchmaking == first.games + second.games > first.games

"""Fixed opponents, and snapshots that users add to the store or delete from it."""

import gc

import numpy as np
import pytest
from torch import nn

import marl
from marl.league import Uniform
from tests.league.bids import BIDS, SIGHT, WIDE_SIGHT, Bids
from tests.league.players import Named, bidder, bot, games_of, league, still, stocked

MIXED = {"agents": ("red_0", "red_1", "blue_0", "blue_1"), "wide": ("red_1", "blue_1")}


def own_encoder():
    return marl.Net(hidden=(4,), encoder=lambda space: nn.Linear(2, 3))


def test_bots_and_other_runs_policies_join_as_opponents():
    trained = bidder(6)
    opponents = {
        "red": {"bot": bot(1), "random": marl.Random(), "old": {"main": trained, "x": bidder(0)}},
        "blue": {"coded": {"main": bidder(7, net=own_encoder())}},
    }
    with league(bid=3, opponents=opponents, matchmaking=Uniform()) as run:
        run.train(400)
    assert list(run.store) == ["old", "main@0"]
    margins = {
        name: run.payoff.result("main", name).mean_margin for name in ("bot", "old", "coded")
    }
    assert margins == {"bot": 2, "old": -3, "coded": -4}
    assert min(run.payoff.result("main", "random")[:3]) > 0
    ratings = run.ratings()
    assert ratings["bot"] < ratings["main"] < min(ratings["old"], ratings["coded"])
    assert trained.trainable


def test_an_opponent_from_an_asymmetric_run_plays_its_own_teams_policy():
    other_run = {"red": bidder(1), "blue": bidder(5)}
    options = {"policies": {"red": bidder(3), "blue": bidder(3)}, "symmetric": False}
    options |= {"opponents": {"blue": {"old": other_run}}, "matchmaking": Named(old=1)}
    with league(**options) as run:
        run.train(100)
    assert run.payoff.opponents("old") == ["red"]
    assert run.payoff.result("old", "red").mean_margin == 2


@pytest.mark.parametrize("through", ["the league", "another store"])
def test_snapshots_join_and_leave_between_updates(tmp_path, through):
    with league(bid=3, matchmaking=Named(guest=1), out=tmp_path) as run:
        store = run.store if through == "the league" else marl.PolicyStore(tmp_path / "pool")
        store.add("guest", bidder(5))
        run.train(200)
        lost = run.payoff.result("main", "guest")
        assert lost.losses == lost.games > 50
        del store["guest"]
        run.train(200)
        assert run.payoff.result("main", "guest") == lost and "guest" not in run.ratings()
        store.add("guest", bidder(1))
        run.train(200)
        won = run.payoff.result("main", "guest")
        assert won.wins == won.games > 50


def test_a_snapshot_deleted_in_mid_game_finishes_that_game(tmp_path):
    store, games = stocked(tmp_path, {"guest": 5}), []
    options = {"matchmaking": Named(guest=1), "algo": still(4), "out": tmp_path}
    with league(lambda: Bids(lengths=(6,), log=games.append), 3, **options) as run:
        run.train(4)
        del store["guest"]
        run.train(100)
    assert [5 in bids["red_0"] + bids["blue_0"] for bids in games[:8]] == [True] * 4 + [False] * 4
    assert run.payoff.result("main", "guest").losses == 4


def test_a_guest_plays_only_once_it_covers_its_whole_team():
    with league(env_args=MIXED, policies=None, matchmaking=Named(guest=1)) as run:
        run.store.add("guest", bidder(7))
        with pytest.warns(UserWarning, match="'guest' will not play: it lacks a policy"):
            run.train(200)
        assert not run.payoff.opponents("guest")
        wide = bidder(7, WIDE_SIGHT)
        run.store.add(f"guest-{wide.spaces.key}", wide)
        run.train(400)
    assert run.payoff.result("guest", "main").win_rate > 0.95
    assert set(run.store) <= run.ratings().keys()


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_a_guest_that_reads_infos_waits_for_a_resume(tmp_path):
    reader = marl.Policy(SIGHT, BIDS, marl.Net(hidden=(4,), info_keys={"hint": 1}))
    with league(matchmaking=Uniform(), out=tmp_path) as run:
        run.store.add("reader", reader)
        with pytest.warns(UserWarning, match="'reader' will not play: it reads infos"):
            run.train(100)
        assert not run.payoff.opponents("reader")
    with marl.League.resume(tmp_path) as run:
        run.train(100)
        assert run.payoff.opponents("reader") == ["main"]


def test_a_guest_with_its_own_encoder_plays_if_the_code_is_at_hand(tmp_path):
    with league(matchmaking=Uniform(), out=tmp_path) as run:
        run.store.add("near", bidder(1, net=own_encoder()))
        marl.PolicyStore(tmp_path / "pool").add("far", bidder(1, net=own_encoder()))
        with pytest.warns(UserWarning, match="'far' will not play: .* own encoder"):
            run.train(300)
    assert games_of(run.payoff, "main").keys() == {"main@0", "near"}


def test_a_guest_cannot_take_a_learners_name():
    with league(matchmaking=Uniform()) as run:
        run.store.add("main", bidder(5))
        with pytest.warns(UserWarning, match="already has a player called 'main'"):
            run.train(200)
    assert run.payoff.result("main", "main@0").draws == games_of(run.payoff, "main").total()


def test_without_a_run_folder_the_store_outlives_the_league_and_then_goes():
    with league(bid=2, matchmaking=Uniform(), env_args={"lengths": (50,)}) as run:
        run.train(10)
    store, folder = run.store, run.store.path
    del run
    gc.collect()
    assert store["main@0"].probabilities(np.ones(2, np.float32)).argmax() == 2
    del store["main@0"]  # Closing gave back the places of the running games.
    del store
    gc.collect()
    assert not folder.exists()


def test_a_copy_of_one_teams_snapshot_joins_only_that_side():
    options = {"symmetric": False, "policies": None, "matchmaking": Named(**{"red@9": 1})}
    with league(**options) as run:
        run.store.add("red@9", bidder(5))
        run.train(128)
    assert run.payoff.opponents("red@9") == ["blue"]

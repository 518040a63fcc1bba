"""Three or more teams, lookaheads, and the share of fixed opponents."""

from collections import Counter

import numpy as np
import pytest
import torch

import marl
from marl.distributed.communicator import Communicator
from marl.evaluation.referee import Referee
from marl.league import Fixed, Lookahead, Uniform, fit_ratings
from marl.league.competitors import Competitor, Game
from marl.league.lineups import Scorer
from marl.sampling.episodes import Episode
from tests.league.bids import Bids
from tests.league.players import Named, bidder, bot, games_of, league, still, stocked

THREE = ("a_0", "b_0", "c_0")


def line_ups(games):
    return Counter(tuple(sorted(bids[0] for bids in game.values())) for game in games)


def test_each_seat_is_drawn_on_its_own():
    games, opponents = [], {"main": {"one": bot(1), "two": bot(2)}}
    options = {"opponents": opponents, "matchmaking": Named(one=1, two=3), "num_envs": 32}
    with league(lambda: Bids(THREE, log=games.append), 7, **options) as run:
        games.clear()
        run.train(1500)
    shares = {bids: count / len(games) for bids, count in line_ups(games).items()}
    assert shares == pytest.approx(
        {(1, 1, 7): 1 / 16, (1, 2, 7): 6 / 16, (2, 2, 7): 9 / 16}, abs=0.04
    )


@pytest.mark.parametrize("capacity", [1, 4])
def test_more_seats_than_places_share_the_snapshots_that_fit(tmp_path, capacity):
    stocked(tmp_path, {f"bid{bid}": bid for bid in range(1, 7)})
    games, agents = [], [f"{letter}_0" for letter in "abcdefgh"]
    options = {"out": tmp_path, "capacity": capacity, "matchmaking": Uniform()}
    options |= {"strength_share": 0, "snapshot_every": 8000}
    with league(lambda: Bids(agents, log=games.append), 0, **options) as run:
        games.clear()
        run.train(256)
    distinct = max(len({*bids} - {0}) for bids in line_ups(games))
    assert min(capacity, 2) <= distinct <= capacity


def test_ratings_find_the_strengths_of_a_four_player_race_within_honest_intervals():
    """Each game's winner is drawn in proportion to its players' strengths."""
    elo, rng = {"a": 0, "b": 120, "c": -150}, np.random.default_rng(0)
    players = [Competitor(name, "fixed") for name in elo]
    errors = []
    for number in range(60):
        scorer = Scorer(Referee("race", None))
        for world, seated in enumerate(rng.integers(3, size=(150, 4))):
            game = Game("0", {str(seat): players[who] for seat, who in enumerate(seated)})
            chances = 10 ** (np.array([*elo.values()])[seated] / 400)
            winner = rng.choice(4, p=chances / chances.sum())
            scores = {str(seat): float(seat == winner) for seat in range(4)}
            if game.rivals:
                scorer.record(game, Episode(world, number, 1, scores, scores, [], False))
        ratings = fit_ratings(scorer.take(Communicator()).pairs, [*elo])
        errors += [(ratings[x] - elo[x]) / (ratings[x].high - ratings[x]) * 1.96 for x in "bc"]
    assert abs(np.mean(errors)) < 0.3 and 0.8 < np.std(errors) < 1.2


def test_a_lookahead_is_further_along_the_learners_course_and_is_not_rated():
    games = []
    with league(lambda: Bids(log=games.append), 3, matchmaking=Lookahead()) as run:
        bias = run.policies["main"].network.actor.linears[-1].bias
        run.train(64)
        with torch.no_grad():
            bias[5] = 40  # Less than bid 3's 60. The lookahead has 40 + 2 * (40 - 40 / 16).
        run.train(64)
        games.clear()
        metrics = run.train(64)
        assert line_ups(games) == {(3, 5): 64} and metrics["policy/main/rows"] == 64
        run.train(64 * 28)  # Now it has 40 + 2 * 40 * (15 / 16) ** 30, which is 51.5.
        games.clear()
        run.train(64)
        assert line_ups(games) == {(3, 3): 64}
        assert not [*run.payoff.pairs()] and [*run.policies] == ["main"]


def test_a_lookahead_takes_its_share_of_a_mix_on_each_side():
    options = {"symmetric": False, "policies": {"red": bidder(1), "blue": bidder(2)}}
    options |= {"algo": still(2000), "num_envs": 32, "matchmaking": "latest:1,lookahead:3"}
    with league(**options) as run:
        metrics = run.train(2000)
    assert run.payoff.result("red", "blue").games / metrics["episodes"] == pytest.approx(
        0.25, abs=0.04
    )


def test_a_lookahead_gets_its_part_of_a_share_that_nobody_suits():
    """With no fixed opponent, no game may go to the other side's learner, and so be rated."""
    options = {"symmetric": False, "policies": {"red": bidder(1), "blue": bidder(2)}}
    with league(matchmaking="fixed,(lookahead,fixed)", **options) as run:
        assert run.train(64)["episodes"] >= 32 and not run.payoff.result("red", "blue").games


def test_fixed_opponents_keep_their_share_in_a_large_pool_until_they_are_beaten(tmp_path):
    stocked(tmp_path, {f"old{number}": 3 for number in range(6)})
    opponents = {"main": {"strong": bot(7), "weak": bot(0)}}
    matchmaking = marl.league.Mix({Fixed(): 1, Named(old0=1, old1=1): 1})
    with league(bid=3, out=tmp_path, opponents=opponents, matchmaking=matchmaking) as run:
        run.train(256)
        before, games = games_of(run.payoff, "main"), run.train(1)["league/games"]
        games = run.train(2000)["league/games"] - games
        played = games_of(run.payoff, "main") - before
    assert played["strong"] / games == pytest.approx(0.25, abs=0.04)
    assert played["weak"] / games < 0.03

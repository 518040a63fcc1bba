import copy
import json
import pickle

import numpy as np
import pytest

from marl.errors import SettingsError
from marl.league import ratings as module
from marl.league.payoff import PayoffTable
from marl.league.ratings import fit_ratings


def planted(rng, elo, opponents, games, window=None):
    """Each player meets some of those before it, as snapshots do."""
    names = [f"p{i}" for i in range(len(elo))]
    a = np.repeat(np.arange(1, len(elo)), opponents)
    b = rng.integers(np.maximum(a - (window or len(elo)), 0), a)
    wins = rng.binomial(games, 1 / (1 + 10 ** ((elo[b] - elo[a]) / 400))).tolist()
    rows = [[names[i], names[j], w, 0, games - w, 0] for i, j, w in zip(a, b, wins, strict=True)]
    return PayoffTable.from_json(rows), names


def test_two_players_by_hand():
    # 70 wins, 10 draws and 20 losses, plus the imaginary draw: 75.5 points to 25.5.
    ratings = fit_ratings(PayoffTable.from_json([["b", "a", 70, 10, 20, 0]]), ["a", "b"])
    a, b = ratings.values()
    assert (a, a.low, a.high, a.games) == (0, 0, 0, 100)
    assert b == pytest.approx(400 * np.log10(75.5 / 25.5))
    radius = 1.96 * 400 / np.log(10) * np.sqrt(1 / 75.5 + 1 / 25.5)
    assert (b.low, b.high) == pytest.approx((b - radius, b + radius), abs=0.01)


def test_planted_strengths_fall_in_their_intervals_at_the_nominal_rate():
    rng, inside = np.random.default_rng(0), []
    for _ in range(100):
        elo = np.r_[0, rng.normal(100, 150, 14)]
        ratings = fit_ratings(*planted(rng, elo, opponents=4, games=20)).values()
        inside += [r.low <= true <= r.high for r, true in zip(ratings, elo, strict=True)][1:]
    assert 0.92 < np.mean(inside) < 0.98


@pytest.mark.parametrize("window", [None, 10])
def test_sampled_intervals_of_large_pools_match_exact_ones(window, monkeypatch):
    table, names = planted(np.random.default_rng(1), np.arange(300.0), 5, 10, window)
    table.record("island", "reef", 1)
    names += ["island", "reef", "idle"]
    exact = fit_ratings(table, names)
    monkeypatch.setattr(module, "_MAX_EXACT_PLAYERS", 0)
    sampled = fit_ratings(table, names)
    ratio = np.array(
        [(sampled[n].high - sampled[n]) / (exact[n].high - exact[n]) for n in names[1:]]
    )
    assert np.abs(ratio - 1).mean() < 0.05
    assert np.abs(ratio - 1).max() < 0.3


def test_a_long_history_is_not_flattened_by_the_prior():
    elo = np.linspace(0, 3000, 3000)
    ratings = fit_ratings(*planted(np.random.default_rng(2), elo, 5, 100, window=10))
    last = ratings["p2999"]
    assert last == pytest.approx(3000, abs=300)
    assert last.high - last.low < 600


def test_the_order_of_games_changes_nothing():
    rng = np.random.default_rng(3)
    table, names = planted(rng, rng.normal(0, 200, 30), 3, 5)
    rows = table.to_json()
    rng.shuffle(rows)
    assert fit_ratings(PayoffTable.from_json(rows), names) == fit_ratings(table, names)


def test_another_anchor_shifts_every_rating_alike():
    rng = np.random.default_rng(4)
    table, names = planted(rng, rng.normal(0, 200, 10), 3, 20)
    first, moved = fit_ratings(table, names), fit_ratings(table, names, anchor="p5")
    assert moved == pytest.approx({n: first[n] - first["p5"] for n in names}, abs=0.01)
    with pytest.raises(SettingsError, match="anchor 'nobody'"):
        fit_ratings(table, names, anchor="nobody")


def test_unbeaten_unlinked_and_idle_players_are_finite():
    table = PayoffTable.from_json([["b", "a", 10**6, 0, 0, 0], ["c", "d", 9, 0, 1, 0]])
    ratings = fit_ratings(table, list("abcde"))
    assert 0 < ratings["b"].low < ratings["b"].high < 5000
    assert ratings["c"] == pytest.approx(-ratings["d"]) and ratings["c"] > 100
    assert (ratings["e"], ratings["e"].games) == (0, 0)
    assert all(1900 < ratings[name].high - ratings[name] < 2100 for name in "cde")


def test_players_left_out_still_link_the_others():
    table = PayoffTable.from_json([["x", "a", 75, 0, 25, 0], ["b", "x", 75, 0, 25, 0]])
    assert fit_ratings(table, ["a", "b"]) == pytest.approx({"a": 0, "b": 380}, abs=3)


def test_empty_tables():
    assert fit_ratings(PayoffTable(), []) == {}
    assert fit_ratings(PayoffTable(), ["a"]) == {"a": 0}
    assert fit_ratings(PayoffTable(), ["a", "b"]) == {"a": 0, "b": 0}


def test_a_rating_travels_like_a_float():
    rating = module.Rating(1.5, 1.0, 2.0, 7)
    assert json.dumps(rating) == "1.5"
    for clone in (copy.deepcopy(rating), pickle.loads(pickle.dumps(rating))):
        assert (clone, clone.low, clone.high, clone.games) == (1.5, 1.0, 2.0, 7)

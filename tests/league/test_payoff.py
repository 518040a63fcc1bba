import json

import numpy as np
import pytest

from marl.errors import SettingsError, StorageError
from marl.league.payoff import PayoffTable


def table_of(games):
    table = PayoffTable()
    for game in games:
        table.record(*game)
    return table


def random_games(seed):
    rng = np.random.default_rng(seed)
    return [(*map(str, rng.choice(list("abcde"), 2)), rng.integers(-2, 3)) for _ in range(200)]


def test_results_read_from_either_side():
    table = table_of([("b", "a", 3), ("a", "b", -1), ("a", "b", 0), ("a", "b", 2), ("a", "a", 9)])
    assert table.result("b", "a") == (2, 1, 1, 2.0)
    assert table.result("a", "b") == (1, 1, 2, -2.0)
    result = table.result("b", "a")
    assert (result.games, result.win_rate, result.mean_margin) == (4, 0.625, 0.5)
    assert list(table.pairs()) == [("a", "b", (1, 1, 2, -2.0))]
    assert table.opponents("a") == ["b"]


def test_an_unplayed_pair_is_even_and_takes_no_room():
    table = PayoffTable()
    result = table.result("a", "b")
    assert (result.games, result.win_rate, result.mean_margin) == (0, 0.5, 0)
    assert table.to_json() == table.opponents("a") == []


@pytest.mark.parametrize(("old", "new"), ["az", "ea", "bd", "cc", "xa"])
def test_renaming_equals_playing_under_the_new_name(old, new):
    games = random_games(0)
    table = table_of(games)
    table.rename(old, new)
    expected = table_of((a.replace(old, new), b.replace(old, new), m) for a, b, m in games)
    assert sorted(table.pairs()) == sorted(expected.pairs())
    for name in "abcdez":
        assert sorted(table.opponents(name)) == sorted(expected.opponents(name))


def test_merging_adds_games_and_shares_nothing():
    table, other = table_of(random_games(1)[:3]), table_of(random_games(2))
    table.merge(other)
    other.record("a", "e", 1)
    expected = table_of(random_games(1)[:3] + random_games(2))
    assert sorted(table.pairs()) == sorted(expected.pairs())


def test_json_round_trip():
    table = table_of([*random_games(3), ("a", "b", np.float32(0.25))])
    loaded = PayoffTable.from_json(json.loads(json.dumps(table.to_json())))
    assert sorted(loaded.pairs()) == sorted(table.pairs())


@pytest.mark.parametrize("row", [["a", "b", 1], ["a", "b", -1, 0, 2, 0.0], [1, "b", 1, 0, 0, 1], 7])
def test_damaged_json_is_refused(row):
    with pytest.raises(StorageError, match="payoff table holds"):
        PayoffTable.from_json([row])


@pytest.mark.parametrize("margin", [np.nan, np.inf])
def test_a_margin_must_be_finite(margin):
    table = PayoffTable()
    with pytest.raises(SettingsError, match="'a' against 'b'"):
        table.record("a", "b", margin)
    assert table.to_json() == []


def test_the_order_of_pairs_does_not_depend_on_the_order_of_games():
    games = [("c", "d"), ("a", "d"), ("b", "c"), ("a", "b")]
    forward, backward = PayoffTable(), PayoffTable()
    for game, other in zip(games, reversed(games), strict=True):
        forward.record(*game, 1.0)
        backward.record(*other, 1.0)
    assert forward.to_json() == backward.to_json()
    assert forward.opponents("d") == backward.opponents("d")

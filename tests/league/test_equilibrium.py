import numpy as np
import pytest

from marl.errors import SettingsError
from marl.league.equilibrium import equilibrium, solve_zero_sum
from marl.league.payoff import PayoffTable
from tests.league.test_payoff import table_of

BIASED = [("paper", "rock", 1), ("rock", "scissors", 2), ("scissors", "paper", 3)]
BIASED_MIX = {"rock": 3 / 6, "paper": 2 / 6, "scissors": 1 / 6}


def test_a_game_solved_by_hand():
    rows, columns, value = solve_zero_sum([[3, -1], [-2, 1]])
    assert [*rows, *columns, value] == pytest.approx([3 / 7, 4 / 7, 2 / 7, 5 / 7, 1 / 7])


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (5, 1), (7, 12), (30, 30)])
def test_neither_side_gains_by_deviating(shape, scale):
    matrix = np.random.default_rng(0).normal(size=shape) * scale
    rows, columns, value = solve_zero_sum(matrix)
    assert (rows.sum(), columns.sum()) == pytest.approx((1, 1))
    assert (rows @ matrix).min() == pytest.approx(value, abs=1e-6 * scale)
    assert (matrix @ columns).max() == pytest.approx(value, abs=1e-6 * scale)


@pytest.mark.parametrize("matrix", [[], [1, 2], [[np.nan]]])
def test_bad_matrices_are_refused(matrix):
    with pytest.raises(SettingsError, match="matrix of finite numbers"):
        solve_zero_sum(matrix)


def test_a_cycle_by_margin_and_by_wins():
    table, names = table_of(BIASED), list(BIASED_MIX)
    assert equilibrium(table, names) == pytest.approx(BIASED_MIX)
    assert equilibrium(table, names, by="wins") == pytest.approx(dict.fromkeys(names, 1 / 3))


def test_two_sides():
    table = table_of([("a", "x", 3), ("a", "y", -1), ("b", "x", -2), ("b", "y", 1)])
    assert equilibrium(table, "ab", "xy") == pytest.approx({"x": 2 / 7, "y": 5 / 7})
    assert equilibrium(table, "xy", "ab") == pytest.approx({"a": 3 / 7, "b": 4 / 7})


@pytest.mark.parametrize("names", ["abcdef", "fedcba"])
def test_unplayed_pairs_follow_from_played_ones(names):
    ladder = table_of([("b", "a", 1), ("c", "b", 1), ("d", "c", 1), ("e", "d", 1)])
    assert equilibrium(ladder, names) == pytest.approx(dict.fromkeys(names, 0) | {"e": 1})


def test_no_games_give_equal_shares():
    assert equilibrium(PayoffTable(), ["a", "b"]) == {"a": 0.5, "b": 0.5}
    assert equilibrium(PayoffTable(), [], ["x"]) == {"x": 1}
    assert equilibrium(PayoffTable(), []) == {}


def test_a_large_pool_recalls_old_players_and_reads_few_pairs(monkeypatch):
    filler = [f"p{i}" for i in range(5000)]
    table = table_of(BIASED + [(strong, weak, 1) for weak in filler for strong in BIASED_MIX])
    reads, result = [], table.result
    monkeypatch.setattr(table, "result", lambda a, b: reads.append(a) or result(a, b))
    shares = equilibrium(table, ["rock", "paper", *filler, "scissors"], limit=16)
    assert shares == pytest.approx(dict.fromkeys(filler, 0) | BIASED_MIX)
    assert len(reads) < 10 * len(filler)


def test_both_sides_recall_old_players():
    rows, columns = [f"r{i}" for i in range(20)], [f"c{i}" for i in range(20)]
    matrix = np.zeros((20, 20))
    matrix[:2], matrix[:, :2], matrix[:2, :2] = 5, -5, [[3, -1], [-2, 1]]
    table = table_of((rows[i], columns[j], margin) for (i, j), margin in np.ndenumerate(matrix))
    shares = equilibrium(table, rows, columns, limit=8)
    assert (shares["c0"], shares["c1"]) == pytest.approx((2 / 7, 5 / 7))

"""Equilibrium mixtures of the game whose moves are the players in a payoff table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marl.errors import SettingsError
from marl.league.payoff import PayoffTable, Result

_Floats = NDArray[np.float64]
_Payoff = Callable[[Result], float]

_PAYOFFS: dict[str, _Payoff] = {
    "margin": lambda result: result.mean_margin,
    "wins": lambda result: 2 * result.win_rate - 1,
}


def solve_zero_sum(matrix: ArrayLike) -> tuple[_Floats, _Floats, float]:
    """The row player's mixture, the column player's, and the value. Rows earn `matrix`."""
    from scipy.optimize import linprog

    payoffs = np.asarray(matrix, dtype=np.float64)
    if payoffs.ndim != 2 or not payoffs.size or not np.isfinite(payoffs).all():
        raise SettingsError(
            f"payoffs must be a non-empty matrix of finite numbers (got shape {payoffs.shape})"
        )
    rows, columns = payoffs.shape
    lowest, spread = payoffs.min(), np.ptp(payoffs)
    if spread == 0:
        return np.full(rows, 1 / rows), np.full(columns, 1 / columns), float(lowest)
    # With payoffs moved into [1, 2], each mixture divided by the value solves one side of this LP.
    scaled = 1 + (payoffs - lowest) / spread
    solution = linprog(-np.ones(columns), A_ub=scaled, b_ub=np.ones(rows))
    row_mix = np.maximum(-solution["ineqlin"]["marginals"], 0.0)
    column_mix = np.maximum(solution["x"], 0.0)
    row_mix, column_mix = row_mix / row_mix.sum(), column_mix / column_mix.sum()
    return row_mix, column_mix, float(row_mix @ payoffs @ column_mix)


def equilibrium(
    table: PayoffTable,
    rows: Sequence[str],
    columns: Sequence[str] | None = None,
    by: Literal["margin", "wins"] = "margin",
    limit: int = 64,
) -> dict[str, float]:
    """The share of each of `columns` in the mixture that is hardest for `rows` to beat.

    Without `columns`, `rows` play each other. A pair's payoff is its mean margin or its win rate.

    A pair that has not met gets the difference of two strengths, fitted by least squares to the
    pairs that have. A player who has not met the other side gets no share, unless nobody has.

    At most `limit` players a side enter the game. Of a larger pool, listed oldest first, the
    newest `limit / 2` start, and whoever beats their equilibrium by most joins, in rounds.
    """
    check_equilibrium_settings(by, limit)
    payoff, symmetric = _PAYOFFS[by], columns is None
    shares = dict.fromkeys(rows if columns is None else columns, 0.0)
    row_pool, column_pool = set(rows), set(shares)
    row_players = _starters(table, rows, column_pool, limit)
    column_players = _starters(table, list(shares), row_pool, limit)
    if not row_players:
        return {name: 1 / len(shares) for name in shares}

    def challengers(
        players: list[str], pool: set[str], mixture: dict[str, float], value: float
    ) -> list[str]:
        gains: dict[str, float] = defaultdict(float)
        outside = pool.difference(players)
        for opponent, share in mixture.items():
            if share > 0:
                for name in outside.intersection(table.opponents(opponent)):
                    gains[name] += share * (payoff(table.result(name, opponent)) - value)
        ranked = sorted((-gain, name) for name, gain in gains.items() if gain > 1e-9)
        return [name for _, name in ranked[: min(limit // 8 + 1, limit - len(players))]]

    while True:
        row_mix, column_mix, value = solve_zero_sum(
            _matrix(table, row_players, column_players, payoff)
        )
        row_shares = dict(zip(row_players, row_mix.tolist(), strict=True))
        column_shares = dict(zip(column_players, column_mix.tolist(), strict=True))
        new_rows = challengers(row_players, row_pool, column_shares, value)
        new_columns = (
            new_rows if symmetric else challengers(column_players, column_pool, row_shares, -value)
        )
        if not new_rows and not new_columns:
            return shares | column_shares
        row_players += new_rows
        column_players += new_columns


def check_equilibrium_settings(by: str, limit: int) -> None:
    """Raise SettingsError unless `equilibrium` accepts these."""
    if by not in _PAYOFFS:
        raise SettingsError(f"an equilibrium is by 'margin' or by 'wins', not by {by!r}")
    if not isinstance(limit, int | np.integer) or limit < 2:
        raise SettingsError(f"an equilibrium's limit must be an integer from 2 up, not {limit!r}")


def _starters(table: PayoffTable, names: Sequence[str], rivals: set[str], limit: int) -> list[str]:
    """Those who have met a rival: all of them if they fit, and otherwise the newest few."""
    newest_first = []
    for name in dict.fromkeys(reversed(names)):
        if not rivals.isdisjoint(table.opponents(name)):
            newest_first.append(name)
        if len(newest_first) > limit:
            return newest_first[: limit // 2]
    return newest_first


def _matrix(table: PayoffTable, rows: list[str], columns: list[str], payoff: _Payoff) -> _Floats:
    results = [[table.result(row, column) for column in columns] for row in rows]
    games = np.array([[result.games for result in line] for line in results], np.float64)
    known = np.array([[payoff(result) for result in line] for line in results])

    # A name on both sides has one strength, which keeps a symmetric game antisymmetric.
    index = {name: i for i, name in enumerate(dict.fromkeys(rows + columns))}
    identity = np.eye(len(index))
    row_of, column_of = (identity[[index[name] for name in side]] for side in (rows, columns))
    links = row_of.T @ games @ column_of
    links += links.T
    totals = row_of.T @ (games * known) @ column_of
    laplacian, surplus = np.diag(links.sum(axis=1)) - links, (totals - totals.T).sum(axis=1)
    strength = np.linalg.lstsq(laplacian, surplus)[0]
    bound = np.abs(known).max()
    guess = np.clip(np.subtract.outer(row_of @ strength, column_of @ strength), -bound, bound)
    return np.where(games > 0, known, guess)

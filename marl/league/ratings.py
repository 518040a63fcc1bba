"""Bradley-Terry ratings on the Elo scale, with intervals.

The prior is weak, and does not grow with the pool. Each player gets about one imaginary draw,
spread over its real opponents, which keeps an unbeaten player finite. A group with no chain of
games to the anchor is centred on 0, give or take 1,000 points. (A prior on every player's own
rating would add up, over thousands of snapshots, to flatten the league's progress.)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.league.payoff import PayoffTable

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_Floats = NDArray[np.float64]

_ELO_PER_LOGIT = 400 / log(10)
_Z_95 = 1.959964
_UNLINKED_PRECISION = (_ELO_PER_LOGIT / 1000) ** 2
_MAX_EXACT_PLAYERS = 1000
_VARIANCE_SAMPLES = 64
_MAX_RUNS = 256


class Rating(float):
    """An Elo rating, with its 95% interval relative to the anchor, and the games behind it."""

    __slots__ = ("games", "high", "low")
    low: float
    high: float
    games: int

    def __new__(cls, elo: float, low: float, high: float, games: int) -> Self:
        rating = super().__new__(cls, elo)
        rating.low, rating.high, rating.games = low, high, games
        return rating

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (float(self), self.low, self.high, self.games)


def fit_ratings(
    table: PayoffTable, names: Sequence[str], anchor: str | None = None
) -> dict[str, Rating]:
    """Rate `names` from every game in the table, with `anchor` (default: the first name) at 0.

    A draw is half a win, so intervals err on the wide side where draws are common. Beyond 1,000
    players their widths are estimated, to within about 10%. Listing snapshots oldest first makes
    a large fit faster.
    """
    if not names:
        return {}
    anchor = names[0] if anchor is None else anchor
    if anchor not in names and not table.opponents(anchor):
        raise SettingsError(f"the anchor {anchor!r} is not among the players")
    pairs = list(table.pairs())
    others = sorted({name for a, b, _ in pairs for name in (a, b)}.difference(names))
    index = {name: i for i, name in enumerate(dict.fromkeys([anchor, *names, *others]))}
    columns = np.array([(index[a], index[b], *result[:3]) for a, b, result in pairs], np.int64)
    columns = columns.reshape(-1, 5)
    # Sorted, so that not even the rounding depends on the order of play.
    first, second, wins, draws, losses = columns[np.lexsort(columns.T[:2])].T
    games, size = wins + draws + losses, len(index)

    elo, radius = np.zeros(size), np.zeros(size)
    if size > 1:
        model = _Model.of(first, second, wins + draws / 2, games, size)
        strength = model.fit()
        elo[1:] = _ELO_PER_LOGIT * strength
        radius[1:] = _ELO_PER_LOGIT * _Z_95 * np.sqrt(model.variance(strength))
    played = np.bincount(first, games, size) + np.bincount(second, games, size)
    values = np.stack([elo, elo - radius, elo + radius], axis=1).tolist()
    counts = played.astype(int).tolist()
    ratings = [Rating(x, low, high, n) for (x, low, high), n in zip(values, counts, strict=True)]
    return {name: ratings[index[name]] for name in names}


@dataclass(frozen=True)
class _Model:
    """The posterior over the strengths, in logits, of everyone but the anchor."""

    sides: "csr_array[np.float64]"
    """[pairs, players]: +1 for the first player of a pair and -1 for the second."""
    score: _Floats
    games: _Floats
    precision: _Floats
    """Of the prior on each strength. 0 for players linked to the anchor."""

    @classmethod
    def of(
        cls,
        first: NDArray[np.int64],
        second: NDArray[np.int64],
        score: _Floats,
        games: NDArray[np.int64],
        size: int,
    ) -> Self:
        """Competitor 0 is the anchor."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        pair, ones, both = np.arange(len(first)), np.ones(len(first)), np.r_[first, second]
        sides = csr_array((np.r_[ones, -ones], (np.r_[pair, pair], both)), (len(pair), size))
        opponents = np.bincount(both, minlength=size)
        imaginary = (1 / opponents[first] + 1 / opponents[second]) / 2
        _, group = connected_components(csr_array((ones, (first, second)), (size, size)), False)
        precision = (group != group[0]) * _UNLINKED_PRECISION / np.bincount(group)[group]
        return cls(sides[:, 1:], score + imaginary / 2, games + imaginary, precision[1:])

    def fit(self) -> _Floats:
        """The most probable strengths, by Newton's method with step halving."""
        strength = np.zeros(len(self.precision))
        for _ in range(100):
            expected = self.games * self._win_chance(strength)
            slope = self.sides.T @ (self.score - expected) - self.precision * strength
            step = _solve(self._hessian(self._information(strength)), slope[:, None], 1e-4)[:, 0]
            if slope @ step < 1e-7:
                return strength + step
            loss = self._loss(strength)
            while self._loss(strength + step) > loss:
                step /= 2
            strength = strength + step
        return strength

    def variance(self, strength: _Floats) -> _Floats:
        """The diagonal of the inverse Hessian. That inverse is dense, so large pools sample it."""
        information = self._information(strength)
        hessian = self._hessian(information)
        if len(strength) <= _MAX_EXACT_PLAYERS:
            return np.asarray(np.linalg.inv(hessian.toarray()).diagonal(), np.float64)

        rng = np.random.default_rng(0)
        own = hessian.diagonal()
        noise = [  # Its covariance is the Hessian, so solving for it draws from the posterior.
            self.sides.T @ (np.sqrt(information) * rng.standard_normal(len(information)))
            + np.sqrt(self.precision) * rng.standard_normal(len(own))
            for _ in range(_VARIANCE_SAMPLES)
        ]
        linked = own * (self.precision == 0)
        solved = _solve(hessian, np.column_stack([linked, *noise]), 1e-4)
        # Two parts are known exactly, and are taken out of the samples: how the whole pool
        # shifts against the anchor, and how a player varies when its opponents are held still.
        shift = solved[:, 0] / np.sqrt(linked @ solved[:, 0] or 1.0)
        samples = solved[:, 1:] - np.outer(shift, linked @ solved[:, 1:] / (linked @ shift or 1.0))
        parts = np.column_stack([shift, samples / np.sqrt(_VARIANCE_SAMPLES)])
        from_opponents = parts - hessian @ parts / own[:, None]
        return np.asarray(1 / own + (from_opponents**2).sum(axis=1))

    def _lead(self, strength: _Floats) -> _Floats:
        return np.asarray(self.sides @ strength)

    def _win_chance(self, strength: _Floats) -> _Floats:
        return np.asarray(np.exp(-np.logaddexp(0, -self._lead(strength))))

    def _loss(self, strength: _Floats) -> float:
        lead = self._lead(strength)
        misfit = self.games @ np.logaddexp(0, lead) - self.score @ lead
        return float(misfit + self.precision @ strength**2 / 2)

    def _information(self, strength: _Floats) -> _Floats:
        chance = self._win_chance(strength)
        return self.games * np.maximum(chance * (1 - chance), 1e-9)

    def _hessian(self, information: _Floats) -> "csr_array[np.float64]":
        from scipy.sparse import csr_array, diags_array

        from_games = self.sides.T @ diags_array(information) @ self.sides
        return csr_array(from_games + diags_array(self.precision))


def _solve(matrix: "csr_array[np.float64]", targets: _Floats, tolerance: float) -> _Floats:
    """Conjugate gradients, for each column of `targets`.

    A direct solver would fill in when opponents come from all over the pool. Plain iteration
    would crawl when snapshots meet only their neighbours, so the preconditioner also solves a
    coarse version directly, in which runs of neighbours move as one.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator, cg

    size = len(targets)
    players = np.arange(size)
    runs = csr_array((np.ones(size), (players, players * min(size, _MAX_RUNS) // size)))
    sums, own = csr_array(runs.T), matrix.diagonal()
    coarse = np.linalg.inv((sums @ matrix @ runs).toarray())
    rough = LinearOperator((size, size), lambda r: r / own + runs @ (coarse @ (sums @ r)))
    return np.column_stack([cg(matrix, each, rtol=tolerance, M=rough)[0] for each in targets.T])

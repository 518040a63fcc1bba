"""Whether an env may be searched, and what it pays.

A search steps copies of the env. Where there are dice or hidden cards, a copy would know them, and
the player would cheat. So the game must declare that it has none. Random games may refute that.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.search.turns import OVER_AT_RESET, Position, TurnReader
from marl.worlds import env_style
from marl.worlds.declarations import HOW_TO_DECLARE, Declaration, read_declaration

_GAMES, _FEWEST_GAMES, _RESETS = 48, 4, 500
_MOVES, _LONGEST = 1000, 300
"""Of all games together, once there are the fewest; and of one game."""
_ADVICE = "A copy of the game would know what the player cannot; use PPO for it"


class Refuted(SettingsError):
    """Random games have shown chance or hidden information in a game that declares none."""


class Payoffs(NamedTuple):
    """Only `bounds` is a fact. The rest comes from random games, and may only guide estimates."""

    bounds: tuple[float, float]
    """The declared bounds of a return, or infinities."""
    spread: float
    """The range of the returns."""
    slope: Array
    offset: Array
    """[p, q]: if player p expects the return v, then player q expects `offset + slope * v`."""
    has_margins: bool
    """Whether a reward came before a game's end, or was neither a bound nor 0."""


def require_declaration(env: Any, name: str) -> Declaration:
    if env_style(env) != "aec":
        raise SettingsError(
            f"search cannot play {name}: it needs a turn-based game, as a PettingZoo AECEnv. Where "
            "players move at once, a copy of the game would see their moves; use PPO for it"
        )
    declaration = read_declaration(env)
    if not declaration.perfect_information:
        raise SettingsError(
            f"search cannot play {name}: it does not declare perfect information, so it may have "
            f"dice or hidden cards. {_ADVICE}. {HOW_TO_DECLARE}"
        )
    return declaration


def probe(env: Any, reader: TurnReader) -> Payoffs:
    """Raises Refuted. `env` is a spare."""
    rng, games, total = np.random.default_rng(0), [], 0
    for seed, alike in _alike_starts(env, reader):
        moves, game = _play(env, reader, seed, (), rng)
        if not moves:
            continue
        for other in {alike, seed + 1}:
            if _part_ways(game, _play(env, reader, other, moves)[1]):
                reason = "the same moves gave two different games, so it has dice or hidden cards"
                raise _refuted(reader, reason)
        for ply in (0, int(rng.integers(len(moves)))):
            if _move_is_hidden(env, reader, seed, moves, game, ply, rng):
                raise _refuted(reader, "a player does not see the move before its own")
        games.append(game)
        total += len(moves)
        if total > _MOVES and len(games) >= _FEWEST_GAMES:
            break
    if not games:
        raise reader.refusal(OVER_AT_RESET)
    return _payoffs(games, read_declaration(env).return_bounds or (-np.inf, np.inf), reader)


def _refuted(reader: TurnReader, reason: str) -> Refuted:
    return Refuted(
        f"search cannot play {reader.name}: it declares perfect information, but {reason}. "
        + _ADVICE
    )


def _alike_starts(env: Any, reader: TurnReader) -> list[tuple[int, int]]:
    """Pairs of seeds whose games look the same to the first mover. A seed is like itself."""
    latest: dict[bytes, int] = {}
    pairs = []
    for seed in range(_RESETS):
        env.reset(seed=seed)
        view = _view(reader.read(env))
        if view in latest:
            pairs.append((latest[view], seed))
        latest[view] = seed
        if len(pairs) == _GAMES:
            break
    return pairs + [(seed, seed) for seed in range(_GAMES - len(pairs))]


def _play(
    env: Any,
    reader: TurnReader,
    seed: int,
    planned: Sequence[int],
    rng: np.random.Generator | None = None,
) -> tuple[list[int], list[Position]]:
    """The planned moves for as long as they are legal, or with `rng` a random game."""
    env.reset(seed=seed)
    moves: list[int] = []
    game = [reader.read(env)]
    while game[-1].mover >= 0 and len(moves) < (_LONGEST if rng else len(planned)):
        move = int(rng.choice(np.flatnonzero(game[-1].mask))) if rng else planned[len(moves)]
        if not game[-1].mask[move]:
            break
        moves.append(move)
        game.append(reader.read(env, reader.step(env, move)))
    return moves, game


def _part_ways(game: list[Position], other: list[Position]) -> bool:
    """Whether two games of the same moves differ, after a player first saw them as one."""
    movers = [position.mover for position in game]
    for first in sorted(movers.index(player) for player in set(movers) - {-1}):
        if first < len(other) and _view(game[first]) == _view(other[first]):
            later = game[first + 1 :], other[first + 1 :]
            return len(game) != len(other) or not all(map(_same, *later))
    return False


def _move_is_hidden(
    env: Any,
    reader: TurnReader,
    seed: int,
    moves: list[int],
    game: list[Position],
    ply: int,
    rng: np.random.Generator,
) -> bool:
    """Whether the next player cannot tell this move from another, and the choice matters."""
    others = np.setdiff1d(np.flatnonzero(game[ply].mask), moves[ply])
    if not len(others) or game[ply + 1].mover in (-1, game[ply].mover):
        return False
    changed = [*moves[:ply], int(rng.choice(others))]
    if not _same(_play(env, reader, seed, changed)[1][-1], game[ply + 1]):
        return False
    later = _play(env, reader, seed, changed + moves[ply + 1 :])[1]
    return len(later) != len(game) or any(
        (one.reward != other.reward).any() for one, other in zip(game, later, strict=True)
    )


def _view(position: Position) -> bytes:
    obs = position.obs
    seen = pickle.dumps(obs) if obs.dtype.hasobject else obs.tobytes()
    return b"%d %b %b" % (position.mover, position.mask.tobytes(), seen)


def _same(one: Position, other: Position) -> bool:
    return _view(one) == _view(other) and bool((one.reward == other.reward).all())


def _payoffs(
    games: list[list[Position]], bounds: tuple[float, float], reader: TurnReader
) -> Payoffs:
    """A network values a position for its mover. A least-squares line gives the other players'.

    The line is exact for two players with opposed or common interests.
    """
    rewards = [np.array([position.reward for position in game[1:]]) for game in games]
    for game, paid in zip(games, rewards, strict=True):
        returns = paid.sum(axis=0)
        if game[-1].mover < 0 and not np.allclose(returns, returns.clip(*bounds)):
            raise reader.refusal(f"it declares the return_bounds {bounds}, but paid {returns}")
    later = np.concatenate([paid[::-1].cumsum(axis=0) for paid in rewards])
    players, centred = later.shape[1], later - later.mean(axis=0)
    covariance = centred.T @ centred / len(later)
    variance = covariance.diagonal()[:, None]
    # Where random play shows nothing, take the players to be rivals.
    rivals = np.where(np.eye(players), 1.0, -1 / max(players - 1, 1))
    slope = np.where(variance > 1e-12, covariance / np.maximum(variance, 1e-12), rivals)
    offset = later.mean(axis=0) - slope * later.mean(axis=0)[:, None]
    margins = any(paid[:-1].any() for paid in rewards) or not np.isin(later, (0, *bounds)).all()
    return Payoffs(bounds, float(np.ptp(later)) or 2.0, slope, offset, margins)

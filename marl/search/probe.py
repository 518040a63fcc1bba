"""Random games that show whether an env may be searched, and what it pays.

A search steps copies of the env. Where there are dice or hidden cards, a copy would know them, and
the player would cheat.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.search.simulator import Stakes
from marl.search.turns import Turn, TurnReader

_GAMES, _FEWEST_GAMES, _RESETS = 48, 4, 500
_MOVES, _LONGEST = 1000, 300
"""Of all games together, once there are the fewest; and of one game."""
_ADVICE = ". A copy of the game would know what the player cannot; use PPO for it"


def probe(env: Any, reader: TurnReader) -> Stakes:
    """Raises SettingsError for a game of chance or hidden information. `env` is a spare."""
    rng, games, total = np.random.default_rng(0), [], 0
    for seed, other in _alike_starts(env, reader):
        moves, turns = _play(env, reader, seed, (), rng)
        # The same first view and the same moves must give the same game.
        again = _play(env, reader, other, moves)[1]
        if len(again) != len(turns) or not all(map(_same, turns, again)):
            reason = "the same moves gave two different games, so it has dice or hidden cards"
            raise reader.refusal(reason + _ADVICE)
        for ply in (0, int(rng.integers(len(moves)))):
            _check_move_is_seen(env, reader, seed, moves, turns, ply, rng)
        games.append(turns)
        total += len(moves)
        if total > _MOVES and len(games) >= _FEWEST_GAMES:
            break
    return _stakes(games)


def _alike_starts(env: Any, reader: TurnReader) -> list[tuple[int, int]]:
    """Pairs of seeds whose games look the same to the first mover."""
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
    if len(pairs) < _FEWEST_GAMES:
        reason = "its start is dealt at random and hardly ever repeats, so it may have hidden cards"
        raise reader.refusal(reason + _ADVICE)
    return pairs


def _play(
    env: Any,
    reader: TurnReader,
    seed: int,
    planned: Sequence[int],
    rng: np.random.Generator | None = None,
) -> tuple[list[int], list[Turn]]:
    """The planned moves for as long as they are legal, or with `rng` a random game."""
    env.reset(seed=seed)
    moves: list[int] = []
    turns = [reader.read(env)]
    while turns[-1].mover >= 0 and len(moves) < (_LONGEST if rng else len(planned)):
        move = int(rng.choice(np.flatnonzero(turns[-1].mask))) if rng else planned[len(moves)]
        if not turns[-1].mask[move]:
            break
        moves.append(move)
        turns.append(reader.read(env, reader.step(env, move)))
    return moves, turns


def _check_move_is_seen(
    env: Any,
    reader: TurnReader,
    seed: int,
    moves: list[int],
    turns: list[Turn],
    ply: int,
    rng: np.random.Generator,
) -> None:
    """If the next player cannot tell one move from another, the choice must not matter."""
    others = np.setdiff1d(np.flatnonzero(turns[ply].mask), moves[ply])
    if not len(others) or turns[ply + 1].mover in (-1, turns[ply].mover):
        return
    changed = [*moves[:ply], int(rng.choice(others))]
    if not _same(_play(env, reader, seed, changed)[1][-1], turns[ply + 1]):
        return
    later = _play(env, reader, seed, changed + moves[ply + 1 :])[1]
    if len(later) != len(turns) or any(
        (one.reward != other.reward).any() for one, other in zip(turns, later, strict=True)
    ):
        reason = "a player does not see the move before its own, so it has hidden information"
        raise reader.refusal(reason + _ADVICE)


def _view(turn: Turn) -> bytes:
    seen = pickle.dumps(turn.obs) if turn.obs.dtype.hasobject else turn.obs.tobytes()
    return b"%d %b %b" % (turn.mover, turn.mask.tobytes(), seen)


def _same(one: Turn, other: Turn) -> bool:
    return _view(one) == _view(other) and bool((one.reward == other.reward).all())


def _stakes(games: list[list[Turn]]) -> Stakes:
    """A network values a position for its mover. A least-squares line gives the other players'.

    The line is exact for two players with opposed or common interests.
    """
    rewards = [np.array([turn.reward for turn in turns[1:]]) for turns in games]
    later = np.concatenate([paid[::-1].cumsum(axis=0) for paid in rewards])
    players, centred = later.shape[1], later - later.mean(axis=0)
    covariance = centred.T @ centred / len(later)
    variance = covariance.diagonal()[:, None]
    # Where random play shows nothing, take the players to be rivals.
    rivals = np.where(np.eye(players), 1.0, -1 / max(players - 1, 1))
    slope = np.where(variance > 1e-12, covariance / np.maximum(variance, 1e-12), rivals)
    offset = later.mean(axis=0) - slope * later.mean(axis=0)[:, None]
    spread = float(np.ptp(later)) or 2.0
    at_end = not any(paid[:-1].any() for paid in rewards)
    if at_end and 2 <= len(np.unique(later)) <= 3:
        return Stakes(spread, float(later.min()), float(later.max()), slope, offset)
    return Stakes(spread, -np.inf, np.inf, slope, offset)

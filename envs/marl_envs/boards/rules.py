"""A game's five functions, compiled, and the loops that apply them to many states.

A *state* is a row of int32: the flattened board, then the player to move. Once the game is over,
that last cell holds `-1 - player`.

The loops reach the functions through pointers, so they and the searches built on them are compiled
once for all games. A new or edited game costs only the compilation of its own functions.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.experimental import structref
from numpy.typing import NDArray

from marl_envs.boards.checked import CHECKS, ForbiddenCall
from marl_envs.compiled import kernel

States = NDArray[np.int32]

USAGE: Final = {
    "start": "start(board) fills in the board, and returns nothing",
    "legal": "legal(board, player, mask) sets mask[move] for each legal move, and returns nothing",
    "play": "play(board, player, move) changes the board, and returns the next player",
    "result": "result(board, player, scores) returns whether the game is over, and if so sets "
    "scores[p] for each player",
    "observe": "observe(board, player, obs) fills in what the player sees, and returns nothing",
}
_START, _LEGAL, _PLAY, _RESULT, _OBSERVE = range(5)
NOBODY: Final = -1
"""In place of a player: observe nothing."""
LARGEST_SCORE: Final = 1e30
"""A search sums scores as float32, and an overflow would send it down moves that do not exist."""


@structref.register
class _RulesType(types.StructRef):
    def preprocess_fields(self, fields: Any) -> Any:
        return tuple((name, types.unliteral(kind)) for name, kind in fields)


class Rules(structref.StructRefProxy):
    """The compiled functions and the game's sizes, as one argument for kernels."""

    start: Any
    legal: Any
    play: Any
    result: Any
    observe: Any
    shape: tuple[int, ...]
    players: int
    moves: int
    trace: NDArray[np.int64]
    """The function that was called last, and on which row. Errors are located by it."""


structref.define_proxy(Rules, _RulesType, [*USAGE, "shape", "players", "moves", "trace"])


@kernel
def _bundle(
    start: Any,
    legal: Any,
    play: Any,
    result: Any,
    observe: Any,
    shape: Any,
    players: int,
    moves: int,
    trace: Any,
) -> Rules:
    return Rules(start, legal, play, result, observe, shape, players, moves, trace)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=256)
def _compiled(function: Any, signature: Any) -> Any:
    compiled: Any = kernel(getattr(function, "py_func", function), **CHECKS)
    compiled.compile(signature)
    return compiled


def compile_functions(
    name: str, functions: Mapping[str, Callable[..., Any]], board: States, obs: NDArray[Any]
) -> list[tuple[Any, Any]]:
    """Each function with its signature, for arrays like these. Keep them while rules use them."""
    cells, player = numba.typeof(board), types.int64
    signatures = {
        "start": types.void(cells),
        "legal": types.void(cells, player, types.boolean[::1]),
        "play": types.int64(cells, player, types.int64),
        "result": types.boolean(cells, player, types.float64[::1]),
        "observe": types.void(cells, player, numba.typeof(obs)),
    }
    compiled = []
    for role, signature in signatures.items():
        try:
            function = _compiled(functions[role], signature)
        except ForbiddenCall as reason:
            raise TypeError(f"The function `{role}` of {name} {reason}") from None
        except (NumbaError, TypeError) as error:
            raise TypeError(
                f"The function `{role}` of {name} cannot be compiled. {USAGE[role]}. The board "
                f"has the shape {board.shape} and obs {obs.shape}, and any function that it "
                f"calls needs @numba.njit. Numba says: {error}"
            ) from None
        compiled.append((function, signature))
    return compiled


def make_rules(
    compiled: list[tuple[Any, Any]],
    shape: tuple[int, ...],
    players: int,
    moves: int,
    trace: NDArray[np.int64],
) -> Rules:
    pointers = [types.FunctionType(signature) for _, signature in compiled]
    sizes = (shape, players, moves, trace)
    bundle = _bundle.compile((*pointers, *map(numba.typeof, sizes)))  # type: ignore[attr-defined]
    rules: Rules = bundle(*(function for function, _ in compiled), *sizes)
    return rules


@kernel
def _settle(rules: Rules, state: States, player: int, mask: Any, scores: Any) -> None:
    """Record whose turn it is, or that the game is over, and fill in the mask or the scores."""
    board = state[:-1].reshape(rules.shape)
    if not 0 <= player < rules.players:
        raise ValueError("it returned a player that does not exist; players count from 0")
    state[-1] = player
    mask[:] = False
    scores[:] = 0
    rules.trace[0] = _RESULT
    if rules.result(board, player, scores):
        state[-1] = -1 - player
        for score in scores:
            if not abs(score) <= LARGEST_SCORE:
                raise ValueError("it gave a score that is NaN or infinite, or beyond 1e30")
        return
    scores[:] = 0
    rules.trace[0] = _LEGAL
    rules.legal(board, player, mask)
    for allowed in mask:
        if allowed:
            return
    raise ValueError(
        "there is no legal move, but result() says that the game goes on. End the game, add a "
        "move that passes, or have play() return a player who can move"
    )


@kernel
def begin(rules: Rules, state: States, mask: Any, scores: Any) -> None:
    state[:] = 0
    rules.trace[0], rules.trace[1] = _START, 0
    rules.start(state[:-1].reshape(rules.shape))
    _settle(rules, state, 0, mask, scores)


@kernel
def play_one(rules: Rules, state: States, move: Any, mask: Any, scores: Any) -> None:
    """Make a legal move in place. Then `mask` and `scores` are those of the new state."""
    rules.trace[0] = _PLAY
    player = rules.play(state[:-1].reshape(rules.shape), np.int64(state[-1]), move)
    _settle(rules, state, player, mask, scores)


@kernel(boundscheck=True)
def play_rows(rules: Rules, states: States, rows: Any, moves: Any, masks: Any, scores: Any) -> None:
    """Make a move in each of these rows. A move that its mask forbids loses the game."""
    for index, row in enumerate(rows):
        rules.trace[1] = row
        move, player = moves[index], states[row, -1]
        if player < 0:
            continue
        if 0 <= move < rules.moves and masks[row, move]:
            play_one(rules, states[row], move, masks[row], scores[row])
        else:
            states[row, -1] = -1 - player
            masks[row] = False
            scores[row, player] = -1


@kernel
def legal_rows(rules: Rules, states: States, masks: Any, finished_too: bool) -> None:
    for row in range(len(states)):
        state = states[row]
        rules.trace[0], rules.trace[1] = _LEGAL, row
        player = np.int64(state[-1])
        if player >= 0 or finished_too:
            rules.legal(state[:-1].reshape(rules.shape), max(player, -1 - player), masks[row])


@kernel
def score_rows(rules: Rules, states: States, scores: Any) -> None:
    for row in range(len(states)):
        state = states[row]
        rules.trace[0], rules.trace[1] = _RESULT, row
        if state[-1] < 0:
            rules.result(state[:-1].reshape(rules.shape), -1 - np.int64(state[-1]), scores[row])


@kernel
def observe_one(rules: Rules, state: States, player: Any, obs: Any) -> None:
    rules.trace[0] = _OBSERVE
    rules.observe(state[:-1].reshape(rules.shape), player, obs)


@kernel
def observe_rows(rules: Rules, states: States, rows: Any, players: Any, obs: Any) -> None:
    for index, row in enumerate(rows):
        if players[index] != NOBODY:
            rules.trace[1] = row
            observe_one(rules, states[row], players[index], obs[index])

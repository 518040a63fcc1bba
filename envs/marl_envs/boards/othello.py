"""churn/othello-v0. A move is `row * size + column`, and the one after the last square passes."""

from typing import Any

import numpy as np

from marl_envs.boards.game import BoardGame
from marl_envs.boards.rules import States
from marl_envs.boards.stones import draw, observe_sides
from marl_envs.compiled import kernel

_DIRECTIONS = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1))
_INNER_COLUMNS = np.uint64(0x7E7E7E7E7E7E7E7E)
_NONE, _ONE = np.uint64(0), np.uint64(1)


@kernel
def _discs(board: States, player: int) -> tuple[Any, Any, Any]:
    """The player's discs, the opponent's and the empty squares, each as 8 bits per row."""
    own, other, empty = _NONE, _NONE, _NONE
    for row in range(len(board)):
        for column in range(len(board)):
            place = np.uint64(8 * row + column)
            own |= np.uint64(board[row, column] == player + 1) << place
            other |= np.uint64(board[row, column] == 2 - player) << place
            empty |= np.uint64(board[row, column] == 0) << place
    return own, other, empty


@kernel
def _trapping(own: Any, other: Any) -> Any:
    """The squares that lie just past a run of the opponent's discs, seen from one's own."""
    ends = _NONE
    for stride in (1, 7, 8, 9):
        # A run through an outer column would wrap around into the next row.
        shift, runs = np.uint64(stride), other if stride == 8 else other & _INNER_COLUMNS
        forward, backward = runs & (own << shift), runs & (own >> shift)
        for _ in range(5):
            forward |= runs & (forward << shift)
            backward |= runs & (backward >> shift)
        ends |= (forward << shift) | (backward >> shift)
    return ends


def _start(board: States) -> None:
    half = len(board) // 2
    board[half - 1, half] = board[half, half - 1] = 1
    board[half - 1, half - 1] = board[half, half] = 2


@kernel
def _legal(board: States, player: int, mask: Any) -> None:
    own, other, empty = _discs(board, player)
    size, squares = len(board), _trapping(own, other) & empty
    for row in range(size):
        for column in range(size):
            mask[row * size + column] = (squares >> np.uint64(8 * row + column)) & _ONE
    mask[size * size] = squares == 0


def _play(board: States, player: int, move: int) -> int:
    size = len(board)
    if move == size * size:
        return 1 - player
    board[move // size, move % size] = player + 1
    for down, right in _DIRECTIONS:
        row, column, run = move // size + down, move % size + right, 0
        while 0 <= row < size and 0 <= column < size and board[row, column] == 2 - player:
            row, column, run = row + down, column + right, run + 1
        if 0 <= row < size and 0 <= column < size and board[row, column] == player + 1:
            for back in range(1, run + 1):
                board[row - back * down, column - back * right] = player + 1
    return 1 - player


@kernel
def _result(board: States, player: int, scores: Any) -> bool:
    own, other, empty = _discs(board, player)
    if (_trapping(own, other) | _trapping(other, own)) & empty:
        return False
    lead = 0
    for disc in board.flat:
        lead += (disc == 1) - (disc == 2)
    scores[0], scores[1] = np.sign(lead), -np.sign(lead)
    return True


def _text(board: States, player: int) -> str:
    size, mask = len(board), np.zeros(board.size + 1, np.bool_)
    _legal(board, player, mask)
    labels = np.where(mask, np.arange(len(mask)).astype(str), ".")
    grid = draw(board, lambda row, column: labels[row * size + column])
    discs = f"X has {(board == 1).sum()} discs, and O has {(board == 2).sum()}."
    passes = bool(mask[-1]) and not _result(board, player, np.zeros(2))
    return f"{grid}\n{discs}" + f" {'XO'[player]} must pass, which is move {board.size}." * passes


def othello(size: int = 6) -> BoardGame:
    """The player with more discs scores 1, and the other -1. Passing is legal only when forced."""
    if not isinstance(size, int | np.integer) or size not in (4, 6, 8):
        raise ValueError(f"size must be 4, 6 or 8, not {size!r}")
    return BoardGame(
        "othello_v0",
        board=(size, size),
        moves=size * size + 1,
        observation=(size, size, 2),
        start=_start,
        legal=_legal,
        play=_play,
        result=_result,
        observe=observe_sides,
        text=_text,
        return_bounds=(-1, 1),
    )

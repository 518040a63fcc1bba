"""fast/tictactoe-v3 and fast/connect_four-v3: twins of PettingZoo's games."""

from typing import Any

from marl_envs.boards.game import BoardGame
from marl_envs.boards.rules import States
from marl_envs.boards.stones import draw, observe_sides, start_empty
from marl_envs.compiled import kernel


@kernel
def _line_or_full(board: States, player: int, scores: Any, length: int) -> bool:
    """Whether the game is over. Only the player who has just moved can have made a line."""
    rows, columns = board.shape
    # A bit per cell, and a spare one after each row, so that no line wraps around the edge.
    stones, empty = 0, 0
    for row in range(rows):
        for column in range(columns):
            stones |= (board[row, column] == 2 - player) << (row * (columns + 1) + column)
            empty += board[row, column] == 0
    for stride in (1, columns, columns + 1, columns + 2):
        ends = stones
        for _ in range(length - 1):
            ends &= ends >> stride
        if ends:
            scores[player], scores[1 - player] = -1, 1
            return True
    return empty == 0


def _empty_squares(board: States, player: int, mask: Any) -> None:
    for move in range(9):
        mask[move] = board[move // 3, move % 3] == 0


def _mark(board: States, player: int, move: int) -> int:
    board[move // 3, move % 3] = player + 1
    return 1 - player


def _three(board: States, player: int, scores: Any) -> bool:
    return _line_or_full(board, player, scores, 3)


def _draw_squares(board: States, player: int) -> str:
    # The original numbers its squares down the columns.
    return draw(board.T, lambda row, column: 3 * column + row)


def tictactoe() -> BoardGame:
    return BoardGame(
        "tictactoe_v3",
        board=(3, 3),
        moves=9,
        observation=(3, 3, 2),
        start=start_empty,
        legal=_empty_squares,
        play=_mark,
        result=_three,
        observe=observe_sides,
        text=_draw_squares,
        first_id=1,
        return_bounds=(-1, 1),
    )


def _open_columns(board: States, player: int, mask: Any) -> None:
    for column in range(7):
        mask[column] = board[0, column] == 0


def _drop(board: States, player: int, move: int) -> int:
    row = 5
    while board[row, move]:
        row -= 1
    board[row, move] = player + 1
    return 1 - player


def _four(board: States, player: int, scores: Any) -> bool:
    return _line_or_full(board, player, scores, 4)


def _draw_columns(board: States, player: int) -> str:
    numbers = " ".join(f"{column:2}" for column in range(7))
    return f"{draw(board, lambda row, column: '.')}\n{numbers}"


def connect_four() -> BoardGame:
    return BoardGame(
        "connect_four_v3",
        board=(6, 7),
        moves=7,
        observation=(6, 7, 2),
        start=start_empty,
        legal=_open_columns,
        play=_drop,
        result=_four,
        observe=observe_sides,
        text=_draw_columns,
        return_bounds=(-1, 1),
    )

"""What games on a grid share, where a cell holds 0 or the number of its owner plus 1."""

from collections.abc import Callable
from typing import Any

from marl_envs.boards.rules import States


def start_empty(board: States) -> None:
    """The board is all zeros already."""


def observe_sides(board: States, player: int, obs: Any) -> None:
    """One plane for the player's stones, and one for the opponent's."""
    for row in range(board.shape[0]):
        for column in range(board.shape[1]):
            obs[row, column, 0] = board[row, column] == player + 1
            obs[row, column, 1] = board[row, column] == 2 - player


def draw(board: States, label: Callable[[int, int], object]) -> str:
    """X for the first player and O for the second. `label(row, column)` fills an empty cell."""
    cells = [
        [".XO"[stone] if stone else str(label(row, column)) for column, stone in enumerate(line)]
        for row, line in enumerate(board.tolist())
    ]
    width = len(str(board.size - 1))
    return "\n".join(" ".join(cell.rjust(width) for cell in line) for line in cells)

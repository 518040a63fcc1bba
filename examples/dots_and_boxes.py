"""Your own board game: Dots and Boxes on 2x2 boxes. Closing a box wins it and another move.

Train it with `marl league examples/dots_and_boxes.py`. Run this file to solve it.
"""

import numpy as np

from marl_envs.boards import BoardGame, minimax

# The board is 12 lines (1 once drawn), then 4 boxes (0, or the owner plus 1).
SIDES = np.array([[0, 2, 6, 7], [1, 3, 7, 8], [2, 4, 9, 10], [3, 5, 10, 11]])
ROWS = "+ {0}+ {1}+", "{6}{12} {7}{13} {8}", "+ {2}+ {3}+", "{9}{14} {10}{15} {11}", "+ {4}+ {5}+"


def start(board):
    board[:] = 0


def legal(board, player, mask):
    for line in range(12):
        mask[line] = board[line] == 0


def play(board, player, move):
    board[move], next_player = 1, 1 - player
    for box, (top, bottom, left, right) in enumerate(SIDES):
        if not board[12 + box] and board[top] & board[bottom] & board[left] & board[right]:
            board[12 + box], next_player = player + 1, player
    return next_player


def result(board, player, scores):
    scores[0] = np.sign((board[12:] == 1).sum() - (board[12:] == 2).sum())
    scores[1] = -scores[0]
    return board[12:].all()


def observe(board, player, obs):
    for cell in range(16):
        if board[cell]:  # The lines, then the player's boxes, then the opponent's.
            obs[cell + 4 * (cell >= 12 and board[cell] != player + 1)] = 1


def text(board, player):
    lines = [("- " if n < 6 else "| ") if board[n] else f"{n:<2}" for n in range(12)]
    return "\n".join(ROWS).format(*lines, *(" AB"[owner] for owner in board[12:]))


def env():
    rules = {"start": start, "legal": legal, "play": play, "result": result, "observe": observe}
    sizes = {"board": 16, "moves": 12, "observation": 20}
    return BoardGame("dots_and_boxes", text=text, return_bounds=(-1, 1), **sizes, **rules)


if __name__ == "__main__":
    game = env()
    print("The first player's result after each opening:", minimax(game, game.initial(), 12)[0])

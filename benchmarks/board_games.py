"""AlphaZero at Connect Four and 6x6 Othello, against full-width search and a solver.

python benchmarks/board_games.py connect_four|othello [--steps N] [--seed 0] [--run DIR]

It trains with examples/connect_four.toml, unless DIR holds a run already. Connect Four's solved
positions and perfect play need `pip install bitbully`, which is under the AGPL and so is no
dependency of marl.
"""

import argparse
import os
import tempfile
import time
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import torch

import marl
from marl.cli import main as command
from marl.search.simulators import simulator_for_source
from marl.worlds import EnvSource
from marl_envs import make_native
from marl_envs.boards import minimax

CONFIG = Path(__file__).parents[1] / "examples" / "connect_four.toml"
ENVS = {"connect_four": "fast/connect_four-v3", "othello": "churn/othello-v0"}
SIMULATIONS = 400
CORNER = 10
"""What a corner is worth to Othello's opponent, in discs."""


def train(env, folder, options):
    config = tomllib.loads(CONFIG.read_text())
    steps, ranks = options.steps or config["steps"], options.ranks or config["ranks"]
    first, last, _ = config["alphazero"]["lr"].split(",")
    flags = {"steps": steps, "ranks": ranks, "lr": f"{first},{last}, {steps})"}
    flags |= {"config": CONFIG, "seed": options.seed, "out": folder}
    started = os.times()
    if command(["league", env, *(f"--{name}={value}" for name, value in flags.items())]):
        raise SystemExit(1)
    *used, elapsed = np.subtract(os.times(), started)
    print(f"{steps:,} decisions on {ranks} rank(s): {sum(used):.0f} CPU s, {elapsed:.0f} s in all")


def learned(env, policy, simulations):
    """A player is a function from states to moves."""
    game, simulator = make_native(env), simulator_for_source(EnvSource(env))

    @torch.no_grad()
    def alone(states):
        logits = policy({"obs": game.observations(states)}).logits.numpy()
        return np.where(game.legal(states), logits, -np.inf).argmax(axis=1)

    def searching(states):
        search = marl.Search(policy, simulations)
        return search._run(simulator, states, np.zeros((len(states), game.moves))).move

    return searching if simulations else alone


def any_best(values, rng):
    return np.where(
        values >= values.max(axis=1, keepdims=True) - 1e-9, rng.random(values.shape), -1
    ).argmax(axis=1)


def full_width(game, depth, rng, weights=None):
    return lambda states: any_best(minimax(game, states, depth, weights), rng)


def match(game, player, opponent, seats, rng, opening=0):
    """The player's score, a draw counting a half, with its standard error."""
    states = game.initial(len(seats))
    for _ in range(opening):
        states = game.after(states, any_best(game.legal(states), rng))
    while (movers := game.mover(states)).max() >= 0:
        for who, turn in ((player, movers == seats), (opponent, movers == 1 - seats)):
            if turn.any():
                states[turn] = game.after(states[turn], who(states[turn]))
    scores = (game.scores(states)[np.arange(len(seats)), seats] + 1) / 2
    distinct = len(np.unique(states, axis=0))
    error = scores.std() / len(scores) ** 0.5
    return f"{scores.mean():.3f} ± {error:.3f} ({len(scores)} games, {distinct} distinct endings)"


def solver(game):
    """A function from states to each move's exact score: above 0 wins, and more wins sooner."""
    from bitbully import BitBully, Board

    engine = BitBully()

    @cache
    def solve(cells):
        columns = np.reshape(cells, (6, 7))[::-1].T.tolist()
        scores = engine.score_all_moves(Board(columns))
        return [scores.get(move, -np.inf) for move in range(7)]

    return lambda states: np.array(
        [solve(tuple(game.board(state).ravel().tolist())) for state in states]
    )


def solved_positions(game, solve, count, rng):
    """After 4 to 30 moves, a quarter of them random, and with a way to go wrong."""
    states, right, sensible = [], [], full_width(game, 4, rng)
    while len(states) < count:
        state = game.initial()
        for _ in range(rng.integers(4, 31)):
            move = any_best(game.legal(state), rng) if rng.random() < 0.25 else sensible(state)
            state = game.after(state, move)
            if game.mover(state)[0] < 0:
                break
        else:
            legal = game.legal(state)[0]
            results = np.where(legal, np.sign(solve(state)[0]), -2)
            if results[legal].min() < results.max():
                states.append(state[0])
                right.append(results == results.max())
    return np.array(states), np.array(right)


def judge_connect_four(env, policy, games, positions):
    game, rng, seats = make_native(env), np.random.default_rng(0), np.arange(5 * games) % 2
    alone, searching = learned(env, policy, 0), learned(env, policy, SIMULATIONS)
    yield "No search, depth 4", match(game, alone, full_width(game, 4, rng), seats, rng)
    yield "Search, depth 6", match(game, searching, full_width(game, 6, rng), seats[:games], rng)
    if not positions:
        return
    solve = solver(game)
    states, right = solved_positions(game, solve, positions, rng)
    yield "Chance, solved positions", f"{(right.sum(1) / game.legal(states).sum(1)).mean():.1%}"
    for name, player in (("No search", alone), ("Search", searching)):
        share = right[np.arange(positions), player(states)].mean()
        yield f"{name}, solved positions", f"{share:.1%} of {positions}"
    first = np.zeros(games // 10, np.int64)
    yield (
        "Search, first against perfect play",
        match(game, searching, lambda s: any_best(solve(s), rng), first, rng),
    )


def judge_othello(env, policy, games, positions):
    game, rng, seats = make_native(env), np.random.default_rng(0), np.arange(games) % 2
    worth = np.ones((6, 6))
    worth[::5, ::5] += CORNER
    # Scaled so that a won game outweighs any position.
    opponent = full_width(game, 4, rng, np.stack([worth, -worth], axis=2) / (worth.sum() + 1))
    for name, simulations in (("No search", 0), ("Search", SIMULATIONS)):
        player = learned(env, policy, simulations)
        yield f"{name}, depth 4", match(game, player, opponent, seats, rng)
        yield f"{name}, depth 4, after 4 random moves", match(game, player, opponent, seats, rng, 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=ENVS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--positions", type=int, default=500, help="0 needs no bitbully")
    options = parser.parse_args()
    env = ENVS[options.game]
    judge = judge_othello if options.game == "othello" else judge_connect_four
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.run or Path(scratch, "run")
        if not folder.exists():
            train(env, folder, options)
        policy = marl.load(folder)["main"]
    started = time.process_time()
    for row in judge(env, policy, options.games, options.positions):
        print("| {} | {} |".format(*row), flush=True)
    print(f"Judged in {time.process_time() - started:.0f} CPU s")


if __name__ == "__main__":
    main()

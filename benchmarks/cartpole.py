"""Decisions until each algorithm, with default settings, solves CartPole-v1.

Run with `python benchmarks/cartpole.py [ALGORITHM...]`. Solved means a mean return of 475 over
20 fresh episodes.
"""

import sys

import gymnasium

import marl

GOAL, EVERY, MOST = 475, 10_000, 500_000


def cartpole():
    return gymnasium.make("CartPole-v1")


def solve(name, seed):
    with marl.Trainer(cartpole, getattr(marl, name.upper())(), seed=seed) as trainer:
        score = 0.0
        while score < GOAL and trainer.steps < MOST:
            trainer.train(EVERY)
            result = marl.evaluate(cartpole, trainer.policies, episodes=20, seed=trainer.steps)
            score = result.mean_return["agent"]
        print(f"{name}, seed {seed}: {score:.0f} after {trainer.steps:,} decisions", flush=True)
        return score >= GOAL


if __name__ == "__main__":
    solved = [solve(name, seed) for name in sys.argv[1:] or ("a2c", "dqn") for seed in range(3)]
    sys.exit(not all(solved))

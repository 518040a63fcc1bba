"""Training on turn-based envs, as a share of the speed of a bare loop over the same env.

    python benchmarks/turn_based.py

Both sides run in this process on one thread, take turns, and are timed in processor seconds. The
bare loop is PettingZoo's own (`agent_iter`, `last`, `step`), with random legal moves whose dice
are thrown beforehand. Training is `marl.Trainer` with its defaults, in this process.
"""

import argparse
import itertools
import statistics
import time
from functools import partial

import numpy as np
import pettingzoo
from gymnasium import spaces

import marl

LIGHT_MOVE_SECONDS = 25e-6


class Heaps(pettingzoo.AECEnv):
    """Nim on four heaps. `work` pads each move with that many turns of an empty loop."""

    possible_agents = ("player_0", "player_1")
    _seen = spaces.Dict(
        observation=spaces.Box(0, 9, (4,), np.float32), action_mask=spaces.Box(0, 1, (12,), np.int8)
    )
    _moves = spaces.Discrete(12)
    _takes = np.arange(1, 4)

    def __init__(self, work=0):
        self.work = work

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._moves

    def reset(self, seed=None, options=None):
        self.heaps = np.array([4 + (seed or 0) % 3, 6, 7, 8], np.float32)
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        legal = self.heaps[:, None] >= self._takes
        return {"observation": self.heaps.copy(), "action_mask": legal.ravel().astype(np.int8)}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        for _ in itertools.repeat(None, self.work):
            pass
        self.heaps[action // 3] -= action % 3 + 1
        self.agent_selection = self.agents[mover == "player_0"]
        if not self.heaps.any():
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


def bare_speed(env, seconds):
    """Moves per second."""
    dice = itertools.cycle(np.random.default_rng(0).integers(2**20, size=9973).tolist())
    moves, started = 0, time.process_time()
    while (spent := time.process_time() - started) < seconds:
        env.reset(seed=moves)
        for _ in env.agent_iter():
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.step(None)
            else:
                legal = obs["action_mask"].nonzero()[0].tolist()
                env.step(legal[next(dice) % len(legal)])
                moves += 1
    return moves / spent


def training_speed(trainer, seconds):
    """Decisions per second, over whole updates."""
    before, started = trainer.steps, time.process_time()
    while (spent := time.process_time() - started) < seconds:
        trainer.train(1)
    return (trainer.steps - before) / spent


def light_env():
    """Heaps, padded so that a move in the bare loop takes 25 microseconds on this machine."""
    times = [[1 / bare_speed(Heaps(work), 0.01) for work in (0, 2000)] for _ in range(60)]
    plain, padded = np.min(times, axis=0)  # The moments in which nothing else slowed the core.
    return partial(Heaps, max(0, round(2000 * (LIGHT_MOVE_SECONDS - plain) / (padded - plain))))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=0.4, help="of each side's turn")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--num-envs", type=int, default=16)
    options = parser.parse_args()
    envs = {
        "tic-tac-toe": partial(pettingzoo.make, "aec", "classic/tictactoe-v3"),
        "Connect Four": partial(pettingzoo.make, "aec", "classic/connect_four-v3"),
        "light Nim": light_env(),
    }
    print(f"{'env':14}{'bare us/move':>14}{'training us/move':>18}  ratio (range)")
    for name, make in envs.items():
        with marl.Trainer(make, num_envs=options.num_envs, device="cpu", workers=0) as trainer:
            trainer.train(1)
            env = make()
            speeds = [
                (bare_speed(env, options.seconds / 2), training_speed(trainer, options.seconds))
                for _ in range(options.turns)
            ]
        bare, training = (1e6 / statistics.median(side) for side in zip(*speeds, strict=True))
        ratios = [ours / theirs for theirs, ours in speeds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{name:14}{bare:14.0f}{training:18.0f}  {spread}")


if __name__ == "__main__":
    main()

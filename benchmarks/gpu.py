"""PPO with the built-in CNN on 84x84 pictures, on a GPU and on the same machine's CPU.

Run: python benchmarks/gpu.py [--steps 100000] [--threads 8]
The task is to name the quarter of the picture that a small bright square is in.
"""

import time

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete

import marl
from marl_envs import ACTS, BORN, OBSERVED, TRUNCATED, Group, Kind, NativeEnv, Tick

SIDE, SQUARE, TICKS = 84, 8, 16


class Squares(NativeEnv):
    kinds = (Kind("agent", Box(0, 255, (SIDE, SIDE, 3), np.uint8), Discrete(4)),)

    def allocate(self, num_worlds):
        self.tick, self.reward = np.zeros(num_worlds, np.int64), np.zeros(num_worlds)
        self.places = np.zeros((num_worlds, TICKS + 1, 2), np.int64)

    def reset(self, worlds, seeds):
        self.tick[worlds] = self.reward[worlds] = 0
        for world, seed in zip(worlds, seeds, strict=True):
            rng, shape = np.random.default_rng(seed), self.places.shape[1:]
            half = SIDE // 2
            self.places[world] = half * rng.integers(2, size=shape)
            self.places[world] += rng.integers(half - SQUARE, size=shape)

    def step(self, worlds, orders):
        for part in orders:
            quarter = self.places[part.world, self.tick[part.world]] // (SIDE // 2) @ [2, 1]
            self.reward[part.world] = part.action == quarter
        self.tick[worlds] += 1

    def observe(self, worlds):
        tick, obs = self.tick[worlds], np.zeros((len(worlds), SIDE, SIDE, 3), np.uint8)
        for picture, (y, x) in zip(obs, self.places[worlds, tick], strict=True):
            picture[y : y + SQUARE, x : x + SQUARE] = 255
        flags = OBSERVED | np.where(tick == TICKS, TRUNCATED, ACTS) | np.where(tick == 0, BORN, 0)
        columns = {"flags": flags.astype(np.uint8), "reward": self.reward[worlds], "obs": obs}
        group = Group(kind=0, world=worlds, slot=np.zeros_like(worlds), **columns)
        return Tick(groups=[group], done=worlds[tick == TICKS])


def main(steps: int = 100_000, threads: int = 8) -> None:
    """Print decisions a second and the final share of right answers, for each device."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {threads} CPU threads")
    for device in ("cuda", "cpu"):
        with marl.Trainer(Squares, device=device, num_envs=256, threads=threads) as trainer:
            trainer.train(1)  # Leaves out compiling and cuDNN's first calls.
            before, started = trainer.steps, time.perf_counter()
            trainer.train(steps)
            rate = (trainer.steps - before) / (time.perf_counter() - started)
        played = marl.evaluate(Squares, trainer.policies, greedy=True)
        print(f"{device}: {rate:,.0f} decisions/s, {played.mean_return['agent'] / TICKS:.0%} right")


if __name__ == "__main__":
    tyro.cli(main)

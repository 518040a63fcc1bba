"""What a league costs as its action space grows, while 30 moves are legal at each turn.

python benchmarks/many_actions.py
python benchmarks/many_actions.py --algos klent --forms list --actions 467 46720

Each row is a process of its own, with one thread and no workers. Time is CPU time.
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv

import marl

LEGAL, MOVES, FEATURES = 30, 40, 32
ALGORITHMS = {"ppo": marl.PPO, "regularised": marl.PPO.regularised, "klent": marl.KLENT}
FORMS = ("obs", "info", "list")
"""A dense mask in the observation or in the info, or a list of legal moves in the info."""


class FewLegal(AECEnv):
    """Each turn deals new legal moves. Whoever plays more odd ones wins."""

    possible_agents = ("first", "second")

    def __init__(self, actions, form):
        self.metadata, self.form, self.actions = {"name": "few_legal"}, form, Discrete(actions)
        self.space = Box(-1, 1, (FEATURES,))
        if form == "obs":
            self.space = Dict(observation=self.space, action_mask=Box(0, 1, (actions,), np.int8))

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents, self.rng = list(self.possible_agents), np.random.default_rng(seed)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, start) for start in (0, 0, False, False)
        )
        self.moves = self.lead = 0
        self._deal()

    def _deal(self):
        legal = self.rng.choice(self.actions.n, LEGAL, replace=False)
        self.view = self.rng.uniform(-1, 1, FEATURES).astype(np.float32)
        info = {"legal_moves": legal.tolist()}
        if self.form != "list":
            info = {"action_mask": np.zeros(self.actions.n, np.int8)}
            info["action_mask"][legal] = 1
        if self.form == "obs":
            self.view, info = info | {"observation": self.view}, {}
        self.infos = dict.fromkeys(self.agents, info)
        self.agent_selection = self.agents[self.moves % 2]

    def observe(self, agent):
        return self.view

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.lead += action % 2 * (-1) ** self.moves
        self.moves += 1
        if self.moves == MOVES:
            result = int(np.sign(self.lead))
            self.rewards = {"first": result, "second": -result}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self._deal()


def measure(algo, form, actions, steps):
    """Decisions per second of CPU time after a first update, and the peak memory in MB."""
    torch.set_num_threads(1)
    env_args = {"actions": actions, "form": form}
    with marl.League(
        FewLegal, ALGORITHMS[algo](), env_args=env_args, workers=0, device="cpu"
    ) as league:
        league.train(1, progress=False)
        before, started = league.steps, time.process_time()
        league.train(steps, progress=False)
        rate = (league.steps - before) / (time.process_time() - started)
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["obs", "list"])
    parser.add_argument("--actions", nargs="+", type=int, default=[467, 4_672, 46_720])
    parser.add_argument("--steps", type=int, default=16_000)
    args = parser.parse_args()
    print("| Algorithm | Mask | Actions | Decisions a second | Peak MB |\n|---|---|---|---|---|")
    for case in itertools.product(args.algos, args.forms, args.actions):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rate, memory = process.submit(measure, *case, args.steps).result()
        print("| {} | {} | {:,} |".format(*case), f"{rate:,.0f} | {memory:,.0f} |", flush=True)

"""A curriculum as a hook: the corridor grows each time the agent masters it, also after a resume.

python examples/curriculum.py [STEPS] [FOLDER]
"""

import sys
import tempfile

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import marl


class Corridor(ParallelEnv):
    """Each cell has three doors. One leads on, and the others end the episode."""

    LONGEST = 12
    metadata = {"name": "corridor"}  # noqa: RUF012
    possible_agents = ("walker",)

    def __init__(self):
        self.next_length = 1

    def set_length(self, length):
        self.next_length = length  # An episode that is running keeps its own.

    def observation_space(self, agent):
        return Discrete(self.LONGEST + 1)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.cell, self.length = ["walker"], 0, self.next_length
        return {"walker": 0}, {"walker": {}}

    def step(self, actions):
        right = actions["walker"] == self.cell**2 % 7 % 3
        self.cell += int(right)
        solved = self.cell == self.length
        over = solved or not right
        self.agents = [] if over else self.agents
        results = self.cell, float(solved), over, False, {"solved": solved} if over else {}
        return tuple({"walker": value} for value in results)


class Curriculum(marl.Hook):
    def __init__(self, mastered=0.7):
        self.mastered, self.length = mastered, 1

    def start(self, trainer):
        """After a resume the envs are new, so their length is set again."""
        trainer.call_envs("set_length", self.length)

    def after_update(self, trainer, metrics):
        if metrics["info/solved"] > self.mastered and self.length < Corridor.LONGEST:
            self.length += 1
            trainer.call_envs("set_length", self.length)
        return {"curriculum/length": self.length}

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.length = state["length"]


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 40_000
    with tempfile.TemporaryDirectory() as temporary:
        out = sys.argv[2] if len(sys.argv) > 2 else f"{temporary}/corridor"
        options = {"hooks": [Curriculum()], "log_infos": ["solved"], "out": out}
        with marl.Trainer(Corridor, marl.PPO(batch_size=512), **options) as trainer:
            print("length at the stop:", trainer.train(steps // 2 + 1)["curriculum/length"])
        with marl.Trainer.resume(out, env=Corridor) as trainer:
            print("length at the end:", trainer.train(steps // 2 + 1)["curriculum/length"])

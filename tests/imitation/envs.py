"""A small env with births, bots for it, and a reader that follows the docs of the format."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.data.archive import read_archive
from marl.worlds import Spaces

SEEN = spaces.Box(-1, 1, (3,))
ACTIONS = {
    "discrete": spaces.Discrete(3, start=1),
    "box": spaces.Box(0, 10, (1,)),
    "dict": spaces.Dict({"pick": spaces.Discrete(3), "push": spaces.Box(-2, 2, (1,))}),
}


class Signs(ParallelEnv):
    """Each sees three random numbers, and is paid 1 a tick. red_1 lives from tick 1 to 3."""

    def __init__(self, action="discrete", ticks=4, ends=True, other_late=False, forbid=None):
        self.metadata, self.action, self.ticks, self.ends = {}, ACTIONS[action], ticks, ends
        self.late, self.forbid = ACTIONS["box"] if other_late else self.action, forbid

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return self.late if agent == "red_1" else self.action

    def reset(self, seed=None, options=None):
        self.rng, self.tick = np.random.default_rng(seed), 0
        self.agents = ["red_0", "blue_0"]
        return self.news(self.agents)

    def news(self, agents):
        obs = {agent: self.rng.uniform(-1, 1, 3).astype(np.float32) for agent in agents}
        infos = {agent: {"hint": self.rng.integers(2), "note": "text"} for agent in agents}
        if self.tick == self.forbid:
            infos["blue_0"]["action_mask"] = np.array([0, 1, 1], np.int8)
        return obs, infos

    def step(self, actions):
        self.tick += 1
        listed, over = self.agents + ["red_1"] * (self.tick == 1), self.tick == self.ticks
        obs, infos = self.news(listed)
        dead = {a: (over and self.ends) or (a == "red_1" and self.tick == 3) for a in listed}
        self.agents = [agent for agent in listed if not (dead[agent] or over)]
        return obs, dict.fromkeys(listed, 1.0), dead, dict.fromkeys(listed, over), infos


def largest(obs, info):
    return 1 + int(obs.argmax())


def smallest(obs, info):
    return 1 + int(obs.argmin())


def first(obs, info):
    return 1


def stored_lives(folder):
    """A dict for each life, with its rows in the env's own form."""
    lives, games = [], 0
    for path in sorted(folder.glob("*.safetensors")):
        tree = read_archive(path)
        for place, kind in enumerate(tree["kinds"]):
            codecs, rows, start = (
                Spaces.from_description(kind["spaces"]),
                tree["rows"][str(place)],
                0,
            )
            for life, count in enumerate(kind["decisions"].tolist()):
                own, start = slice(start, start + count), start + count + 1
                lives.append(
                    {name: kind[name][life] for name in ("agent", "player", "ending", "life")}
                    | {
                        "game": games + int(kind["game"][life]),
                        "obs": [codecs.obs.unpack(rows["obs"], i) for i in range(own.start, start)],
                        "action": codecs.action.to_env(rows["action"][own]),
                        "reward": rows["reward"][own].tolist(),
                        "mask": np.unpackbits(rows["mask"][own], 1, rows["mask_width"]).tolist(),
                    }
                )
        games += len(tree["games"])
    return lives

"""The tasks, in two halves. Defaults are tuned on `TUNING` only, and reported on `HELD_OUT`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import gymnasium
import judges
import numpy as np
from magent2.environments import battle_v4

import marl
from marl_envs import openspiel
from marl_envs.skirmish.env import Skirmish
from tests.learners.tasks import Cue


@dataclass(frozen=True)
class Task:
    kind: str
    env: object
    steps: int
    judge: Callable
    best: float
    """The best score known. docs/benchmarks.md says where each comes from."""
    env_args: dict = field(default_factory=dict)
    league: bool = False
    options: dict = field(default_factory=dict)
    """What a user would have to say too, such as that the task needs the team critic."""
    recurrent: str | None = None
    """A name and not a `Net`, so that this file loads in versions that lack one of the memories."""

    def make(self):
        return self.env(**self.env_args)


def game(kind, name, steps, judge, best, league=True, **parameters):
    return Task(kind, partial(openspiel.make, name), steps, judge, best, parameters, league)


def foraging(task, steps):
    """With the food rule of lbforaging 1.1, which published figures use."""
    env, env_args = f"fast/Foraging-{task}-v3", {"v1_food_levels": True}
    options = {"algo": marl.PPO(critic="team")}
    return Task("sparse reward", env, steps, judges.team_return, 1.0, env_args, options=options)


def cartpole_without_speeds():
    env, seen = gymnasium.make("CartPole-v1"), [0, 2]
    low, high = env.observation_space.low[seen], env.observation_space.high[seen]
    space = gymnasium.spaces.Box(low, high, dtype=np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[seen], space)


EXPLOITED, EXACT = judges.minus_exploitability, judges.against_exact_play
SAMPLED, GREEDY = judges.return_per_life(500), judges.return_per_life(200, greedy=True)
SPREAD, BATTLE = "fast/simple_spread-v4", {"map_size": 20, "max_cycles": 200}
BIDS = {"num_cards": 4, "imp_info": True, "points_order": "descending"}

TUNING = {
    "hex-5x5": game("board", "hex", 500_000, judges.against_mcts(200), 1.0, board_size=5),
    "clobber-4x5": game(
        "board", "clobber", 500_000, judges.against_mcts(200), 1.0, rows=4, columns=5
    ),
    "kuhn": game("hidden cards", "kuhn_poker", 100_000, EXPLOITED, 0.0),
    "liars-dice": game("hidden cards", "liars_dice", 500_000, EXPLOITED, 0.0, dice_sides=4),
    "pig-3p": game(
        "three players", "pig", 500_000, judges.against_pig_bots, 1 / 3, players=3, winscore=40
    ),
    "goofspiel": game("simultaneous", "goofspiel", 300_000, EXPLOITED, 0.0, **BIDS),
    "morris": game("many actions", "nine_mens_morris", 500_000, judges.against_mcts(20, 40), 1.0),
    "tiny-hanabi": game("signalling", "tiny_hanabi", 100_000, judges.expected_return, 10.0, False),
    "battle": Task(
        "churn", battle_v4.parallel_env, 1_000_000, judges.battle_survivors, 1.0, BATTLE, True
    ),
    "foraging-8x8": foraging("8x8-2p-2f-coop", 3_000_000),
    "pendulum": Task("Box actions", "Pendulum-v1", 300_000, GREEDY, -135.0),
    "blind-cartpole": Task(
        "memory",
        cartpole_without_speeds,
        300_000,
        judges.return_per_life(50),
        500.0,
        recurrent="gru",
    ),
}
HELD_OUT = {
    "tictactoe": game("board", "tic_tac_toe", 1_000_000, EXACT, 0.0),
    "dots-and-boxes": game("board", "dots_and_boxes", 1_000_000, EXACT, 0.0),
    "leduc": game("hidden cards", "leduc_poker", 3_000_000, EXPLOITED, 0.0),
    "kuhn-3p": game("three players", "kuhn_poker", 300_000, EXPLOITED, 0.0, players=3),
    "oshi-zumo": game(
        "simultaneous", "oshi_zumo", 300_000, EXPLOITED, 0.0, coins=7, size=1, min_bid=1
    ),
    "breakthrough-6x6": game(
        "many actions", "breakthrough", 500_000, judges.against_mcts(200), 1.0, rows=6, columns=6
    ),
    "speaker": Task(
        "signalling", "fast/simple_speaker_listener-v4", 600_000, judges.right_landmark, 1.0
    ),
    "skirmish": Task(
        "churn", "churn/skirmish-v0", 5_000_000, judges.against_skirmish_bots, 1.0, league=True
    ),
    "foraging-15x15": foraging("15x15-4p-5f", 6_000_000),
    "spread": Task("shared reward", SPREAD, 1_000_000, SAMPLED, -14.2),
    "thrust": Task("Box actions", SPREAD, 900_000, GREEDY, -13.5, {"continuous_actions": True}),
    "cue": Task("memory", Cue, 200_000, judges.cues_named, 1.0, recurrent="gru"),
}


def by(algo, name, steps):
    task = (TUNING | HELD_OUT)[name]
    return replace(task, steps=steps, options=task.options | {"algo": algo})


ALGORITHMS = {
    "spread-a2c": by(marl.A2C(), "spread", 600_000),
    "spread-qmix": by(marl.QMIX(), "spread", 300_000),
    "cue-dqn": by(marl.DQN(), "cue", 100_000),
    "pendulum-sac": by(marl.SAC(), "pendulum", 30_000),
    "cue-mingru": replace(HELD_OUT["cue"], recurrent="mingru"),
    "blind-cartpole-mingru": replace(TUNING["blind-cartpole"], recurrent="mingru"),
}
"""The algorithms and the memory that no default chooses, on tasks of both halves."""


def smax(scenario, steps):
    env, env_args = "jaxmarl/HeuristicEnemySMAX", {"scenario": scenario}
    return Task("shared reward, deaths", env, steps, judges.win_rate, 1.0, env_args)


class SharedSkirmish(Skirmish):
    """Each unit gets a tenth of what its whole team earns."""

    def observe(self, worlds):
        tick = super().observe(worlds)
        for group in tick.groups:  # There is one kind of unit.
            side = 2 * group.world + group.team
            group.reward = np.bincount(side, group.reward)[side] / 10
        return tick


SHARED_REWARD = {
    "shared-skirmish": Task(
        "shared reward, deaths",
        SharedSkirmish,
        2_000_000,
        judges.against_skirmish_bots,
        1.0,
        league=True,
    ),
    "smax-3m": smax("3m", 300_000),
    "smax-8m": smax("8m", 1_000_000),
    "smax-3s-vs-5z": smax("3s_vs_5z", 1_000_000),
    "smax-random-5": smax("smacv2_5_units", 1_000_000),
}
"""Teams that share one reward while their members die. The SMAX maps need JaxMARL."""
TASKS = TUNING | HELD_OUT | ALGORITHMS | SHARED_REWARD

"""The PettingZoo faces, over native envs that follow a script."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_seed_test

from marl_envs import (
    ACTS,
    BORN,
    OBSERVED,
    TERMINATED,
    TRUNCATED,
    Group,
    Kind,
    NativeEnv,
    Tick,
    as_pettingzoo,
)

PLAYS, WAITS = OBSERVED | ACTS, 0
SCRIPT = [
    {0: BORN | PLAYS, 1: BORN | OBSERVED},
    {0: WAITS, 1: WAITS},
    {0: TERMINATED | TRUNCATED, 1: WAITS},
    {1: PLAYS},
    {1: OBSERVED | TRUNCATED},
]


class Scripted(NativeEnv):
    """Pays the number of the tick, and shows it in a buffer that it reuses."""

    render_modes = ("ansi",)

    def __init__(self, action_space=None):
        action_space = action_space or spaces.Discrete(2, start=5)
        self.kinds = [Kind("imp", spaces.Box(0, 9, (1,), np.float32), action_space)]
        self.seeds, self.actions = [], []

    def allocate(self, num_worlds):
        self.buffer = np.zeros((2, 1), np.float32)

    def reset(self, worlds, seeds):
        self.time = 0
        self.seeds += seeds.tolist()

    def step(self, worlds, orders):
        self.time += 1
        self.actions += [order.action for order in orders]

    def observe(self, worlds):
        slots, flags = map(np.array, zip(*SCRIPT[self.time].items(), strict=True))
        self.buffer[:] = self.time
        group = Group(
            kind=0,
            world=0 * slots,
            slot=slots,
            flags=flags.astype(np.uint8),
            reward=np.full(len(slots), float(self.time)),
            obs=self.buffer[: len(slots)],
            mask=np.zeros((len(slots), 2), bool),
        )
        return Tick(groups=[group], done=worlds[: self.time == len(SCRIPT) - 1])

    def render(self, world):
        return f"tick {self.time}"


class TurnBased(Scripted):
    turn_based = True


def test_a_waiting_agent_is_listed_and_paid_but_sees_nothing():
    env = as_pettingzoo(Scripted())
    assert isinstance(env, ParallelEnv)
    first, infos = env.reset(seed=0)
    assert env.agents == ["imp_0", "imp_1"] and list(first) == ["imp_0"]
    mask = infos["imp_0"]["action_mask"]
    assert mask.dtype == np.int8 and mask.tolist() == [1, 1]
    assert env.step({"imp_0": 6, "imp_1": 5})[:2] == ({}, {"imp_0": 1, "imp_1": 1})
    _, _, terminated, truncated, _ = env.step({})
    assert terminated["imp_0"] and not truncated["imp_0"] and env.agents == ["imp_1"]
    assert first["imp_0"] == 0, "the env's buffer was not copied"
    assert np.concatenate(env.native.actions).tolist() == [6]


def test_turns_pass_over_ticks_in_which_nobody_acts():
    env = as_pettingzoo(TurnBased())
    assert isinstance(env, AECEnv)
    env.reset(seed=0)
    turns = []
    for agent in env.agent_iter(10):
        _, reward, terminated, truncated, _ = env.last()
        turns.append((agent, reward, terminated, truncated))
        env.step(None if terminated or truncated else 5)
    assert turns == [
        ("imp_0", 0, False, False),
        ("imp_0", 1 + 2, True, False),
        ("imp_1", 1 + 2 + 3, False, False),
        ("imp_1", 4, False, True),
    ]
    with pytest.raises(RuntimeError, match="reset"):
        env.step(5)


@pytest.mark.parametrize("action", [4, 7, 5.5, None, "5", [5], float("nan")])
def test_a_bad_action_is_refused_and_changes_nothing(action):
    env = as_pettingzoo(Scripted())
    env.reset()
    with pytest.raises(ValueError, match=r"of imp_0 is not in Discrete"):
        env.step({"imp_0": action})
    assert env.native.time == 0


def test_box_actions_are_clipped_and_cast():
    env = as_pettingzoo(Scripted(spaces.Box(-1, 1, (2,), np.float32)))
    env.reset()
    env.step({"imp_0": [3.0, 0.5]})
    (action,) = env.native.actions
    assert action.dtype == np.float32 and action.tolist() == [[1, 0.5]]


def test_misuse_is_explained():
    env = as_pettingzoo(Scripted())
    for call in (lambda: env.step({}), env.state):
        with pytest.raises(RuntimeError, match="reset"):
            call()
    with pytest.raises(ValueError, match="seed"):
        env.reset(seed=-1)
    env.reset()
    with pytest.raises(ValueError, match="imp_0 must act"):
        env.step({})
    with pytest.raises(KeyError, match="imp_N"):
        env.action_space("elf_0")
    with pytest.raises(RuntimeError, match="render_mode"):
        env.render()
    with pytest.raises(ValueError, match="render modes"):
        as_pettingzoo(Scripted(), "rgb_array")
    with pytest.raises(TypeError, match="instance of NativeEnv"):
        as_pettingzoo(Scripted)


def test_one_seed_fixes_the_episodes_after_it():
    env = as_pettingzoo(Scripted())
    for seed in (3, None, None) * 2:
        env.reset(seed=seed)
    seeds = env.native.seeds
    assert seeds[0] == 3 and seeds[:3] == seeds[3:] and len(set(seeds)) == 3


def test_a_multibinary_mask_has_gymnasiums_form():
    class Switches(Scripted):
        def observe(self, worlds):
            tick = super().observe(worlds)
            tick.groups[0].mask = np.array([[1, 0, 0, 1, 1, 1]] * 2, bool)
            return tick

    env = as_pettingzoo(Switches(spaces.MultiBinary(3)))
    mask = env.reset()[1]["imp_0"]["action_mask"]
    assert mask.tolist() == [0, 1, 2]
    assert env.action_space("imp_0").sample(mask).tolist()[:2] == [0, 1]


def test_human_mode_shows_every_tick(capsys):
    env = as_pettingzoo(Scripted(), "human")
    env.reset()
    env.step({"imp_0": 5})
    assert capsys.readouterr().out == "tick 0\ntick 1\n"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_is_a_sound_env():
    dish = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "native_env.py"))["Dish"]
    parallel_api_test(as_pettingzoo(dish()))
    parallel_seed_test(lambda: as_pettingzoo(dish()))

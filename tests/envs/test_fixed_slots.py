import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_seed_test

from marl_envs import FixedSlots

BOX = spaces.Box(0, 99, (2,), np.float32)


class Script(ParallelEnv):
    """Each tick is a string of ids, which may be marked.

    `!` terminates, `?` truncates, `~` waits, `*` is terminated but stays listed, and `$` is only
    paid. Agent "a" sees (1, tick) and earns 1, "b" sees (2, tick) and earns 2, and so on.
    Ids in capitals have another action space.
    """

    def __init__(self, *ticks, space=BOX):
        self.ticks, self.space, self.metadata = ticks, space, {}

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        if not agent[0].isalpha() or agent.startswith("z"):
            raise KeyError(agent)
        return spaces.Discrete(5 if agent[0].isupper() else 3)

    def reset(self, seed=None, options=None):
        self.tick, self.received = 0, []
        obs, *_, infos = self.report()
        return obs, infos

    def step(self, actions):
        self.tick += 1
        self.received.append(actions)
        return self.report()

    def report(self):
        marks = {word[0]: word[1:] for word in self.ticks[self.tick].split()}
        self.agents = [a for a, mark in marks.items() if mark in ("", "~", "*")]
        rewards = {a: ord(a.lower()) - 96 for a in marks}
        seen = [a for a, mark in marks.items() if mark not in ("~", "$")]
        return (
            {a: np.array([rewards[a], self.tick], np.float32) for a in seen},
            rewards,
            {a: mark in ("!", "*") for a, mark in marks.items()},
            {a: mark == "?" for a, mark in marks.items()},
            {a: {"action_mask": np.array([0, 1, 1], np.int8)} for a in seen},
        )


def run(env):
    """Every step's result. Slot i always plays action i."""
    env.reset()
    steps = []
    while env.agents:
        steps.append(env.step({slot: i for i, slot in enumerate(env.agents)}))
    return steps


def column(steps, key):
    return [[info[key] for info in step[4].values()] for step in steps]


def rewards_of(steps):
    return [list(step[1].values()) for step in steps]


LIVES = ("a b", "a! b c", "b c d", "b? c! d", "a d", "a? d!")


def test_slots_are_recycled_and_keep_final_rewards():
    env = FixedSlots(Script(*LIVES), 3)
    steps = run(env)
    holders = ["abc", "dbc", "dbc", "da-", "da-"]
    assert ["".join(a or "-" for a in row) for row in column(steps, "agent")] == holders
    assert rewards_of(steps) == [[1, 2, 3], [4, 2, 3], [4, 2, 3], [4, 1, 0], [4, 1, 0]]
    assert column(steps, "alive") == [[0, 1, 1], [1, 1, 1], [1, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert column(steps, "born") == [[0, 0, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert column(steps, "ended")[1:3] == [[None] * 3, [None, "truncated", "terminated"]]
    assert [obs.tolist() for obs in steps[-1][0].values()] == [[4, 5], [1, 5], [0, 0]]
    assert env.env.received == [
        {"a": 0, "b": 1},
        {"b": 1, "c": 2},
        {"d": 0, "b": 1, "c": 2},
        {"d": 0},
        {"d": 0, "a": 1},
    ]
    assert not any(flag for step in steps[:-1] for flag in [*step[2].values(), *step[3].values()])
    assert [list(flags.values()) for flags in steps[-1][2:4]] == [[1, 0, 1], [0, 1, 0]]


def test_a_reset_frees_every_slot():
    env = FixedSlots(Script(*LIVES), 3)
    env.reset()
    env.step(dict.fromkeys(env.agents, 0))
    assert env.alive.tolist() == [False, True, True]
    _, infos = env.reset()
    assert env.alive.tolist() == [True, True, False]
    assert [info["born"] for info in infos.values()] == [True, True, False]
    masks = [info["action_mask"].tolist() for info in infos.values()]
    assert masks == [[0, 1, 1], [0, 1, 1], [1, 1, 1]]


def test_an_agent_that_vanishes_is_truncated():
    steps = run(FixedSlots(Script("a b", "a", "a!"), 2))
    assert column(steps, "ended") == [[None, "truncated"], ["terminated", None]]


def test_a_waiting_agent_keeps_its_slot_and_gets_no_action():
    env = FixedSlots(Script("a b", "a b~", "a b", "a! b!"), 2)
    steps = run(env)
    assert (column(steps, "alive")[0], column(steps, "acts")[0]) == ([1, 1], [1, 0])
    assert env.env.received == [{"a": 0, "b": 1}, {"a": 0}, {"a": 0, "b": 1}]


def test_the_listed_dead_hold_no_slot_until_they_return():
    env = FixedSlots(Script("a b", "a b*", "a b*", "a b~", "a b", "a* b*"), 2)
    steps = run(env)
    assert [row[1] for row in column(steps, "agent")] == ["b", None, None, "b", "b"]
    assert [row[1] for row in column(steps, "born")] == [0, 0, 0, 1, 0]
    assert [actions["b"] for actions in env.env.received] == [1, 0, 0, 0, 1]


def test_rewards_that_reach_no_slot_are_reported():
    steps = run(FixedSlots(Script("a", "a b! c$", "a!"), 1))
    assert (rewards_of(steps), column(steps, "stray_reward")) == ([[1], [1]], [[5], [0]])


def test_overflow_is_an_error_and_ends_the_episode():
    env = FixedSlots(Script(*LIVES), 2)
    with pytest.raises(RuntimeError, match="'c' was born, but all 2 slots are taken"):
        run(env)
    with pytest.raises(RuntimeError, match="call reset"):
        env.step({"slot_0": 0, "slot_1": 0})
    with pytest.raises(RuntimeError, match="'b' was born"):
        FixedSlots(Script(*LIVES), 1).reset()


def test_a_missing_action_loses_nothing():
    env = FixedSlots(Script(*LIVES), 3)
    env.reset()
    with pytest.raises(ValueError, match="slot_1 holds 'b'"):
        env.step({"slot_0": 0})
    assert env.step({"slot_0": 0, "slot_1": 0})[1] == {"slot_0": 1, "slot_1": 2, "slot_2": 3}


def test_each_space_has_its_own_slots():
    ticks = ("a", "a b B", "a! b! B!")
    env = FixedSlots(Script(*ticks), {"B": 1, "": 2})
    assert {slot: env.action_space(slot).n for slot in env.possible_agents} == {
        "B_slot_0": 5,
        "slot_0": 3,
        "slot_1": 3,
    }
    assert column(run(env), "agent")[0] == ["B", "a", "b"]
    with pytest.raises(ValueError, match=r"'B' has the spaces .*Discrete\(5\).*by id prefix"):
        run(FixedSlots(Script(*ticks), 3))
    with pytest.raises(ValueError, match="'b' has no slot"):
        run(FixedSlots(Script(*ticks), {"a": 1, "B": 1}))


@pytest.mark.parametrize(
    "slots", [0, 1.5, True, 10**9, {}, {1: 2}, {"a": 1, "z": 1}, {"a": 1, "a_": 1}], ids=str
)
def test_bad_slots_are_refused(slots):
    with pytest.raises(ValueError, match=r"^slots "):
        FixedSlots(Script("a"), slots)


def test_a_turn_based_env_is_refused():
    with pytest.raises(TypeError, match="parallel env"):
        FixedSlots(pettingzoo.make("aec", "churn/kuhn-v0"), 2)


def test_an_empty_slot_shows_a_member_of_its_space():
    space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        image=spaces.Box(5, 255, (2, 2), np.uint8),
        codes=spaces.Tuple([spaces.Discrete(2, start=4), spaces.MultiDiscrete([2], start=[7])]),
        others=spaces.Sequence(BOX),
        stacked=spaces.Sequence(BOX, stack=True),
        text=spaces.Text(4),
    )
    blank = FixedSlots(Script("a", space=space), 2).reset()[0]["slot_1"]
    assert space.contains(blank)
    assert blank["action_mask"].all() and len(blank["others"]) == len(blank["stacked"]) == 0


def skirmish():
    return FixedSlots(pettingzoo.make("parallel", "churn/skirmish-v0"), 16)


def ecosystem():
    env = pettingzoo.make("parallel", "churn/ecosystem-v0", size=8, predators=3, max_cycles=60)
    return FixedSlots(env, {"prey": 64, "predator": 24})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [skirmish, ecosystem])
def test_pettingzoo_accepts_it(make):
    parallel_api_test(make())
    parallel_seed_test(make)


def test_supersuits_vector_env_steps_through_births_deaths_and_resets():
    supersuit = pytest.importorskip("supersuit")
    single = supersuit.pettingzoo_env_to_vec_env_v1(FixedSlots(Script(*LIVES), 3))
    vector = supersuit.concat_vec_envs_v1(single, 2)
    expected = run(FixedSlots(Script(*LIVES), 3))
    vector.reset(seed=0)
    for _ in range(2):
        for step in expected:
            obs, rewards, terminated, truncated, infos = vector.step(np.ones(6, np.int64))
            last = step is expected[-1]
            shown = [info["terminal_observation"] for info in infos] if last else obs
            assert np.array_equal(shown, [*step[0].values()] * 2)
            assert rewards.tolist() == [*step[1].values()] * 2
            assert (terminated | truncated).tolist() == [last] * 6
            assert [info["ended"] for info in infos] == column([step], "ended")[0] * 2
        assert [info["agent"] for info in infos] == ["a", "b", None] * 2


def test_supersuit_pads_several_spaces_into_one_vector():
    supersuit = pytest.importorskip("supersuit")
    env = ecosystem()
    padded = supersuit.pad_action_space_v0(supersuit.pad_observations_v0(env))
    vector = supersuit.pettingzoo_env_to_vec_env_v1(padded)
    _, infos = vector.reset(seed=0)
    living, rng, changes = sum(info["alive"] for info in infos), np.random.default_rng(0), []
    for _ in range(20):
        infos = vector.step(rng.integers(vector.action_space.n, size=vector.num_envs))[4]
        changes.append([sum(bool(info[key]) for info in infos) for key in ("born", "ended")])
    births, deaths = np.sum(changes, axis=0)
    assert births > 0 and deaths > 0
    assert living + births - deaths == len(env.env.agents) == env.alive.sum()

"""Turn-based, Gymnasium and RLlib-style envs."""

from contextlib import closing

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import parallel_to_aec

from marl import PerWorld
from marl.errors import EnvError
from marl.worlds import EnvSource, env_style, open_worlds, starting_groups
from marl.worlds.adapters import entries
from marl.worlds.adapters.turns import TurnDriver, TurnWorld
from marl.worlds.adapters.world import World
from tests.worlds.envs import BOX, THREE, Counter, Script, frame, vec
from tests.worlds.play import column, plain, play, show

pytestmark = pytest.mark.filterwarnings("error")


class Turns(AECEnv):
    """Each live step applies the next move of a script. It observes into one shared buffer."""

    def __init__(self, agents, *moves, log, on_dead=None):
        self.first, self.moves, self.log, self.on_dead = agents, moves, log, on_dead
        self.buffer = vec(0)

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return THREE

    def observe(self, agent):
        self.log.append(f"see {agent}")
        self.buffer[:] = ord(agent)
        return self.buffer

    def add(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {"name": agent}

    def reset(self, seed=None, options=None):
        self.agents, self.rewards, self._cumulative_rewards = [], {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        for agent in self.first:
            self.add(agent)
        self.agent_selection, self.script = self.first[0], iter(self.moves)

    def step(self, action):
        mover = self.agent_selection
        self.log.append(f"{'bury' if action is None else 'move'} {mover}")
        if self.terminations[mover] or self.truncations[mover]:
            return self.on_dead(self) if self.on_dead else self._was_dead_step(action)
        move = next(self.script)
        self._clear_rewards()
        for agent in move.get("born", ""):
            self.add(agent)
        self.rewards.update(move.get("paid", {}))
        self.terminations.update(dict.fromkeys(move.get("dead", ""), True))
        self.truncations.update(dict.fromkeys(move.get("cut", ""), True))
        self.agent_selection = move["next"]
        if not move.get("late"):
            self._deads_step_first()


def turns(agents, *moves, ticks=None, on_dead=None):
    log = []
    env = lambda: Turns(agents, *moves, log=log, on_dead=on_dead)  # noqa: E731
    return play(env, ticks or len(moves) + 1, infos=True), log


def test_turns_births_and_the_losers_reward():
    ticks, log = turns(
        "ab",
        {"next": "a", "born": "cx", "dead": "x", "paid": {"b": 1, "x": 4}},
        {"next": "c"},
        {"next": "a", "dead": "ab", "cut": "c", "paid": {"a": -1, "c": 1}},
    )
    assert [show(tick) for tick in ticks] == [
        {"a": ("BAO", 0), "b": ("B", 0)},
        {"a": ("AO", 0), "b": ("", 1), "c": ("B", 0)},
        {"a": ("", 0), "b": ("", 0), "c": ("AO", 0)},
        {"a": ("OX", -1), "b": ("OX", 0), "c": ("OC", 1)},
    ]
    assert ticks[1].strays == [(0, "x", 4)]
    assert column(ticks[3], "obs") == {agent: [ord(agent)] * 2 for agent in "abc"}
    assert column(ticks[3], "infos") == {agent: {"name": agent} for agent in "abc"}
    assert ticks[3].done.tolist() == [0]
    assert ", ".join(log) == (
        "see a, move a, bury x, see a, move a, see c, move c, "
        "see a, bury a, see b, bury b, see c, bury c"
    )


def test_a_flagged_agent_is_paid_until_its_turn():
    ticks, _ = turns(
        "ab",
        {"next": "b", "cut": "a", "late": True},
        {"next": "a", "cut": "b", "paid": {"a": 5}, "late": True},
    )
    assert [show(tick)["a"] for tick in ticks[1:]] == [("", 0), ("OC", 5)]


def test_an_id_that_returns_in_its_dead_step_is_a_new_life():
    def revive(env):
        env.terminations[env.agent_selection] = False

    ticks, _ = turns("a", {"next": "a", "dead": "a"}, ticks=3, on_dead=revive)
    assert [show(tick)["a"][0] for tick in ticks] == ["BAO", "OX", "BAO"]
    assert not any(len(tick.done) for tick in ticks)


def test_an_env_that_never_removes_the_dead_still_ends():
    ticks, _ = turns("ab", {"next": "a", "dead": "ab"}, on_dead=lambda env: None)
    assert show(ticks[1]) == {"a": ("OX", 0), "b": ("OX", 0)}
    with pytest.raises(EnvError, match=r"agent 'a'.*does not pass the turn"):
        turns("ab", {"next": "b", "dead": "a"}, on_dead=lambda env: None)


def test_a_turn_that_goes_to_a_removed_agent_truncates_the_episode():
    with pytest.warns(UserWarning, match="agent 'a'.*has the turn but is not in"):
        ticks, _ = turns("ab", {"next": "a", "dead": "a"})
    assert (show(ticks[1]), ticks[1].done.tolist()) == ({"a": ("OX", 0), "b": ("OC", 0)}, [0])


def test_the_mover_is_named_when_a_turn_raises():
    with pytest.raises(EnvError, match=r"agent 'b'.*tick 2.*KeyError"):
        turns("ab", {"next": "b"}, {})


class Gym(gymnasium.Env):
    def __init__(self, observation_space, action_space, first, *steps, log=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.first, self.steps, self.log = first, steps, [] if log is None else log

    def reset(self, *, seed=None, options=None):
        self.script = iter(self.steps)
        return self.first, {}

    def step(self, action):
        self.log.append(action)
        return next(self.script)


def test_single_agent_actions_are_clipped_and_cast():
    log, tiny = [], spaces.Box(-1e-6, 1e-6, (3,), np.float64)
    ticks = play(lambda: Gym(BOX, tiny, vec(0), (vec(1), 2, False, True, {}), log=log), 2)
    assert [show(tick) for tick in ticks] == [{"agent_0": ("BAO", 0)}, {"agent_0": ("OC", 2)}]
    assert log[0].dtype == np.float64 and np.abs(log[0]).tolist() == [1e-6] * 3


PAIR = spaces.Tuple([BOX, BOX]), spaces.Tuple([THREE, THREE]), (vec(0), vec(0))


def test_tuple_spaces_with_a_reward_each_are_several_agents():
    log, both = [], (vec(1), vec(2))
    masks = {"action_mask": ([1, 0, 0], [0, 1, 0])}
    steps = (both, [1, 2], [True, False], False, masks), (both, np.zeros(2), True, False, {})
    ticks = play(lambda: Gym(*PAIR, *steps, log=log), 3)
    assert show(ticks[1]) == {"agent_0": ("OX", 1), "agent_1": ("AO", 2)}
    assert column(ticks[1], "obs")["agent_1"] == [2, 2]
    assert (show(ticks[2]), log[-1]) == ({"agent_1": ("OX", 0)}, (0, 1))


def test_tuple_spaces_with_one_reward_are_one_agent():
    log = []
    ticks = play(lambda: Gym(*PAIR, (PAIR[2], 1.5, True, False, {}), log=log), 2)
    assert show(ticks[1]) == {"agent_0": ("OX", 1.5)}
    assert log[-1] in PAIR[1]


def seen(*agents):
    return {agent: vec(0) for agent in agents}


class Rllib(Gym):
    def get_observation_space(self, agent):
        return BOX

    def get_action_space(self, agent):
        return THREE


@pytest.mark.parametrize(
    "make",
    [
        lambda *script: Rllib(None, None, *script),
        lambda *script: Gym(BOX, THREE, *script),
        lambda *script: Gym(
            *(spaces.Dict(dict.fromkeys(range(20), s)) for s in (BOX, THREE)), *script
        ),
    ],
    ids=["getters", "one shared space", "spaces by agent"],
)
@pytest.mark.parametrize("terminated", [True, False])
def test_rllib_style(make, terminated):
    flags = {"__all__": terminated, 2: True}, {"__all__": not terminated}
    script = (
        seen(10, 2, 1),
        (seen(1, 3, 4), {10: 1, 4: 7}, {"__all__": False, 4: True}, {"__all__": False}, {}),
        (seen(5, 1), {5: 2}, *flags, {"__common__": {}}),
    )
    ticks = play(lambda: make(*script), 3)
    assert ticks[0].groups[0].ids == [1, 2, 10]
    assert show(ticks[1]) == {1: ("AO", 0), 2: ("", 0), 10: ("", 1), 3: ("BAO", 0)}
    end = "X" if terminated else "C"
    assert show(ticks[2]) == {1: ("O" + end, 0), 2: ("X", 0), 10: (end, 0), 3: (end, 0)}
    assert [tick.strays for tick in ticks] == [[], [(0, 4, 7)], [(0, 5, 2)]]
    assert ticks[2].done.tolist() == [0]


@pytest.mark.parametrize("for_all", [0, 1])
def test_an_agents_own_flag_outranks_all(for_all):
    flags = [{"dies": True}, {"leaves": True}]
    flags[for_all]["__all__"] = True
    everyone = seen("dies", "leaves", "stays")
    ticks = play(lambda: Rllib(None, None, everyone, (everyone, {}, *flags, {})), 2)
    endings = {agent: letters for agent, (letters, _) in show(ticks[1]).items()}
    assert endings == {"dies": "OX", "leaves": "OC", "stays": "O" + "XC"[for_all]}


def old(base, *args, reset=None):
    class Old(base):
        def step(self, action):
            return vec(0), 0.0, False, {}

    if reset:
        Old.reset, reset.__qualname__ = reset, "Old.reset"
    return lambda: Old(*args)


class Dones(Turns):
    def reset(self, seed=None, options=None):
        super().reset()
        self.dones = vars(self).pop("terminations")


@pytest.mark.parametrize(
    "make",
    [
        old(Gym, BOX, THREE, vec(0)),
        old(Gym, BOX, THREE, None, reset=lambda self: vec(0)),
        old(Gym, BOX, THREE, None, reset=lambda self, seed: vec(0)),
        old(Gym, BOX, THREE, None, reset=lambda self, seed: [0.0, 1.0]),
        old(Gym, *PAIR, reset=lambda self, seed: PAIR[2]),
        old(Gym, *PAIR),
        old(Rllib, None, None, seen("a")),
        old(Rllib, None, None, None, reset=lambda self, seed: seen("a", "b")),
        old(Script, frame("a")),
        lambda: gymnasium.wrappers.TimeLimit(old(Gym, BOX, THREE, vec(0))(), 5),
        lambda: gymnasium.wrappers.TransformObservation(
            old(Gym, BOX, THREE, None, reset=lambda self, **_: np.zeros(3))(), abs, BOX
        ),
        lambda: Dones("ab", log=[]),
    ],
)
def test_the_old_api_is_named_with_its_remedy(make):
    with pytest.raises(EnvError, match=r"old Gym API.*terminations, truncations"):
        play(make, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: pettingzoo.make("aec", "classic/tictactoe-v3"),
        lambda: parallel_to_aec(Wanderers()),
        lambda: Turns(
            "ab",
            {"next": "a", "paid": {"b": 1, "ghost": 2}},
            {"next": "b", "born": "c"},
            {"next": "c", "dead": "a", "late": True},
            {"next": "b", "paid": {"a": 3}},
            {"next": "c", "born": "d"},
            {"next": "d"},
            {"next": "b", "cut": "bcd"},
            log=[],
        ),
    ],
)
def test_the_short_cut_for_plain_moves_changes_no_tick(make, monkeypatch):
    quick = play(make, 120, count=3, infos=True)
    monkeypatch.setattr(TurnWorld, "step", World.step)
    monkeypatch.setattr(TurnWorld, "record", World.record)
    monkeypatch.setattr(TurnDriver, "next_mover_among", lambda *_: None)
    monkeypatch.setattr("marl.worlds.adapters.turns._bookkeeper", lambda env: env)
    monkeypatch.setattr(entries, "_FEW_ROWS", 0)
    assert plain(quick) == plain(play(make, 120, count=3, infos=True))


class Wanderers(Script):
    """Two kinds of agent, with infos, masks and rewards in every round."""

    metadata, possible_agents, render_mode = {}, "abc", None

    def __init__(self):
        infos = {"a": {"action_mask": np.array([0, 1, 1])}, "b": {"n": [1]}, "c": {}}
        paid = {"a": 1.5, "b": np.float32(2), "c": 0}
        on = frame("abc", paid=paid, dead=dict.fromkeys("abc", False), infos=infos)
        off = frame("", "abc", paid=paid, dead="abc", infos=infos)
        for _, (*_, cut, _) in (on, off):
            cut.update(dict.fromkeys("abc", False))
        super().__init__(on, on, on, off, pairs={"b": (BOX, BOX)})

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed=seed)
        self.agents = list(self.agents)
        return observations, dict(infos)


def test_a_bad_move_is_blamed_on_its_own_world():
    class Spoilt(Turns):
        def observe(self, agent):
            return np.zeros(3) if self.number == 1 and agent == "b" else vec(0)

    def make(number):
        env = Spoilt("ab", {"next": "b"}, log=[])
        env.number = number
        return env

    with pytest.raises(EnvError, match=r"agent 'b', world 1, tick 1.*has shape \(3,\)"):
        play(make, 2, count=3, args={"number": PerWorld()})


def test_env_style():
    envs = Counter(), Script(frame("a")), Turns("a", log=[]), Gym(*PAIR), Rllib(None, None, {})
    assert [env_style(env) for env in envs] == ["native", "parallel", "aec", "gymnasium", "rllib"]


class Rounds:
    """RLlib-style. `turns` holds the agents that act in each tick."""

    def __init__(self, turns):
        self.turns = turns

    def get_observation_space(self, agent):
        return BOX

    def get_action_space(self, agent):
        return spaces.Tuple([BOX, THREE]) if agent == "c" else THREE

    def reset(self, seed):
        self.now = 0
        return dict.fromkeys(self.turns[0], vec(0)), {}

    def step(self, actions):
        assert all(action in self.get_action_space(a) for a, action in actions.items())
        self.now += 1
        over = self.now == len(self.turns) - 1
        return dict.fromkeys(self.turns[self.now], vec(0)), {}, {"__all__": over}, {}, {}


@pytest.mark.parametrize(
    ("turns", "starters", "workers"),
    [
        ("a b c a d a", "abc", 2),
        ("a a b b c b a", "abc", 0),
        ("ab cd ab e a", "abcd", 0),
        ("a ab abc abc", "a", 0),
    ],
)
def test_who_takes_a_first_turn_while_the_others_wait_is_a_starter(turns, starters, workers):
    with closing(open_worlds(EnvSource(Rounds, {"turns": turns.split()}), 2, workers=workers)) as w:
        groups = starting_groups(w, np.arange(2))
    assert sorted(agent for group in groups for agent in group.ids) == sorted(starters * 2)


class Flock(gymnasium.Env):
    """Three birds, each paid its own action."""

    observation_space, action_space = BOX, THREE

    def __init__(self, pack=list, **members):
        self.pack = pack
        vars(self).update(members)

    def reset(self, seed=None, options=None):
        return self.pack([vec(bird) for bird in range(3)]), {}

    def step(self, actions):
        assert type(actions) is type(self.pack([0]))
        self.paid = actions
        return self.reset()[0], actions, [False, True, False], False, {}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pack": np.array},
        {"num_agents": 3},
        {"possible_agents": ["x", "y", "z"]},
        {"observation_space": [BOX] * 3, "action_space": [THREE] * 3},
        {"observation_spaces": [BOX] * 3, "action_spaces": [THREE] * 3},
    ],
)
def test_a_list_per_agent_is_several_agents(settings):
    env = Flock(**settings)
    first, second = play(lambda: env, 2)
    ids = settings.get("possible_agents", ["agent_0", "agent_1", "agent_2"])
    assert column(first, "obs") == {agent: [n, n] for n, agent in enumerate(ids)}
    endings = zip(("AO", "OX", "AO"), env.paid, strict=True)
    assert list(show(second).values()) == list(endings)


def test_one_agents_observation_of_a_wrong_shape_is_not_taken_for_several():
    with pytest.raises(EnvError, match=r"has shape \(3, 2\)"):
        play(lambda: Gym(BOX, THREE, np.zeros((3, 2)), (vec(0), 1.0, False, False, {})), 1)


def test_one_world_needs_no_second_copy_to_tell_its_agents():
    made = []

    def make():
        made.append(Gym(*PAIR, (PAIR[2], [1, 2], True, False, {})))
        return made[-1]

    assert play(make, 1)[0].groups[0].ids == ["agent_0", "agent_1"]
    assert len(made) == 1


@pytest.mark.parametrize("observed", [spaces.Box(0, 9, (3, 2)), spaces.Tuple([BOX] * 3)])
def test_spaces_with_a_row_per_declared_agent_are_split_if_each_is_paid(observed):
    stacked = {"observation_space": observed, "action_space": spaces.MultiDiscrete([3] * 3)}
    env = Flock(np.array, n_agents=3, **stacked)
    first, second = play(lambda: env, 2)
    assert column(first, "obs") == {f"agent_{n}": [n, n] for n in range(3)}
    assert second.groups[0].reward.tolist() == env.paid.tolist()
    with pytest.raises(EnvError, match="reward must be one number"):
        play(lambda: Flock(np.array, **stacked), 2)


def test_dicts_by_agent_may_come_with_one_reward_and_one_flag():
    ticks = play(lambda: Gym(BOX, THREE, seen("a", "b"), (seen("a", "b"), 2.0, False, True, {})), 2)
    assert show(ticks[1]) == {"a": ("OC", 2), "b": ("OC", 2)}


@pytest.mark.parametrize("by_agent", [lambda space: space, lambda space: {"a": space}])
def test_a_parallel_env_may_hold_its_spaces_in_attributes(by_agent):
    members = {"observation_space": by_agent(BOX), "action_space": by_agent(THREE)}
    (tick,) = play(lambda: type("Env", (Script,), members)(frame("a")), 1)
    assert show(tick) == {"a": ("BAO", 0)}

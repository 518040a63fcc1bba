import threading
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from marl.errors import EnvError, SettingsError
from marl.worlds import EnvSource, open_worlds
from marl.worlds.spaces import KindTable
from tests.worlds.envs import BOX, THREE, Colony, Script, frame, vec
from tests.worlds.play import Play, column, indices, letters, plain, play, show

pytestmark = pytest.mark.filterwarnings("error")


def run(*frames, ticks=None, log=None, pairs=None, **options):
    return play(lambda: Script(*frames, log=log, pairs=pairs), ticks or len(frames), **options)


def test_births_and_endings():
    log = []
    ticks = run(
        frame("abc"),
        frame("bcd", "bcd", paid={"a": 1, "d": 2}, dead="a"),
        frame("da", "bcda", dead="c", cut="bc"),
        frame("", "da", cut="da"),
        ticks=5,
        log=log,
    )
    assert [show(tick) for tick in ticks[1:4]] == [
        {"a": ("X", 1), "b": ("AO", 0), "c": ("AO", 0), "d": ("BAO", 2)},
        {"b": ("OC", 0), "c": ("OX", 0), "d": ("AO", 0), "a": ("BAO", 0)},
        {"d": ("OC", 0), "a": ("OC", 0)},
    ]
    assert column(ticks[1], "slot") == {"a": 0, "b": 1, "c": 2, "d": 3}
    assert column(ticks[2], "slot")["a"] == 0
    assert plain(ticks[4]) == plain(ticks[0])
    assert [len(tick.done) for tick in ticks] == [0, 0, 0, 1, 0]
    assert [list(actions) for actions in log[1:4]] == [list("abc"), list("bcd"), list("da")]
    assert {type(log[0]), type(log[4]), type(log[1]["a"])} == {int}


def test_agent_born_and_ended_at_once_has_only_a_stray_reward():
    paid = {"x": 3, "nobody": 0, "common": 5, "__all__": 7}
    ticks = run(frame("a"), frame("a", "ax", paid=paid, dead=["x", "__all__"]))
    assert show(ticks[1]) == {"a": ("AO", 0)}
    assert ticks[1].strays == [(0, "x", 3.0)]


def test_silent_removal_truncates_with_one_warning():
    with pytest.warns(UserWarning, match="agent 'a'.*tick 1.*neither flag") as caught:
        ticks = run(frame("abc"), frame("bc"), frame("c", "bc"), count=2)
    assert len(caught) == 1
    assert (show(ticks[1])["a"], show(ticks[2])["b"]) == (("C", 0), ("OC", 0))


def test_lingering_dead_get_legal_fillers_until_they_return():
    log, masked = [], {"a": {"action_mask": [0, 0, 1]}}
    with pytest.warns(UserWarning, match="agent 'a'.*filler") as caught:
        ticks = run(
            frame("ab"),
            frame("ab", dead="a", infos=masked),
            frame("ab", "b"),
            frame("ab", dead={"a": False}),
            frame("ab", dead="ab"),
            log=log,
        )
    assert len(caught) == 1
    assert [show(tick).get("a") for tick in ticks[1:4]] == [("OX", 0), None, ("BAO", 0)]
    assert (log[2]["a"], log[3]["a"], list(log[2])) == (2, 0, ["a", "b"])
    assert ticks[4].done.tolist() == [0]


def test_everyone_flagged_ends_the_episode_without_a_warning():
    assert run(frame("ab"), frame("ab", dead="a", cut="b"))[1].done.tolist() == [0]


def test_waiting_agents_have_entries_and_get_no_action():
    log = []
    ticks = run(
        frame("ab", {"b": vec(1)}),
        frame("ab", {"a": None}, paid={"a": 1}),
        frame("ab", {"b": vec(5)}),
        log=log,
    )
    assert show(ticks[0]) == {"a": ("B", 0), "b": ("BAO", 0)}
    assert show(ticks[1]) == {"a": ("", 1), "b": ("", 0)}
    assert column(ticks[2], "obs")["b"] == [5, 5]
    assert (list(log[1]), log[2]) == (["b"], {})


def test_an_empty_world_is_done_at_once_and_never_stepped():
    log = []
    ticks = run(frame(""), ticks=3, log=log)
    assert all(tick.done.tolist() == [0] and not tick.groups for tick in ticks)
    assert all(isinstance(seed, int) for seed in log)


def test_worlds_that_share_buffers_and_infos_stay_apart():
    buffer, info = vec(0), {"deep": {"seen": [vec(0)]}, "lock": threading.Lock()}

    class Sharing(Script):
        def reset(self, *, seed):
            buffer[:] = info["deep"]["seen"][0][:] = seed
            self.agents = list("abcdef")
            return dict.fromkeys(self.agents, buffer), {"a": info}

    worlds = open_worlds(EnvSource(Sharing), 2, infos=True)
    (group,) = worlds.advance(indices(), [], indices([0, 1]), indices([7, 8])).groups
    assert group.obs[:, 0].tolist() == [7] * 6 + [8] * 6
    assert [group.infos[entry]["deep"]["seen"][0][0] for entry in (0, 6)] == [7, 8]
    assert group.infos[1] == {}


def test_untidy_dicts_give_the_ticks_of_clean_ones():
    ids = [np.str_("a"), 3, ("t", 1), np.int64(9), "e", "f"]
    seen = {agent: vec(n) for n, agent in enumerate(ids)}
    clean = frame(ids, seen, paid=dict(zip(ids, [1, 2, 3, 0, 0, 0], strict=True)))
    odd_seen = {"common": "text"} | {agent: seen[agent] for agent in reversed(ids)}
    odd_seen |= {"a": [0, 0], 3: np.ones(2, int), "f": np.full(4, 5, np.float32)[::2]}
    paid = defaultdict(int, {("t", 1): np.array([3]), 3: np.float32(2), "a": True, "e": None})
    untidy = ids, (odd_seen, paid, {"a": np.False_}, None, {"common": vec(1), "a": None})
    expected, ticks = run(clean, clean, infos=True), run(clean, untidy, infos=True)
    assert plain(ticks) == plain(expected)
    assert [type(agent) for agent in ticks[1].groups[0].ids[:4]] == [str, int, tuple, int]


def test_numpy_ids_can_die_beside_tuple_ids():
    ids = [(0, 1), np.int64(1), (2, 3), np.str_("a")]
    ticks = run(frame(ids), frame(ids[::2], dead=ids[1::2]))
    assert show(ticks[1]) == {(0, 1): ("AO", 0), 1: ("X", 0), (2, 3): ("AO", 0), "a": ("X", 0)}


def test_kinds_are_by_value_and_in_order_of_birth():
    wide = spaces.Box(0, 1, (3,))
    pairs = {"b": (wide, THREE), "c": (spaces.Box(-1e6, 1e6, (2,)), spaces.Discrete(3))}
    first = frame("abc", {"a": vec(0), "b": np.zeros(3), "c": vec(0)})
    worlds = open_worlds(EnvSource(lambda: Script(first, pairs=pairs)), 1)
    game = Play(worlds, 1)
    assert [group.ids for group in game.next().groups] == [["a", "c"], ["b"]]
    pairs["a"], first[1][0]["a"] = (wide, THREE), np.zeros(3)
    tick = worlds.advance(indices(), [], indices([0]), indices([1]))
    assert [group.ids for group in tick.groups] == [["c"], ["a", "b"]]
    assert [pair.obs.space for pair in worlds.kinds] == [BOX, wide]


def test_a_new_space_at_a_dead_ones_address_is_not_mistaken_for_it():
    table = KindTable()
    kinds = [table.find(spaces.Discrete(2 + n % 5), THREE) for n in range(100)]
    assert kinds == [0, 1, 2, 3, 4] * 20


def test_masks_come_from_observations_or_infos():
    nested = spaces.Dict(observation=BOX, action_mask=spaces.MultiBinary(3))
    seen = {agent: {"observation": vec(4), "action_mask": [1, 0, 0]} for agent in "no"}
    seen |= {agent: vec(0) for agent in "abc"}
    infos = {"a": {"action_mask": np.array([0, 1, 0])}, "b": {"action_mask": [0, 0, 0]}}
    (tick,) = run(
        frame("wnabc", {k: seen[k] for k in "nabc"}, infos=infos), pairs={"n": (nested, THREE)}
    )
    everything = [True] * 3
    expected = {"n": [1, 0, 0], "a": [0, 1, 0]} | dict.fromkeys("wbc", everything)
    assert column(tick, "mask") == expected
    (undeclared,) = run(frame("o", {"o": seen["o"]}))
    assert (column(undeclared, "mask"), column(undeclared, "obs")) == (
        {"o": [1, 0, 0]},
        {"o": [4, 4]},
    )
    assert run(frame("a"))[0].groups[0].mask is None


def crowd(**odd):
    return {agent: vec(0) for agent in "abcdef"} | odd


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (frame("abcdef", crowd(b=vec(np.nan))), "observation holds NaN"),
        (frame("abcdef", crowd(b=np.full(2, 1e300))), "observation holds NaN or infinity"),
        (frame("abcdef", crowd(b=np.zeros(3, np.float32))), r"observation has shape \(3,\)"),
        (frame("abcdef", crowd(b=vec(0)[None])), r"observation has shape \(1, 2\)"),
        (frame("abcdef", crowd(b="hi")), "observation is not made of numbers"),
        (frame("abcdef", paid={"b": np.inf}), "reward inf is not a finite"),
        (frame("abcdef", paid={"b": [1, 2]}), "reward must be one number"),
        (frame("abcdef", paid={"b": np.ones(2)}), "reward must be one number"),
        (frame("abcdef", infos={"b": {"action_mask": [1, 1]}}), "action mask has 2 entries"),
    ],
)
def test_bad_data_names_env_agent_tick_and_seed(bad, words):
    log = []
    with pytest.raises(EnvError, match=words) as caught:
        run(frame("abcdef"), bad, log=log, first_world=4)
    assert f"env <lambda>, agent 'b', world 4, tick 1, seed {log[0]}:" in str(caught.value)


def test_an_exception_keeps_the_envs_traceback():
    error = KeyError("lost")
    with pytest.raises(EnvError, match=r"(?s)tick 2, seed \d+.*envs.py.*in step.*lost") as caught:
        run(frame("a"), frame("a"), error)
    assert caught.value.__cause__ is error


def test_the_old_step_signature_is_explained():
    with pytest.raises(EnvError, match=r"step\(\) must return .*truncations.* 4 values"):
        run(frame("a"), (["a"], ({}, {}, {}, {})))


def test_an_unsupported_space_names_the_agent():
    with pytest.raises(SettingsError, match=r"agent 'a'.*tick 0.*Text.*not supported"):
        run(frame("a"), pairs={"a": (spaces.Text(5), THREE)})


def test_too_many_agents_are_refused(monkeypatch):
    monkeypatch.setattr("marl.worlds.adapters.world.MAX_LIVING_AGENTS", 2)
    with pytest.raises(EnvError, match="over 2 living agents"):
        run(frame("abc"))


def test_one_env_object_cannot_serve_two_worlds():
    env = Script(frame("a"))
    with pytest.raises(SettingsError, match="same object"):
        open_worlds(EnvSource(lambda: env), 2)


@pytest.mark.parametrize("births", [2, 60])
def test_random_churn_matches_the_envs_own_dicts(births):
    said = []

    class Spied(Colony):
        def step(self, actions):
            said.append((list(self.agents), super().step(actions)))
            return said[-1][1]

    game = Play(open_worlds(EnvSource(Spied, {"births": births}), 1, states=True), 1)
    slots = {}
    for _ in range(40):
        tick = game.next()
        now = column(tick, "slot")
        assert len(set(now.values())) == len(now)
        if said:
            before, (seen, paid, dead, cut, _) = said.pop()
            expected = {}
            for agent in dead:
                end = 8 if dead[agent] else 16 * cut[agent]
                flags = (agent not in before) + (agent in seen) * (4 if end else 6) + end
                if agent in before or not end:
                    expected[agent] = letters(flags), paid.get(agent, 0)
            assert show(tick) == expected
            assert all(now[agent] == slots[agent] for agent in before)
            assert tick.outcomes == {w: {"all": tick.states[w][1]} for w in tick.done.tolist()}
        slots = now


def test_memory_does_not_grow_with_ids_or_space_objects():
    class Endless(Script):
        def observation_space(self, agent):
            return spaces.Discrete(2)

        def step(self, actions):
            old, self.agents = self.agents, [agent + 20 for agent in self.agents]
            return dict.fromkeys(self.agents, 1), {}, dict.fromkeys(old, True), {}, {}

    first = frame(range(20), dict.fromkeys(range(20), 0))
    game = Play(open_worlds(EnvSource(lambda: Endless(first)), 1), 1)
    game.run(20)
    tracemalloc.start()
    try:
        for _ in range(150):
            tick = game.next()
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/marl/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 30_000  # 3,000 ids would take far more.
    assert tick.groups[0].slot.max() < 40


class Census(Script):
    """Its state() works for `lasts` ticks. After that it gives `then()`."""

    def __init__(self, *frames, lasts, then):
        super().__init__(*frames)
        self.lasts, self.then = lasts, then

    def state(self):
        return [self.now] if self.now < self.lasts else self.then()


def states(*frames, lasts, then=lambda: 1 / 0):
    ticks = play(lambda: Census(*frames, lasts=lasts, then=then), len(frames), states=True)
    return [tick.states[0].item() for tick in ticks]


def test_state_is_not_asked_for_once_everyone_is_terminated():
    frames = frame("ab"), frame("ab"), frame("", dead="ab")
    assert states(*frames, lasts=2, then=pytest.fail) == [0, 1, 1]
    assert states(frame("ab"), frame("", dead="a", cut="b"), lasts=2) == [0, 1]


def test_a_state_that_fails_after_deaths_is_replaced_by_the_last_with_a_warning():
    with pytest.warns(UserWarning, match="tick 1.*the last state is reused"):
        assert states(frame("ab"), frame("a", dead="b"), frame("a"), lasts=1) == [0, 0, 0]
    with pytest.warns(UserWarning, match="from 1 values to 0"):
        assert states(frame("a"), frame("", cut="a"), lasts=1, then=list) == [0, 0]
    with pytest.raises(EnvError, match="ZeroDivisionError"):
        states(frame("a"), frame("a"), lasts=1)
    with pytest.raises(EnvError, match="from 1 values to 0"):
        states(frame("ab"), frame("a", dead="b"), lasts=1, then=list)

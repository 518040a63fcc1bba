"""Action masks under other names, in other forms, and from methods and functions."""

from contextlib import closing
from types import MappingProxyType

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from marl import EnvError, SettingsError
from marl.testing import check_env
from marl.worlds import EnvSource, open_worlds
from marl.worlds.masks import MASK_NAMES
from tests.worlds.envs import BOX, THREE, Counter, Script, frame, vec
from tests.worlds.play import Play
from tests.worlds.test_other_styles import Turns

pytestmark = pytest.mark.filterwarnings("error")
TWO = spaces.Discrete(2)


def masks(make, ticks=1, mask=None, **options):
    """For each tick, the legal options of each entry as text, or None without a mask."""
    with closing(open_worlds(EnvSource(make, mask=mask), 1, **options)) as worlds:
        found = [tick.groups[0].mask for tick in Play(worlds, 1).run(ticks)]
    return [
        None if rows is None else " ".join("".join(map(str, row * 1)) for row in rows)
        for rows in found
    ]


def in_info(key, *values, space=THREE, mask=None):
    frames = [frame("a", infos={"a": {key: value}}) for value in values]
    return masks(lambda: Script(*frames, pairs={"a": (BOX, space)}), len(values), mask)


def test_a_key_named_mask_is_pointed_out_if_it_fits_the_actions():
    with pytest.warns(UserWarning, match="pass mask='mask'"):
        assert in_info("mask", [1, 0, 1]) == [None]
    assert in_info("mask", [1, 0, 1], mask="mask") == ["101"]
    assert in_info("mask", [1, 0, 1, 1]) == [None]


@pytest.mark.parametrize("name", MASK_NAMES)
def test_each_listed_name_is_read_in_infos_and_observations(name):
    flags = np.array([1, 0, 1])
    assert in_info(name, flags) == ["101"]
    declared = spaces.Dict({"x": BOX, name: spaces.MultiBinary(3)})
    for space, obs in ((declared, {"x": vec(0)}), (BOX, {"obs": vec(0)})):
        frames = [frame("a", {"a": obs | {name: flags}})]
        assert masks(lambda: Script(*frames, pairs={"a": (space, THREE)})) == ["101"]  # noqa: B023


@pytest.mark.parametrize(
    ("space", "values", "expected"),
    [
        (THREE, [[2], [0, 1], [0, 1, 2], [2, 0, 1], []], ["001", "110", "111", "111", None]),
        (THREE, [{0, 2}, range(2), np.array([1.0])], ["101", "110", "010"]),
        (THREE, [[0, 1, 1], [True, False, False], [0.0, -np.inf, 0.0]], ["011", "100", "101"]),
        (spaces.Discrete(3, start=-1), [[-1, 1], [-1, 0, 1]], ["101", "111"]),
        (spaces.Discrete(4), [np.array([[1, 0], [0, 1]])], ["1001"]),
        (spaces.MultiDiscrete([2, 2]), [([0, 1], [1, 0]), [1, 0, 0, 1]], ["0110", "1001"]),
        # With two actions, [0, 1] is either. Its type, or what came before, settles it.
        (TWO, [[1], [0, 1]], ["01", "11"]),
        (TWO, [[1, 1], [0, 1]], ["11", "01"]),
        (TWO, [[1, 0], [0, 1]], ["10", "01"]),
        (TWO, [np.array([0, 1], np.int8)], ["01"]),
        (TWO, [{0, 1}], ["11"]),
    ],
)
def test_flags_and_indices(space, values, expected):
    assert in_info("legal_moves", *values, space=space) == expected


def test_where_flags_and_indices_cannot_be_told_apart_the_user_says_which():
    for values in ([[0, 1]], [[1, 0], [1]]):
        with pytest.raises(EnvError, match=r"cannot be told apart.*mask='legal_moves:indices'"):
            in_info("legal_moves", *values, space=TWO)
    assert in_info("legal_moves", [0, 1], space=TWO, mask="legal_moves:flags") == ["01"]
    assert in_info("legal_moves", [0, 1], space=TWO, mask="legal_moves:indices") == ["11"]
    assert in_info("avail_actions", [0, 1], space=TWO) == ["01"]
    assert in_info("action_mask", [2], mask="action_mask:indices") == ["001"]


def test_a_mask_to_add_to_logits_is_not_read_backwards():
    assert in_info("action_mask", np.array([0, -np.inf, 0]), [-1e9, 0, -1e9]) == ["101", "010"]


@pytest.mark.parametrize("value", [3, ["e2e4"], [1, 0, 1, 1], [7], [2, 2, 0]])
def test_something_else_under_a_listed_name_is_a_warning_unless_it_was_asked_for(value):
    with pytest.warns(UserWarning, match="`legal_moves` that is not used as its action mask"):
        assert in_info("legal_moves", value) == [None]
    with pytest.raises(EnvError, match=r"agent 'a'.*the action mask from mask='legal_moves' is"):
        in_info("legal_moves", value, mask="legal_moves")


def test_the_standard_name_comes_first_and_a_chosen_one_before_it():
    infos = {"a": {"action_mask": [1, 0, 0], "avail_actions": [0, 1, 0], "mine": [2]}}
    make = lambda: Script(frame("a", infos=infos))  # noqa: E731
    assert (masks(make), masks(make, mask="mine")) == (["100"], ["001"])
    with pytest.warns(UserWarning, match=r"nothing under mask='mien'.*'mine'"):
        assert masks(make, mask="mien") == ["100"]


LEGAL = {"a": [0, 1, 1], "b": [1, 0, 0]}


def with_members(base=Script, **members):
    return type("Env", (base,), {"possible_agents": ["a", "b"], **members})


def by_index(self, agent: int):
    return LEGAL["ab"[agent]]


@pytest.mark.parametrize(
    ("members", "mask"),
    [
        ({"action_mask": lambda self, agent: LEGAL[agent]}, None),
        ({"action_masks": lambda self: LEGAL}, None),
        ({"get_avail_actions": lambda self: np.array([*LEGAL.values()])}, None),
        ({"get_avail_agent_actions": lambda self, agent_id: LEGAL["ab"[agent_id]]}, None),
        ({"legal_actions": by_index}, None),
        ({"legal_moves": lambda self: [[1, 2], [0]]}, None),
        ({"allowed": lambda self, who: LEGAL[who]}, "allowed"),
        ({"allowed": LEGAL}, "allowed"),
        ({"allowed": property(lambda self: LEGAL)}, "allowed"),
        ({"rules": LEGAL}, lambda env, agent: env.rules[agent]),
    ],
)
def test_masks_from_the_env_itself(members, mask):
    assert masks(lambda: with_members(**members)(frame("ab")), mask=mask) == ["011 100"]


def test_a_method_for_some_other_purpose_is_left_alone_or_reported():
    assert masks(lambda: with_members(legal_moves=lambda self, board: 0)(frame("a"))) == [None]
    with pytest.warns(UserWarning, match=r"`legal_moves`.*raised KeyError"):
        masks(lambda: with_members(legal_moves=lambda self, player: {}[player])(frame("a")))


def test_a_turn_based_env_answers_for_its_mover_and_not_for_the_dead():
    env = with_members(Turns, action_masks=lambda self: LEGAL[self.agent_selection])
    moves = {"next": "b"}, {"next": "a", "dead": "ab"}
    assert masks(lambda: env("ab", *moves, log=[]), 3) == ["011 111", "111 100", None]


def test_gymnasium_envs_inside_wrappers():
    class Single(gymnasium.Env):
        observation_space, action_space = BOX, THREE

        def reset(self, seed, options=None):
            return vec(0), {}

        def action_masks(self):
            return np.array([True, False, True])

    class Pair(gymnasium.Env):
        observation_space, action_space = spaces.Tuple([BOX] * 2), spaces.Tuple([THREE] * 2)
        n_agents = 2

        def reset(self, seed):
            return (vec(0), vec(0)), {"avail_actions": [*LEGAL.values()]}

    assert masks(lambda: gymnasium.wrappers.TimeLimit(Single(), 3)) == ["101"]
    assert masks(Pair) == ["011 100"]


def test_masks_for_everyone_under_one_key_of_the_infos():
    assert masks(lambda: Script(frame("ab", infos={"action_mask": LEGAL}))) == ["011 100"]


def test_a_function_gets_the_observation_and_info_in_workers_too(tmp_path):
    make = lambda: Script(frame("a", {"a": vec(1)}, infos={"a": {"best": 2}}))  # noqa: E731
    assert masks(make, mask=lambda o, i: {int(o[0]), i["best"]}, workers=1) == ["011"]
    assert masks(make, mask=lambda info: [info["best"]]) == ["001"]
    assert masks(make, mask=lambda obs: None) == [None]
    (tmp_path / "rules.py").write_text("def legal(obs, info):\n    return [0]\n")
    text = f"{tmp_path.resolve() / 'rules.py'}:legal"
    assert masks(make, mask=text) == ["100"]


@pytest.mark.parametrize(
    ("env", "mask", "message"),
    [
        (Script, 3, "mask must be a key"),
        (Script, lambda x, y, z: 0, "only obs, info, env and agent"),
        (Script, "math:nothing", "has no 'nothing'"),
        (Counter, "legal", "native env"),
    ],
)
def test_a_mask_argument_that_cannot_work_is_refused(env, mask, message):
    with pytest.raises(SettingsError, match=message):
        masks(env, mask=mask)


def test_the_checker_plays_legal_actions_too():
    class Strict(Script):
        def legal_actions(self, agent):
            return [2]

        def step(self, actions):
            assert actions == {"a": 2}
            return super().step(actions)

    ticks = [frame("a", dead={"a": False}, cut={"a": False}, paid={"a": 0}, infos={"a": {}})] * 21
    assert check_env(lambda: Strict(*ticks), ticks=20).ok


FOUR, MOVE_AND_FIRE = spaces.Discrete(4), spaces.Dict(move=THREE, fire=TWO)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (FOUR, [(0, 0), (0, 1), (1, 1)]),
        (FOUR, [(0, 1), (1, 0)]),
        (FOUR, [[0, 0], [0, 1], [1, 1]]),
        (FOUR, {(0, 1)}),
        (FOUR, np.argwhere(np.ones((2, 2)))),
        (spaces.Discrete(9), np.nonzero(np.eye(3))),
        (spaces.MultiDiscrete([2, 2]), [(0, 1), (1, 0)]),
        (spaces.MultiDiscrete([3, 3]), [[0, 1, 2], [0, 1, 2]]),
    ],
)
def test_coordinates_are_no_mask_and_neither_is_a_later_value_that_fits(space, value):
    for ask in ({}, {"possible_agents": ["a", "b"]}):
        frames = [frame("a", infos={"a": {"legal_moves": each}}) for each in (value, [1])]
        env = type("Env", (Script,), ask)
        with pytest.warns(UserWarning, match="not used as its action mask"):
            assert masks(lambda: env(*frames, pairs={"a": (BOX, space)}), 2) == [None, None]  # noqa: B023


def test_indices_as_numpy_finds_them():
    legal = np.array([1, 0, 1])
    assert in_info("legal_moves", np.argwhere(legal), np.nonzero(legal)) == ["101", "101"]


def test_a_name_that_was_a_mask_must_stay_one():
    with pytest.raises(EnvError, match=r"tick 1.*mask from `legal_moves`"):
        in_info("legal_moves", [1], [7])


@pytest.mark.parametrize("name", ["action_mask", "action_masks"])
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (THREE, [1, 0]),
        (THREE, [[1, 0], [1]]),
        (THREE, np.array([0, -1, 0], np.int8)),
        (THREE, [0.0, -1e4, 0.0]),
        (THREE, {"left": 1}),
        (FOUR, np.array([[0, 1], [2, 3]])),
        (spaces.MultiDiscrete([2, 3]), ([1, 0, 1], [0, 1])),
        (spaces.MultiDiscrete([3, 4]), np.ones((4, 3), np.int8)),
        (spaces.MultiDiscrete([2, 2]), np.eye(2, dtype=np.int8)),
        (spaces.MultiDiscrete([2, 2, 2]), np.ones((2, 3), np.int8)),
        (spaces.MultiBinary(2), [0, 3]),
        (MOVE_AND_FIRE, {"moves": [1, 0, 0], "fire": [1, 0]}),
        (MOVE_AND_FIRE, [1, 0, 0, 1, 0]),
        (spaces.Tuple([TWO, TWO]), {"move": [1, 0]}),
        (spaces.Tuple([TWO, TWO]), ([1, 0], [1, 0], [1, 0])),
    ],
)
def test_a_mask_that_does_not_fit_is_an_error(name, space, value):
    with pytest.raises(EnvError, match=r"agent 'a'.*action mask"):
        in_info(name, value, space=space)


def test_a_mask_method_that_raises_is_an_error():
    with pytest.raises(EnvError, match="ZeroDivisionError"):
        masks(lambda: with_members(action_masks=lambda self: 1 / 0)(frame("a")))


def test_masks_in_other_mappings_and_integer_logit_masks_are_read():
    info = MappingProxyType({"action_mask": np.array([0, -(10**9), 0])})
    assert masks(lambda: Script(frame("a", infos={"a": info}))) == ["101"]


def test_a_native_mask_to_add_to_logits_is_not_read_backwards():
    def tamper(group):
        group.mask = np.array([[0, -np.inf, 0], [-np.inf, -np.inf, 0]])

    assert masks(lambda: Counter(tamper)) == ["101 001"]


def test_the_checker_reports_masks_that_it_cannot_use():
    def found(key, value):
        ticks = [frame("a", infos={"a": {key: value}})] * 4
        return {finding.kind for finding in check_env(lambda: Script(*ticks), ticks=3).findings}

    assert "unused-mask" in found("legal_moves", [(0, 1)])
    assert "bad-mask" in found("action_masks", [0, 1])


@pytest.mark.parametrize("everyones", [LEGAL, np.array([*LEGAL.values()])])
def test_each_info_may_hold_everyones_action_mask(everyones):
    infos = {agent: {"action_mask": everyones} for agent in "ab"}
    assert masks(lambda: with_members()(frame("ab", infos=infos))) == ["011 100"]


def test_a_mask_in_an_attribute_or_deep_in_the_observation_is_pointed_out():
    with pytest.warns(UserWarning, match="pass mask='action_mask'"):
        masks(lambda: with_members(action_mask=property(lambda self: LEGAL))(frame("a")))
    obs = {"a": {"obs": vec(0), "rules": {"action_mask": [1, 0, 1]}}}
    with pytest.warns(UserWarning, match=r"obs\['rules'\]\['action_mask'\]"):
        masks(lambda: Script(frame("a", obs)))

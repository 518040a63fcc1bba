import copy
import json

import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

from marl.errors import SettingsError
from marl.worlds.codecs import ActionCodec, ObsCodec
from marl.worlds.spaces import Spaces
from marl_envs.masks import space_mask
from tests.worlds.play import plain

ACTIONS = [
    Discrete(4, start=-2),
    Box(-1, 1, ()),
    Box(np.float32([-np.inf, 0]), np.float32([0.1, np.inf])),
    Box(0, 255, (2, 3, 1), np.uint8),
    Box(0, 1, (2,), np.bool_),
    MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 1], [0, -1]]),
    MultiBinary([2, 2]),
    Dict(b=Tuple([Discrete(2), Box(0, 1, (2,))]), a=Dict(c=MultiBinary(3))),
]
OBSERVATIONS = [
    *ACTIONS,
    Sequence(Box(0, 1, (3,))),
    Sequence(Box(0, 1, (3,)), stack=True),
    Sequence(Dict(a=Discrete(3), b=Box(0, 1, (2,))), stack=True),
    Dict(me=Discrete(2), near=Sequence(Tuple([Discrete(3), Sequence(Discrete(2))]))),
]


def samples(space, count):
    space = copy.deepcopy(space)
    space.seed(0)
    return [space.sample() for _ in range(count)]


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
@pytest.mark.parametrize("count", [0, 1, 12])
def test_observations_round_trip(space, count):
    codec, values = ObsCodec(space), samples(space, count)
    rows = codec.pack(values)
    back = [codec.unpack(rows, index) for index in range(len(rows))]
    assert plain(back) == plain(values)
    assert all(value in space for value in back)
    assert (rows.dtype, rows.shape) == (codec.blank(count).dtype, codec.blank(count).shape)


def test_blank_and_empty_sequences_have_no_items():
    codec = ObsCodec(Dict(near=Sequence(Box(0, 1, (3,)), stack=True)))
    for rows in (codec.blank(2), codec.pack([{"near": np.zeros((0, 3))}] * 2)):
        assert codec.unpack(rows, 1)["near"].shape == (0, 3)


@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (Discrete(3), 3, "outside"),
        (Box(0, 255, (1,), np.uint8), [300], "outside"),
        (Box(0, 255, (1,), np.uint8), [np.nan], "NaN"),
        (Dict(a=Discrete(2)), {"b": 0}, r"lacks the part \['a'\]"),
        (Sequence(Box(0, 1, (1,))), ([np.inf],), "infinity"),
        (Sequence(Discrete(2)), 1, "not a sequence"),
    ],
)
def test_bad_observations(space, value, words):
    with pytest.raises(ValueError, match=words):
        ObsCodec(space).pack([value])


@pytest.mark.parametrize("space", ACTIONS, ids=str)
@pytest.mark.parametrize("count", [0, 5])
def test_actions_round_trip(space, count):
    codec, values = ActionCodec(space), samples(space, count)
    back = codec.to_env(codec.from_env(values))
    assert plain(back) == plain(values)
    assert all(value in space for value in [*back, codec.filler(None)])


def test_choices_come_before_real_numbers():
    codec = ActionCodec(Tuple([Box(0, 1, (2,)), Discrete(3, start=5), Box(0, 9, (), np.int64)]))
    (action,) = codec.to_env(np.float32([[2, -4, 0.5, 3.6]]))
    assert plain(action) == [[0, 0.5], 7, 4]
    assert type(action[1]) is int


def mask(*values):
    return np.int8(values)


@pytest.mark.parametrize(
    ("space", "given", "flat"),
    [
        (Discrete(3), mask(0, 1, 0), "010"),
        (Discrete(3), [0.0, 1.0, 1.0], "011"),
        (Discrete(3), mask(0, 0, 0), "111"),
        (MultiDiscrete([2, 3]), (mask(0, 1), mask(0, 0, 0)), "01111"),
        (MultiDiscrete([2, 3]), mask(1, 0, 0, 0, 1), "10001"),
        (MultiBinary(3), mask(0, 1, 2), "100111"),
        (Tuple([Box(0, 1), Discrete(2), Discrete(2)]), (None, None, mask(0, 1)), "1101"),
        (Dict([("z", Discrete(2)), ("a", Discrete(3))]), {"z": mask(1, 0)}, "11110"),
    ],
)
def test_masks(space, given, flat):
    codec = ActionCodec(space)
    expected = [digit == "1" for digit in flat]
    assert codec.pack_masks([given]).tolist() == [expected]
    assert codec.pack_masks([None, given]).tolist() == [[True] * len(flat), expected]
    if not isinstance(space, Tuple | Dict):
        unpacked = space_mask(codec.space, np.int8(expected))
        assert codec.pack_masks([unpacked]).tolist() == [expected]
        assert space.sample(unpacked) in space


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
def test_descriptions_round_trip(space):
    pair = Spaces(space, Discrete(2))
    back = Spaces.from_description(json.loads(json.dumps(pair.description)))
    assert (back, back.obs.space, back.obs.dtype) == (pair, space, pair.obs.dtype)


def test_spaces_compare_by_value():
    parts = [("a", Discrete(2)), ("b", Discrete(3))]
    assert Spaces(Dict(parts), Discrete(2)) == Spaces(Dict(parts[::-1]), Discrete(2))
    assert len({Spaces(space, Discrete(2)) for space in OBSERVATIONS}) == len(OBSERVATIONS)


@pytest.mark.parametrize("given", [{}, {"mvoe": [1, 0]}, {"move": [1, 0], "jump": [0, 1]}])
def test_a_mask_with_other_keys_than_its_action_is_refused(given):
    with pytest.raises(ValueError, match="the action's parts"):
        ActionCodec(Dict(move=Discrete(2), fire=Discrete(2))).pack_masks([given])


def test_spaces_that_are_refused():
    deep = Discrete(2)
    for _ in range(20):
        deep = Tuple([deep])
    for pair, words in [
        ((Discrete(2), Graph(Discrete(2), None)), "Graph.*not supported as an action space"),
        ((Text(3), Discrete(2)), "Text.*not supported"),
        ((Discrete(2), Sequence(Discrete(2))), "not supported as an action space"),
        ((deep, Discrete(2)), "nested"),
        ((MultiBinary(2**25), Discrete(2)), "limit"),
        ((Discrete(2), Discrete(2**30)), "options"),
    ]:
        with pytest.raises(SettingsError, match=words):
            Spaces(*pair)


def test_a_blank_row_is_the_member_of_its_space_nearest_to_zero():
    space = Tuple([Discrete(3, start=5), MultiDiscrete([2, 3, 2], start=[-4, -1, 1]), Discrete(2)])
    codec = ObsCodec(space)
    assert plain(codec.unpack(codec.blank(2), 1)) == plain((5, np.array([-3, 0, 1]), 0))
    assert ObsCodec(space[0]).blank(2).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("space", "value"),
    [(Discrete(3), 1.7), (MultiDiscrete([3, 3]), [1, 0.5]), (MultiBinary(2), [0.5, 1])],
    ids=str,
)
def test_a_fraction_is_not_rounded_to_a_choice(space, value):
    for pack in (ObsCodec(space).pack, ActionCodec(space).from_env):
        with pytest.raises(ValueError, match="outside its space"):
            pack([value])
        assert (pack([np.floor(value)]) == np.floor(value)).all()

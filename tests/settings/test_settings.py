import dataclasses
import enum
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marl import A2C, DQN, PPO, EpsilonGreedy, Linear, Net, SettingsError
from marl.settings.encoding import Unstored, decode, encode, unstored_parts
from marl.settings.per_policy import for_policy
from marl.settings.run import LeagueSettings, RunSettings


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "typed",
    ["2e6", "2_000_000", "2M", "2 M", " 2000k ", "0.002G", "+2000000.0", 2e6, np.float32(2e6)],
)
def test_numbers_as_people_type_them(typed):
    steps = RunSettings(steps=typed).steps
    assert (type(steps), steps) == (int, 2_000_000)


def test_values_take_their_fields_type():
    assert RunSettings(steps="1.1M").steps == 1_100_000
    assert RunSettings(seed=str(2**63 + 1)).seed == 2**63 + 1
    assert RunSettings(fused=np.False_).fused is False
    assert type(PPO(gamma=1).gamma) is float
    assert PPO(lr="3e-4").lr == 3e-4
    assert Net(hidden=[np.int64(8), "1k"], recurrent="GRU") == Net(
        hidden=(8, 1000), recurrent="gru"
    )


@pytest.mark.parametrize(
    "typed",
    ["", "many", "2m", "1,000", "1e999", "nan", 1.5, -1, math.inf, math.nan, True, None, [1], 1e30],
)
def test_what_is_no_count_is_refused_by_name(typed):
    with pytest.raises(SettingsError, match=r"^steps must be a whole number \(at least 0\), not"):
        RunSettings(steps=typed)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (PPO, {"gamma": 1.01}, "gamma must be a number .at least 0 and at most 1."),
        (PPO, {"lr": math.nan}, "lr must be a number .* or marl.Linear"),
        (PPO, {"clip": 0}, "above 0"),
        (PPO, {"lr": "linear(1, 0)"}, "lr: .* takes 3 numbers"),
        (PPO, {"lr": "linear(1, 0, 0)"}, "lr: steps must be"),
        (PPO, {"batch_size": 64, "minibatch_size": 128}, "lower minibatch_size to at most 64"),
        (PPO, {"critic": "global"}, "'local' or .*'team'"),
        (PPO, {"critic_state": True}, 'add critic="team"'),
        (PPO, {"bacth_size": 1}, "did you mean 'batch_size'"),
        (A2C, {"microbatch_size": 10**6}, "larger than batch_size"),
        (DQN, {"replay_size": 10}, "larger than replay_size"),
        (DQN, {"double": "no"}, "true or false"),
        (DQN, {"exploration": 0.1}, "marl.EpsilonGreedy"),
        (EpsilonGreedy, {"epsilon": Linear(2, 0, 5)}, "between 0 and 1"),
        (Net, {"hidden": 64}, "a list, each item a whole number"),
        (Net, {"info_keys": "hp"}, "a list, each item text"),
        (RunSettings, {"device": "gpu"}, "'cuda'"),
        (RunSettings, {"num_envs": "1G"}, "at most 65,536"),
        (RunSettings, {"timeout": 1e300}, "at most 1,000,000"),
        (LeagueSettings, {"capacity": 0}, "at least 1"),
    ],
)
def test_errors_name_the_setting_and_what_is_wanted(kind, values, message):
    with pytest.raises(SettingsError, match=message):
        kind.from_mapping(values)


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        PPO().lr = 1


def test_a_schedule_and_its_text():
    schedule = Linear(1.0, 0.2, "1k")
    assert [schedule.at(n) for n in (0, 250, 1000, 9999)] == pytest.approx([1, 0.8, 0.2, 0.2])
    assert PPO(lr=str(schedule)).lr == PPO(lr=" Linear(1, .2, 1e3) ").lr == schedule
    ladder = EpsilonGreedy.ladder(0.01, 0.5)
    assert EpsilonGreedy(str(ladder.epsilon)) == ladder


def test_snapshots_and_variants_fall_back_on_their_learner():
    by_name = {"red": 1, "red@2": 2, "*": 3}
    names = ["red", "red@2", "red@7", "red-0123456789ab", "red-0123456789ab@7", "red-team", "blue"]
    assert [for_policy(by_name, name) for name in names] == [1, 2, 1, 1, 1, 3, 3]
    assert for_policy({"red": 1}, "blue") is None


def stored(value):
    return json.loads(json.dumps(encode(value)))


# The words that the stored form itself uses must be ordinary keys.
WORDS = st.sampled_from(["dict", "tuple", "settings", "fields", "unstored"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | WORDS
SETTINGS = st.sampled_from(
    [
        PPO.regularised(),
        A2C(),
        DQN(exploration=EpsilonGreedy.ladder(0.1, 0.2)),
        Net(info_keys={"hp": 2}),
        RunSettings(),
        LeagueSettings(),
    ]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.recursive(
        SCALARS | SETTINGS,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(WORDS | st.tuples(WORDS), inner)
        ),
        max_leaves=6,
    )
)
def test_plain_values_come_back_with_their_types(value):
    assert repr(decode(stored(value))) == repr(value)


def test_only_what_could_not_be_stored_is_taken_from_what_is_given():
    def draw(rng):
        return 0.1

    value = {"red": DQN(lr=0.5, exploration=EpsilonGreedy(draw)), "blue": PPO(), "more": [1, len]}
    assert unstored_parts(stored(value)) == ["red.exploration.epsilon", "more"]
    again = {"red": DQN(exploration=EpsilonGreedy(draw)), "more": [9, len]}
    assert decode(stored(value), again) == value
    for lacking in (None, again | {"red": DQN()}, again | {"more": [1]}):
        with pytest.raises(Unstored):
            decode(stored(value), lacking)


def test_a_dict_whose_keys_cannot_be_stored_is_taken_whole():
    assign = {enum.Enum("Side", "RED").RED: "red"}
    assert decode(stored(assign), assign) == assign


def test_settings_import_neither_torch_nor_numpy():
    code = "import sys, marl.runs.run_config; sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)

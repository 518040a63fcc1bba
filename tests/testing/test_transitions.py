from types import SimpleNamespace

import numpy as np
import pytest

from marl.testing import Timeline, assert_transitions
from tests.testing.collectors import PLAYERS, play

STORY = Timeline(
    "b is born at 1, a dies at 2, a returns at 3, b waits at 2, c is truncated at 3, "
    "d vanishes at 2, the episode is truncated at 5"
)
ESSENTIAL = ("agent", "obs", "action", "reward", "next_obs", "terminated", "truncated")


def episode(seed, style="parallel", **fields):
    return [row | fields for row in play(STORY, style, seed)]


def test_objects_with_only_the_essential_fields_pass_in_any_order():
    rows = [SimpleNamespace(**{k: row[k] for k in ESSENTIAL}) for row in episode(0) + episode(1)]
    assert_transitions(reversed(rows), STORY)


@pytest.mark.parametrize("style", PLAYERS)
def test_every_dropped_or_doubled_row_fails(style):
    rows = episode(0, style)
    for index, row in enumerate(rows):
        with pytest.raises(AssertionError, match="missing row"):
            assert_transitions(rows[:index] + rows[index + 1 :], STORY)
        with pytest.raises(AssertionError, match="duplicated row"):
            assert_transitions([*rows, row], STORY)


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("agent", lambda value: "z"),
        ("reward", lambda value: value + 0.125),
        ("reward", lambda value: np.nan),
        ("terminated", lambda value: not value),
        ("truncated", lambda value: not value),
        ("obs", lambda value: value + np.float32([0, 0, 0, 0, 1])),
        ("next_obs", lambda value: value + np.float32([0, 0, 0, 1, 0])),
        ("next_obs", lambda value: None),
        ("info", lambda value: value | {"tick": 99}),
        ("next_info", lambda value: {}),
        ("action", lambda value: 4),
        ("action", lambda value: 0.5),
    ],
)
def test_every_wrong_field_of_every_row_fails(field, spoil):
    rows = episode(0)
    for index, row in enumerate(rows):
        spoilt = [*rows[:index], row | {field: spoil(row[field])}, *rows[index + 1 :]]
        with pytest.raises(AssertionError, match=f"wrong {field} for"):
            assert_transitions(spoilt, STORY)


def test_an_action_that_the_env_did_not_get_fails():
    rows = episode(0)
    rows[0]["action"] = (rows[0]["action"] + 1) % 4
    with pytest.raises(AssertionError, match="The row's action is"):
        assert_transitions(rows, STORY)


def test_the_earliest_difference_is_shown():
    rows = [row | {"reward": 0.0} for row in reversed(episode(5))]
    with pytest.raises(AssertionError) as failure:
        assert_transitions(rows, STORY)
    assert str(failure.value).splitlines() == [
        "wrong reward for 'a' at tick 0 (life 0, tag 5)",
        "  expected 1.0",
        "  got      0.0",
        f"  in {STORY!r}",
    ]


def test_a_row_for_a_dead_agent_is_surplus():
    rows = episode(0)
    dead = next(row for row in rows if row["terminated"])
    with pytest.raises(AssertionError, match="surplus row: 'a' at tick 2"):
        assert_transitions([*rows, dead | {"obs": dead["next_obs"]}], STORY)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([], "there are no rows"),
        ([{"agent": "a"}], "lacks obs, action"),
        ([dict.fromkeys(ESSENTIAL)], "an obs that no agent saw"),
    ],
)
def test_nonsense_fails(rows, words):
    with pytest.raises(AssertionError, match=words):
        assert_transitions(rows, STORY)


def first_ticks(rows):
    return [row for row in rows if row["next_obs"][3] <= 1 and not row["truncated"]]


def test_each_worlds_last_episode_may_be_unfinished():
    rows = episode(0, world=0, episode=0) + first_ticks(episode(1, world=0, episode=1))
    assert_transitions(rows + first_ticks(episode(2, world=1, episode=0)), STORY)
    with pytest.raises(AssertionError, match="missing row"):
        assert_transitions(rows + episode(2, world=0, episode=2), STORY)
    with pytest.raises(AssertionError, match="need the field world"):
        assert_transitions(episode(0) + first_ticks(episode(1) + episode(2)), STORY)


def test_one_episode_must_be_whole_unless_told_otherwise():
    with pytest.raises(AssertionError, match="No episode is whole"):
        assert_transitions(first_ticks(episode(0)), STORY)
    assert_transitions(first_ticks(episode(0)), STORY, partial=True)


def test_episode_numbers_tell_equal_seeds_apart_and_show_gaps():
    assert_transitions(episode(0, episode=0) + episode(0, episode=1), STORY)
    with pytest.raises(AssertionError, match="missing episode"):
        assert_transitions(episode(0, episode=0) + episode(1, episode=2), STORY)
    with pytest.raises(AssertionError, match="one number"):
        assert_transitions(episode(0, world=0, episode=0) + episode(1, world=0, episode=0), STORY)


def test_a_returning_id_needs_a_new_life_number_and_a_new_count():
    with pytest.raises(AssertionError, match="wrong life for 'a'"):
        assert_transitions([row | {"life": row["agent"]} for row in episode(0)], STORY)
    with pytest.raises(AssertionError, match="wrong t for"):
        assert_transitions([row | {"t": row["info"]["tick"]} for row in episode(0)], STORY)

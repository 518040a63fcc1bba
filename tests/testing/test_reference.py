"""The reference against rows worked out by hand."""

from dataclasses import astuple

import pytest

from marl.testing import Timeline
from marl.testing.transitions import right_rows

NO, TERMINATED, TRUNCATED = (False, False), (True, False), (False, True)

# life, t, tick, tick of next_obs, closing tick, reward, flags
CASES = {
    "rewards are 1, b is born at 2, a dies at 3, a returns at 4, the episode is truncated at 5": [
        (0, 0, 0, 1, 1, 1, *NO),
        (0, 1, 1, 2, 2, 1, *NO),
        (0, 2, 2, 3, 3, 1, *TERMINATED),
        (1, 0, 2, 3, 3, 1, *NO),
        (1, 1, 3, 4, 4, 1, *NO),
        (1, 2, 4, 5, 5, 1, *TRUNCATED),
        (2, 0, 4, 5, 5, 1, *TRUNCATED),
    ],
    "rewards are 1, a waits from 1 to 3, a gets 100 at 4, a dies at 5": [
        (0, 0, 0, 4, 4, 103, *NO),
        (0, 1, 4, 5, 5, 1, *TERMINATED),
    ],
    "a vanishes at 2, b dies and is truncated at 1, b lingers until 2, b gets 9 at 2": [
        (0, 0, 0, 1, 1, 1, *NO),
        (0, 1, 1, 1, 2, 0, *TRUNCATED),
        (1, 0, 0, 1, 1, 1.125, *TERMINATED),
    ],
    "a waits at 1, a is truncated at 2 unseen, b is born at 1, b dies at 1, c is born at 2, "
    "c gets 7 at 2, the episode ends at 2": [(0, 0, 0, 0, 2, 3, *TRUNCATED)],
    "a waits from 0 to 1, a gets 5 at 2, a gets -1 at 3, the episode ends at 3": [
        (0, 0, 2, 3, 3, -1, *TERMINATED)
    ],
}


@pytest.mark.parametrize("text", CASES)
def test_rows_worked_by_hand(text):
    timeline = Timeline(text)
    assert [astuple(row) for row in right_rows(timeline._script)] == CASES[text]
    assert timeline.decisions == len(CASES[text])


def test_lives_of_2_5_and_9_ticks_make_16_rows():
    timeline = Timeline("a dies at 2, b dies at 5, c dies at 9")
    assert (timeline.ticks, len(right_rows(timeline._script))) == (9, 16)

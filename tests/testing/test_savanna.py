import pytest

from marl.testing import assert_same_episode, check_env, record_episode
from tests.testing.savanna import Savanna
from tests.testing.savanna_bugs import BUGS, savanna_with

# The others change the game without breaking any rule, so only a recording can show them.
FOUND_ALONE = {
    "ids come from the head count": "duplicate-id",
    "newborns are not listed": "unlisted",
    "newborns are not observed": "missing-action",
    "newborns have no flags": "missing-entry",
    "only the starved are terminated": "silent-removal",
    "the flags are returned in the wrong order": "early-truncation",
    "the dead lose their last reward": "missing-entry",
    "the child is paid for its birth": "stray-reward",
    "the child is placed by the global generator": "ignored-seed",
    "the parent is a number, not an id": "bad-parent",
    "spaces exist for founders only": "raised",
    "the animals are a class attribute": "shared-state",
}


def test_the_env_without_bugs_has_no_finding():
    assert not check_env(Savanna, ticks=80).findings


@pytest.mark.parametrize(("bug", "kind"), FOUND_ALONE.items())
def test_the_checker_names_the_bug(bug, kind):
    assert kind in {finding.kind for finding in check_env(savanna_with(bug), ticks=15).findings}


def test_a_recording_shows_a_child_that_is_tied_to_its_parent(tmp_path):
    record_episode(Savanna, tmp_path / "savanna.jsonl", ticks=15)
    assert_same_episode(Savanna, tmp_path / "savanna.jsonl")
    tied = savanna_with("the child shares its parent's position")
    with pytest.raises(AssertionError, match="observation"):
        assert_same_episode(tied, tmp_path / "savanna.jsonl")


def test_every_bug_can_be_planted():
    assert len({savanna_with(bug) for bug in BUGS}) == 20

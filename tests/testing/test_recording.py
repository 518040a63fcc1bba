import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from marl.errors import SettingsError, StorageError
from marl.testing import Timeline, assert_same_episode, record_episode
from tests.testing.planted import Pond

VERSION_1 = Path(__file__).with_name("episode_v1.jsonl")
STORY = "a starts with continuous actions, b dies at 1, b returns at 2, masks are in infos"


@pytest.fixture
def pond(tmp_path):
    record_episode(Pond, tmp_path / "new" / "pond.jsonl", seed=3)
    return tmp_path / "new" / "pond.jsonl"


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        ("classic/tictactoe-v3", None),
        ("mpe/simple_spread-v4", {"continuous_actions": True}),
        ("magent2.environments.battle_v4", {"map_size": 12}),
        (Timeline(f"{STORY}, ids are mixed, keys are shuffled, buffers are reused"), None),
    ],
)
def test_an_unchanged_env_repeats_its_recording(env, env_args, tmp_path):
    record_episode(env, tmp_path / "episode.jsonl", env_args, ticks=10)
    assert_same_episode(env, tmp_path / "episode.jsonl", env_args)


def test_a_file_of_version_1_is_still_read():
    assert_same_episode(Timeline(STORY), VERSION_1)


@pytest.mark.parametrize(
    ("env_args", "words"),
    [
        ({"current": 0.999}, r"tick 0 \(seed 3\): agent 'fish_0' observation \[0\] was"),
        ({"plant": "nan reward"}, "tick 5 .*'fish_0' reward was 1.0 and is now nan"),
        ({"plant": "shape"}, "tick 5 .*had 2 entries and now has 1"),
        ({"plant": "silent"}, "tick 3 .*'fish_1' state was 'terminated'"),
        ({"plant": "return"}, "tick 4 .*'fish_2' is gone"),
        ({"plant": "own parent"}, "tick 4 .*'fish_2' info 'parent' was 'fish_0'"),
        ({"plant": "lingers"}, "tick 3 .*is now 'terminated, still listed'"),
        ({"plant": "ghost"}, "tick 4 .*'fish_1' is new"),
        ({"plant": "leak"}, r"tick 5 \(seed 4\)"),
        ({"plant": "mask"}, "tick 5 .*mask was None"),
        ({"plant": "text actions"}, "actions no longer fit"),
    ],
)
def test_a_changed_env_fails_at_its_first_difference(pond, env_args, words):
    with pytest.raises(AssertionError, match=words):
        assert_same_episode(Pond, pond, env_args)


def test_a_recording_has_all_the_ticks_asked_for(tmp_path):
    record_episode(Pond, tmp_path / "pond.jsonl", ticks=20, seed=3)
    lines = [json.loads(line) for line in (tmp_path / "pond.jsonl").read_text().splitlines()]
    assert sum("actions" in line for line in lines) == 20
    assert [line["reset"] for line in lines if "reset" in line] == [4, 5]


def test_chosen_info_keys_are_compared(tmp_path):
    class Heavy(Pond):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, infos | {"fish_0": {"weight": len(self.plant), "colour": self.plant}}

    path = tmp_path / "pond.jsonl"
    record_episode(Heavy, path, {"plant": "red"}, ticks=3, infos=["weight"])
    assert_same_episode(Heavy, path, {"plant": "tan"})
    with pytest.raises(AssertionError, match=r"tick 1 .*info 'weight' was 3 and is now 4"):
        assert_same_episode(Heavy, path, {"plant": "blue"})
    with pytest.raises(SettingsError, match=r"'wieght'.*weight"):
        record_episode(Heavy, path, {"plant": "red"}, infos=["wieght"], overwrite=True)


def test_tolerance_forgives_rounding(pond):
    assert_same_episode(Pond, pond, {"current": 0.999}, tolerance=0.01)


def test_large_observations_are_compared_by_hash(tmp_path):
    battle, path = "magent2.environments.battle_v4", tmp_path / "battle.jsonl"
    record_episode(battle, path, {"map_size": 12}, ticks=1)
    with pytest.raises(AssertionError, match="observation was 'hash"):
        assert_same_episode(battle, path, {"map_size": 13})


def test_a_recording_is_not_lost_by_accident(pond):
    before = pond.read_bytes()
    with pytest.raises(StorageError, match="overwrite=True"):
        record_episode(Pond, pond)
    with pytest.raises(ZeroDivisionError):
        record_episode(Pond, pond, {"plant": "raises"}, overwrite=True)
    assert pond.read_bytes() == before
    record_episode(Pond, pond, overwrite=True)
    assert pond.read_bytes() != before and list(pond.parent.iterdir()) == [pond]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3, but"),
        (lambda text: "\n".join(text.splitlines()[:4]), "cut short"),
        (lambda text: text[:200], "not a readable recording"),
        (lambda text: "", "not a readable recording"),
    ],
)
def test_a_damaged_file_is_an_error_and_no_pass(pond, spoil, words):
    pond.write_text(spoil(pond.read_text()))
    with pytest.raises(StorageError, match=words):
        assert_same_episode(Pond, pond)


def test_a_missing_file_is_an_error_and_no_pass(tmp_path):
    with pytest.raises(StorageError, match="make it with record_episode"):
        assert_same_episode(Pond, tmp_path / "none.jsonl")


def test_a_recording_that_an_editor_saved_is_the_same_or_told_its_encoding(pond):
    text = pond.read_text()
    pond.write_bytes(f"{text}\n \n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same_episode(Pond, pond)
    with pytest.raises(AssertionError, match="reward was"):
        assert_same_episode(Pond, pond, {"plant": "nan reward"})
    pond.write_bytes(text.encode("utf-16"))
    with pytest.raises(StorageError, match="save it as UTF-8"):
        assert_same_episode(Pond, pond)


@dataclass
class Bag:
    coins: object


def carrying(item):
    class Carrying(Pond):
        def reset(self, seed=None, options=None):
            obs, _ = super().reset(seed, options)
            return obs, {agent: {"item": item} for agent in obs}

    return Carrying


@pytest.mark.parametrize(
    ("item", "other"), [({"a", 1}, {"b", 1}), (Bag(1), Bag(2)), ([Bag({1})], [Bag({1, 2})])]
)
def test_sets_and_dataclasses_in_infos_are_compared(tmp_path, item, other):
    record_episode(carrying(item), tmp_path / "file", ticks=1, infos=["item"])
    assert_same_episode(carrying(item), tmp_path / "file")
    with pytest.raises(AssertionError, match="info 'item'"):
        assert_same_episode(carrying(other), tmp_path / "file")


@pytest.mark.parametrize("item", [object(), {"in": [Bag(object())]}])
def test_an_info_that_cannot_be_compared_is_refused(tmp_path, item):
    with pytest.raises(SettingsError, match="'item' holds a value of type object"):
        record_episode(carrying(item), tmp_path / "file", ticks=1, infos=["item"])


@pytest.mark.parametrize("item", [{1}, Bag(1), object()])
def test_a_recording_that_holds_only_the_name_of_a_type_still_passes(tmp_path, item):
    file = tmp_path / "file"
    record_episode(carrying("?"), file, ticks=1, infos=["item"])
    file.write_text(file.read_text().replace("?", f"hash {type(item).__name__}"))
    assert_same_episode(carrying(item), file)
    with pytest.raises(AssertionError, match="info 'item'"):
        assert_same_episode(carrying(frozenset()), file)

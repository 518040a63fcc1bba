"""Earlier formats, in the cases that the runs in tests/release lack."""

import numpy as np
import pytest

import marl
from marl.data import archive
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint, write_checkpoint
from marl.settings.encoding import decode, encode


@pytest.fixture
def as_read(tmp_path, monkeypatch):
    """A checkpoint as it is read back, after a release of format 2 has written it."""

    def write_and_read(config, state):
        with monkeypatch.context() as earlier:
            earlier.setattr(archive, "FORMAT_VERSION", 2)
            write_checkpoint(tmp_path, Checkpoint(0, config, {}, state), keep=1)
        return read_checkpoint(tmp_path, with_state=True)

    return write_and_read


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (marl.PPO, "signal_bonus", 0.0),
        (marl.A2C, "signal_bonus", 0.0),
        (marl.DQN, "stop_at_exploration", False),
    ],
)
def test_a_run_from_before_a_setting_keeps_what_it_did(as_read, kind, setting, value):
    stored = encode({"red": kind()})
    del stored["dict"][0][1]["fields"][setting]
    algos = decode(as_read({"algo": stored}, {}).run_config["algo"])
    assert algos["red"] == kind(**{setting: value}) != kind()


def test_the_state_of_a_users_learner_is_left_alone(as_read):
    own = {"step": {"adam": {"encoder.weight": []}}, "target": {"actor.bias": 1}, "team": None}
    state = {"learners": {"a": own}, "learner_kinds": {"a": ["Mine"]}, "running": None}
    assert as_read({}, state).state["learners"]["a"] == own


def test_an_earlier_best_is_known_to_be_unweighted(as_read):
    assert as_read({}, {"score": [1.0]}).state["weighted"] is False


def test_an_earlier_tree_of_the_wrong_shape_is_called_damaged(as_read):
    with pytest.raises(marl.StorageError, match=r"state\.safetensors is damaged"):
        as_read({}, {"pool": {"form": np.zeros(3)}})

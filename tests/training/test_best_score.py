from types import SimpleNamespace

import pytest

import marl
from marl.runs.checkpoint_files import read_checkpoint, write_checkpoint
from marl.runs.run_config import RunConfig
from marl.settings.run import RunSettings
from marl.training.periodic_evaluation import BestCheckpoint


def results(prey_return, prey):
    """One wolf earns 10 less twice what each of the prey does."""
    found = {"eval/episode_return": 0, "eval/prey/against/bot/population": -100 * prey}
    for name, each, lives in (("wolf", 10 - 2 * prey_return, 1), ("prey", prey_return, prey)):
        found |= {f"eval/{name}/return": each, f"eval/{name}/lives": lives}
        found |= {f"eval/{name}/episode_return": each * lives, f"eval/{name}/population": lives}
    return found


def best_of(folder, metric):
    (folder / "checkpoints").mkdir()
    config = RunConfig(env="a", algo=marl.PPO(), run=RunSettings(eval_every=1, eval_metric=metric))
    return BestCheckpoint(SimpleNamespace(checkpoint_home=lambda: folder), lambda: config)


@pytest.mark.parametrize(
    ("metric", "best"), [("return", 1), ("episode_return", 2), ("population", 3)]
)
def test_the_best_is_chosen_over_all_lives_or_by_a_total(tmp_path, metric, best):
    keeper = best_of(tmp_path, metric)
    for steps, outcome in enumerate([(0, 9), (4, 9), (3, 20), (1, 30)]):
        keeper.consider(results(*outcome), steps, {})
    assert read_checkpoint(tmp_path, best=True).steps == best


def test_an_older_best_is_compared_as_it_was_scored(tmp_path):
    keeper = best_of(tmp_path, "return")
    keeper.consider(results(1, 9), 0, {})
    older = read_checkpoint(tmp_path, best=True)
    older.state = {"score": [(8 + 1) / 2], "weighted": False}
    write_checkpoint(tmp_path, older, keep=1, best=True)
    for steps, outcome, best in ((1, (6, 99), 0), (2, (0, 9), 2), (3, (2, 9), 3)):
        keeper.consider(results(*outcome), steps, {})
        assert read_checkpoint(tmp_path, best=True).steps == best


def test_a_best_that_cannot_be_read_is_not_replaced_by_a_worse_one(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(5, "Input/output error")

    keeper = best_of(tmp_path, "return")
    keeper.consider(results(4, 9), 1, {})
    with monkeypatch.context() as broken, pytest.raises(marl.StorageError, match="Input/output"):
        broken.setattr("marl.data.archive.safe_open", refuse)
        keeper.consider(results(0, 9), 2, {})
    assert read_checkpoint(tmp_path, best=True).steps == 1

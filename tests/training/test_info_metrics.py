import pytest

import marl
from tests.training.levels import small, two


def infos(metrics):
    return {key: value for key, value in metrics.items() if "info/" in key}


def test_means_are_over_each_info_of_a_life_and_by_policy():
    with small(log_infos=["energy", "final", "stats.level"]) as trainer:
        found = infos(trainer.train(48))
    # The energies of a life are 0, 1, 2 and 3.
    assert [found[f"{stem}info/energy"] for stem in ("policy/red/", "policy/blue/", "")] == [
        1.5,
        11.5,
        6.5,
    ]
    assert (found["info/final"], found["info/stats.level"]) == (1, 0)


def test_each_mean_comes_with_its_count():
    lines = []
    with small(log_infos=["energy", "final"]) as trainer:
        trainer.train(72, lambda _, metrics: lines.append(metrics))
    for line in lines:
        lives = line["policy/red/lives"], line["policy/blue/lives"]
        assert line["policy/red/info_count/final"] == lives[0]
        assert line["info_count/final"] == sum(lives) < line["info_count/energy"]
    assert lines and all(line["world_ticks"] for line in lines)


def test_bots_and_snapshots_do_not_count():
    with small(log_infos="energy", policies={"blue": marl.Scripted(two)}) as trainer:
        assert infos(trainer.train(24)) == {"info/energy": 1.5, "policy/red/info/energy": 1.5}
    with small(marl.League, log_infos="final", matchmaking="uniform") as league:
        assert infos(league.train(24)) == {"info/final": 1, "policy/main/info/final": 1}


def test_a_missing_or_non_numeric_key_is_named_once():
    with pytest.warns(UserWarning) as caught, small(log_infos=["enrgy", "text"]) as trainer:
        assert infos(trainer.train(72)) == {}
    missing, text = (str(warning.message) for warning in caught)
    assert "'enrgy' so far; did you mean 'energy'" in missing
    assert "info['text'] was '3', which is not one finite number" in text

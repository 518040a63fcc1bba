"""Every release must open the runs that the first one with format 3 wrote."""

import json
import shutil
from pathlib import Path

import pytest

import marl
from marl.imitation.data_set import by_policy, read_folder
from tests.release.test_format_2 import check_stored_run

STORED = Path(__file__).with_name("format-3")
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def copied(name, tmp_path):
    return Path(shutil.copytree(STORED / name, tmp_path / name))


@pytest.mark.parametrize("name", ["league", "dqn", "evolution"])
def test_it_acts_as_it_did_keeps_its_settings_and_trains_on(name, tmp_path, capsys):
    check_stored_run(copied(name, tmp_path), EXPECTED[name], 3, capsys)


def test_the_league_keeps_its_results_and_its_best_checkpoint(tmp_path):
    run = copied("league", tmp_path)
    assert "main" in marl.load(run, checkpoint="best")
    with marl.League.resume(run) as league:
        assert json.loads(json.dumps(league.payoff.to_json())) == EXPECTED["league"]["payoff"]


def test_its_games_are_read_as_they_were_written_and_imitated(tmp_path):
    games = copied("games", tmp_path)
    (lives,) = by_policy(read_folder(games), ["rusher"], None).values()
    rows = lives[0].file.read_rows(0)
    assert rows["action"][:7].tolist() == [[5, 0], [0, 0], [0, 0], [0, 0], [0, 0], [3, 3], [3, 3]]
    assert rows["reward"][5:9] == pytest.approx([0, 0, 0.012, 0.012])
    assert rows["mask"][:4].sum() == 14 and rows["obs"]["entities"][0, 0, 0] == 1
    run = marl.imitate(games, net=marl.Net(targets={1: "entities"}), steps=30, out=tmp_path / "run")
    assert run.metrics[-1]["policy/main/held_out_decisions"] == 15
    assert (run.settings["env"], run.settings["env_args"]) == ("churn/frontier-v0", {"units": 4})

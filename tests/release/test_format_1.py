"""Every release must open the runs that the first one wrote."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import marl
from marl.cli import main
from marl.runs.config_file import config_text
from marl.runs.plan import make_plan
from marl.training.defaults import has_open_settings
from tests.release.test_formats import SINCE_FORMAT_2

EXPECTED = json.loads((Path(__file__).with_name("format-1") / "expected.json").read_text())
OBSERVATIONS = np.sin(np.outer(np.arange(1, 13), np.arange(66))).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def chances(policy):
    return np.array([policy.probabilities(obs) for obs in OBSERVATIONS[:2]])


def one_life(policies):
    """Greedy actions, each made with the memory of those before."""
    player = marl.Player(policies, greedy=True)
    return [player.act({"red_0": obs})["red_0"] for obs in OBSERVATIONS]


def logged_steps(run):
    return [json.loads(line)["steps"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_networks_act_as_they_did(stored):
    learner = marl.load(stored / "league")["main"]
    assert chances(learner) == pytest.approx(np.array(EXPECTED["chances"]["main"]), abs=1e-5)
    assert one_life(marl.load(stored / "dqn")) == EXPECTED["dqn_actions"]


def test_snapshots_act_as_they_did_and_the_store_takes_more(stored):
    store = marl.PolicyStore(stored / "league" / "pool", capacity=1)
    assert list(store) == EXPECTED["pool"]
    for name in store:
        assert chances(store[name]) == pytest.approx(np.array(EXPECTED["chances"][name]), abs=1e-5)
    store.add("new", store["main@1"])
    assert list(marl.PolicyStore(store.path)) == [*EXPECTED["pool"], "new"]


@pytest.mark.parametrize(("command", "run"), [("league", "league"), ("train", "dqn")])
def test_the_config_keeps_its_meaning(stored, capsys, command, run):
    def within(old, new):
        if not isinstance(old, dict):
            return old == new
        return all(key in new and within(value, new[key]) for key, value in old.items())

    config = stored / run / "config.toml"
    assert main([command, "--config", str(config), "--print-config"]) == 0
    old, new = tomllib.loads(config.read_text()), tomllib.loads(capsys.readouterr().out)
    assert old.pop("version") == 1
    old.get("ppo", {}).pop("action_floor", None)  # The only setting that is gone.
    assert within(old, new), new
    if run == "dqn":
        assert not new["dqn"]["stop_at_exploration"]
    else:
        assert (new["ppo"]["signal_bonus"], new["league"]["exploiter_share"]) == (0, 0.5)
        unused = {"average_reference": False, "barrier_coef": 0}
        assert (SINCE_FORMAT_2["ppo"] | unused).items() <= new["ppo"].items()
    assert not has_open_settings(make_plan({"config": config}, run == "league").run_config)
    with getattr(marl, "League" if run == "league" else "Trainer").resume(stored / run) as trainer:
        assert tomllib.loads(config_text(trainer._launch.run_config)) == new


def test_a2c_keeps_one_learning_rate(tmp_path, capsys):
    config = tmp_path / "config.toml"
    config.write_text('version = 1\nenv = "churn/kuhn-v0"\nalgo = "a2c"\n[a2c]\nlr = 0.0005\n')
    assert main(["train", "--config", str(config), "--print-config"]) == 0
    assert tomllib.loads(capsys.readouterr().out)["a2c"]["critic_lr_scale"] == 1


def test_the_league_keeps_its_ratings_and_trains_on(stored):
    run = stored / "league"
    before = logged_steps(run)
    with marl.League.resume(run) as league:
        assert league.steps == before[-1]
        assert league.payoff.to_json() == EXPECTED["payoff"]
        assert league.ratings() == pytest.approx(EXPECTED["ratings"], abs=0.1)
        league.train(600)
        assert "exploiter_share = 0.5" in (run / "config.toml").read_text()  # As it was.
        assert list(league.store)[: len(EXPECTED["pool"])] == EXPECTED["pool"]
        assert len(league.store) > len(EXPECTED["pool"])
    after = logged_steps(run)
    assert after[: len(before)] == before and after == sorted(set(after)) != before
    trained = chances(marl.load(run)["main"])
    assert trained != pytest.approx(np.array(EXPECTED["chances"]["main"]), abs=1e-3)


def test_dqn_trains_on_from_its_replay(stored):
    with marl.Trainer.resume(stored / "dqn") as trainer:
        assert trainer.steps == logged_steps(stored / "dqn")[-1]
        metrics = trainer.train(1)
    # One batch is less than the warm-up, so only a restored replay lets it learn at once.
    assert metrics["policy/main/rows"] < 100
    assert np.isfinite(metrics["policy/main/td_loss"])


@pytest.mark.usefixtures("blank_charts")
def test_the_report_shows_both_runs(stored):
    page = marl.report.write_report([stored / "league", stored / "dqn"]).read_text("utf-8")
    for words in ("League: league", "main@1", "Return per life", "<td>DQN</td>"):
        assert words in page

"""Every release must open the runs that the first one with each format wrote, from format 2 on."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.cli import main
from marl.imitation.data_set import by_policy, read_folder
from marl.runs.config_file import config_text
from marl.runs.plan import make_plan
from marl.training.defaults import has_open_settings

RUNS = {
    2: ("central", "qmix", "sac", "klent", "alphazero", "evolution"),
    3: ("league", "dqn", "evolution"),
    4: ("league", "partners", "mingru"),
}
SINCE_FORMAT_2 = {
    "ppo": {"optimiser": "adam", "momentum": 0.9, "advantage_scale": "batch"}
    | {"own_credit": 0, "critic_warmup": 0},
    "klent": {"optimiser": "adam"},
}
"""Settings that came later, with the values that say what earlier runs did."""

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def observation(space, number):
    if isinstance(space, spaces.Dict):
        return {key: observation(part, number) for key, part in space.items()}
    values = np.sin(number * np.arange(1, 1 + np.prod(space.shape))).reshape(space.shape)
    return (values if space.dtype.kind == "f" else values > 0).astype(space.dtype)


def played(run):
    """For each network and snapshot: chances, or for real numbers its greedy action."""
    policies, found = marl.load(run), {}
    if (run / "pool").exists():
        store = marl.PolicyStore(run / "pool")
        policies |= {name: store[name] for name in store}
    for name, policy in policies.items():
        seen = [observation(policy.observation_space, number) for number in (1, 2, 4)]
        if isinstance(policy.action_space, spaces.Discrete):
            found[name] = [policy.probabilities(obs, agent="agent_1").tolist() for obs in seen]
        else:
            player = marl.Player({name: policy}, greedy=True)
            found[name] = [player.act({"a": obs})["a"].tolist() for obs in seen]
    return found


def copied(version, name, tmp_path):
    """A copy of a stored folder, and what the release that wrote it found in it."""
    stored = Path(__file__).with_name(f"format-{version}")
    expected = json.loads((stored / "expected.json").read_text()).get(name)
    return Path(shutil.copytree(stored / name, tmp_path / name)), expected


@pytest.mark.parametrize(("version", "folder"), [(v, name) for v in RUNS for name in RUNS[v]])
def test_it_acts_as_it_did_keeps_its_settings_and_trains_on(version, folder, tmp_path, capsys):
    run, expected = copied(version, folder, tmp_path)
    found = played(run)
    assert list(found) == list(expected["outputs"])
    for name, outputs in expected["outputs"].items():
        assert np.array(found[name]) == pytest.approx(np.array(outputs), abs=1e-5)

    old = tomllib.loads((run / "config.toml").read_text())
    kind, command = (marl.League, "league") if "league" in old else (marl.Trainer, "train")
    assert main([command, "--config", str(run / "config.toml"), "--print-config"]) == 0
    new = tomllib.loads(capsys.readouterr().out)
    assert old.pop("version") == version
    old.get("ppo", {}).pop("action_floor", None)  # The only setting that is gone.
    for key, value in old.items():
        assert value.items() <= new[key].items() if isinstance(value, dict) else value == new[key]

    plan = make_plan({"config": run / "config.toml"}, kind is marl.League)
    assert not has_open_settings(plan.run_config)
    with kind.resume(run) as trainer:
        assert trainer.steps == expected["steps"]
        assert tomllib.loads(config_text(trainer._launch.run_config)) == new
        if version == 2:
            assert SINCE_FORMAT_2.get(new["algo"], {}).items() <= new[new["algo"]].items()
        assert trainer.train(32)["steps"] >= expected["steps"] + 32


@pytest.mark.parametrize("version", [3, 4])
def test_the_league_keeps_its_results(version, tmp_path):
    run, expected = copied(version, "league", tmp_path)
    with marl.League.resume(run) as league:
        assert json.loads(json.dumps(league.payoff.to_json())) == expected["payoff"]


def test_the_best_checkpoint_loads(tmp_path):
    assert "main" in marl.load(copied(3, "league", tmp_path)[0], checkpoint="best")


def test_the_partners_keep_their_pairings(tmp_path):
    run, expected = copied(4, "partners", tmp_path)
    with marl.League.resume(run) as league:
        assert league.pairings.returns == expected["pairings"]


def test_recorded_games_are_read_as_they_were_written_and_imitated(tmp_path):
    games, _ = copied(3, "games", tmp_path)
    (lives,) = by_policy(read_folder(games), ["rusher"], None).values()
    rows = lives[0].file.read_rows(0)
    assert rows["action"][:7].tolist() == [[5, 0], [0, 0], [0, 0], [0, 0], [0, 0], [3, 3], [3, 3]]
    assert rows["reward"][5:9] == pytest.approx([0, 0, 0.012, 0.012])
    assert rows["mask"][:4].sum() == 14 and rows["obs"]["entities"][0, 0, 0] == 1
    run = marl.imitate(games, net=marl.Net(targets={1: "entities"}), steps=30, out=tmp_path / "run")
    assert run.metrics[-1]["policy/main/held_out_decisions"] == 15
    assert (run.settings["env"], run.settings["env_args"]) == ("churn/frontier-v0", {"units": 4})

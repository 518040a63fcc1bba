"""Every release must open the runs that the first one with format 2 wrote."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.cli import main
from marl.runs.config_file import config_text
from marl.runs.plan import make_plan
from marl.training.defaults import has_open_settings

STORED = Path(__file__).with_name("format-2")
RUNS = ("central", "qmix", "sac", "klent", "alphazero", "evolution")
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


@pytest.fixture(params=RUNS)
def run(request, tmp_path):
    return Path(shutil.copytree(STORED / request.param, tmp_path / request.param))


def test_it_acts_as_it_did_keeps_its_settings_and_trains_on(run, capsys):
    check_stored_run(run, json.loads((STORED / "expected.json").read_text())[run.name], 2, capsys)


def check_stored_run(run, expected, version, capsys):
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

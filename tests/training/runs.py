"""What the tests read from runs, and do to their files."""

import json
import re

import numpy as np
import safetensors.numpy
from safetensors import safe_open
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import marl
from marl.data.archive import FORMAT_VERSION
from tests.named import ppo

NEWER = FORMAT_VERSION + 1
SMALL = {"net": marl.Net(hidden=(8,), normalise="auto"), "num_envs": 2, "device": "cpu"}
QUICK = ppo(batch_size=32, minibatch_size=16, epochs=1)


def weights(policies):
    return {
        f"{name}/{key}": value.cpu().numpy().tobytes()
        for name, policy in policies.items()
        if isinstance(policy, marl.Policy)
        for key, value in policy.state_dict().items()
    }


def updates(trainer, count):
    for _ in range(count):
        metrics = trainer.train(1)
    return metrics


def logged(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def repeatable(out):
    """The logged metrics, less timings and this process's own store traffic."""
    varying = ("time/", "store/", "seconds", "decisions_per_second")
    return [{k: v for k, v in line.items() if not k.startswith(varying)} for line in logged(out)]


def board_steps(out, files=slice(None)):
    """As TensorBoard's own reader finds them."""
    paths = sorted((out / "tensorboard").iterdir())[files]
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return [event.step for event in events if event.HasField("summary")]


def assert_each_step_once(out):
    lines = logged(out)
    steps = [line["steps"] for line in lines]
    assert [line["update"] for line in lines] == list(range(1, len(lines) + 1))
    assert (np.diff(steps) > 0).all()
    assert board_steps(out) == steps


def checkpoints(out):
    return sorted((out / "checkpoints").iterdir())


def checkpoint_steps(out):
    return [int(folder.name.rpartition("-")[2]) for folder in checkpoints(out)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def league_state(league):
    store = marl.PolicyStore(league.store.path)
    return {
        "pool": weights({name: store[name] for name in store}),
        "payoff": league.payoff.to_json(),
        "ratings": {name: repr(rating) for name, rating in league.ratings().items()},
    }


def outcome_of(trainer):
    """All that two equal runs must agree on."""
    league = league_state(trainer) if isinstance(trainer, marl.League) else {}
    return {"steps": trainer.steps, "weights": weights(trainer.policies), **league}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def make_newer(path):
    if path.suffix != ".safetensors":
        text, count = re.subn(
            rf'(version"?(:| =)) {FORMAT_VERSION}', rf"\1 {NEWER}", path.read_text()
        )
        assert count
        path.write_text(text)
        return
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"version": str(NEWER)}
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata)

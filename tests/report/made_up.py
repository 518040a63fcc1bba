"""Run folders with scores written by hand, and no training."""

import json

import marl
from marl.runs.checkpoint_files import Checkpoint, write_checkpoint
from marl.runs.run_config import RunConfig, encode_run_config
from marl.settings.run import RunSettings


def made_up(folder, values, *, env="a", algo=None, seed=0, key="policy/p/return", more=(), **run):
    """An update for each value, 100 decisions apart. `more` are other metrics of every update."""
    config = RunConfig(env=env, algo=algo or marl.PPO(), run=RunSettings(seed=seed, **run))
    folder.mkdir(parents=True)
    checkpoint = Checkpoint(100 * len(values), encode_run_config(config), {"p": "random"}, {})
    write_checkpoint(folder, checkpoint, keep=1)
    with (folder / "metrics.jsonl").open("w") as log:
        for update, value in enumerate(values, 1):
            line = {"version": 1, "steps": 100 * update, key: value, **dict(more)}
            print(json.dumps(line), file=log)
    return folder

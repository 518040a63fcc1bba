"""Run folders with scores written by hand, and no training."""

import json

import marl
from marl.runs.checkpoint_files import Checkpoint, write_checkpoint
from marl.runs.run_config import RunConfig, encode_run_config
from marl.settings.run import RunSettings


def made_up(folder, values, *, key="policy/p/return", more=(), **settings):
    """An update for each value. `more` are other metrics of every update."""
    return logged(folder, [{key: value, **dict(more)} for value in values], **settings)


def logged(folder, lines, *, env="a", algo=None, seed=0, **run):
    """An update for each line, 100 decisions apart."""
    config = RunConfig(env=env, algo=algo or marl.PPO(), run=RunSettings(seed=seed, **run))
    folder.mkdir(parents=True)
    checkpoint = Checkpoint(100 * len(lines), encode_run_config(config), {"p": "random"}, {})
    write_checkpoint(folder, checkpoint, keep=1)
    with (folder / "metrics.jsonl").open("w") as log:
        for update, line in enumerate(lines, 1):
            print(json.dumps({"version": 1, "steps": 100 * update, **line}), file=log)
    return folder

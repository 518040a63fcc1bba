"""marl resume."""

import warnings
from pathlib import Path

from marl.cli.commands import Resume
from marl.cli.output import show
from marl.cli.train import drive
from marl.distributed.ranks import first_on_machine
from marl.league.league import League
from marl.runs.checkpoint_files import read_checkpoint
from marl.settings.net import own_net
from marl.training.trainer import Trainer


def run(options: Resume) -> int:
    folder = Path(options.run).expanduser()
    with warnings.catch_warnings(action="ignore"):  # Resuming gives them again.
        kind = Trainer if read_checkpoint(folder).run_config["league"] is None else League
    changes = {name: getattr(options, name) for name in ("ranks", "workers", "device", "trust")}
    changes["net"] = options.net and own_net(options.net)
    with kind.resume(folder, **{k: v for k, v in changes.items() if v is not None}) as trainer:
        if options.steps is None and trainer.steps >= trainer.target:
            if first_on_machine():
                show(
                    f"{folder} has reached its target, with {trainer.steps:,} decisions. "
                    "Give --steps N to train for N more."
                )
            return 0
        if first_on_machine():
            show(f"Resuming {folder} at {trainer.steps:,} decisions")
        return drive(trainer, folder, options.steps)

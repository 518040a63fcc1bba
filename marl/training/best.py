"""The policies that did best in evaluation, kept beside the newest checkpoints."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from marl.errors import StorageError
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint, write_checkpoint
from marl.runs.checkpoints import stored_policies
from marl.runs.run_config import RunConfig, encode_run_config
from marl.runs.run_folder import RunFolder
from marl.sampling.actor_table import AnyPolicy

_CONDITIONS = ("seed", "max_ticks", "eval_episodes", "eval_against", "eval_greedy", "eval_metric")


class BestCheckpoint:
    """Its score is stored with it, so that no kill can part the two."""

    def __init__(self, folder: RunFolder, stored_config: Callable[[], RunConfig]) -> None:
        self._folder, self._stored_config = folder, stored_config

    def offer(self, score: list[float], steps: int, policies: Mapping[str, AnyPolicy]) -> None:
        run, config = self._folder.checkpoint_home(), encode_run_config(self._stored_config())
        with contextlib.suppress(StorageError):  # There is none yet, or it is damaged.
            kept = read_checkpoint(run, with_state=True, best=True)
            # After a resume with other conditions, the old score cannot be compared.
            if _conditions(kept.run_config) == _conditions(config) and kept.state["score"] >= score:
                return
        checkpoint = Checkpoint(steps, config, stored_policies(policies), {"score": score})
        write_checkpoint(run, checkpoint, keep=1, best=True)


def _conditions(config: Mapping[str, Any]) -> list[Any]:
    return [config["env"], config["env_args"], *map(config["run"]["fields"].get, _CONDITIONS)]

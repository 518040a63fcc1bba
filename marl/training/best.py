"""The policies that did best in evaluation, kept beside the newest checkpoints."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from marl.errors import StorageError
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint, write_checkpoint
from marl.runs.checkpoints import stored_policies
from marl.runs.metric_lines import MetricLine, over_policies
from marl.runs.run_config import RunConfig, encode_run_config
from marl.runs.run_folder import RunFolder
from marl.sampling.actor_table import AnyPolicy

_CONDITIONS = ("seed", "max_ticks", "eval_episodes", "eval_against", "eval_greedy", "eval_metric")


class BestCheckpoint:
    """The score is stored inside the checkpoint, so that a kill cannot leave a stale one."""

    def __init__(self, folder: RunFolder, stored_config: Callable[[], RunConfig]) -> None:
        self._folder, self._stored_config = folder, stored_config

    def consider(self, results: MetricLine, steps: int, policies: Mapping[str, AnyPolicy]) -> None:
        """Keep the policies if their evaluation's `results` are the best so far."""
        run, settings = self._folder.checkpoint_home(), self._stored_config()
        config, metric = encode_run_config(settings), settings.run.eval_metric
        if not _keys(results, metric):
            warnings.warn(f"the evaluation gave no {metric} to judge by", stacklevel=2)
        with contextlib.suppress(StorageError):  # There is none yet, or it is damaged.
            kept = read_checkpoint(run, with_state=["score", "weighted"], best=True)
            score = _score(results, metric, weighted=kept.state["weighted"])
            # After a resume with other conditions, the old score cannot be compared.
            if _conditions(kept.run_config) == _conditions(config) and kept.state["score"] >= score:
                return
        state = {"score": _score(results, metric, weighted=True), "weighted": True}
        checkpoint = Checkpoint(steps, config, stored_policies(policies), state)
        write_checkpoint(run, checkpoint, keep=1, best=True)


def _score(results: MetricLine, metric: str, *, weighted: bool) -> list[float]:
    """The metric, then the return to break a tie. Earlier releases weighed policies equally."""
    keys = [_keys(results, name) for name in dict.fromkeys([metric, "return"])]
    line = results if weighted else {key: results[key] for own in keys for key in own}
    return [over_policies(line, own)[0] for own in keys]


def _keys(results: MetricLine, metric: str) -> list[str]:
    """Each trainable policy's "eval/<name>/<metric>", without those against single opponents."""
    keys = [key for key in results if key.endswith(f"/{metric}") and key != f"eval/{metric}"]
    against = tuple(f"{key.removesuffix(metric)}against/" for key in keys)
    return [key for key in keys if not key.startswith(against)]


def _conditions(config: Mapping[str, Any]) -> list[Any]:
    return [config["env"], config["env_args"], *map(config["run"]["fields"].get, _CONDITIONS)]

"""What a trainer writes in its folder: checkpoints, config.toml and the metrics."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from marl.data.archive import why_unstorable
from marl.data.genealogy import write_lives
from marl.runs.checkpoint_files import Checkpoint, write_checkpoint
from marl.runs.checkpoints import stored_policies
from marl.runs.config_file import write_config
from marl.runs.metrics_log import MetricsLog
from marl.runs.run_config import RunConfig, encode_run_config
from marl.runs.run_folder import RunFolder
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.saving import save_loop
from marl.training.learner_group import LearnerGroup
from marl.training.scheme import Scheme


class RunWriter:
    """Writes nothing without a folder. `state` gives what a checkpoint holds of the trainer."""

    def __init__(
        self,
        folder: RunFolder | None,
        scheme: Scheme,
        learner_group: LearnerGroup,
        loop: RolloutLoop,
        state: Callable[[], dict[str, Any]],
    ) -> None:
        self._folder, self._scheme, self._learner_group = folder, scheme, learner_group
        self._loop, self._state, self._run = loop, state, scheme.launch.run_config.run
        self._log: MetricsLog | None = None
        self._saved_at, self.saved_steps = time.monotonic(), learner_group.steps

    def run_config(self) -> RunConfig:
        """As it is stored, with the env and the mask under names that lead to them again."""
        config, source = self._scheme.launch.run_config, self._scheme.source
        env, mask = source.reference or config.env, source.mask.given if source.mask else None
        config = dataclasses.replace(config, env=env, env_args=source.args, mask=mask)
        return self._scheme.stored_config(config)

    def begin(self) -> None:
        """Write config.toml, and open the log at the run's steps."""
        if self._folder:
            write_config(self._folder.path / "config.toml", self.run_config())
            self._log = MetricsLog(self._folder.path, self._learner_group.steps)
        self._saved_at = time.monotonic()

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._folder and self._log:
            if not self._folder.is_in_place():
                self._log = MetricsLog(self._folder.checkpoint_home(), self._learner_group.steps)
            self._log.write(metrics)

    def is_due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return self._folder is not None and waited >= self._run.checkpoint_every

    def save(self, *, exact: bool) -> None:
        """Write a checkpoint. If `exact`, the running episodes are in it, where they can be."""
        if self._folder is None:
            return
        steps, policies = self._learner_group.steps, stored_policies(self._learner_group.policies)
        state = self._state() | {"running": self._running_episodes() if exact else None}
        checkpoint = Checkpoint(steps, encode_run_config(self.run_config()), policies, state)
        write_checkpoint(self._folder.checkpoint_home(), checkpoint, self._run.keep_checkpoints)
        if (log := self._loop.life_cycle.log) and (lives := log.latest()):
            write_lives(self._folder.checkpoint_home(), lives)
        self._saved_at, self.saved_steps = time.monotonic(), steps
        self._folder.check_in_place()

    def _running_episodes(self) -> dict[str, Any] | None:
        running = save_loop(self._loop)
        if cause := why_unstorable(running):
            warnings.warn(
                f"a resume will restart the running episodes of {self._scheme.source.name}, since "
                f"{cause}; keep its infos and saved state to plain values and arrays of numbers",
                stacklevel=1,
            )
            return None
        return running

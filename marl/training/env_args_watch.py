"""Noticing a change to `env_args` that cannot reach the envs of other processes."""

import time
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cloudpickle

from marl.training.hooks import Hook, Metrics

if TYPE_CHECKING:
    from marl.training.trainer import Trainer


class EnvArgsWatch(Hook):
    """Envs in this process share a list or an object in `env_args`. Those in others have copies."""

    def __init__(self, env_args: Mapping[str, Any]) -> None:
        self._env_args = env_args
        self._sent = {key: _pickled(value) for key, value in env_args.items()}
        self._next_look = 0.0

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> None:
        started = time.monotonic()
        if started < self._next_look:
            return
        for key in [key for key in self._sent if key in self._env_args]:
            if _pickled(self._env_args[key]) != self._sent[key]:
                del self._sent[key]
                warnings.warn(
                    f"env_args[{key!r}] has changed, but the envs in workers and other ranks have "
                    "copies of the old value; give the env a method that sets it, and use "
                    "trainer.call_envs",
                    stacklevel=2,
                )
        # Large arguments are compared less often, so that this takes at most 1% of the time.
        if (spent := time.monotonic() - started) > 0.01:
            self._next_look = started + 100 * spent


def _pickled(value: Any) -> bytes | None:
    """None for what cannot be sent, which opening the worlds has refused or will refuse."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None

"""What a network reads besides the observation: the life's own past, and chosen infos."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from marl.data.batch import Array
from marl.errors import EnvError
from marl.policies.encoders import one_hot
from marl.settings.net import Net
from marl.worlds.spaces import Spaces


class Columns(Protocol):
    """A Batch, or a dict with the same column names."""

    def __getitem__(self, name: str, /) -> Array: ...
    def __contains__(self, name: str, /) -> bool: ...


def mask_of(columns: Columns) -> Array | None:
    """Rows have masks only once the env has given one."""
    if "mask" not in columns:
        return None
    return columns["mask"]


def info_sizes(net: Net, example: Mapping[str, Any]) -> dict[str, int]:
    """How many values each info key has: as declared, else as in the example, else one."""
    if isinstance(net.info_keys, dict):
        return net.info_keys
    for key in net.info_keys:
        if key not in example:
            warnings.warn(
                f"the first info has no {key!r} (it has {list(example)}); that input is taken to "
                "be one number, and is 0 wherever the key is absent",
                stacklevel=2,
            )
    return {key: int(np.size(example.get(key, 0))) for key in net.info_keys}


class InputLayout:
    """The input columns of one policy. Acting and learning both go through it, so they agree."""

    def __init__(self, spaces: Spaces, net: Net) -> None:
        self._spaces, self._net = spaces, net
        self.info_columns: dict[str, slice] = {}
        self._info_width = 0
        for key, size in info_sizes(net, dict.fromkeys(net.info_keys, 0)).items():
            self.info_columns[key] = slice(self._info_width, self._info_width + size)
            self._info_width += size
        self.action_width = spaces.action.mask_width + spaces.action.reals
        widths = {
            "info_values": self._info_width,
            "previous_action": self.action_width * net.previous_action,
            "previous_reward": int(net.previous_reward),
        }
        self._extras = [name for name, width in widths.items() if width]
        self.scaled_extras: Array = np.full(sum(widths.values()), net.normalise != "never")
        if net.previous_action:  # Its choices are one-hot, but its real numbers have any size.
            self.scaled_extras[self._info_width :][: spaces.action.mask_width] = False

    def split(self, columns: Columns) -> tuple[list[Array], list[Array]]:
        """The encoder's arguments: frames, newest first, and extras."""
        frames = [columns["obs"]]
        if self._net.frames > 1:
            frames += list(columns["past"].swapaxes(0, 1))
        return frames, [columns[name] for name in self._extras]

    def at_birth(self, obs: Array, state_size: int) -> dict[str, Array]:
        """What each life remembers before its first decision. Its past repeats its first sight."""
        remembered = {}
        if state_size:
            remembered["state"] = np.zeros((len(obs), state_size), np.float32)
        if self._net.frames > 1:
            remembered["past"] = np.repeat(obs[:, None], self._net.frames - 1, axis=1)
        if self._net.previous_action:
            remembered["previous_action"] = np.zeros((len(obs), self.action_width), np.float32)
        return remembered

    def after_acting(self, columns: Columns, actions: Array) -> dict[str, Array]:
        """What each life remembers for its next decision, but for the recurrent state."""
        remembered, codec = {}, self._spaces.action
        if self._net.frames > 1:
            frames = [columns["obs"][:, None], columns["past"][:, :-1]]
            remembered["past"] = np.concatenate(frames, axis=1)
        if self._net.previous_action:
            rows, choices = actions.reshape(len(actions), -1), len(codec.sizes)
            parts = [one_hot(rows[:, :choices].astype(np.int64), codec.sizes), rows[:, choices:]]
            remembered["previous_action"] = np.concatenate(parts, axis=1, dtype=np.float32)
        return remembered

    def info_values(self, infos: Sequence[Mapping[str, Any]]) -> Array:
        values = np.zeros((len(infos), self._info_width), np.float32)
        for key, columns in self.info_columns.items():
            for row, info in enumerate(infos):
                if key in info:
                    values[row, columns] = _numbers(key, info[key], columns.stop - columns.start)
        return values


def _numbers(key: str, value: Any, size: int) -> Array:
    try:
        numbers = np.asarray(value, np.float32).ravel()
    except (TypeError, ValueError):
        raise EnvError(f"info[{key!r}] is an input, so it must be numbers, not {value!r}") from None
    if len(numbers) != size:
        raise EnvError(
            f"info[{key!r}] has {len(numbers)} values, but the policy was built for {size}; "
            f"declare the size with Net(info_keys={{{key!r}: {len(numbers)}}})"
        )
    if not np.isfinite(numbers).all():
        raise EnvError(f"info[{key!r}] is an input, but holds NaN or infinity")
    return numbers

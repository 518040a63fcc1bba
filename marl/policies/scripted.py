"""Players that are not networks. They fit any spaces."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from marl.errors import SettingsError

Script = Callable[[Any, dict[str, Any]], Any]


class Random:
    """Takes uniformly random legal actions."""

    def __repr__(self) -> str:
        return "Random()"


class Scripted:
    """Plays `act(obs, info) -> action`, all in the env's own form."""

    def __init__(self, act: Script) -> None:
        if not callable(act):
            raise SettingsError(f"Scripted takes a function (obs, info) -> action, not {act!r}")
        self.act = act
        self.makes_scripts = False

    @classmethod
    def per_life(cls, make: Callable[[Any, np.random.Generator], Script]) -> Self:
        """Call `make(agent, rng)` once per life for that life's own `act`, which may keep state."""
        scripted = cls(make)  # type: ignore[arg-type]
        scripted.makes_scripts = True
        return scripted

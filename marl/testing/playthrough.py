"""What the agents of a timeline are called, see and may do."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from marl.testing.script import MASK_QUIRKS, Quirk, Script

STYLES = ("parallel", "aec", "rllib")
OBSERVATION_FIELDS = ("tag", "style", "life", "tick", "last action")
NO_ACTION = -9.0
TAGS = 2**24  # float32 holds every integer below this


def action_code(action: Any) -> float:
    """The number by which an observation echoes the life's last action."""
    return float(np.asarray(action, np.float32).flat[0])


def agent_id(script: Script, agent: str) -> Hashable:
    index = script.agents.index(agent)
    forms: dict[Quirk, Hashable] = {
        Quirk.INT_IDS: index,
        Quirk.TUPLE_IDS: (agent, index),
        Quirk.NUMPY_IDS: np.str_(agent),
    }
    if Quirk.MIXED_IDS in script.quirks:
        return (index, agent, (agent, index))[index % 3]
    return next((form for quirk, form in forms.items() if quirk in script.quirks), agent)


@dataclass(frozen=True)
class Playthrough:
    """One playing of a script. Its tag comes from the seed and is in every observation."""

    script: Script
    tag: int
    style: str

    def _has_other_spaces(self, life: int) -> bool:
        kind = self.script.lives[life].spaces
        return kind == "other spaces" or (kind == "changing spaces" and self.tag % 2 == 1)

    def _width(self, life: int) -> int:
        return len(OBSERVATION_FIELDS) + 2 * self._has_other_spaces(life)

    def action_space(self, life: int) -> Space[Any]:
        kind = self.script.lives[life].spaces
        if kind == "continuous actions":
            return spaces.Box(-1, 1, (2,), np.float32)
        start = -1 if kind == "shifted actions" else 0
        return spaces.Discrete(self._choices(life), start=start)

    def _choices(self, life: int) -> int:
        return 6 if self._has_other_spaces(life) else 4

    def observation_space(self, life: int) -> Space[Any]:
        box = spaces.Box(NO_ACTION, TAGS, (self._width(life),), np.float32)
        if Quirk.MASKS_IN_OBSERVATIONS not in self.script.quirks or self.mask(life, 0) is None:
            return box
        mask = spaces.Box(0, 1, (self._choices(life),), np.int8)
        return spaces.Dict(observation=box, action_mask=mask)

    def mask(self, life: int, tick: int) -> NDArray[np.int8] | None:
        record = self.script.lives[life]
        if self.script.quirks.isdisjoint(MASK_QUIRKS) or record.spaces == "continuous actions":
            return None
        mask = np.zeros(self._choices(life), np.int8)
        if self.script.mishaps.get((record.agent, tick)) != "has an empty mask":
            # Action 0 is always legal, so that a test can use a constant policy.
            zero = int(record.spaces == "shifted actions")
            mask[[zero, (zero + 1 + (life + tick) % 3) % len(mask)]] = 1
        return mask

    def allows(self, life: int, tick: int, action: Any) -> bool:
        """Whether the mask, if any, allows this member of the action space."""
        mask = self.mask(life, tick)
        if mask is None or not mask.any():
            return True
        return bool(mask[int(action) + (self.script.lives[life].spaces == "shifted actions")])

    def observation(self, life: int, tick: int, last_action: float) -> Any:
        values = np.zeros(self._width(life), np.float32)
        values[:5] = self.tag, STYLES.index(self.style), life, tick, last_action
        mishap = self.script.mishaps.get((self.script.lives[life].agent, tick))
        if mishap == "sees nan":
            values[-1] = np.nan
        elif mishap == "sees a wrong shape":
            values = values[:-1]
        mask = self.mask(life, tick)
        if mask is None or Quirk.MASKS_IN_INFOS in self.script.quirks:
            return values
        return {"observation": values, "action_mask": mask}

    def info(self, life: int, tick: int) -> dict[str, Any]:
        info: dict[str, Any] = {}
        if Quirk.NO_INFOS not in self.script.quirks:
            info.update(tag=self.tag, life=life, tick=tick)
        mask = self.mask(life, tick)
        if mask is not None and Quirk.MASKS_IN_INFOS in self.script.quirks:
            info["action_mask"] = mask
        return info

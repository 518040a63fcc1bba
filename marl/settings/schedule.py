"""Values that change as training goes on."""

from dataclasses import dataclass
from typing import Self

from marl.settings.base import Count, Settings, Weight, call_arguments


@dataclass(frozen=True)
class Linear(Settings):
    """Goes from `start` to `end` over a learner's first `steps` decisions, then stays there.

    In flags and TOML: `"linear(1e-3, 0, 2M)"`.
    """

    start: Weight
    end: Weight
    steps: Count

    def at(self, steps: int) -> float:
        return self.start + (self.end - self.start) * min(steps / self.steps, 1.0)

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        arguments = call_arguments(text, "linear", 3)
        return cls(*arguments) if arguments else None

    def __str__(self) -> str:
        return f"linear({self.start!r}, {self.end!r}, {self.steps})"


def value_at(setting: float | Linear, steps: int) -> float:
    return setting.at(steps) if isinstance(setting, Linear) else setting

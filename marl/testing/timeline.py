"""A scripted env, written as a short text."""

from typing import TYPE_CHECKING

from marl.errors import SettingsError
from marl.testing.script import parse, split_clauses

if TYPE_CHECKING:
    from marl.testing.envs import ScriptedAEC, ScriptedParallel, ScriptedRLlib


class Timeline:
    """Who is born, waits, is paid and ends when: "b is born at 2, a dies at 3, a returns at 5".

    Tick 0 is the reset. An agent that is not born later is there from the start. Unless the text
    says otherwise, the episode is truncated two ticks after the last event. Every episode follows
    the same script. docs/testing-churn.md lists all clauses.

    A Timeline makes a parallel env when called, so it can be passed wherever an env is asked
    for. So can its `aec_env` and `rllib_env`, whose right transitions are the same.
    """

    def __init__(self, text: str, name: str = "timeline") -> None:
        if not isinstance(text, str):
            raise SettingsError(f"a timeline is a text such as 'a dies at 3', not {text!r}")
        clauses = split_clauses(text)
        self.text = ", ".join(clauses)
        self.name = self.__name__ = name  # Messages call an env by its factory's __name__.
        self._script = parse(clauses)

    @property
    def ticks(self) -> int:
        """The length of an episode."""
        return self._script.end

    @property
    def decisions(self) -> int:
        """The number of rows in an episode."""
        return sum(life.ended - life.born - len(life.waits) for life in self._script.lives)

    def parallel_env(self) -> "ScriptedParallel":
        """A PettingZoo ParallelEnv."""
        from marl.testing.envs import ScriptedParallel

        return ScriptedParallel(self._script, self.name)

    __call__ = parallel_env

    def aec_env(self) -> "ScriptedAEC":
        """A PettingZoo AECEnv, in which one tick of the text is one round of turns."""
        from marl.testing.envs import ScriptedAEC

        return ScriptedAEC(self._script, self.name)

    def rllib_env(self) -> "ScriptedRLlib":
        """An RLlib-style env: whoever has an observation acts, and `__all__` ends the episode."""
        from marl.testing.envs import ScriptedRLlib

        return ScriptedRLlib(self._script, self.name)

    def __repr__(self) -> str:
        name = "" if self.name == "timeline" else f", name={self.name!r}"
        return f"Timeline({self.text!r}{name})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timeline) and (self.text, self.name) == (other.text, other.name)

    def __hash__(self) -> int:
        return hash(self.text)

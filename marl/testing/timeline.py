"""A scripted env written as a short text, and the named ones that test docs/lifecycle.md."""

from collections.abc import Mapping
from types import MappingProxyType

from marl.errors import SettingsError
from marl.testing.envs import ScriptedAEC, ScriptedParallel, ScriptedRLlib
from marl.testing.script import parse, split_clauses

_CHURN = "b is born at 1, a dies at 2, c is truncated at 3, a returns at 3, the episode ends at 4"

# A name starts with the rule that it tests.
_SCENARIOS = {
    "L1-birth": "a and b start, c is born at 2",
    "L1-no-possible-agents": "a and b start, c is born at 1, possible_agents is missing",
    "L1-birth-replaces-the-last-agent": "a dies at 2, b is born at 2",
    "L2-newborn-is-paid": "a and b start, c is born at 2, c gets 50 at 2",
    "L2-dead-agent-is-paid": "a and b start, c dies at 1, c gets 50 at 2",
    "L2-paid-before-first-decision": "a and b start, c waits from 0 to 1, c gets 50 at 1",
    "L3-death": "a and b start, c dies at 2, c gets -10 at 2",
    "L3-death-without-observation": "a and b start, c dies at 2 unseen",
    "L4-truncation": "a and b start, c is truncated at 2",
    "L4-time-limit-after-a-death": "a and b start, c dies at 1, the episode is truncated at 4",
    "L5-both-flags": "a and b start, c dies and is truncated at 2",
    "L6-born-and-ended-at-once": "a and b start, c is born at 2, c dies at 2",
    "L6-born-on-the-last-tick": "a and b start, c is born at 3, the episode is truncated at 3",
    "L7-return": "b is born at 2, a dies at 3, a returns at 5",
    "L7-return-on-the-next-tick": "a and b start, c is truncated at 1, c returns at 2",
    "L8-silent-removal": "a and b start, c vanishes at 2",
    "L8-everyone-vanishes": "a and b vanish at 3",
    "L9-lingering": "a and b start, c dies at 1, c lingers until 3",
    "L9-lingering-until-return": "a starts, b dies at 1, b lingers until 3, b returns at 3",
    "L10-rewards-add-up": "rewards are 1, a and b start, a waits from 1 to 3, a gets 100 at 4",
    "L10-death-while-waiting": "a and b start, c waits from 1 to 2, c dies at 3",
    "L10-turns": "rewards are 0, a waits at 1, b waits at 0, b waits at 2, a gets 1 at 3, "
    "b gets -1 at 3, the episode ends at 3",
    "L11-one-death-is-no-reset": "a dies at 2, b dies at 5, c dies at 9",
    "L11-everyone-is-flagged": "a and b die at 3, a and b linger until 4",
    "L12-long-wait": "a and b start, b waits from 1 to 6, c dies at 2, the episode ends at 8",
    "L13-infos": "a dies at 3, b is truncated at 3",
    "L14-reused-buffers": f"{_CHURN}, buffers are reused",
    "L15-int-ids": f"{_CHURN}, ids are ints",
    "L15-tuple-ids": f"{_CHURN}, ids are tuples",
    "L15-numpy-ids": f"{_CHURN}, ids are numpy strings",
    "L15-mixed-ids": f"{_CHURN}, ids are mixed",
    "L15-extra-keys": f"{_CHURN}, there are extra keys",
    "L15-shuffled-keys": f"{_CHURN}, keys are shuffled",
    "L15-omissions": f"{_CHURN}, c gets 0 at 1, zero rewards are omitted, infos are omitted",
    "L15-loose-types": f"{_CHURN}, types are loose",
    # This one does end, or a test that plays whole episodes would hang.
    "L16-steady-turnover": "possible_agents is missing, "
    + ", ".join(f"a{n} is born at {n}, a{n} dies at {n + 2}" for n in range(10)),
    "L17-new-spaces": "a and b start, c is born at 2 with other spaces",
    "L17-return-with-new-spaces": "a starts, b dies at 1, b returns at 2 with other spaces",
    "L17-new-spaces-after-reset": "a starts, b starts with changing spaces",
    "L18-masks-in-observations": f"{_CHURN}, masks are in observations",
    "L18-masks-in-infos": f"{_CHURN}, masks are in infos",
    "L18-empty-mask": "a and b start, a has an empty mask at 1, masks are in infos",
    "L20-all-terminated": "ids are ints, a and b start, c is born at 3, the episode ends at 3",
    "L20-all-truncated": "ids are ints, a starts, b dies at 3, c is born at 1, c dies at 1, "
    "d is born at 3, the episode is truncated at 3",
}

_BROKEN = {
    "L19-nan-observation": "a starts, b sees nan at 2",
    "L19-wrong-shape": "a starts, b sees a wrong shape at 2",
    "L19-nan-reward": "a starts, b gets nan at 2",
    "L19-vector-reward": "a starts, b gets a vector at 2",
    "L19-env-raises": "a and b start, the env raises at 2",
}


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

    def parallel_env(self) -> ScriptedParallel:
        """A PettingZoo ParallelEnv."""
        return ScriptedParallel(self._script, self.name)

    __call__ = parallel_env

    def aec_env(self) -> ScriptedAEC:
        """A PettingZoo AECEnv, in which one tick of the text is one round of turns."""
        return ScriptedAEC(self._script, self.name)

    def rllib_env(self) -> ScriptedRLlib:
        """An RLlib-style env: whoever has an observation acts, and `__all__` ends the episode."""
        return ScriptedRLlib(self._script, self.name)

    def __repr__(self) -> str:
        name = "" if self.name == "timeline" else f", name={self.name!r}"
        return f"Timeline({self.text!r}{name})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timeline) and (self.text, self.name) == (other.text, other.name)

    def __hash__(self) -> int:
        return hash(self.text)


def _library(texts: dict[str, str]) -> Mapping[str, Timeline]:
    return MappingProxyType({name: Timeline(text, name) for name, text in texts.items()})


SCENARIOS = _library(_SCENARIOS)
"""Timelines that have right rows, by name."""
BROKEN_SCENARIOS = _library(_BROKEN)
"""Timelines whose env gives bad data or raises, by name. A collector should raise too."""

"""What the env checker reports."""

import textwrap
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

Severity = Literal["fault", "note"]

KINDS: dict[str, tuple[Severity, str]] = {
    "silent-removal": (
        "fault",
        "Set the agent's termination or truncation flag in the step that removes it.",
    ),
    "lingering": (
        "fault",
        "Remove the agent from env.agents in the step that flags it (in an AECEnv, in its "
        "step(None)). Clear an id's flags before it returns, a tick later at the earliest.",
    ),
    "duplicate-id": (
        "fault",
        "Take each newborn's id from a counter that only goes up, and list it once.",
    ),
    "unlisted": ("fault", "Add a newborn to env.agents in the step that first observes it."),
    "never-observed": (
        "fault",
        "Build the observations after the births, for everyone in env.agents. In an AECEnv, add "
        "newborns to the order of turns.",
    ),
    "missing-action": (
        "fault",
        "Only an agent that is in env.agents and has an observation gets an action. Give a newborn "
        "both in the step of its birth. If it is meant to wait, do not look up its action.",
    ),
    "bad-parent": (
        "fault",
        'In the step that first lists a newborn, set its info["parent"] to the id of an agent '
        "that was alive when the step began, or to None.",
    ),
    "not-finite": ("fault", "Find the division or overflow that makes this value."),
    "wrong-shape": ("fault", "Return what observation_space declares, or change the space."),
    "outside-space": ("fault", "Clip the observation, or widen the bounds of its space."),
    "bad-reward": ("fault", "Give each agent one float; put the parts of a reward in its info."),
    "bad-mask": ("fault", "Give one 0 or 1 for each action, as Space.sample(mask=...) takes it."),
    "rewards-disagree": (
        "fault",
        "marl learns from env.rewards. In each step, set every agent's entry there, to 0 if it "
        "earns nothing, and then call self._accumulate_rewards(). Pay nothing in step(None).",
    ),
    "cut-short": (
        "fault",
        "Let the game run to its end. Look for a step limit that is too low, or that also counts "
        "deals and dice.",
    ),
    "raised": ("fault", "Mend the env at the last line of the traceback. Its actions were legal."),
    "crashed": (
        "fault",
        "Raise an exception in place of os._exit(). For a crash in compiled code, run the replay "
        "under `python -X faulthandler`, which shows the line.",
    ),
    "hung": (
        "fault",
        "Run the replay and press Ctrl-C, to see where the env waits. If it is only slow, give a "
        "longer --timeout.",
    ),
    "broken-api": ("fault", "Follow the current PettingZoo, Gymnasium or RLlib API."),
    "ignored-seed": (
        "fault",
        "Draw all randomness from a generator that reset(seed=...) makes anew, and keep no state "
        "in globals or on the class.",
    ),
    "state-leak": (
        "fault",
        "Have reset() set every counter and buffer, and reseed every random generator.",
    ),
    "shared-state": (
        "fault",
        "Keep all state on the env object, not in a module or on the class. If a simulator allows "
        "one copy per process, set workers to num_envs (as in --num-envs 8 --workers 8). If each "
        "copy needs its own port or index, pass it in env_args as marl.PerWorld(start=...).",
    ),
    "no-churn": (
        "note",
        "If the env has them, check more ticks, or pass env_args under which random play meets "
        "them.",
    ),
    "idle-seat": ("note", "It learns nothing. Unless that is meant, let episodes last longer."),
    "wrong-last": (
        "note",
        "marl reads env.rewards, but other libraries read last(). Begin each live step with "
        "self._cumulative_rewards[agent] = 0, and end it with self._accumulate_rewards().",
    ),
    "unused-mask": ("note", "If some actions are illegal, say where the mask is with `mask=`."),
    "late-observation": (
        "note",
        "It waits until then. Unless that is meant, build the observations after the births.",
    ),
    "placeholder-observation": (
        "note",
        "A newborn takes its first action from it. Unless that is meant, observe it like others.",
    ),
    "surplus-observation": (
        "note",
        "marl ignores it. If the agent should act, list it and clear its flags; if it is dead, "
        "remove it from the world.",
    ),
    "stillborn": ("note", "Set a newborn's health or energy, and clear its flags, before the end."),
    "missing-entry": (
        "note",
        "marl reads a reward of 0 and no flag, but PettingZoo wants the entry. Fill each dict for "
        "those who acted and those just born.",
    ),
    "impossible-id": (
        "note",
        "marl does not mind, but wrappers size their tables by it. List every id there, or delete "
        "the attribute.",
    ),
    "unlike-parent": (
        "note",
        "Check that the right agent is named. With inherit=True a child plays its parent's policy.",
    ),
    "early-truncation": (
        "note",
        "marl bootstraps its value, as if it could have lived on. If it died, terminate it.",
    ),
    "terminated-on-time": (
        "note",
        "If that is a time limit which agents cannot see, truncate them, or they learn that the "
        "world ends at random.",
    ),
    "untried-sharing": (
        "note",
        "If copies of the env disturb or block each other, set workers to num_envs.",
    ),
    "global-generator": (
        "note",
        "Worlds in one process then share it, so a run changes with the number of workers. Make "
        "a generator in reset(seed=...), and draw from that.",
    ),
    "reused-buffer": (
        "note",
        "marl copies it, but other collectors may not. Return a new array or dict on each step.",
    ),
    "returning-id": (
        "note",
        "marl starts a new life, but wrappers that keep state by id may carry it over. A fresh id "
        "for each life avoids that.",
    ),
    "stray-reward": (
        "note",
        "It counts in the episode's return, but no decision learns from it. Pay it while the "
        "agent lives, after its first action.",
    ),
    "unrepeatable-ids": ("note", "Restart the id counter in reset(), so that runs compare."),
    "unsupported-space": (
        "note",
        "To train on it, use Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple or (for "
        "observations) Sequence and Graph.",
    ),
}
"""Each kind's severity and fix."""


class Oddity(NamedTuple):
    """One case of a finding."""

    kind: str
    agent: Hashable
    message: str
    cause: str = ""
    """Cases of one kind with different causes are listed apart."""


class Place(NamedTuple):
    episode: int
    tick: int


@dataclass
class Finding:
    """The first time that something happened, and how often it did."""

    severity: Severity
    kind: str
    message: str
    agent: Any
    """The agent's id, or None if the finding is about the whole env."""
    tick: int
    """Counted from the episode's reset, which is tick 0."""
    seed: int
    """The seed of that reset."""
    replay: str
    """A Python call that runs the check up to here."""
    fix: str
    count: int = 1

    def __str__(self) -> str:
        who = "" if self.agent is None else f"agent {self.agent!r}, "
        times = f", {self.count:,} times in all" if self.count > 1 else ""
        body = f"{self.message}\nFix: {self.fix}\nReplay: {self.replay}"
        heading = f"{self.severity.upper()} {self.kind}: {who}tick {self.tick}, seed {self.seed}"
        return f"{heading}{times}\n{textwrap.indent(body, '  ')}"


@dataclass
class Population:
    """Over all episodes. Lifetimes are in ticks, of the lives that ended."""

    lives: int = 0
    births: int = 0
    """Lives that began after the reset."""
    deaths: int = 0
    """Lives that ended while their episode went on."""
    peak: int = 0
    shortest_life: int | None = None
    mean_life: float | None = None
    longest_life: int | None = None

    def __str__(self) -> str:
        counts = (
            f"Lives: {self.lives:,}. Births during episodes: {self.births:,}. "
            f"Deaths during episodes: {self.deaths:,}. Peak population: {self.peak:,}."
        )
        if self.mean_life is None:
            return counts
        return (
            f"{counts}\nLifetimes: {self.shortest_life:,} to {self.longest_life:,} ticks, "
            f"mean {self.mean_life:.1f}."
        )


@dataclass
class CheckReport:
    env: str
    seed: int
    ticks: int
    episodes: int
    population: Population
    findings: list[Finding]
    """Faults first."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "note"]

    @property
    def ok(self) -> bool:
        """Whether there is no fault. Notes do not count."""
        return not self.faults

    def to_json(self) -> dict[str, Any]:
        """A dict that `json.dumps` takes. Agent ids other than strings and ints become text."""
        report: dict[str, Any] = {"ok": self.ok} | asdict(self)
        for finding in report["findings"]:
            if not isinstance(finding["agent"], str | int | None):
                finding["agent"] = str(finding["agent"])
        return report

    def __str__(self) -> str:
        heading = f"{self.env}: ticks {self.ticks:,}, episodes {self.episodes:,}, seed {self.seed}"
        verdict = "OK" if self.ok else "FAILED"
        total = f"{verdict}. Faults: {len(self.faults)}. Notes: {len(self.notes)}."
        return "\n\n".join([f"{heading}\n{self.population}", *map(str, self.findings), total])

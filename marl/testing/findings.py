"""What the env checker reports."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

Severity = Literal["fault", "note"]

KINDS: dict[str, tuple[Severity, str]] = {
    "silent-removal": (
        "fault",
        "Set the agent's termination or truncation flag in the step that removes it.",
    ),
    "lingering": (
        "fault",
        "Remove the agent from env.agents in the step that flags it (in an AECEnv, in its "
        "step(None)).",
    ),
    "not-finite": ("fault", "Find the division or overflow that makes this value."),
    "wrong-shape": ("fault", "Return what observation_space declares, or change the space."),
    "outside-space": ("fault", "Clip the observation, or widen the bounds of its space."),
    "bad-reward": ("fault", "Give each agent one float; put the parts of a reward in its info."),
    "bad-mask": ("fault", "Give one 0 or 1 for each action, as Space.sample(mask=...) takes it."),
    "raised": ("fault", "Mend the env at the last line of the traceback. Its actions were legal."),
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
        "observations) Sequence.",
    ),
}
"""Each kind's severity and fix."""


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

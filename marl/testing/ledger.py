"""Follows the lives of an env that is being checked, and says what is odd in each tick."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.testing.findings import Population
from marl.testing.subject import Frame, Run, SpacePair
from marl.testing.values import fingerprint, observation_problem, reward_problem
from marl.worlds.spaces import Spaces

Oddity = tuple[str, Hashable, str]
"""A kind of finding, the agent, and the message."""


@dataclass
class _Life:
    born: int
    acted: bool = False


class Ledger:
    def __init__(self) -> None:
        self._counts = Population()
        self._lifetimes: list[int] = []
        self._lives: dict[Hashable, _Life] = {}
        self._past: set[Hashable] = set()
        self._held: list[tuple[Hashable, str, Any, str]] = []
        self._vetted: SpacePair | None = None

    def population(self) -> Population:
        if not (spans := self._lifetimes):
            return self._counts
        mean = sum(spans) / len(spans)
        return replace(
            self._counts, shortest_life=min(spans), mean_life=mean, longest_life=max(spans)
        )

    def review(self, run: Run, tick: int) -> Iterator[Oddity]:
        frame = run.frame
        if tick == 0:
            self._lives, self._past, self._held = {}, set(), []
        yield from self._review_rewards(frame)
        yield from self._review_observations(run)
        yield from self._review_endings(frame, tick)
        yield from self._review_births(run, tick)
        for agent in frame.actors:
            self._lives[agent].acted = True

    def _review_rewards(self, frame: Frame) -> Iterator[Oddity]:
        for agent, reward in frame.rewards.items():
            if problem := reward_problem(reward):
                yield problem[0], agent, f"The reward {problem[1]}."
            elif not (agent in self._lives and self._lives[agent].acted) and np.any(reward):
                waiting = agent in frame.living or agent in self._lives
                state = "has not acted yet" if waiting else "is not alive"
                yield "stray-reward", agent, f"It was paid {reward}, but it {state}."

    def _review_observations(self, run: Run) -> Iterator[Oddity]:
        for agent, what, value, before in self._held:
            if fingerprint(value) != before:
                yield "reused-buffer", agent, f"step() overwrote the {what} of the tick before."
        frame = run.frame
        self._held = [
            (agent, what, values[agent], fingerprint(values[agent]))
            for what, values in (("observation", frame.obs), ("info", frame.infos))
            for agent in frame.actors
            if agent in values
        ]
        for agent in (*frame.actors, *(agent for agent in frame.flagged if agent in self._lives)):
            obs = frame.obs.get(agent)
            if obs is not None and (problem := observation_problem(obs, run.spaces[agent][0])):
                yield problem[0], agent, f"The observation {problem[1]}."

    def _review_endings(self, frame: Frame, tick: int) -> Iterator[Oddity]:
        for agent in frame.flagged:
            if agent not in self._lives and agent not in self._past:
                self._begin(agent, tick)
        staying = set(frame.living).difference(frame.flagged)
        for agent in [agent for agent in self._lives if agent not in staying]:
            if agent not in frame.flagged:
                yield "silent-removal", agent, "It left env.agents with neither flag set."
            elif frame.running and agent in frame.lingering:
                yield "lingering", agent, f"It is {frame.flagged[agent]}, but still in env.agents."
            self._lifetimes.append(tick - self._lives.pop(agent).born)
            self._past.add(agent)
            self._counts.deaths += frame.running

    def _review_births(self, run: Run, tick: int) -> Iterator[Oddity]:
        for agent in run.frame.living:
            if agent in self._lives:
                continue
            self._begin(agent, tick)
            if agent in self._past:
                yield "returning-id", agent, "This id ended earlier in the episode."
            if run.spaces[agent] != self._vetted:
                try:
                    Spaces(*run.spaces[agent])
                    self._vetted = run.spaces[agent]
                except SettingsError as error:
                    yield "unsupported-space", agent, f"marl cannot train it: {error}."
        self._counts.peak = max(self._counts.peak, len(self._lives))

    def _begin(self, agent: Hashable, tick: int) -> None:
        self._lives[agent] = _Life(tick)
        self._counts.lives += 1
        self._counts.births += tick > 0

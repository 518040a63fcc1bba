"""A wrapper that makes the agents of a fixed-population env come and go."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl.errors import SettingsError
from marl.testing.random_play import RandomPlay
from marl.worlds.codecs import find_mask

ByAgent = dict[Any, Any]


class Churn(BaseParallelWrapper[Any, Any, Any]):  # type: ignore[misc]
    """Injects seeded deaths, late arrivals and respawns into a parallel env.

    An absent agent's body stays in the wrapped env, where `idle(agent, obs, info)` plays it (by
    default at random, within its mask), and its rewards are dropped. An injected death is a
    termination. The last agent present is spared, so episodes keep their length.

    Args:
        death_rate: Each present agent's chance to die in a tick.
        respawn_rate: Each dead agent's chance to return in a tick.
        late_share: Each agent's chance to be absent at the reset.
        arrival_rate: Each late agent's chance to arrive in a tick.
        fresh_ids: Whether `red_3` returns as `red_3.1`, `red_3.2`, ... instead of as itself.
        seed: Mixed with the seed of each reset.
    """

    def __init__(
        self,
        env: ParallelEnv[Any, Any, Any],
        *,
        death_rate: float = 0.05,
        respawn_rate: float = 0.2,
        late_share: float = 0.25,
        arrival_rate: float = 0.2,
        fresh_ids: bool = False,
        idle: Callable[[Any, Any, Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(env, ParallelEnv):
            raise SettingsError(
                f"Churn wraps a PettingZoo ParallelEnv, such as module.parallel_env(), not {env!r}"
            )
        super().__init__(env)
        self._death_rate = _chance("death_rate", death_rate)
        self._respawn_rate = _chance("respawn_rate", respawn_rate)
        self._late_share = _chance("late_share", late_share)
        self._arrival_rate = _chance("arrival_rate", arrival_rate)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise SettingsError(f"seed must be a whole number of at least 0, not {seed!r}")
        self._fresh_ids, self._idle, self._seed = fresh_ids, idle, seed
        self._rng = np.random.default_rng(seed)
        self._present: dict[Hashable, Hashable] = {}  # The wrapped env's id -> the id shown.
        self._bodies: dict[Hashable, Hashable] = {}  # Every id shown -> the wrapped env's id.
        self._lives: dict[Hashable, int] = {}
        self.agents: list[Hashable] = []

    def __getattr__(self, name: str) -> Any:
        if name == "possible_agents" and self._fresh_ids:
            raise AttributeError("with fresh_ids there is no list of possible agents")
        return super().__getattr__(name)

    def observation_space(self, agent: Hashable) -> Space[Any]:
        space: Space[Any] = self.env.observation_space(self._bodies.get(agent, agent))
        return space

    def action_space(self, agent: Hashable) -> Space[Any]:
        space: Space[Any] = self.env.action_space(self._bodies.get(agent, agent))
        return space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._obs, self._infos = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng([self._seed, seed])
        self._random_play = RandomPlay(self._rng.integers(2**31))
        self._present, self._bodies, self._lives = {}, {}, {}
        bodies = list(self.env.agents)
        punctual = [body for body in bodies if self._rng.random() >= self._late_share]
        for body in punctual or bodies[:1]:
            self._admit(body)
        self.agents = list(self._present.values())
        return self._shown(self._obs), self._shown(self._infos)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        joint = {self._bodies.get(agent, agent): action for agent, action in actions.items()}
        for body in self.env.agents:
            if body not in self._present and body in self._obs:
                joint[body] = self._idle_action(body)
        self._obs, rewards, terminations, truncations, self._infos = self.env.step(joint)
        paid = self._shown(rewards)
        ended = {body for flags in (terminations, truncations) for body in flags if flags[body]}
        going_on = [body for body in self.env.agents if body not in ended]
        killed = self._churn(going_on)
        shown = self._present
        result = (
            self._shown(self._obs),
            {agent: paid.get(agent, 0.0) for agent in shown.values()},
            {shown[body]: body in killed or bool(terminations.get(body)) for body in shown},
            {shown[body]: bool(truncations.get(body)) for body in shown},
            self._shown(self._infos),
        )
        staying = set(going_on).difference(killed)
        self._present = {body: agent for body, agent in shown.items() if body in staying}
        self.agents = list(self._present.values())
        return result

    def _churn(self, going_on: list[Hashable]) -> list[Hashable]:
        """Admit this tick's newcomers, and return who is to die."""
        veterans = [body for body in going_on if body in self._present]
        absent = [body for body in going_on if body not in self._present]
        killed = [body for body in veterans if self._rng.random() < self._death_rate]
        arriving = [
            body
            for body in absent
            if self._rng.random()
            < (self._respawn_rate if body in self._lives else self._arrival_rate)
        ]
        if not arriving and len(killed) == len(veterans):
            # An empty list of agents would end the episode while the wrapped env goes on.
            if killed:
                killed.pop(self._rng.integers(len(killed)))
            else:
                arriving = absent[:1]
        for body in arriving:
            self._admit(body)
        return killed

    def _admit(self, body: Hashable) -> None:
        earlier = self._lives.get(body, 0)
        agent = f"{body}.{earlier}" if earlier and self._fresh_ids else body
        self._lives[body] = earlier + 1
        self._present[body], self._bodies[agent] = agent, body

    def _shown(self, values: ByAgent) -> ByAgent:
        return {agent: values[body] for body, agent in self._present.items() if body in values}

    def _idle_action(self, body: Hashable) -> Any:
        obs, info = self._obs[body], self._infos.get(body, {})
        if self._idle is not None:
            return self._idle(body, obs, info)
        return self._random_play.action(body, self.env.action_space(body), find_mask(obs, info))


def _chance(name: str, value: float) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value <= 1:
        raise SettingsError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value

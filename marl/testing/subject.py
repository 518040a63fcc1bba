"""One raw env under test, read as the sampler reads it, but with nothing copied or mended."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from gymnasium import Space

from marl.errors import SettingsError
from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.recognise import find_driver
from marl.worlds.adapters.turn_driver import TurnDriver
from marl.worlds.codecs import find_mask
from marl.worlds.faults import Fault
from marl.worlds.source import EnvSource
from marl_envs import TERMINATED, as_pettingzoo

SpacePair = tuple[Space[Any], Space[Any]]


@dataclass(kw_only=True)
class Frame:
    """One tick. Observations and infos are the env's own objects."""

    running: bool = False
    living: list[Hashable] = field(default_factory=list)
    actors: list[Hashable] = field(default_factory=list)
    wanted: list[Hashable] = field(default_factory=list)
    """Who needs an action: the actors, and the dead that the env still asks about."""
    obs: Mapping[Any, Any] = field(default_factory=dict)
    infos: Mapping[Any, Any] = field(default_factory=dict)
    rewards: Mapping[Any, Any] = field(default_factory=dict)
    flagged: dict[Hashable, str] = field(default_factory=dict)
    """Agent -> "terminated" or "truncated"."""
    lingering: list[Hashable] = field(default_factory=list)
    """Flagged agents that the env should have stopped listing."""

    def mask(self, agent: Hashable) -> Any:
        return find_mask(self.obs.get(agent), self.infos.get(agent))


class Run:
    """One copy of the env. Its own errors pass through; a Fault means that it broke its API."""

    def __init__(self, env: Any, choose_driver: Callable[[Any], type[drivers.Driver]]) -> None:
        self.env, self._choose_driver = env, choose_driver
        self._living: dict[Hashable, None] = {}
        self.spaces: dict[Hashable, SpacePair] = {}
        """Those of each id's latest life in this episode."""
        self.frame = Frame()

    def reset(self, seed: int) -> Frame:
        self._living, self.spaces, self.frame = {}, {}, Frame()
        result = self.env.reset(seed=seed)
        self._driver = self._choose_driver(self.env)(self.env, self._living, lambda *_: None)
        if not self._read(self._driver.begin(result)).running:
            raise Fault("there are no agents after reset()")
        return self.frame

    def step(self, actions: dict[Hashable, Any]) -> Frame:
        return self._read(self._driver.step(actions))

    def _read(self, report: drivers.Report) -> Frame:
        ended, obs = report.ended, report.observations
        asked = set(self.frame.wanted)
        for agent in report.agents:
            if agent not in self._living and not (agent in ended and agent in asked):
                pair = self.spaces[agent] = self._driver.spaces(agent)
                if not all(isinstance(space, Space) for space in pair):
                    raise Fault(f"its spaces must be Gymnasium spaces, not {pair!r:.100}", agent)
        living = [agent for agent in report.agents if agent not in ended]
        self._living.clear()
        self._living.update(dict.fromkeys(living))
        self.frame = Frame(
            running=bool(living) or report.goes_on,
            living=living,
            actors=[agent for agent in living if obs.get(agent) is not None],
            wanted=[
                agent for agent in report.agents if agent in ended or obs.get(agent) is not None
            ],
            obs=obs,
            infos=report.infos,
            rewards=_of_agents(report.rewards),
            flagged={
                agent: "terminated" if flag == TERMINATED else "truncated"
                for agent, flag in _of_agents(ended).items()
            },
            lingering=self._lingering(report) if ended else [],
        )
        return self.frame

    def _lingering(self, report: drivers.Report) -> list[Hashable]:
        listed = [] if self._driver.keeps_dead else report.agents
        if isinstance(self._driver, TurnDriver):  # Its report leaves them out.
            flagged = drivers.endings(self.env.terminations, self.env.truncations)
            listed = [agent for agent in self.env.agents if agent in flagged]
        return [agent for agent in listed if agent in report.ended]


def _of_agents(values: Mapping[Any, Any]) -> dict[Hashable, Any]:
    return {key: value for key, value in values.items() if not drivers.is_extra_key(key)}


class Subject:
    """Anything that EnvSource takes, or an env that is already made."""

    def __init__(self, env: Any, env_args: Mapping[str, Any] | None) -> None:
        self.made = styles.is_env(env) and not isinstance(env, type)
        if self.made and env_args:
            raise SettingsError("env_args cannot be given to an env that is already made")
        self._source = EnvSource((lambda: env) if self.made else env, env_args)
        self.name = type(env).__name__ if self.made else self._source.name
        self.reference = None if self.made else self._source.reference
        self._gymnasium_driver = cache(self._try_gymnasium_env)

    @contextmanager
    def open(self) -> Iterator[Run]:
        with self._copy() as env:
            if styles.env_style(env) == "gymnasium":
                # Now, because it may play this very env. If it raises, it will again in a reset.
                with suppress(Exception):
                    self._gymnasium_driver()
            yield Run(env, self._choose_driver)

    def _choose_driver(self, env: Any) -> type[drivers.Driver]:
        if styles.env_style(env) == "gymnasium":
            return self._gymnasium_driver()
        return find_driver(env, None, self._copy)

    @contextmanager
    def _copy(self) -> Iterator[Any]:
        env = self._source.make()
        if styles.env_style(env) == "native":
            env = as_pettingzoo(env)
        try:
            yield env
        finally:
            if not self.made:
                styles.close_env(env)

    def _try_gymnasium_env(self) -> type[drivers.Driver]:
        """Only observations and rewards tell whether such an env has one agent or several."""
        with self._copy() as env:
            return find_driver(env, env.reset(seed=0), lambda: nullcontext(env))

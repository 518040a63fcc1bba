"""One raw env under test, read as the sampler reads it, but with nothing copied or mended."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space

from marl.errors import SettingsError
from marl.testing.findings import Oddity
from marl.testing.turn_rewards import RewardAudit
from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.recognise import first_reset
from marl.worlds.adapters.turns import TurnDriver
from marl.worlds.codecs import ActionCodec, find_mask
from marl.worlds.faults import Fault
from marl.worlds.mask_forms import MaskChoice
from marl.worlds.masks import MaskReader
from marl.worlds.source import EnvSource
from marl_envs import TERMINATED, as_pettingzoo

SpacePair = tuple[Space[Any], Space[Any]]

_STYLES: dict[type[drivers.Driver], str] = {drivers.ParallelDriver: "parallel", TurnDriver: "aec"}
Watcher = Callable[[str], object]
"""Is told the name of each method of the env, just before it is called."""


@dataclass(kw_only=True)
class Frame:
    """One tick. Observations and infos are the env's own objects."""

    style: str = ""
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
    were_listed: Collection[Hashable] = ()
    """Who needed an action in the tick before."""
    repeated: list[Hashable] = field(default_factory=list)
    """Listed more than once."""
    observed: list[Hashable] = field(default_factory=list)
    unlisted: list[Hashable] = field(default_factory=list)
    """Observed, but not listed."""
    masks: dict[Hashable, Any] = field(default_factory=dict)
    """The actors' action masks, as the sampler finds them."""

    def parent(self, agent: Hashable) -> Hashable:
        """The parent in the agent's info. One that cannot be an id is given as text."""
        info = self.infos.get(agent)
        parent = info.get("parent") if isinstance(info, Mapping) else None
        try:
            hash(parent)
        except TypeError:
            return repr(parent)
        return drivers.plain_id(parent)

    def mask(self, agent: Hashable) -> Any:
        if agent in self.masks:
            return self.masks[agent]
        return find_mask(self.obs.get(agent), self.infos.get(agent))


class _WatchedSteps:
    """A parallel env that keeps what its last step returned. Drivers pass on only some of that."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.returned: Any = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, actions: Any) -> Any:
        self.returned = self._env.step(actions)
        return self.returned


class EnvCopy:
    """One copy of the env. Its own errors pass through; a Fault means that it broke its API."""

    def __init__(self, env: Any, mask: MaskChoice | None = None, watch: Watcher = bool) -> None:
        self.env, self.mask, self._before_call = env, mask, watch
        self.oddities: list[Oddity] = []
        """Oddities that no frame shows. The checker empties the list."""
        self.samples: dict[int, list[Any]] = {}
        """By seed, the actions drawn from spaces of the env's own. Copies of an env share them."""
        self._driver_class: type[drivers.Driver] | None = None
        self._masks = MaskReader(mask, self._note_unused_mask, env)
        self._codecs: dict[Hashable, ActionCodec] = {}
        self._living: dict[Hashable, None] = {}
        self.spaces: dict[Hashable, SpacePair] = {}
        """The spaces of each id's latest life in this episode."""
        self.frame = Frame()
        self.extra_actions: dict[Hashable, Any] = {}
        """Added to each step's actions, to try whether the env wants them."""

    def reset(self, seed: int) -> Frame:
        self._living, self.spaces, self._codecs, self.frame = {}, {}, {}, Frame()
        self._before_call("reset")
        if self._driver_class is None:
            self._driver_class, result = first_reset(self.env, seed)
        else:
            result = self.env.reset(seed=seed)
        self._style = _STYLES.get(self._driver_class, "other")
        driven = self.env
        if self._style == "parallel":
            driven = _WatchedSteps(self.env)
        elif self._style == "aec":
            driven = RewardAudit(self.env, self.oddities.append)
        self._driver = self._driver_class(driven, self._living, lambda *_: None)
        self._possible = set(drivers.declared_agents(self.env))
        if not self._read(self._driver.begin(result)).running:
            raise Fault("there are no agents after reset()")
        return self.frame

    def step(self, actions: dict[Hashable, Any]) -> Frame:
        self._before_call("step")
        return self._read(self._driver.step(actions | self.extra_actions))

    def _note_unused_mask(self, topic: str, problem: str, agent: Hashable) -> None:
        if all(oddity.cause != topic for oddity in self.oddities):
            self.oddities.append(Oddity("unused-mask", agent, f"It {problem}.", topic))

    def awaited(self) -> list[Hashable]:
        """The ids in an RLlib-style env's `agents`, which it may not have observed yet."""
        lists = isinstance(getattr(self.env, "agents", None), list | tuple | set)
        hides = self._driver_class is drivers.RllibDriver
        ids = drivers.listed_agents(self.env) if lists and hides else []
        return [agent for agent in ids if isinstance(agent, str | int)]

    def action_space(self, agent: Hashable) -> Space[Any]:
        return self._driver.spaces(agent)[1]

    def may_exist(self, agent: Hashable) -> bool:
        """Whether `possible_agents` has the agent, if there is such a list. It may grow."""
        if self._possible and agent not in self._possible:
            self._possible = set(self.env.possible_agents)
        return not self._possible or agent in self._possible

    def dicts_without(self, agent: Hashable) -> list[str]:
        """The dicts that lack the agent in this tick, though PettingZoo looks it up there."""
        if self._style == "aec":
            names = ("rewards", "_cumulative_rewards", "terminations", "truncations", "infos")
            dicts = {f"env.{name}": getattr(self.env, name, None) for name in names}
        else:
            returned = self._driver.env.returned[2:4] if self._style == "parallel" else ()
            dicts = dict(zip(("the terminations", "the truncations"), returned, strict=False))
        return [name for name, values in dicts.items() if values and agent not in values]

    def _read(self, report: drivers.Report) -> Frame:
        ended, obs = report.ended, report.observations
        asked = set(self.frame.wanted)
        for agent in report.agents:
            if agent not in self._living and not (agent in ended and agent in asked):
                pair = self.spaces[agent] = self._driver.spaces(agent)
                if not all(isinstance(space, Space) for space in pair):
                    raise Fault(f"its spaces must be Gymnasium spaces, not {pair!r:.100}", agent)
        listed = Counter(report.agents)
        living = [agent for agent in listed if agent not in ended]
        observed = [agent for agent, value in _of_agents(obs).items() if value is not None]
        self._living.clear()
        self._living.update(dict.fromkeys(living))
        self.frame = Frame(
            style=self._style,
            running=bool(living) or report.goes_on,
            living=living,
            actors=[agent for agent in living if obs.get(agent) is not None],
            wanted=[agent for agent in listed if agent in ended or obs.get(agent) is not None],
            obs=obs,
            infos=report.infos,
            rewards=_of_agents(report.rewards),
            flagged={
                agent: "terminated" if flag == TERMINATED else "truncated"
                for agent, flag in _of_agents(ended).items()
            },
            lingering=self._lingering(report) if ended else [],
            were_listed=asked,
            repeated=[agent for agent, times in listed.items() if times > 1],
            observed=observed,
            unlisted=[agent for agent in observed if agent not in listed],
        )
        for agent in self.frame.actors:
            if (codec := self._codec(agent)) and codec.mask_width:
                self.frame.masks[agent] = self._masks.read(codec, agent, obs[agent], report.infos)
        return self.frame

    def _codec(self, agent: Hashable) -> ActionCodec | None:
        space = self.spaces[agent][1]
        if agent not in self._codecs or self._codecs[agent].space is not space:
            try:
                self._codecs[agent] = ActionCodec(space)
            except SettingsError:
                return None
        return self._codecs[agent]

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

    def __init__(
        self,
        env: Any,
        env_args: Mapping[str, Any] | None,
        on_failed_close: Callable[[str], object] = warnings.warn,
        before_call: Watcher = bool,
    ) -> None:
        self.made = styles.is_env(env) and not isinstance(env, type)
        if self.made and env_args:
            raise SettingsError("env_args cannot be given to an env that is already made")
        self.source = EnvSource((lambda: env) if self.made else env, env_args)
        self.name = type(env).__name__ if self.made else self.source.name
        self.reference = None if self.made else self.source.reference
        self._on_failed_close, self._before_call = on_failed_close, before_call
        self._samples: dict[int, list[Any]] = {}

    @contextmanager
    def open(self) -> Iterator[EnvCopy]:
        self._before_call("__init__")
        env = self.source.make()
        if styles.env_style(env) == "native":
            env = as_pettingzoo(env)
        try:
            copy = EnvCopy(env, self.source.mask, self._before_call)
            copy.samples = self._samples
            yield copy
        finally:
            if not self.made:
                self._before_call("close")
                styles.close_env(env, self._on_failed_close)

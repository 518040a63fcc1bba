"""Finding an agent's action mask, wherever its env keeps it."""

import inspect
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import AECEnv

from marl.errors import SettingsError
from marl.worlds.codecs import ActionCodec, find_mask, is_mapping
from marl.worlds.faults import BadMask, Fault, Warner
from marl.worlds.mask_forms import MaskChoice, MaskForms, Unreadable, names_a_mask
from marl.worlds.styles import env_style, layers

MASK_NAMES = (
    "action_mask",
    "action_masks",
    "valid_action_mask",
    "legal_action_mask",
    "legal_actions_mask",
    "avail_actions",
    "available_actions",
    "legal_actions",
    "legal_moves",
    "valid_actions",
    "valid_moves",
)
"""Keys of observations and infos, and methods, in order of precedence."""
_NAMES = frozenset(MASK_NAMES)
_METHODS = (
    *MASK_NAMES,
    # Level-based foraging's `get_valid_actions` lists joint actions.
    *(f"get_{name}" for name in MASK_NAMES if name != "valid_actions"),
    "get_avail_agent_actions",
)
_NAMES_AN_AGENT = re.compile(r"agent|player|unit|^_?(a|i|p|id|aid|pid|idx|index|name|who)$")

Warn = Callable[[str, str, Hashable], None]
"""Takes a topic, the end of a sentence that starts "the agent ...", and that agent."""


class MaskReader:
    """Reads the masks of one env object, or of plain observations and infos if `env` is None."""

    def __init__(self, choice: MaskChoice | None, warn: Warn, env: Any = None) -> None:
        self._choice, self._warn, self._env = choice, warn, env
        self._forms = MaskForms(choice.form if choice else None)
        self._key = choice.key if choice else None
        self._turn_based = env is not None and env_style(env) == "aec"
        self._method = None if choice else next(self._methods(), None)
        self._always = choice is not None or self._method is not None
        """Whether there may be a mask even where observations are arrays and infos are empty."""
        self._found = False
        self._first_look = not self._always
        self._is_mask: dict[tuple[str, int], bool] = {}
        """By name and number of options. The first value settles it for the later ones."""

    def read(
        self, codec: ActionCodec, agent: Hashable, obs: Any, infos: Mapping[Any, Any]
    ) -> Any | None:
        """The mask as `pack_masks` takes it, or None. `infos` is by agent.

        The result may be the env's own array. A mask that cannot be understood is a Fault.
        """
        info = infos.get(agent)
        if self._choice is not None:
            return self._read_chosen(codec, agent, obs, info, infos)
        if (mask := find_mask(obs, info)) is not None:
            return self._own_mask(mask, codec, agent) if _may_be_everyones(mask, codec) else mask
        if self._first_look:
            self._warn_of_bare_mask(codec, agent, obs, info)
        for holder in (obs, info, infos):
            if is_mapping(holder) and not _NAMES.isdisjoint(holder):
                for name in MASK_NAMES:
                    if (value := holder.get(name)) is not None and (
                        mask := self._guessed(name, value, codec, agent)
                    ) is not None:
                        return mask
        if self._method is None:
            return None
        name, method = self._method
        if self._is_mask.get((name, codec.mask_width)) is False:
            return None
        try:
            value = method(agent)
        except Exception as error:
            meant = names_a_mask(name) and not isinstance(error, NotImplementedError)
            if meant or self._is_mask.get((name, codec.mask_width)):
                raise
            return self._ignore(name, f"raised {type(error).__name__}: {error}", codec, agent)
        return self._guessed(name, value, codec, agent)

    def read_all(
        self,
        codec: ActionCodec,
        agents: list[Hashable],
        observations: Sequence[Any],
        infos: Mapping[Any, Any],
        ended: Container[Hashable],
    ) -> list[Any] | None:
        """A mask or None for each agent, or just None. Most envs need no Python per agent."""
        nested = is_mapping(observations[0])
        if self._first_look:
            self._warn_of_bare_mask(codec, agents[0], observations[0], infos.get(agents[0]))
        if not (self._always or (nested and len(agents) < 3 and "action_mask" in observations[0])):
            try:
                if not nested and not any(infos.values()):
                    return None
            except ValueError:  # An array under an extra key.
                pass
            holders = [infos, *filter(None, _dicts(infos)), *(observations if nested else ())]
            try:
                names = _NAMES.intersection(chain.from_iterable(holders))
            except TypeError:  # Arrays among the observations.
                names = _NAMES
            if not names:
                return None
            if names == {"action_mask"} and "action_mask" not in infos:
                masks = list(map(find_mask, observations, map(infos.get, agents)))
                if not _may_be_everyones(masks[0], codec):
                    return masks
        return [
            (self.read_final if agent in ended else self.read)(codec, agent, obs, infos)
            for agent, obs in zip(agents, observations, strict=True)
        ]

    def read_final(
        self, codec: ActionCodec, agent: Hashable, obs: Any, infos: Mapping[Any, Any]
    ) -> Any | None:
        """For a life that has ended, about which the env may no longer be able to answer."""
        mask = None if self._choice else find_mask(obs, infos.get(agent))
        if mask is not None and not _may_be_everyones(mask, codec):
            return mask
        state = self._warn, self._env, self._method, self._is_mask
        self._warn, self._is_mask = lambda *_: None, dict(self._is_mask)
        if self._turn_based:  # Its methods now speak of the next mover, or of nobody.
            self._env = self._method = None
        try:
            return self.read(codec, agent, obs, infos)
        except Exception:
            return None
        finally:
            self._warn, self._env, self._method, self._is_mask = state

    def _warn_of_bare_mask(self, codec: ActionCodec, agent: Hashable, obs: Any, info: Any) -> None:
        """Point out what looks like a mask, in a place where it may mean something else."""
        self._first_look = False
        keys = {k: v for each in (info, obs) if is_mapping(each) for k, v in each.items()}
        if not _NAMES.isdisjoint(keys):
            return
        # Some envs keep legal actions under "mask", and others which entities are in view.
        candidates = {"'mask'": keys.get("mask")}
        for name in filter(names_a_mask, MASK_NAMES):
            for key, part in obs.items() if is_mapping(obs) else ():
                if is_mapping(part):
                    candidates[f"lambda obs: obs[{key!r}][{name!r}]"] = part.get(name)
            for layer in layers(self._env):
                if inspect.getattr_static(layer, name, None) is not None:
                    with suppress(Exception):
                        candidates[repr(name)] = self._own_mask(getattr(layer, name), codec, agent)
        for choice, value in candidates.items():
            if isinstance(value, list | np.ndarray):
                with suppress(ValueError):
                    codec.pack_masks([value])
                    problem = (
                        "has a mask with a flag for each action, in a place where it may mean "
                        "other things, so it is not used. If it tells the legal actions, pass "
                        f"mask={choice}"
                    )
                    self._warn("bare mask", problem, agent)

    def _read_chosen(
        self, codec: ActionCodec, agent: Hashable, obs: Any, info: Any, infos: Mapping[Any, Any]
    ) -> Any | None:
        assert self._choice is not None
        if self._key is None:
            value = self._choice.call(obs=obs, info=info or {}, env=self._env, agent=agent)
        elif (value := self._look_up(self._key, agent, (obs, info, infos))) is None:
            if not self._found:
                keys = [key for each in (obs, info) if is_mapping(each) for key in each]
                problem = (
                    f"has nothing under mask={self._key!r} in its observation, its info or the "
                    f"env (the keys are {keys!r:.200}), so it may choose illegal actions"
                )
                self._warn("missing mask", problem, agent)
            return find_mask(obs, info)
        if value is None:
            return None
        self._found = True
        try:
            return self._flags(self._key or "mask=", value, codec, agent)
        except Unreadable as error:
            raise BadMask(f"the action mask from {self._choice} {error}", agent) from None

    def _look_up(self, key: str, agent: Hashable, holders: tuple[Any, ...]) -> Any:
        for holder in holders:
            if isinstance(holder, Mapping) and (value := holder.get(key)) is not None:
                return value
        if self._method is None:
            for layer in layers(self._env):
                if _has_method(layer, key):
                    self._method = key, self._by_agent(key, getattr(layer, key))
                    break
                if key in getattr(layer, "__dict__", ()) or hasattr(type(layer), key):
                    return getattr(layer, key)
        return self._method[1](agent) if self._method else None

    def _guessed(self, name: str, value: Any, codec: ActionCodec, agent: Hashable) -> Any | None:
        """The user did not ask for this name, so it may hold something else, such as a count."""
        is_mask = self._is_mask.get((name, codec.mask_width))
        if value is None or is_mask is False:
            return None
        try:
            mask = self._flags(name, value, codec, agent)
        except Unreadable as error:
            if is_mask or (names_a_mask(name) and not np.isscalar(value)):
                raise BadMask(
                    f"the action mask from `{name}` {error}. If it is no mask, pass `mask=`, a "
                    "function that gives the mask or None",
                    agent,
                ) from None
            return self._ignore(name, str(error), codec, agent)
        if mask is not None:
            self._is_mask[name, codec.mask_width] = True
        return mask

    def _ignore(self, name: str, reason: str, codec: ActionCodec, agent: Hashable) -> Any:
        """For good: a later value that happens to fit, such as one (row, column), is no mask."""
        self._is_mask[name, codec.mask_width] = False
        problem = (
            f"has a `{name}` that is not used as its action mask, because it {reason}. If some "
            "actions are illegal, pass `mask=`, a function that gives the mask"
        )
        self._warn(f"unreadable {name}", problem, agent)

    def _flags(self, name: str, value: Any, codec: ActionCodec, agent: Hashable) -> Any | None:
        value = self._own_mask(value, codec, agent)
        return None if value is None else self._forms.flags(name, value, codec, agent)

    def _own_mask(self, value: Any, codec: ActionCodec, agent: Hashable) -> Any:
        """One agent's mask, where the value holds everyone's: by id, or in their order."""
        if isinstance(value, Mapping):
            of_agents = agent in value or any(other in value for other in self._agents(None))
            return value.get(agent) if of_agents else value
        if not _is_nested(value):
            return value
        if agent not in (agents := self._agents(len(value))) and self._is_gymnasium():
            agents = [f"agent_{number}" for number in range(len(value))]
        if agent not in agents:
            return value
        with suppress(ValueError):  # A board, or the parts of a MultiDiscrete action.
            codec.pack_masks([value])
            if not isinstance(codec.space, Discrete) or np.isin(value, (0, 1)).all():
                return value
        own = value[agents.index(agent)]
        # As many (row, column) pairs as agents, or the two arrays of `np.nonzero(board)`.
        coordinates = not isinstance(value, list) or isinstance(own, tuple)
        if coordinates and codec.discrete and len({*map(len, value)}) == 1:
            by_position = isinstance(value, tuple) and self._is_gymnasium()
            return own if by_position or np.size(own) == codec.mask_width else value
        return own

    def _agents(self, count: int | None) -> list[Hashable]:
        """The env's list of agents that is this long, or its longest."""
        for name in ("possible_agents", "agents"):
            agents: Any = getattr(self._env, name, None)
            fits = isinstance(agents, list | tuple | range | np.ndarray) and count in (
                None,
                len(agents),
            )
            if fits and all(isinstance(agent, str | int | tuple | np.generic) for agent in agents):
                return list(agents)
        return []

    def _is_gymnasium(self) -> bool:
        return self._env is not None and env_style(self._env) == "gymnasium"

    def _methods(self) -> Iterator[tuple[str, Callable[[Hashable], Any]]]:
        for layer in layers(self._env):
            named = filter(set(object.__dir__(layer)).__contains__, _METHODS)  # A quick sieve.
            for name in filter(partial(_has_method, layer), named):
                method = getattr(layer, name)
                names = [parameter.name for parameter in _required(method)]
                # Without an agent, a turn-based env inside a parallel one speaks of its mover.
                misleads = not names and isinstance(layer, AECEnv) and not self._turn_based
                if len(names) <= 1 and all(map(_NAMES_AN_AGENT.search, names)) and not misleads:
                    yield name, self._by_agent(name, method)

    def _by_agent(self, name: str, method: Callable[..., Any]) -> Callable[[Hashable], Any]:
        parameters = _required(method) or [
            first for first in _parameters(method)[:1] if _NAMES_AN_AGENT.search(first.name)
        ]
        if not parameters:
            return lambda _: method()
        first = parameters[0]
        by_position = first.annotation in (int, "int") or first.name.endswith(("idx", "index"))
        if by_position or name == "get_avail_agent_actions":
            return lambda agent: method(self._position(agent))
        return method

    def _position(self, agent: Hashable) -> Hashable:
        if isinstance(agent, int):
            return agent
        if agent in (agents := self._agents(None)) or not self._is_gymnasium():
            return agents.index(agent)
        return int(str(agent).rpartition("_")[2])


def _dicts(infos: Mapping[Any, Any]) -> Iterable[Any]:
    if countOf(map(type, infos.values()), dict) == len(infos):
        return infos.values()
    return [info for info in infos.values() if is_mapping(info)]


def _has_method(layer: Any, name: str) -> bool:
    """Judged without running a property, or a wrapper's forwarding."""
    found = inspect.getattr_static(layer, name, None)
    return callable(found) or isinstance(found, classmethod)


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _required(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return [parameter for parameter in _parameters(method) if parameter.default is parameter.empty]


def _may_be_everyones(mask: Any, codec: ActionCodec) -> bool:
    if type(mask) is np.ndarray:
        return codec.discrete and mask.size > codec.mask_width
    return codec.discrete and (is_mapping(mask) or _is_nested(mask))


def _is_nested(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 1
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and isinstance(value[0], list | tuple | set | np.ndarray)
    )


class LooseMaskReader(MaskReader):
    """For the user's own loop, where there is no world or tick to name in a message."""

    def __init__(self, mask: Any = None, env: Any = None) -> None:
        super().__init__(MaskChoice.of(mask), self._warn_once, env)
        self._warner = Warner()

    def _warn_once(self, topic: str, problem: str, agent: Hashable) -> None:
        self._warner.once(topic, f"the agent {'' if agent is None else f'{agent!r} '}{problem}")

    def mask(
        self, codec: ActionCodec, agent: Hashable, obs: Any, infos: Mapping[Any, Any]
    ) -> Any | None:
        if not codec.mask_width:
            return None
        try:
            return self.read(codec, agent, obs, infos)
        except Fault as fault:
            raise SettingsError(f"agent {agent!r}: {fault}") from None
        finally:
            self._warner.flush()

    def count_choices(self, obs: Any, info: Any) -> int | None:
        """The size of a Discrete space, where an array that can only be flags tells it."""
        for name in [self._key] if self._key else MASK_NAMES:
            for holder in (obs, info):
                if isinstance(holder, dict) and isinstance(value := holder.get(name), np.ndarray):
                    form = self._choice.form if self._choice else None
                    by_name = "mask" in name or "avail_" in name or value.dtype.itemsize == 1
                    return value.size if form == "flags" or (not form and by_name) else None
        return None

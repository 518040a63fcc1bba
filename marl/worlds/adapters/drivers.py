"""One driver for each style of env that steps everyone at once. All give the same `Report`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from marl.worlds.faults import OLD_API, Fault
from marl_envs.ticks import TERMINATED, TRUNCATED

ByAgent = dict[Any, Any]

_PLAIN_IDS = frozenset({str, int, tuple})


class Report(NamedTuple):
    """What an env said in one tick. The mappings may be the env's own, and may lack any agent."""

    agents: list[Hashable]
    """Who is listed. One that is also in `ended` lingers, and needs a filler action."""
    observations: ByAgent
    rewards: ByAgent
    ended: dict[Hashable, int]
    """TERMINATED or TRUNCATED, for the flagged only."""
    infos: ByAgent
    goes_on: bool = False
    """The episode is not over, even if nobody is left."""


class Driver(ABC):
    keeps_dead: ClassVar[bool] = False
    """Whether it is this style's convention to ask actions of the dead."""

    def __init__(self, env: Any, living: ByAgent, warn: Callable[[str, str, Any], None]) -> None:
        self.env = env
        self.living = living
        self.warn = warn

    @abstractmethod
    def begin(self, result: Any) -> Report:
        """Read the env after its `reset` returned `result`."""

    @abstractmethod
    def step(self, actions: dict[Hashable, Any]) -> Report: ...

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        seen, done = self.env.observation_space, self.env.action_space
        if callable(seen) and callable(done):
            return seen(agent), done(agent)
        return _spaces_in_attributes(self.env, agent)

    def mover(self) -> Hashable:
        """The agent to name when the env raises, if there is one."""
        return None


def in_fixed_order(agents: Iterable[Hashable]) -> list[Hashable]:
    """An order that ignores how a dict or set was filled. Ids may mix types, so it uses text."""
    return sorted(agents, key=lambda agent: (len(str(agent)), str(agent), isinstance(agent, str)))


def listed_agents(env: Any) -> list[Hashable]:
    given = env.agents
    agents = in_fixed_order(given) if isinstance(given, set | frozenset) else list(given)
    # A numpy number compared with a tuple id would give an array.
    return agents if _PLAIN_IDS.issuperset(map(type, agents)) else [*map(plain_id, agents)]


def plain_id(agent: Hashable) -> Hashable:
    """The Python value of a numpy id. It is equal, and has the same hash."""
    return agent.item() if isinstance(agent, np.generic) else agent


def endings(terminations: ByAgent, truncations: ByAgent) -> dict[Hashable, int]:
    ended: dict[Hashable, int] = {}
    try:
        if any(truncations.values()):
            ended = dict.fromkeys(compress(truncations, truncations.values()), TRUNCATED)
        if any(terminations.values()):
            ended.update(dict.fromkeys(compress(terminations, terminations.values()), TERMINATED))
    except ValueError:
        raise Fault("a termination or truncation flag is an array, not a bool") from None
    return ended


_RESET = ("observations", "infos")
_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


def _unpack(result: Any, method: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        sized = isinstance(result, tuple | list)
        is_old = result is not None if method == "reset" else sized and len(result) == 4
        hint = f". {OLD_API}" if is_old else ""
        raise Fault(f"{method}() must return ({', '.join(names)}), but it returned {got}{hint}")
    if method == "reset" and _is_numeric(result[1]):  # An observation that happens to be a pair.
        raise Fault(f"reset() must return ({', '.join(names)}), but it gave no infos. {OLD_API}")
    return tuple(result)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and _is_numeric(value[0])
    return isinstance(value, int | float | np.ndarray | np.number)


def unpack_reset(result: Any) -> tuple[Any, ...]:
    return _unpack(result, "reset", _RESET)


def _unpack_dicts(result: Any, method: str, names: tuple[str, ...]) -> tuple[ByAgent, ...]:
    if type(result) is tuple and [*map(type, result)] == [dict] * len(names):
        return result
    values = _unpack(result, method, names)
    for name, value in zip(names, values, strict=True):
        if value is not None and not isinstance(value, Mapping):
            raise Fault(f"{method}() must give its {name} as a dict by agent, not {value!r:.80}")
    return tuple(dict(value or {}) for value in values)


class ParallelDriver(Driver):
    def begin(self, result: Any) -> Report:
        observations, infos = _unpack_dicts(result, "reset", _RESET)
        self._dead: list[Hashable] = []
        return Report(listed_agents(self.env), observations, {}, {}, infos)

    def step(self, actions: dict[Hashable, Any]) -> Report:
        result = _unpack_dicts(self.env.step(actions), "step", _STEP)
        observations, rewards, terminations, truncations, infos = result
        agents, ended = listed_agents(self.env), endings(terminations, truncations)
        for agent in self._dead:
            # A dead agent that is listed, but not mentioned, has not come back.
            mentioned = agent in terminations or agent in truncations
            if not mentioned and observations.get(agent) is None:
                ended[agent] = TERMINATED
        self._dead = list(filter(ended.__contains__, agents)) if ended else []
        return Report(agents, observations, rewards, ended, infos)


class RllibDriver(Driver):
    """Whoever has an observation acts. A life lasts until its own flag or `__all__`."""

    def begin(self, result: Any) -> Report:
        observations, infos = _unpack_dicts(result, "reset", _RESET)
        return Report(self._newcomers(observations), observations, {}, {}, infos)

    def step(self, actions: dict[Hashable, Any]) -> Report:
        values = list(_unpack(self.env.step(actions), "step", _STEP))
        # A Gymnasium env with dicts by agent often has one reward, or one flag, for all of them.
        for index, keys in ((1, self.living), (2, ["__all__"]), (3, ["__all__"])):
            if isinstance(values[index], int | float | np.number | np.bool_):
                values[index] = dict.fromkeys(keys, values[index])
        result = _unpack_dicts(tuple(values), "step", _STEP)
        observations, rewards, terminations, truncations, infos = result
        ended = endings(terminations, truncations)
        agents = [*self.living, *self._newcomers(observations)]
        if for_all := ended.get("__all__"):
            for agent in agents:
                ended.setdefault(agent, for_all)
        agents = [agent for agent in agents if agent not in ended]
        return Report(agents, observations, rewards, ended, infos)

    def _newcomers(self, observations: ByAgent) -> list[Hashable]:
        return in_fixed_order(
            plain_id(agent)
            for agent in observations.keys() - self.living.keys()
            if not is_extra_key(agent) and observations[agent] is not None
        )

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        return _spaces_in_attributes(self.env, agent)


def _spaces_in_attributes(env: Any, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
    """An agent's spaces from a table, a getter, or an attribute that all agents share."""
    seen, done = (getattr(env, f"{side}_space", None) for side in ("observation", "action"))
    # A Dict space is either one agent's own, or holds a space for each agent.
    keyed = all(isinstance(s, dict | spaces.Dict) and agent in s.keys() for s in (seen, done))  # noqa: SIM118

    def find(side: str, shared: Any) -> Any:
        table = getattr(env, f"{side}_spaces", None)
        if isinstance(listed := table or shared, list | tuple):
            return listed[(declared_agents(env) or [*range(len(listed))]).index(agent)]
        if table and agent in table.keys():  # noqa: SIM118 (`in` tests membership of a Dict space)
            return table[agent]
        if keyed or (isinstance(shared, dict) and agent in shared):
            return shared[agent]
        if getter := getattr(env, f"get_{side}_space", None):
            return getter(agent)
        return shared(agent) if callable(shared) else shared

    return find("observation", seen), find("action", done)


def numbered_agents(count: int) -> list[Hashable]:
    return [f"agent_{number}" for number in range(count)]


def declared_agents(env: Any) -> list[Hashable]:
    """The env's `possible_agents`, if it has any."""
    agents = getattr(env, "possible_agents", None)
    return [] if agents is None else list(agents)


def is_extra_key(key: Hashable) -> bool:
    """Whether a key of an env's dicts stands for the whole env, not for an agent."""
    return isinstance(key, str) and key in ("common", "__common__", "__all__", "__env__")


class SingleAgentDriver(Driver):
    AGENT = "agent_0"

    def begin(self, result: Any) -> Report:
        observation, info = _unpack(result, "reset", ("observation", "info"))
        return self._report(observation, 0.0, False, False, info)

    def step(self, actions: dict[Hashable, Any]) -> Report:
        return self._report(*_unpack(self.env.step(actions[self.AGENT]), "step", _STEP))

    def _report(self, *values: Any) -> Report:
        observations, rewards, terminations, truncations, infos = ({self.AGENT: v} for v in values)
        ended = endings(terminations, truncations)
        if values[0] is None and not ended:
            raise Fault("the observation is None", self.AGENT)
        return Report([] if ended else [self.AGENT], observations, rewards, ended, infos)

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def mover(self) -> Hashable:
        return self.AGENT


class TupleDriver(Driver):
    """A Gymnasium env whose Tuple spaces have one part for each agent."""

    keeps_dead = True

    def begin(self, result: Any) -> Report:
        observations, info = _unpack(result, "reset", _RESET)
        self._agents = self._ids(observations)
        return self._report(observations, 0.0, False, False, info)

    def _ids(self, observations: Any) -> list[Hashable]:
        return numbered_agents(len(self.env.action_space))

    def step(self, actions: dict[Hashable, Any]) -> Report:
        joint = self._joint(list(map(actions.get, self._agents)))
        return self._report(*_unpack(self.env.step(joint), "step", _STEP))

    def _joint(self, actions: list[Any]) -> Any:
        return tuple(actions)

    def _report(self, *values: Any) -> Report:
        observations, rewards, terminations, truncations, infos = map(self._split, _STEP, values)
        info = values[-1]
        if isinstance(info, Mapping) and info.get("action_mask") is not None:
            masks = self._split("action masks", info["action_mask"])
            infos = {agent: {**info, "action_mask": mask} for agent, mask in masks.items()}
        ended = endings(terminations, truncations)
        return Report(self._agents, observations, rewards, ended, infos)

    def _split(self, name: str, value: Any) -> ByAgent:
        """One value for each agent, from a sequence of them or from one that all share."""
        if not is_sequence(value):
            return dict.fromkeys(self._agents, value)
        if len(value) != len(self._agents):
            raise Fault(f"there are {len(value)} {name} for {len(self._agents)} agents")
        return dict(zip(self._agents, value, strict=True))

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        index = self._agents.index(agent)
        return self.env.observation_space[index], self.env.action_space[index]


class ListDriver(TupleDriver):
    """An env that gives a list per agent. It declares one agent's spaces, or a list of spaces."""

    def _ids(self, observations: Any) -> list[Hashable]:
        if not is_sequence(observations):
            raise Fault(f"reset() must give an observation per agent, not {observations!r:.80}")
        self._first_observations = observations
        declared = [*map(plain_id, declared_agents(self.env))]
        return (
            declared if len(declared) == len(observations) else numbered_agents(len(observations))
        )

    def _joint(self, actions: list[Any]) -> Any:
        return joint_action(actions, self._first_observations)

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        index = self._agents.index(agent)
        seen, done = (
            side[index] if isinstance(side, list | tuple) else side
            for side in declared_spaces(self.env)
        )
        return seen, done


class StackDriver(TupleDriver):
    """A Gymnasium env whose spaces have a row for each agent, such as MultiDiscrete([5, 5, 5])."""

    def _ids(self, observations: Any) -> list[Hashable]:
        return numbered_agents(len(observations))

    def _joint(self, actions: list[Any]) -> Any:
        space = self.env.action_space
        return tuple(actions) if isinstance(space, spaces.Tuple) else np.array(actions, space.dtype)

    def spaces(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        index = self._agents.index(agent)
        return rows_of(self.env.observation_space)[index], rows_of(self.env.action_space)[index]


def rows_of(space: Any) -> list[Space[Any]]:
    """The space along its first axis, or nothing if it cannot be split so."""
    if isinstance(space, spaces.Box) and len(space.shape) > 1:
        bounds = zip(space.low, space.high, strict=True)
        return [spaces.Box(low, high, dtype=space.low.dtype.type) for low, high in bounds]
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete) and space.shape != ():
        return [
            space[index] for index in range(len(space) if space.shape is None else space.shape[0])
        ]
    return []


def declared_spaces(env: Any) -> list[Any]:
    """The observation space and the action space. Either may be a list, with a space per agent."""
    sides = []
    for name in ("observation_space", "action_space"):
        several = getattr(env, f"{name}s", None)
        sides.append(several if isinstance(several, list | tuple) else getattr(env, name, None))
    return sides


def joint_action(actions: list[Any], observations: Any) -> Any:
    """An env that stacks its observations computes on arrays, and gets one back."""
    stacks = isinstance(observations, np.ndarray) and len({*map(np.shape, actions)}) == 1
    return np.array(actions) if stacks else actions


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)

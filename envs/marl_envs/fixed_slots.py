"""A dynamic population, shown as a fixed one."""

from collections.abc import Hashable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray
from pettingzoo import AECEnv, ParallelEnv

from marl_envs.settings import whole

MAX_SLOTS = 1_000_000
_Infos = dict[str, dict[str, Any]]
_Spaces = tuple[Space[Any], Space[Any]]


@dataclass
class _Block:
    """The slots of the agents whose ids start with one prefix."""

    prefix: str
    slots: range
    spaces: _Spaces
    free: list[int]
    """A heap, so that a newborn takes the lowest free slot."""
    blank_obs: Any
    open_mask: Any = None
    """Allows every action. Known once the env has put a mask in an info."""


class FixedSlots(ParallelEnv[str, Any, Any]):  # type: ignore[misc]
    """Shows a parallel env whose agents come and go as slots that last the whole episode.

    An agent holds a slot from its birth up to and including the tick of its end, which carries
    its final reward and observation. A slot's info says who holds it and what just happened.

    Args:
        env: If it has no `possible_agents`, it is reset once here, to learn its spaces.
        slots: How many: `slot_0`, `slot_1`, ... If agents differ in their spaces, give a number
            per id prefix instead: `{"prey": 50, "predator": 10}` makes `prey_slot_0`, ...
    """

    _lingering: dict[Hashable, None]
    """Ended agents that the env still lists, and may want an action for."""

    def __init__(self, env: ParallelEnv[Any, Any, Any], slots: int | Mapping[str, int]) -> None:
        if isinstance(env, AECEnv | type) or not hasattr(env, "step"):
            raise TypeError(f"FixedSlots wraps an instance of a parallel env, not {env!r}")
        counts = dict(slots) if isinstance(slots, Mapping) else {"": slots}
        if not counts or not all(isinstance(prefix, str) for prefix in counts):
            raise ValueError(f"slots must be a number or {{id prefix: number}}, not {slots!r}")
        self.env = env
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        if hasattr(env, "state_space"):
            self.state_space = env.state_space
        self.possible_agents: list[str] = []
        self.agents: list[str] = []

        self._prefixes = sorted(counts, key=len, reverse=True)
        if not (known := getattr(env, "possible_agents", None)):
            env.reset()
            known = env.agents
        examples = {self._prefix_of(agent): agent for agent in reversed(list(known))}
        self._blocks: dict[str, _Block] = {}
        self._block_by_name: dict[str, _Block] = {}
        for prefix, count in counts.items():
            self._add_block(prefix, whole("slots", count, 1, MAX_SLOTS), examples)
        self._clear()

    @property
    def alive(self) -> NDArray[np.bool_]:
        """Which slots hold a living agent, in the order of `possible_agents`."""
        mask = np.zeros(len(self.possible_agents), np.bool_)
        mask[list(self._living.values())] = True
        return mask

    def observation_space(self, agent: str) -> Space[Any]:
        return self._block_by_name[agent].spaces[0]

    def action_space(self, agent: str) -> Space[Any]:
        return self._block_by_name[agent].spaces[1]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], _Infos]:
        self._clear()
        observations, infos = self.env.reset(seed=seed, options=options)
        born = self._seat(list(self.env.agents))
        self.agents = list(self.possible_agents)
        return self._show(self._living, born, observations, infos)

    def step(
        self, actions: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, float], dict[str, bool], dict[str, bool], _Infos]:
        observations, rewards, terminations, truncations, infos = self.env.step(
            self._env_actions(actions)
        )
        self.agents = []  # Stays so if seating fails, because the episode cannot go on.
        flagged = {a for flags in (terminations, truncations) for a, flag in flags.items() if flag}
        # An ended agent that stays listed is back only once it is observed without a flag.
        self._lingering = {
            agent: None
            for agent in self.env.agents
            if agent in flagged or (agent in self._lingering and agent not in observations)
        }
        present = dict.fromkeys(a for a in self.env.agents if a not in self._lingering)
        born = self._seat([agent for agent in present if agent not in self._living])
        holders = dict(self._living)
        names = self.possible_agents
        slot_rewards, ended = dict.fromkeys(names, 0.0), {}
        for agent, slot in holders.items():
            slot_rewards[names[slot]] = float(rewards.get(agent, 0.0))
            if agent not in present:
                ended[names[slot]] = "terminated" if terminations.get(agent) else "truncated"
                heappush(self._block_by_name[names[slot]].free, self._living.pop(agent))

        shown, slot_infos = self._show(holders, born, observations, infos)
        stray = sum(float(r) for a, r in rewards.items() if a not in holders and a != "__all__")
        for name, info in slot_infos.items():
            info.update(ended=ended.get(name), stray_reward=float(stray))
        over = not self._living
        self.agents = [] if over else list(names)
        truncated = {name: over and ended.get(name) == "truncated" for name in names}
        terminated = {name: over and not truncated[name] for name in names}
        return shown, slot_rewards, terminated, truncated, slot_infos

    def state(self) -> NDArray[Any]:
        return np.asarray(self.env.state())

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _add_block(self, prefix: str, count: int, examples: Mapping[str, Hashable]) -> None:
        stem = f"{prefix.rstrip('_')}_" if prefix else ""
        try:
            pair = self._spaces_of(examples.get(prefix, f"{stem}0"))
        except (LookupError, ValueError) as error:
            raise ValueError(
                f"slots names the prefix {prefix!r}, but the env has no such agent at the start, "
                f"and no spaces for '{stem}0'"
            ) from error
        slots = range(len(self.possible_agents), len(self.possible_agents) + count)
        self._blocks[prefix] = block = _Block(prefix, slots, pair, [], _blank(pair[0]))
        names = [f"{stem}slot_{number}" for number in range(count)]
        if names[0] in self._block_by_name:
            raise ValueError(f"slots has two prefixes that both make the name {names[0]!r}")
        self.possible_agents += names
        self._block_by_name.update(dict.fromkeys(names, block))

    def _clear(self) -> None:
        self.agents = []
        self._living: dict[Hashable, int] = {}
        self._acting: list[Hashable] = []
        self._lingering = {}
        for block in self._blocks.values():
            block.free = list(block.slots)

    def _spaces_of(self, agent: Hashable) -> _Spaces:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def _prefix_of(self, agent: Hashable) -> str:
        for prefix in self._prefixes:
            if str(agent).startswith(prefix):
                return prefix
        raise ValueError(f"{agent!r} has no slot: its id starts with none of {self._prefixes}")

    def _seat(self, newborns: list[Hashable]) -> set[Hashable]:
        for agent in newborns:
            block = self._blocks[self._prefix_of(agent)]
            if (found := self._spaces_of(agent)) != block.spaces:
                raise ValueError(
                    f"{agent!r} has the spaces {found}, but its slots have {block.spaces}. Give "
                    "each kind of agent its own slots by id prefix: slots={'prey': 50, ...}"
                )
            if not block.free:
                which = f" for {block.prefix!r}" if block.prefix else ""
                raise RuntimeError(
                    f"{agent!r} was born, but all {len(block.slots)} slots{which} are taken (an "
                    "agent keeps its slot through the tick in which it ends). Give FixedSlots more"
                )
            self._living[agent] = heappop(block.free)
        return set(newborns)

    def _env_actions(self, actions: Mapping[str, Any]) -> dict[Hashable, Any]:
        if not self.agents:
            raise RuntimeError("No episode is under way: call reset() before step()")
        chosen = {agent: _blank(self.env.action_space(agent)) for agent in self._lingering}
        for agent in self._acting:
            name = self.possible_agents[self._living[agent]]
            if name not in actions:
                raise ValueError(f"{name} holds {agent!r}, who must act, but was given no action")
            chosen[agent] = actions[name]
        return chosen

    def _show(
        self,
        holders: Mapping[Hashable, int],
        born: set[Hashable],
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> tuple[dict[str, Any], _Infos]:
        """Every slot's observation and info. Also notes who must act next."""
        self._acting = [agent for agent in self._living if agent in observations]
        agent_by_name = {self.possible_agents[slot]: agent for agent, slot in holders.items()}
        shown, slot_infos = {}, {}
        for name, block in self._block_by_name.items():
            agent = agent_by_name.get(name)
            alive, observed = agent in self._living, agent in observations
            shown[name] = observations[agent] if observed else deepcopy(block.blank_obs)
            info = dict(infos.get(agent, ()))
            if block.open_mask is None and "action_mask" in info:
                block.open_mask = _opened(info["action_mask"])
            info.update(agent=agent, alive=alive, acts=alive and observed, born=agent in born)
            slot_infos[name] = info
        # Tools sample an action for every slot, and an absent or empty mask breaks them.
        for name, info in slot_infos.items():
            if not info["acts"] and (mask := self._block_by_name[name].open_mask) is not None:
                info["action_mask"] = deepcopy(mask)
        return shown, slot_infos


def _blank(space: Space[Any]) -> Any:
    """The member of the space nearest to zero, except that an action mask allows everything."""
    if isinstance(space, spaces.Box):
        return np.asarray(np.clip(0, space.low, space.high), space.dtype)
    if isinstance(space, spaces.Discrete):
        return int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.copy()
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype)
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space.spaces))
    if isinstance(space, spaces.Dict):
        parts = {key: _blank(part) for key, part in space.spaces.items()}
        return {key: _opened(part) if key == "action_mask" else part for key, part in parts.items()}
    if isinstance(space, spaces.Sequence):
        return create_empty_array(space.feature_space, n=0) if space.stack else ()
    stand_in = deepcopy(space)  # Sampling must not disturb the env's own stream.
    stand_in.seed(0)
    return stand_in.sample()


def _opened(mask: Any) -> Any:
    """A mask of the same form that allows every action."""
    if isinstance(mask, dict):
        return {key: _opened(part) for key, part in mask.items()}
    if isinstance(mask, tuple):
        return tuple(map(_opened, mask))
    return None if mask is None else np.ones_like(mask)

"""One copy of a dict env, and the lives in it."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.limits import MAX_LIVING_AGENTS
from marl.worlds import faults
from marl.worlds.adapters.drivers import Driver, Report, in_fixed_order, is_extra_key, plain_id
from marl.worlds.adapters.entries import FEW, AgentList, Entries
from marl.worlds.faults import Fault, UnsupportedSpace, Warner
from marl.worlds.mask_forms import MaskChoice
from marl.worlds.masks import MaskReader
from marl.worlds.spaces import KindTable
from marl.worlds.values import as_reward, as_state
from marl_envs.ticks import BORN, TERMINATED, TRUNCATED

ActionsByKind = Mapping[int, Iterator[Any]]
Strays = list[tuple[int, Hashable, float]]


@dataclass(frozen=True)
class Shared:
    """What all worlds of one env have in common."""

    name: str
    first_world: int
    keep_infos: bool
    table: KindTable
    warner: Warner
    mask: MaskChoice | None
    first_reset: Callable[[Any, int], tuple[type[Driver], Any]]
    """Resets a new env with a seed, and finds its driver."""


class World:
    def __init__(self, env: Any, number: int, shared: Shared) -> None:
        self.env = env
        self.number = number
        self.shared = shared
        self.tick = self.seed = 0
        self.running = False
        self.driver: Driver | None = None
        self._kinds: dict[Hashable, int] = {}
        """The kind of each living agent."""
        self._members: dict[int, AgentList] = {}
        self._free: list[int] = []
        self._listed: list[Hashable] = []
        self._fillers: dict[Hashable, Any] = {}
        self._lingering: dict[Hashable, int] = {}
        self.acting: dict[int, list[Hashable]] = {}
        """Kind -> the agents that must act in the next step."""
        self._masks = MaskReader(shared.mask, self._warn, env)
        self._endings = 0
        """TRUNCATED if any of the latest lives to end was, else TERMINATED, or 0 if none has."""
        self._state: NDArray[np.float32] | None = None

    def reset(self, seed: int) -> Report:
        self.tick, self.seed, self.running, self._endings = 0, seed, False, 0
        self._kinds.clear()
        self._members, self._free, self._listed, self._lingering = {}, [], [], {}
        if self.driver is None:
            driver, result = self.shared.first_reset(self.env, seed)
            self.driver = driver(self.env, self._kinds, self._warn)
        else:
            result = self.env.reset(seed=seed)
        return self.driver.begin(result)

    def step(self, by_kind: ActionsByKind, entries: dict[int, Entries], strays: Strays) -> None:
        """Take this world's share from the actions of each kind, and record what follows."""
        assert self.driver is not None
        actions = self._fillers
        for kind, agents in self.acting.items():
            actions.update(zip(agents, by_kind[kind], strict=False))
        if len(actions) > 1 and list(actions) != self._listed:
            # Some envs read `actions.values()`, and expect the order of `agents`.
            actions = {agent: actions[agent] for agent in self._listed if agent in actions}
        self.tick += 1
        self.record(self.driver.step(actions), entries, strays)

    def record(self, report: Report, entries: dict[int, Entries], strays: Strays) -> None:
        """Add an entry for each life, and bring the table of lives up to date."""
        changed = report.ended or self._lingering or report.agents != self._listed
        events = self._births_and_endings(report) if changed else {}
        acting = {}
        for kind, members in self._members.items():
            collected = entries.get(kind) or self._new_entries(kind, entries)
            acting[kind] = collected.add(members, events, report, self._masks)
        born = (agent for agent, event in events.items() if event == BORN)
        if events and (named := named_parents(born, report.infos)):
            warn = partial(self._warn, "unknown parent")
            parents = _parent_slots(named, self._members.values(), warn)
            for kind, members in self._members.items():
                entries[kind].add_parents(members, parents)
        if not report.rewards.keys() <= self._kinds.keys():
            self._add_strays(report.rewards, strays)
        self._fillers = {}
        if changed:
            self._release(report, events)
        self.acting = {}
        for kind, members in self._members.items():
            if agents := members.ids if acting[kind] is None else acting[kind]:
                self.acting[kind] = agents
        self.running = bool(self._kinds) or report.goes_on

    def _new_entries(self, kind: int, entries: dict[int, Entries]) -> Entries:
        entries[kind] = Entries(kind, self.shared.table.kinds[kind], self.shared.keep_infos)
        return entries[kind]

    def _add_strays(self, rewards: dict[Any, Any], strays: Strays) -> None:
        for agent in in_fixed_order(rewards.keys() - self._kinds.keys()):
            if not is_extra_key(agent) and (paid := as_reward(rewards[agent], agent)):
                strays.append((self.number, plain_id(agent), paid))

    def _births_and_endings(self, report: Report) -> dict[Hashable, int]:
        kinds, ended = self._kinds, report.ended
        if len(report.agents) > MAX_LIVING_AGENTS:
            raise Fault(f"there are over {MAX_LIVING_AGENTS:,} living agents")
        events = {plain_id(agent): flag for agent, flag in ended.items() if agent in kinds}
        newcomers = self._appended(report.agents, events)
        if newcomers is None:
            newcomers = [agent for agent in report.agents if agent not in kinds]
            if gone := kinds.keys() - report.agents - ended.keys():
                events.update(dict.fromkeys(gone, TRUNCATED))
                problem = "left `agents` with neither flag, so its life counts as truncated"
                self._warn("silent removal", problem, in_fixed_order(gone)[0])
        self._listed = report.agents
        for agent in newcomers:
            if agent not in ended and agent not in kinds:
                kind = self._kind_of(agent)
                # With no slot free, the living hold exactly the slots below their count.
                slot = heapq.heappop(self._free) if self._free else len(kinds)
                if kind not in self._members:
                    self._members[kind] = AgentList(self.number)
                self._members[kind].add(agent, slot)
                kinds[agent], events[agent] = kind, BORN
        return events

    def _appended(
        self, agents: list[Hashable], ended: dict[Hashable, int]
    ) -> list[Hashable] | None:
        """The newcomers, if `agents` only lost a few ended agents and grew at its end."""
        if len(ended) > FEW or len(self._listed) != len(self._kinds):
            return None
        survivors = self._listed.copy()
        for agent in ended:
            survivors.remove(agent)
        return agents[len(survivors) :] if agents[: len(survivors)] == survivors else None

    def _kind_of(self, agent: Hashable) -> int:
        assert self.driver is not None
        try:
            pair = self.driver.spaces(agent)
        except Exception as error:
            error.add_note(f"(while looking up the spaces of agent {agent!r})")
            raise
        try:
            return self.shared.table.find(*pair)
        except SettingsError as error:
            raise UnsupportedSpace(str(error), agent) from None

    def _release(self, report: Report, events: dict[Hashable, int]) -> None:
        """Free the slots of ended lives, and find actions for the dead that are still listed."""
        assert self.driver is not None
        if not report.agents and events:  # Quicker, where every life has ended.
            self._endings = TRUNCATED if TRUNCATED in events.values() else TERMINATED
            self._kinds.clear()
            self._members, self._free, self._lingering = {}, [], {}
            return
        dead = self._lingering
        endings: dict[int, dict[Hashable, int]] = {}
        for agent, event in events.items():
            if event != BORN:
                kind = dead[agent] = self._kinds.pop(agent)
                endings.setdefault(kind, {})[agent] = event
        if endings:
            self._endings = TRUNCATED if TRUNCATED in events.values() else TERMINATED
        for kind, agents in endings.items():
            for slot in self._members[kind].remove(agents):
                heapq.heappush(self._free, slot)
            if not self._members[kind].ids:
                del self._members[kind]
        self._lingering = {}
        if not self._kinds or len(report.agents) == len(self._kinds):
            return
        for agent in filter(report.ended.__contains__, report.agents):
            kind = self._lingering[agent] = dead[agent] if agent in dead else self._kind_of(agent)
            codec = self.shared.table.kinds[kind].action
            mask = self._masks.read_final(
                codec, agent, report.observations.get(agent), report.infos
            )
            self._fillers[agent] = codec.filler(mask)
        if self._fillers and not self.driver.keeps_dead:
            problem = "has ended but stays in `agents`, so it gets filler actions"
            self._warn("lingering dead", problem, next(iter(self._fillers)))

    def state(self) -> NDArray[np.float32]:
        """The env's `state()`, or the one before where deaths have left it unable to give one."""
        if not self.running and self._endings == TERMINATED and self._state is not None:
            # Nothing bootstraps from it, and some envs crash the process once a side is empty.
            return self._state
        if not callable(method := getattr(self.env, "state", None)):
            raise Fault("the env has no state() method")
        try:
            state = as_state(method())
            if self._state is not None and len(state) != len(self._state):
                raise Fault(f"state() went from {len(self._state)} values to {len(state)}")
        except Exception as error:
            if not self._endings or self._state is None or (self.running and type(error) is Fault):
                raise
            problem = f"state() failed after lives had ended ({error}), so the last state is reused"
            self.shared.warner.once("stale state", f"{self.place()}: {problem}")
            return self._state
        self._state = state
        return state

    def place(self, agent: Hashable = None) -> str:
        number = self.shared.first_world + self.number
        return faults.place(self.shared.name, number, self.tick, self.seed, plain_id(agent))

    def explain(self, error: BaseException) -> Exception:
        if isinstance(error, Fault):
            return faults.explain(self.place(error.agent), error)
        acting = {agent for agents in self.acting.values() for agent in agents}
        waiting = [agent for agent in self._kinds if agent not in acting]
        key = error.args[0] if isinstance(error, KeyError) and error.args else None
        mover = self.driver.mover() if self.driver and self.tick else None
        if mover is None and key is not None and repr(key) in map(repr, waiting):
            error.add_note(
                f"({key!r} is in `agents`, but the last tick gave it no observation, so it got no "
                "action. Observe a newborn in the step of its birth; `marl check` tells more.)"
            )
        return faults.explain(self.place(mover), error)

    def _warn(self, topic: str, problem: str, agent: Hashable) -> None:
        self.shared.warner.once(topic, f"{self.place(agent)}: the agent {problem}")


def named_parents(born: Iterable[Hashable], infos: Mapping[Any, Any]) -> dict[Hashable, Any]:
    """What each newborn has in `info["parent"]`, where that is not None."""
    named = {}
    for agent in born:
        info = infos.get(agent)
        if isinstance(info, dict) and (parent := info.get("parent")) is not None:
            named[agent] = parent
    return named


def _parent_slots(
    parents: dict[Hashable, Any],
    lists: Iterable[AgentList],
    warn: Callable[[str, Hashable], None],
) -> dict[Hashable, int]:
    """Newborn -> its parent's slot. `lists` still hold those whose lives end in this tick."""
    slots: dict[Hashable, int] = {}
    for members in lists:
        slots.update(zip(members.ids, members.slots, strict=True))
    known: dict[Hashable, Hashable] = {}
    for child, parent in parents.items():
        if not _is_in(parent, slots):
            problem = "which is no agent that lives or ends in this tick"
        elif _descends_from(parent, child, known):
            problem = "which makes it its own ancestor"
        else:
            known[child] = parent
            continue
        warn(f"names the parent {parent!r:.80}, {problem}, so it counts as having none", child)
    return {child: slots[parent] for child, parent in known.items()}


def _is_in(value: Any, slots: dict[Hashable, int]) -> bool:
    try:
        return value in slots
    except TypeError:  # Such as a list of two parents.
        return False


def _descends_from(agent: Hashable, ancestor: Hashable, parents: dict[Hashable, Hashable]) -> bool:
    while agent not in {ancestor}:  # `==` would make an array of a numpy id and a tuple.
        if agent not in parents:
            return False
        agent = parents[agent]
    return True

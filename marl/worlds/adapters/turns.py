"""Turn-based (AEC) envs. A tick is one live move and the dead steps after it."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from pettingzoo.utils import wrappers

from marl.worlds.adapters.drivers import ByAgent, Driver, Report, endings, listed_agents, plain_id
from marl.worlds.adapters.entries import AgentList, Entries
from marl.worlds.adapters.world import ActionsByKind, Strays, World, named_parents
from marl.worlds.faults import Fault
from marl.worlds.values import copy_info, copy_value
from marl_envs.ticks import ACTS, BORN, OBSERVED, TRUNCATED

_FORWARDING = (
    wrappers.OrderEnforcingWrapper,
    wrappers.AssertOutOfBoundsWrapper,
    wrappers.TerminateIllegalWrapper,
    wrappers.ClipOutOfBoundsWrapper,
    wrappers.CaptureStdoutWrapper,
)
_BOOKS = frozenset({"agents", "agent_selection", "rewards", "terminations", "truncations", "infos"})
_KindFlags = tuple[int, AgentList, bytearray, int | None]
"""A kind, its agents, their flags, and the mover's place if it is among them."""
_MoveLayout = tuple[Hashable, dict[int, list[Hashable]], list[_KindFlags]]
"""The mover, `World.acting` for its turn, and the flags of each kind."""
_MOST_LAYOUTS_KEPT = 16


class TurnDriver(Driver):
    """A flagged agent's life ends on its turn, as in PettingZoo's own loop."""

    _mover: Hashable = None

    def begin(self, result: Any) -> Report:
        self._bookkeeper = _bookkeeper(self.env)
        agents = listed_agents(self._bookkeeper)
        if not agents or (mover := self.next_mover_among(agents)) not in agents:
            return self.settle({})
        observation, infos = self.observe(mover)
        return Report(agents, {mover: observation}, {}, {}, dict(infos))

    def step(self, actions: dict[Hashable, Any]) -> Report:
        return self.settle(self.move(actions[self._mover]) if actions else {})

    def move(self, action: Any) -> ByAgent:
        """Make the live move, and return its rewards."""
        self.env.step(action)
        # Dead steps clear the rewards in place, and some envs pay them out again.
        return dict(self._bookkeeper.rewards)

    def next_mover_among(self, agents: list[Hashable]) -> Hashable:
        """Whose turn it is, if exactly these agents are listed and none is flagged. Else None."""
        env = self._bookkeeper
        try:
            if any(env.terminations.values()) or any(env.truncations.values()):
                return None
            if type(listed := env.agents) is not list or listed != agents:
                return None
        except ValueError:  # Arrays among the flags or ids, which `settle` sorts out.
            return None
        mover: Hashable = env.agent_selection
        return mover if type(mover) is str else plain_id(mover)

    def observe(self, mover: Hashable) -> tuple[Any, ByAgent]:
        """Give this agent the turn. Returns its observation, and the env's own infos."""
        self._mover = mover
        if (observation := self.env.observe(mover)) is None:
            raise Fault("it is this agent's turn, but its observation is None", mover)
        return observation, self._bookkeeper.infos

    def mover(self) -> Hashable:
        return self._mover

    def settle(self, rewards: ByAgent) -> Report:
        """The report on a move that paid these rewards."""
        report = Report([], {}, rewards, {}, {})
        agents, flagged = self._retire_dead(report)
        # An id that came back within the dead steps is born in the next tick.
        returned = [agent for agent in report.ended if agent in agents and agent not in flagged]
        report.agents.extend(
            agent
            for agent in agents
            if agent not in report.ended and (agent not in flagged or agent in self.living)
        )
        observations = dict(report.observations)
        if report.agents and self._mover not in returned:
            observations[self._mover], _ = self.observe(self._mover)
        infos = {**self._bookkeeper.infos, **report.infos}
        return Report(report.agents, observations, rewards, report.ended, infos, bool(returned))

    def _retire_dead(self, report: Report) -> tuple[list[Hashable], dict[Hashable, int]]:
        """Give the dead their turns. Returns who is listed and who is flagged after that."""
        env = self._bookkeeper
        stepped: set[Hashable] = set()
        while True:
            agents, flagged = listed_agents(env), endings(env.terminations, env.truncations)
            for agent, flag in flagged.items():
                if plain_id(agent) not in agents:
                    # The env dropped it without a turn, and may no longer be able to observe it.
                    with suppress(Exception):
                        self._end(plain_id(agent), flag, report)
            if not agents:
                return agents, flagged
            self._mover = mover = plain_id(env.agent_selection)
            if mover in flagged and mover in agents and mover not in stepped:
                self._end(mover, flagged[mover], report)
                stepped.add(mover)
                self.env.step(None)
            elif mover not in agents or all(agent in flagged for agent in agents):
                # PettingZoo's `_was_dead_step` can hand the turn to a mover that has since died.
                if any(agent not in flagged for agent in agents):
                    problem = "has the turn but is not in `agents`, so the episode is truncated"
                    self.warn("lost turn", problem, mover)
                for agent in agents:
                    self._end(agent, flagged.get(agent, TRUNCATED), report)
                return [], flagged
            elif mover in flagged:
                raise Fault("step(None) does not pass the turn on from this ended agent", mover)
            else:
                return agents, flagged

    def _end(self, agent: Hashable, flag: int, report: Report) -> None:
        if agent in self.living and agent not in report.ended:
            report.ended[agent] = flag
            # Copied now, because the next call may overwrite them.
            report.infos[agent] = copy_info(self._bookkeeper.infos.get(agent))
            report.observations[agent] = copy_value(self.env.observe(agent))


def _bookkeeper(env: Any) -> Any:
    """The object that holds `agents` and the rest, inside the wrappers that only forward them.

    Each read through PettingZoo's usual three wrappers costs more than a light game's move.
    """
    while type(env) in _FORWARDING and _BOOKS.isdisjoint(vars(env)):
        env = env.env
    return env


class TurnWorld(World):
    """Most moves and resets skip `World.record`, which takes longer than a light game's move.

    A test holds the two ways to the same ticks.
    """

    driver: TurnDriver
    _layouts: dict[Hashable, _MoveLayout]
    """By mover, for as long as the same agents live."""

    def record(self, report: Report, entries: dict[int, Entries], strays: Strays) -> None:
        self._layouts, infos = {}, report.infos
        if self.tick or len(report.observations) != 1 or named_parents(infos, infos):
            super().record(report, entries, strays)
            return
        ((mover, obs),) = report.observations.items()  # A reset, after which only it has a turn.
        self._births_and_endings(report)
        self._fillers, self.running = {}, True
        self._add_turn(self._layout_of(mover, BORN), obs, None, infos, entries)

    def step(self, by_kind: ActionsByKind, entries: dict[int, Entries], strays: Strays) -> None:
        if not self.acting or self._fillers:
            super().step(by_kind, entries, strays)
            return
        driver, (kind,) = self.driver, self.acting
        self.tick += 1
        rewards = driver.move(next(by_kind[kind]))
        mover = driver.next_mover_among(self._listed)
        if mover is None or mover not in self._kinds:
            self.record(driver.settle(rewards), entries, strays)
            return
        if not (layout := self._layouts.get(mover)):
            layout = self._layout_of(mover, 0)
            if len(self._layouts) < _MOST_LAYOUTS_KEPT:
                self._layouts[mover] = layout
        obs, infos = driver.observe(layout[0])
        paid = None
        for reward in rewards.values():
            if type(reward) not in (int, float) or reward:
                paid = rewards
                if not rewards.keys() <= self._kinds.keys():
                    self._add_strays(rewards, strays)
                break
        self._add_turn(layout, obs, paid, infos, entries)

    def _add_turn(
        self,
        layout: _MoveLayout,
        obs: Any,
        paid: ByAgent | None,
        infos: ByAgent,
        entries: dict[int, Entries],
    ) -> None:
        mover, self.acting, kinds = layout
        for kind, members, flags, index in kinds:
            collected = entries.get(kind) or self._new_entries(kind, entries)
            if index is not None:
                codec = collected.pair.action
                mask = self._masks.read(codec, mover, obs, infos) if codec.mask_width else None
                collected.seen.add_one(len(collected.ids) + index, mover, obs, mask)
            collected.add_lives(members, flags, paid, infos)

    def _layout_of(self, mover: Hashable, shared_flags: int) -> _MoveLayout:
        own, kinds = self._kinds[mover], []
        for kind, members in self._members.items():
            flags, index = bytearray((shared_flags,)) * len(members.ids), None
            if kind == own:
                flags[index := members.ids.index(mover)] |= ACTS | OBSERVED
            kinds.append((kind, members, flags, index))
        return mover, {own: [mover]}, kinds

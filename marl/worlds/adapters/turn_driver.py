"""The driver of turn-based (AEC) envs. A tick is one live move and the dead steps after it."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from marl.worlds.adapters.copies import copy_info, copy_value
from marl.worlds.adapters.drivers import ByAgent, Driver, Report, endings, listed_agents, plain_id
from marl.worlds.faults import LOST_TURN, Fault
from marl_envs.ticks import TRUNCATED


class TurnDriver(Driver):
    """A flagged agent's life ends on its turn, as in PettingZoo's own loop."""

    _mover: Hashable = None

    def begin(self, result: Any) -> Report:
        return self._settle({})

    def step(self, actions: dict[Hashable, Any]) -> Report:
        if not actions:
            return self._settle({})
        self.env.step(actions[self._mover])
        # Dead steps clear the rewards in place, and some envs pay them out again.
        return self._settle(dict(self.env.rewards))

    def mover(self) -> Hashable:
        return self._mover

    def _settle(self, rewards: ByAgent) -> Report:
        env = self.env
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
            observations[self._mover] = env.observe(self._mover)
            if observations[self._mover] is None:
                raise Fault("it is this agent's turn, but its observation is None", self._mover)
        infos = {**env.infos, **report.infos}
        return report._replace(observations=observations, infos=infos, goes_on=bool(returned))

    def _retire_dead(self, report: Report) -> tuple[list[Hashable], dict[Hashable, int]]:
        """Give the dead their turns. Returns who is listed and who is flagged after that."""
        env = self.env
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
                env.step(None)
            elif mover not in agents or all(agent in flagged for agent in agents):
                # PettingZoo's `_was_dead_step` can hand the turn to a mover that has since died.
                if any(agent not in flagged for agent in agents):
                    problem = "has the turn but is not in `agents`, so the episode is truncated"
                    self.warn(LOST_TURN, problem, mover)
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
            report.infos[agent] = copy_info(self.env.infos.get(agent))
            report.observations[agent] = copy_value(self.env.observe(agent))

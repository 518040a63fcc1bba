"""The tick loop. It moves rows and episodes along, and has lives begun and ended."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.data.batch import Array, Batch, objects
from marl.data.history import History
from marl.data.observations import Observations
from marl.data.team_records import TeamRecords
from marl.errors import EnvError
from marl.sampling.actor_table import ActorTable, Controller
from marl.sampling.assigners import PolicyAssigner
from marl.sampling.episodes import Episodes
from marl.sampling.life_cycle import LifeCycle
from marl.sampling.naming import Teams
from marl.sampling.seated import Seated, seat
from marl.sampling.tick_kernels import count_lives, pay
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, States, open_worlds
from marl.worlds.base import NO_WORLDS, Worlds
from marl_envs.ticks import ACTS, ENDED, TRUNCATED, Group, Orders, Tick

_PATIENCE = 20_000
"""Ticks in which no row closes, before we conclude that none ever will."""
_DOUBT = 500
"""Such ticks before a warning. On a slow env, the error is many minutes away."""


@dataclass(slots=True)
class Movers:
    """The agents of one kind that must act in the next step."""

    kind: int
    seen: Observations


@dataclass(frozen=True)
class Rollout:
    """One policy's fresh rows, and its team's records if the algorithm asked for them."""

    batch: Batch
    team: TeamRecords | None = None
    others: Sequence[Batch] = ()
    """The fresh rows of the run's other trainable policies, in the same order on every rank."""


class RolloutLoop:
    """A finished world is reset during the next tick, while the others step.

    So a tick never holds two episodes of one world, and nothing of an old episode is still queued
    when the new one's agents arrive.
    """

    def __init__(
        self,
        worlds: Worlds,
        episodes: Episodes,
        make_assigner: Callable[["RolloutLoop"], PolicyAssigner],
        *,
        rank: int = 0,
        greedy: bool = False,
        teams: Teams | None = None,
        max_ticks: int | None = None,
        inherit: bool = False,
        keep_ids: bool = False,
        keep_lives: bool = False,
    ) -> None:
        self.worlds, self.episodes, self.teams = worlds, episodes, teams
        self._named_teams = teams or Teams(None, ())
        self._count = len(episodes.number)
        self.actors = ActorTable(episodes.seed, self._count, rank, greedy=greedy)
        self.lives = self.actors.lives
        self.history = self.lives.history = History(worlds.source, self._count)
        self.movers: list[Movers] = []
        self.steps = 0
        """The run's decisions before those now in the tables. Schedules read it."""
        self.env_seconds = 0.0
        self.world_ticks = self.env_steps = self.capped = 0
        self._max_ticks = max_ticks
        self.keep_lives = keep_lives
        """Whether episodes list their lives. `make_assigner` may still set it."""
        self.on_infos: Callable[[Controller, Sequence[Any]], None] | None = None
        """Hears the infos that come with recorded decisions, and the last one of each life."""
        self.assigner = make_assigner(self)
        self._keep_ids = keep_ids or self.keep_lives
        self.life_cycle = LifeCycle(
            worlds, episodes, self.assigner, teams, inherit, self._keep_ids, self.keep_lives
        )

    def close(self) -> None:
        self.worlds.close()

    @property
    def closed(self) -> int:
        return sum([each.rows.closed for each in self.actors.recording if each.rows])

    def run(self, rows: int, interrupted: Callable[[], bool] = bool) -> bool:
        """Tick until this many rows have closed. False if interrupted; nothing is lost then."""
        self.actors.refresh()
        closed, idle = self.closed, 0
        while closed < rows:
            if interrupted():
                return False
            self.tick()
            closed, before = self.closed, closed
            idle = 0 if closed > before else idle + 1
            if idle == _DOUBT and not self.actors.recording:
                warnings.warn(self._stalled(idle), stacklevel=2)
            if idle == _PATIENCE:
                raise EnvError(self._stalled(idle))
        return True

    def _stalled(self, ticks: int) -> str:
        return (
            f"{self.worlds.name}: no agent of a collected or trainable policy has finished "
            f"a decision in {ticks:,} ticks; check `assign` and `policies`"
        )

    def cut(self) -> dict[Controller, Rollout]:
        """Hand over every closed row."""
        self.steps += self.closed
        rollouts = {}
        for controller in self.actors.recording:
            assert controller.rows is not None
            batch = controller.rows.cut(
                self.lives, np.flatnonzero(self.lives.controller == controller.number)
            )
            awaited = controller.rows.save().get("record", np.zeros(0, np.int64))
            rollouts[controller] = Rollout(
                batch, controller.team_log.cut(awaited) if controller.team_log else None
            )
        return rollouts

    def tick(self) -> None:
        episodes = self.episodes
        steps = self.steps + self.closed * episodes.total_worlds // self._count
        orders = []
        for movers in self.movers:
            slot, world = np.divmod(movers.seen.seats, self._count)
            action = self.actors.act(movers.seen, steps)
            orders.append(Orders(kind=movers.kind, world=world, slot=slot, action=action))
            if self.actors.need_history and movers.seen.spaces.action.discrete:
                self.history.add(world, action)
            if self.assigner.reads_results:
                episodes.add_to_fingerprints(world, slot, action)
        self.movers = []

        stepping, resetting, seeds = episodes.running.nonzero()[0], NO_WORLDS, NO_WORLDS
        if len(stepping) < self._count:
            resetting = self.assigner.admit((~episodes.running).nonzero()[0])
            seeds = episodes.start(resetting)
            self.history.start(resetting, seeds)
        episodes.ticks[stepping] += 1
        self.env_steps += len(stepping)
        capped = NO_WORLDS
        if self._max_ticks is not None:
            capped = stepping[episodes.ticks[stepping] >= self._max_ticks]
        cutting = capped if self.assigner.reads_results else NO_WORLDS
        started = time.perf_counter()
        tick = self.worlds.advance(stepping, orders, resetting, seeds, cutting)
        self.env_seconds += time.perf_counter() - started
        self._absorb(tick, self._cap(tick, capped))
        # Nobody is alive in a world that is done, so it does not count towards the population.
        self.world_ticks += len(stepping) + len(resetting) - len(tick.done)

    def _absorb(self, tick: Tick, capped: Array | None) -> None:
        lives, episodes = self.lives, self.episodes
        groups = [self._seat(group, capped) for group in tick.groups]
        self.life_cycle.begin(groups)
        paid = self._pay(tick, groups)
        logs = [controller.team_log for controller in self.actors.recording if controller.team_log]
        for log in logs:
            log.add(tick, groups, episodes, paid, lives)

        for seated in groups:
            group, flags = seated.group, seated.flags
            infos = None if group.infos is None else objects(group.infos)
            seen = Observations(seated.spaces, lives, seated.seats, group.obs, group.mask, infos)
            for controller in self.actors.recording:
                if controller.spaces == seated.spaces:
                    self._record(controller, seated, seen)
                    if self.on_infos and infos is not None:
                        own = lives.controller[seated.seats] == controller.number
                        if own.any():
                            self.on_infos(
                                controller, infos[own & (flags & (ACTS | ENDED) != 0)].tolist()
                            )
            if self.life_cycle.inherit:
                self.life_cycle.count_population(lives.controller[seated.seats[flags & ENDED == 0]])
            if acting := len(seated.acting):
                moving = seen if acting == len(flags) else seen.take(seated.acting)
                self.movers.append(Movers(group.kind, moving))
            if len(seated.ended):
                self.life_cycle.end(seated, tick.done)
        self.life_cycle.finish_tick(tick.done)

        if len(tick.done):
            self.assigner.finish(
                tick.done,
                lambda world: episodes.describe(
                    world, self._named_teams, tick, cut=capped is not None and bool(capped[world])
                ),
            )
            episodes.finish(tick.done)
            for log in logs:
                log.forget(tick.done)

    def _cap(self, tick: Tick, at_cap: Array) -> Array | None:
        """End the episodes at the tick cap that the env has not. Returns a flag for each world."""
        if not len(at_cap):
            return None
        capped = np.zeros(self._count, np.bool_)
        capped[at_cap] = True
        capped[tick.done] = False
        if not capped.any():
            return None
        self.capped += int(capped.sum())
        tick.done = np.union1d(tick.done, np.flatnonzero(capped))
        return capped

    def _seat(self, group: Group, capped: Array | None) -> Seated:
        flags = group.flags
        if capped is not None:
            flags = np.where(capped[group.world], flags & (0xFF ^ ACTS) | TRUNCATED, flags)
        return seat(group, self.worlds.kinds[group.kind], flags, self._count)

    def _pay(self, tick: Tick, groups: Sequence[Seated]) -> Array:
        """Add the tick's rewards to lives and episodes. Returns them as [worlds, teams]."""
        lives, returns = self.lives, self.episodes.returns
        paid = np.zeros(returns.shape)
        for seated in groups:
            rewards = np.ascontiguousarray(seated.group.reward, np.float64)
            pay(seated.seats, rewards, lives.earned, lives.total, lives.team, paid)
        for world, agent, amount in tick.strays:
            team = self.teams.number_of(agent, may_add=False) if self.teams else 0
            if self.teams and self.teams.from_env and (world, agent) in tick.stillborn:
                team = 1 + tick.stillborn[world, agent]  # Its prefix need not name its team.
            paid[world, team] += amount
        returns += paid
        return paid

    def _record(self, controller: Controller, seated: Seated, seen: Observations) -> None:
        """Count the controller's lives, and add a record for each that needs one."""
        lives, worlds, flags = self.lives, seated.group.world, seated.flags
        due = np.empty(len(flags), np.bool_)
        columns = lives.controller, lives.row, lives.t, lives.total
        controller.counts.add(*count_lives(seated.seats, flags, *columns, controller.number, due))
        if not len(index := due.nonzero()[0]):
            return
        if len(index) < len(due):
            seen, worlds, flags = seen.take(index), worlds[index], flags[index]
        labels = {
            "world": worlds + self.episodes.first_world,
            "episode": self.episodes.number[worlds],
        }
        if self._keep_ids:
            labels["agent"] = lives.agent[seen.seats]
        if controller.keeps_infos and seen.infos is not None:
            labels["info"] = seen.infos
        if controller.team_log:
            labels["record"] = controller.team_log.numbers(worlds, lives.team[seen.seats])
        assert controller.rows is not None
        controller.rows.add(lives, seen.seats, flags, controller.actor.inputs(seen), labels)


def open_loop(
    source: EnvSource,
    run: RunSettings,
    make_assigner: Callable[[RolloutLoop], PolicyAssigner],
    *,
    rank: int = 0,
    first_world: int = 0,
    infos: bool = False,
    states: States = False,
    greedy: bool = False,
    track_teams: bool = False,
    teams: Naming | None = None,
    keep_ids: bool = False,
    keep_lives: bool = False,
) -> RolloutLoop:
    """A loop over this rank's share of the worlds and workers. The caller closes it.

    `first_world` moves the worlds' numbers for `PerWorld`, where other worlds are open too.
    """

    def share(count: int) -> range:
        return range(count * rank // run.ranks, count * (rank + 1) // run.ranks)

    own = share(run.num_envs)
    worlds = open_worlds(
        source,
        len(own),
        workers=len(share(run.workers)),
        infos=infos,
        states=states,
        first_world=first_world + own.start,
        restarts=run.worker_restarts,
        timeout=run.timeout,
    )
    try:
        return RolloutLoop(
            worlds,
            Episodes(len(own), own.start, run.num_envs, run.seed),
            make_assigner,
            rank=rank,
            greedy=greedy,
            teams=Teams(teams, worlds.teams) if track_teams else None,
            max_ticks=run.max_ticks,
            inherit=run.inherit,
            # Whoever reads infos, as a script does, may want to know whose they are.
            keep_ids=keep_ids or infos,
            keep_lives=keep_lives,
        )
    except BaseException:
        worlds.close()
        raise

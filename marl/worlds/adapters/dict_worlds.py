"""Worlds made of one env object each: PettingZoo, Gymnasium and RLlib-style envs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from marl.errors import EnvError, MarlError, SettingsError
from marl.limits import MAX_LIVING_AGENTS
from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.entries import Entries
from marl.worlds.adapters.recognise import first_reset
from marl.worlds.adapters.turns import TurnWorld
from marl.worlds.adapters.world import Shared, World
from marl.worlds.base import NO_WORLDS, Picture, Request, Worlds
from marl.worlds.calls import call_method, dict_outcome, optional_state
from marl.worlds.faults import ENV_ERRORS, Fault, Warner
from marl.worlds.source import EnvSource
from marl.worlds.spaces import KindTable
from marl.worlds.values import first_bad_reward
from marl_envs.native import Indices
from marl_envs.ticks import Group, Orders, Tick

_open: "WeakSet[DictWorlds]" = WeakSet()


def is_open_here(source: EnvSource) -> bool:
    """Whether this process holds open worlds of an env of that name."""
    return any(worlds.name == source.name for worlds in _open)


class DictWorlds(Worlds):
    def __init__(self, source: EnvSource, first_env: Any, request: Request, warner: Warner) -> None:
        table = KindTable()
        self.name, self.kinds = source.name, table.kinds
        num_worlds, first_world, infos, self._states = request
        self._first_world, self._warner = first_world, warner
        shared = Shared(self.name, first_world, infos, table, warner, source.mask, first_reset)
        self._worlds: list[World] = []
        make_world = TurnWorld if styles.env_style(first_env) == "aec" else World
        with ExitStack() as closers:
            for number in range(num_worlds):
                env = source.make(first_world + number) if number else first_env
                if number and styles.unwrapped(env) is styles.unwrapped(first_env):
                    raise SettingsError(
                        f"env {self.name} returns the same object each time, but every world "
                        "needs its own: make the env inside the function"
                    )
                closers.callback(styles.close_env, env)
                self._worlds.append(make_world(env, number, shared))
            self._closers = closers.pop_all()
        _open.add(self)

    def advance(
        self,
        stepping: Indices,
        orders: Sequence[Orders],
        resetting: Indices,
        seeds: Indices,
        cutting: Indices = NO_WORLDS,
    ) -> Tick:
        plan: dict[int, int | None] = dict.fromkeys(stepping.tolist())
        actions = self._actions([self._worlds[number] for number in plan], orders)
        plan.update(zip(resetting.tolist(), seeds.tolist(), strict=True))
        entries: dict[int, Entries] = {}
        tick, done, cut = Tick(groups=[], done=stepping), [], set(cutting.tolist())
        # In one ascending pass, so that kinds get the same numbers however worlds are shared out.
        for number in sorted(plan):
            world, seed = self._worlds[number], plan[number]
            try:
                if seed is None:
                    world.step(actions, entries, tick.strays)
                else:
                    world.record(world.reset(seed), entries, tick.strays)
                if self._states and (state := self._state_of(world)) is not None:
                    tick.states[number] = state
                if not world.running:
                    done.append(number)
                ends = not world.running or number in cut
                if ends and (outcome := dict_outcome(world.env, cut=world.running)) is not None:
                    tick.outcomes[number] = outcome
            except ENV_ERRORS as error:
                raise world.explain(error) from error
        if sum(len(kind.ids) for kind in entries.values()) > MAX_LIVING_AGENTS:
            raise EnvError(f"env {self.name} has over {MAX_LIVING_AGENTS:,} living agents")
        tick.groups = [self._checked(entries[kind]) for kind in sorted(entries)]
        tick.done = np.array(done, np.int64)
        self._warner.flush()
        return tick

    def _state_of(self, world: World) -> NDArray[np.float32] | None:
        if self._states != "optional":
            return world.state()
        has_method = callable(getattr(world.env, "state", None))
        return optional_state(world.state, self.name, self._warner) if has_method else None

    def _actions(self, worlds: list[World], orders: Sequence[Orders]) -> dict[int, Iterator[Any]]:
        needed: dict[int, int] = {}
        for world in worlds:
            if not world.running:
                raise ValueError(f"world {world.number} must be reset before it is stepped")
            for kind, agents in world.acting.items():
                needed[kind] = needed.get(kind, 0) + len(agents)
        given = {order.kind: order.action for order in orders if len(order.action)}
        if needed != {kind: len(action) for kind, action in given.items()}:
            raise ValueError(f"the orders do not match the numbers of agents that act, {needed}")
        return {kind: iter(self.kinds[kind].action.to_env(rows)) for kind, rows in given.items()}

    def _checked(self, entries: Entries) -> Group:
        group = entries.group()
        bad_reward = first_bad_reward(group) if entries.paid else None
        if bad := bad_reward or entries.pair.obs.first_bad_row(group.obs, group.flags):
            entry, problem = bad
            assert group.ids is not None
            raise self._worlds[group.world[entry]].explain(Fault(problem, group.ids[entry]))
        return group

    def hides_waiting_agents(self) -> bool:
        return any(isinstance(world.driver, drivers.RllibDriver) for world in self._worlds)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        answers, errors = [], []
        # Even after an error, since the worlds of other workers would get the call too.
        for number, world in enumerate(self._worlds, self._first_world):
            where = f"env {self.name}, world {number}"
            try:
                answers.append(call_method(world.env, where, name, args, kwargs))
            except MarlError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return answers

    def render(self, world: int) -> Picture:
        try:
            picture = self._worlds[world].env.render()
        except ENV_ERRORS as error:
            raise self._worlds[world].explain(error) from error
        if isinstance(picture, np.ndarray):
            return picture.copy()
        return picture if isinstance(picture, str) else None

    def close(self) -> None:
        _open.discard(self)
        self._closers.close()

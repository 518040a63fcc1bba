"""Worlds made of one env object each: PettingZoo, Gymnasium and RLlib-style envs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import EnvError, SettingsError
from marl.limits import MAX_LIVING_AGENTS
from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.entries import Entries
from marl.worlds.adapters.recognise import find_driver
from marl.worlds.adapters.turns import TurnWorld
from marl.worlds.adapters.world import Shared, World
from marl.worlds.base import NO_WORLDS, Picture, States, Worlds
from marl.worlds.calls import call_method, dict_outcome, optional_state
from marl.worlds.faults import Fault, Warner
from marl.worlds.source import EnvSource
from marl.worlds.spaces import KindTable
from marl.worlds.values import first_bad_observation, first_bad_reward
from marl_envs.native import Indices
from marl_envs.ticks import Group, Orders, Tick


class DictWorlds(Worlds):
    def __init__(
        self,
        source: EnvSource,
        first_env: Any,
        num_worlds: int,
        *,
        infos: bool,
        states: States,
        first_world: int,
        warner: Warner,
    ) -> None:
        table = KindTable()
        self.name, self.kinds = source.name, table.kinds
        self._source, self._states, self._warner = source, states, warner
        self._first_world = first_world
        self._driver: type[drivers.Driver] | None = None
        shared = Shared(
            self.name, first_world, infos, table, warner, source.mask, self._choose_driver
        )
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
            if source.differs_by_world and styles.env_style(first_env) == "gymnasium":
                # A spare env would need a port of its own, so the first world stands in for it.
                with suppress(Exception):  # It raises again in its first reset, and is explained.
                    first = first_env.reset(seed=0)
                    self._driver = find_driver(first_env, first, lambda: nullcontext(first_env))
            self._closers = closers.pop_all()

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
            except Exception as error:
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
        if bad := bad_reward or first_bad_observation(group, entries.pair):
            entry, problem = bad
            assert group.ids is not None
            raise self._worlds[group.world[entry]].explain(Fault(problem, group.ids[entry]))
        return group

    def _choose_driver(self, env: Any, first: Any) -> type[drivers.Driver]:
        if self._driver is None:
            self._driver = find_driver(env, first, self._spare)
        return self._driver

    @contextmanager
    def _spare(self) -> Iterator[Any]:
        env = self._source.make()
        try:
            yield env
        finally:
            styles.close_env(env)

    def hides_waiting_agents(self) -> bool:
        return self._driver is drivers.RllibDriver

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [
            call_method(world.env, f"env {self.name}, world {number}", name, args, kwargs)
            for number, world in enumerate(self._worlds, self._first_world)
        ]

    def render(self, world: int) -> Picture:
        try:
            picture = self._worlds[world].env.render()
        except Exception as error:
            raise self._worlds[world].explain(error) from error
        if isinstance(picture, np.ndarray):
            return picture.copy()
        return picture if isinstance(picture, str) else None

    def close(self) -> None:
        self._closers.close()

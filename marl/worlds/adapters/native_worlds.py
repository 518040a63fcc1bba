"""The worlds of a native env: its ticks, checked and completed."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import MarlError, SettingsError
from marl.limits import MAX_LIVING_AGENTS
from marl.worlds import faults
from marl.worlds.base import NO_WORLDS, Picture, States, Worlds
from marl.worlds.calls import call_method, native_outcomes, optional_state
from marl.worlds.codecs import ActionCodec, as_flags
from marl.worlds.faults import ENV_ERRORS, Fault
from marl.worlds.groups import ARRAYS, select
from marl.worlds.spaces import Spaces
from marl.worlds.values import as_state, copy_info, first_bad_reward, first_bad_stray
from marl_envs.masks import space_mask
from marl_envs.native import Indices, NativeEnv
from marl_envs.parents import parent_entries
from marl_envs.ticks import (
    ACTS,
    BORN,
    ENDED,
    NO_PARENT,
    OBSERVED,
    TERMINATED,
    TRUNCATED,
    Group,
    Orders,
    Tick,
)

_FLAGS = np.arange(256)
_ENDS = _FLAGS & ENDED > 0
_ILLEGAL = (_FLAGS & ACTS > 0) & (_ENDS | (_FLAGS & OBSERVED == 0))
_STILLBORN = _ENDS & (_FLAGS & BORN > 0)
_USUAL = bytes(_FLAGS[~(_ILLEGAL | _STILLBORN | (_FLAGS & ENDED == ENDED))].tolist())
_COLUMNS = attrgetter(*ARRAYS)
_CLOCKS = "worlds.clocks"
"""The key under which each world's tick and seed are saved beside the env's own arrays."""


class NativeWorlds(Worlds):
    def __init__(
        self,
        name: str,
        env: NativeEnv,
        num_worlds: int,
        *,
        infos: bool,
        states: States,
        first_world: int,
    ) -> None:
        self.name, self._env, self._warner = name, env, faults.Warner()
        self._infos, self._states, self._first_world = infos, states, first_world
        self._ticks = np.zeros(num_worlds, np.int64)
        self._seeds = np.full(num_worlds, -1, np.int64)
        try:
            env.allocate(num_worlds)
        except ENV_ERRORS as error:
            raise faults.explain(f"env {name}", error) from error
        self.kinds = []
        for kind in env.kinds:
            try:
                self.kinds.append(Spaces(kind.observation_space, kind.action_space))
            except SettingsError as error:
                raise SettingsError(f"env {name}, agents {kind.name!r}: {error}") from None
        self.teams = tuple(env.teams or (kind.name for kind in env.kinds))
        self.prefixes = [
            [env.prefix(kind, team) for team in range(len(self.teams))]
            for kind in range(len(self.kinds))
        ]

    def advance(
        self,
        stepping: Indices,
        orders: Sequence[Orders],
        resetting: Indices,
        seeds: Indices,
        cutting: Indices = NO_WORLDS,
    ) -> Tick:
        env, worlds = self._env, stepping
        try:
            if len(stepping):
                self._ticks[stepping] += 1
                env.step(stepping, [self._for_env(order) for order in orders if len(order.action)])
            if len(resetting):
                worlds = resetting
                self._ticks[resetting], self._seeds[resetting] = 0, seeds
                env.reset(resetting, seeds)
                worlds = np.sort(np.concatenate([stepping, resetting]))
            if not len(worlds):
                return Tick(groups=[], done=worlds)
            tick = self._complete(env.observe(worlds), worlds)
            if len(cutting):
                running = np.setdiff1d(cutting, tick.done).astype(np.int64)
                tick.outcomes |= native_outcomes(env, self.teams, running, cut=True)
            return tick
        except _Located as located:
            raise located.error from None
        except ENV_ERRORS as error:
            raise faults.explain(self._place_all(worlds), error) from error

    def last_tick(self) -> tuple[Indices, Tick]:
        """The worlds that have ever been reset, and what each reported last."""
        worlds = np.flatnonzero(self._seeds >= 0)
        if not len(worlds):
            return worlds, Tick(groups=[], done=worlds)
        return worlds, self._complete(self._env.observe(worlds), worlds)

    def _for_env(self, orders: Orders) -> Orders:
        (action,) = self.kinds[orders.kind].action.to_arrays(orders.action)
        return Orders(kind=orders.kind, world=orders.world, slot=orders.slot, action=action)

    def _complete(self, given: Tick, worlds: Indices) -> Tick:
        done = np.asarray(given.done, np.int64)
        tick = Tick(groups=[], done=done, strays=list(given.strays))
        groups = sorted((g for g in given.groups if len(g.world)), key=lambda group: group.kind)
        if sum(len(group.world) for group in groups) > MAX_LIVING_AGENTS:
            raise Fault(f"there are over {MAX_LIVING_AGENTS:,} living agents")
        if len({group.kind for group in groups}) < len(groups):
            raise Fault("observe() gave two groups of one kind")
        if stray := first_bad_stray(given):
            world, agent, problem = stray
            raise _Located(faults.explain(self._place(world, str(agent)), Fault(problem)))
        for group in groups:
            group = self._checked(self._shaped(group))
            if group.flags.tobytes().translate(None, _USUAL):  # Quicker than numpy.
                group = self._with_plain_flags(group, tick)
            if self._infos:
                group.infos = self._read_infos(group)
            if len(group.world):
                tick.groups.append(group)
        if unknown := _first_unknown_parent(tick.groups):
            problem = "its `parent` must be -1, or the slot of an older life with an entry"
            raise self._blame(*unknown, problem)
        if self._infos:
            self._add_parents_to_infos(tick.groups)
        tick.strays.sort(key=lambda stray: stray[0])
        tick.outcomes = native_outcomes(self._env, self.teams, done, cut=False)
        if self._states:
            tick.states = self._read_states(worlds.tolist())
        return tick

    def _read_states(self, worlds: list[int]) -> dict[int, NDArray[np.float32]]:
        def read(world: int) -> NDArray[np.float32]:
            return as_state(self._env.state(world))

        if self._states != "optional":
            return {world: read(world) for world in worlds}
        if type(self._env).state is NativeEnv.state:
            return {}
        found = {w: optional_state(partial(read, w), self.name, self._warner) for w in worlds}
        self._warner.flush()
        return {world: state for world, state in found.items() if state is not None}

    def _shaped(self, given: Group) -> Group:
        """A group of our own, with the defaults filled in and every column in its right shape."""
        if not 0 <= given.kind < len(self.kinds):
            raise Fault(f"observe() gave a group of kind {given.kind}, which is not in `kinds`")
        pair, count = self.kinds[given.kind], len(given.world)
        group = Group(kind=given.kind, **dict(zip(ARRAYS, _COLUMNS(given), strict=True)))
        if group.number is None:
            group.number = group.slot
        if group.team is None:
            group.team = np.full(count, group.kind)
        shapes = {"obs": pair.obs.dtype.shape, "mask": (pair.action.mask_width,)}
        if getattr(group.mask, "ndim", 0) == 3 and pair.action.pairs:
            shapes["mask"] = pair.action.pairs.shape
        for name in ARRAYS:
            column, shape = getattr(group, name), (count, *shapes.get(name, ()))
            if column is not None and getattr(column, "shape", None) != shape:
                raise Fault(
                    f"the column `{name}` of the agents {self._env.kinds[group.kind].name!r} "
                    f"must be an array of shape {shape}, not {np.shape(column)}"
                )
        if np.count_nonzero(group.world[1:] < group.world[:-1]):
            raise Fault("the entries of a group must be ordered by world")
        if np.count_nonzero(group.team.astype(np.uint64) >= len(self.teams)):  # Or negative.
            raise Fault(f"the column `team` must hold indices into {list(self.teams)}")
        group.flags = group.flags.astype(np.uint8, copy=False)
        if group.parent is not None:
            if group.parent.dtype.kind != "i":
                raise Fault(f"the column `parent` must be signed ints, not {group.parent.dtype}")
            group.parent = np.where(group.flags & BORN, group.parent, np.int64(NO_PARENT))
        if group.reward.dtype.kind != "f":
            group.reward = group.reward.astype(np.float64)
        # Copies, since these wait for the next tick, and the env may reuse them in any method.
        group.obs = group.obs.copy()
        try:
            if group.mask is not None:
                group.mask = _packed_masks(group.mask, group.flags, pair.action)
            elif "action_mask" in (group.obs.dtype.names or ()) and pair.action.mask_width:
                group.mask = pair.action.pack_masks(list(group.obs["action_mask"]))
        except ValueError as error:
            raise Fault(f"the action mask {error}") from None
        return group

    def _checked(self, group: Group) -> Group:
        pair = self.kinds[group.kind]
        if group.obs.dtype != pair.obs.dtype.base or pair.obs.problem(group.obs):
            if bad := pair.obs.first_bad_row(group.obs, group.flags):
                raise self._blame(group, *bad)
            # Rows without OBSERVED may hold anything.
            seen = group.flags & OBSERVED > 0
            obs, group.obs = group.obs, pair.obs.blank(len(seen))
            try:
                group.obs[seen] = pair.obs.pack(obs[seen])
            except ValueError as error:
                raise Fault(f"an observation {error}") from None
        if bad := first_bad_reward(group):
            raise self._blame(group, *bad)
        return group

    def _with_plain_flags(self, group: Group, tick: Tick) -> Group:
        flags = group.flags
        if _ILLEGAL[flags].any():
            problem = "the flag ACTS needs OBSERVED, and excludes both endings"
            raise self._blame(group, int(np.argmax(_ILLEGAL[flags])), problem)
        group.flags = np.where(flags & TERMINATED, flags & ~np.uint8(TRUNCATED), flags)
        for entry in np.flatnonzero(_STILLBORN[flags] & (group.reward != 0)).tolist():
            assert group.team is not None
            world, agent = int(group.world[entry]), self._id(group, entry)
            tick.strays.append((world, agent, float(group.reward[entry])))
            tick.stillborn[world, agent] = int(group.team[entry])
        return select(group, np.flatnonzero(~_STILLBORN[flags]))

    def _read_infos(self, group: Group) -> list[dict[str, Any]]:
        places = zip(group.world.tolist(), group.slot.tolist(), strict=True)
        infos = [copy_info(self._env.info(world, slot)) for world, slot in places]
        if group.mask is not None:
            codec = self.kinds[group.kind].action
            of_pairs = group.mask.shape[1] > codec.mask_width
            masks = (codec.pair_tables(group.mask) if of_pairs else group.mask).astype(np.int8)
            for entry in np.flatnonzero(group.flags & OBSERVED).tolist():
                infos[entry]["action_mask"] = space_mask(codec.space, masks[entry])
        return infos

    def _add_parents_to_infos(self, groups: Sequence[Group]) -> None:
        """As the env's PettingZoo form gives them."""
        for group, entry, parents_group, parents_entry in parent_entries(groups):
            assert group.infos is not None
            group.infos[entry]["parent"] = self._id(parents_group, parents_entry)

    def _id(self, group: Group, entry: int) -> str:
        assert group.team is not None and group.number is not None
        return f"{self.prefixes[group.kind][group.team[entry]]}_{group.number[entry]}"

    def _place(self, world: int, agent: str | None = None) -> str:
        tick, seed = int(self._ticks[world]), int(self._seeds[world])
        return faults.place(self.name, self._first_world + world, tick, seed, agent)

    def _place_all(self, worlds: Indices) -> str:
        others = f" (or one of the {len(worlds) - 1} worlds beside it)" if len(worlds) > 1 else ""
        return self._place(int(worlds[0])) + others

    def _blame(self, group: Group, entry: int, problem: str) -> "_Located":
        where = self._place(int(group.world[entry]), self._id(group, entry))
        return _Located(faults.explain(where, Fault(problem)))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [call_method(self._env, f"env {self.name}", name, args, kwargs)]

    def render(self, world: int) -> Picture:
        if type(self._env).render is NativeEnv.render:
            return None
        try:
            picture = self._env.render(world)
        except ENV_ERRORS as error:
            raise faults.explain(self._place(world), error) from error
        return picture.copy() if isinstance(picture, np.ndarray) else picture

    def save(self) -> dict[str, NDArray[Any]] | None:
        try:
            saved = self._env.save()
        except ENV_ERRORS as error:
            raise faults.explain(f"env {self.name}, in save()", error) from error
        return None if saved is None else {**saved, _CLOCKS: np.stack([self._ticks, self._seeds])}

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        if _CLOCKS not in saved or saved[_CLOCKS].shape != (2, len(self._ticks)):
            raise SettingsError(
                f"env {self.name} was saved with other numbers of worlds or workers"
            )
        self._ticks, self._seeds = saved[_CLOCKS].copy()
        self._env.restore({key: value for key, value in saved.items() if key != _CLOCKS})

    def close(self) -> None:
        """A native env holds nothing but arrays."""


class _Located(Exception):
    """Carries an error that already names its agent past the handler for the env's exceptions."""

    def __init__(self, error: MarlError) -> None:
        self.error = error


def _packed_masks(
    masks: NDArray[Any], flags: NDArray[Any], codec: ActionCodec
) -> NDArray[np.bool_]:
    """A copy of a native env's masks, as flat rows."""
    if masks.dtype != np.bool_:  # Rows without OBSERVED may hold anything.
        masks = as_flags(np.where(flags & OBSERVED, masks.T, 0).T)
    return codec.pack_pairs(masks) if masks.ndim == 3 else codec.open_empty_masks(masks.copy())


def _first_unknown_parent(groups: Sequence[Group]) -> tuple[Group, int] | None:
    """The first newborn of a native env whose parent's slot holds nobody from an earlier tick."""
    older = None
    for group in groups:
        if group.parent is None or not len(children := np.flatnonzero(group.parent != NO_PARENT)):
            continue
        if older is None:
            worlds = 1 + max(int(other.world[-1]) for other in groups)
            # The last column stays empty, and stands for every slot out of range.
            older = np.zeros((worlds, 2 + max(int(other.slot.max()) for other in groups)), np.bool_)
            for other in groups:
                older[other.world, other.slot] = other.flags & BORN == 0
        slots = np.maximum(np.minimum(group.parent[children], older.shape[1] - 1), -1)
        known = older[group.world[children], slots]
        if not known.all():
            return group, int(children[known.argmin()])
    return None

"""churn/ecosystem-v0."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marl_envs.ecosystem import rules
from marl_envs.ecosystem.arrays import (
    ACTION,
    COVER,
    DEATH,
    FLAGS,
    HAS_PREDATOR,
    HAS_PREY,
    LISTED,
    LIVING,
    PLANT,
    TICKS_LIVED,
    Habitats,
    Laws,
    check_habitats,
    inner_cells,
    never_reset,
    new_habitats,
    stride,
)
from marl_envs.ecosystem.life import IN_SIGHT, advance
from marl_envs.ecosystem.senses import look
from marl_envs.grids import AROUND, Entries, unit_box
from marl_envs.inputs import InputChecks, copy_arrays, overwrite_arrays
from marl_envs.native import Indices, Kind, NativeEnv
from marl_envs.settings import MAX_CYCLES, fraction, whole
from marl_envs.ticks import BORN, Group, Orders, Tick

MAX_SIZE = 2_000
_CELLS_PER_FOUNDER = (5, 48)
_STATE_LAYERS = np.array([HAS_PREY, HAS_PREDATOR, PLANT, COVER], np.uint8)


class Ecosystem(NativeEnv):
    """Prey graze and predators hunt. Both spend energy, age, die, and breed by their own action.

    Args:
        size: The side of the square map.
        prey: Prey at the start. By default one for every 5 cells.
        predators: Predators at the start. By default one for every 48 cells.
        max_cycles: Ticks in an episode.
        regrowth: Ticks until a grazed plant is back, on average over the year.
        year: Ticks from one summer to the next.
        cover: The share of cells in which prey are hidden and nothing grows.
        catch_chance: Of a pounce from the next cell. It is halved from two steps away.
        immigration: Strays of each species per tick and 500 cells.
        prey_crowd: Prey cannot breed with this many other prey in sight.
        predator_crowd: The same for predators.
    """

    name = "ecosystem_v0"
    render_modes = ("rgb_array",)
    teams = rules.SPECIES

    def __init__(
        self,
        *,
        size: int = 24,
        prey: int | None = None,
        predators: int | None = None,
        max_cycles: int = 300,
        regrowth: int = 10,
        year: int = 120,
        cover: float = 0.18,
        catch_chance: float = 0.5,
        immigration: float = 0.08,
        prey_crowd: int = 4,
        predator_crowd: int = 1,
    ) -> None:
        size = whole("size", size, 2, MAX_SIZE)
        cells = size**2
        prey, predators = (
            max(1, cells // spacing) if count is None else whole(name, count, 1, cells)
            for name, count, spacing in zip(
                ("prey", "predators"), (prey, predators), _CELLS_PER_FOUNDER, strict=True
            )
        )
        if prey + predators > cells:
            raise ValueError(
                f"{prey} prey and {predators} predators do not fit in the {cells} cells of "
                f"size={size}"
            )
        self._laws = Laws(
            size=size,
            max_cycles=whole("max_cycles", max_cycles, 1, MAX_CYCLES),
            founders=(prey, predators),
            crowd=(
                whole("prey_crowd", prey_crowd, 1, IN_SIGHT[rules.PREY]),
                whole("predator_crowd", predator_crowd, 1, IN_SIGHT[rules.PREDATOR]),
            ),
            regrowth=whole("regrowth", regrowth, 1, MAX_CYCLES),
            year=whole("year", year, 1, MAX_CYCLES),
            cover=fraction("cover", cover),
            catch_chance=fraction("catch_chance", catch_chance),
            immigration=fraction("immigration", immigration),
            inside=inner_cells(size),
            around=(AROUND @ (1, stride(size))).astype(np.int32),
        )
        self.kinds = tuple(
            Kind(name, unit_box(rules.OBS_SIZE[kind]), spaces.Discrete(rules.NUM_ACTIONS[kind]))
            for kind, name in enumerate(rules.SPECIES)
        )
        self.state_space = spaces.Box(0, 1, (size, size, len(_STATE_LAYERS)), np.uint8)

    def allocate(self, num_worlds: int) -> None:
        self._habitats = new_habitats(self._laws, num_worlds)
        slots = range(self._habitats.roster.shape[1])
        self._checks = InputChecks(num_worlds, self.kinds, [slots, slots])

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        habitats, (worlds, seeds) = self._habitats, self._checks.reset(worlds, seeds)
        habitats.streams[worlds] = seeds
        habitats.tick[worlds] = -1
        habitats.roster[worlds] = np.arange(habitats.roster.shape[1])
        for array in (habitats.over, habitats.totals, habitats.sunlight, habitats.grazed_ends):
            array[worlds] = 0
        advance(self._laws, habitats, worlds)

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        habitats = self._habitats
        worlds = self._checks.step(worlds, orders, habitats.over | never_reset(habitats))
        for order in orders:
            habitats.animals[order.world, order.slot, ACTION] = order.action
        advance(self._laws, habitats, worlds)

    def observe(self, worlds: Indices) -> Tick:
        habitats, worlds = self._habitats, self._checks.worlds(worlds)
        groups = []
        for kind, count in enumerate(habitats.totals[worlds, :, LISTED].sum(axis=0).tolist()):
            entries, parents = Entries.blank(count, self.kinds[kind]), np.empty(count, np.int64)
            look(self._laws, habitats, worlds, kind, entries, parents)
            groups.append(Group(kind=kind, parent=parents, **entries._asdict()))
        return Tick(groups=groups, done=worlds[habitats.over[worlds]])

    def outcome(self, worlds: Indices) -> NDArray[np.float64]:
        """Each species' mean population as a multiple of its first. An extinct one scores 0."""
        totals = self._habitats.totals[worlds]
        ticks = np.maximum(1, self._habitats.tick[worlds, None])
        growth = totals[..., TICKS_LIVED] / ticks / self._laws.founders
        return np.where(totals[..., LIVING] > 0, growth, 0.0)

    def info(self, world: int, slot: int) -> dict[str, Any]:
        animal = self._habitats.animals[world, slot].tolist()
        if animal[FLAGS] & BORN:
            return {"parent": None}  # The column `parent` replaces this for a child.
        return {"death": rules.DEATHS[animal[DEATH]]} if animal[DEATH] else {}

    def state(self, world: int) -> NDArray[np.uint8]:
        cells = self._habitats.grid[world, self._laws.inside, None]
        layers: NDArray[np.uint8] = (cells & _STATE_LAYERS != 0).astype(np.uint8)
        return layers.reshape(self.state_space.shape)

    def render(self, world: int) -> NDArray[np.uint8]:
        from marl_envs.ecosystem.picture import draw  # keeps pillow out of training runs

        return draw(self._laws, self._habitats, world)

    def save(self) -> dict[str, NDArray[Any]]:
        return copy_arrays(self._habitats._asdict())

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        live = self._habitats._asdict()
        overwrite_arrays(live, saved, lambda new: check_habitats(self._laws, Habitats(**new)))

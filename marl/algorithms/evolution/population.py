"""Networks that belong to lives, and are handed on to their children."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.lives import grown
from marl.errors import SettingsError
from marl.kernels import f32, kernel
from marl.kernels.dense import activate
from marl.kernels.simd import NARROW, add_narrow

_FIRST_SPREAD = 0.4
"""Of a random network's weights. Against smaller ones, a mutation undoes what selection has built
too often; against larger ones, it finds little that is new.
"""
_LATEST = 16
"""How many of its dead a world keeps, to found its next episode after an extinction."""


def random_genomes(count: int, size: int, rng: np.random.Generator) -> Array:
    return rng.standard_normal((count, size), np.float32) * np.float32(_FIRST_SPREAD)


def genome_size(widths: Sequence[int]) -> int:
    return sum((before + 1) * after for before, after in pairwise(widths))


class Population:
    """The genomes of one policy's lives. A genome is a network's weights, as one vector."""

    def __init__(self, widths: Sequence[int], relu: bool, mutation: float, migration: float):
        self._widths, self._relu, self._size = np.array(widths, np.int64), relu, genome_size(widths)
        self._mutation, self._migration = np.float32(mutation), migration
        self._origin: Array | None = None
        """The genome that first founders descend from. With none, they are random."""
        self._genomes = np.zeros((0, self._size), np.float32)
        self._free = np.zeros(0, np.int64)
        """Rows of `_genomes`."""
        self._row, self._world, self._generation = np.zeros((3, 0), np.int64)
        """By seat. The row is -1 where no life of this policy sits."""
        self._latest = np.zeros((0, _LATEST, self._size), np.float32)
        self._deaths, self._survivors, self._stock_generation = np.zeros((3, 0), np.int64)
        """By world: deaths in this episode; the last one's survivors; its latest generation."""
        self._stock: dict[int, Array] = {}
        """World -> the genomes that its last episode left."""

    @property
    def seats(self) -> Array:
        return np.flatnonzero(self._row >= 0)

    @property
    def generations(self) -> Array:
        """How many ancestors each of the living has."""
        return self._generation[self._row >= 0]

    def outputs(self, inputs: Array, seats: Array) -> Array:
        """[seats, outputs]: the network of the life in each seat, on its row of `inputs`."""
        if seats.max(initial=-1) >= len(self._row) or (self._row[seats] < 0).any():
            raise SettingsError("Evolution's actor can decide only for lives that it has begun")
        return self._run(inputs, self._row[seats], self._genomes)

    def _run(self, inputs: Array, which: Array, genomes: Array) -> Array:
        if inputs.shape != (wanted := (len(which), int(self._widths[0]))):  # The kernel trusts it.
            raise SettingsError(f"these networks need inputs of shape {wanted}, not {inputs.shape}")
        return _forward(inputs, which, genomes, self._widths, self._relu)

    def outputs_of(self, genomes: Array, inputs: Array) -> Array:
        """[genomes, inputs, outputs]: each of these networks on each of these inputs."""
        padded = np.concatenate([genomes, np.zeros((NARROW, self._size), np.float32)])
        which = np.repeat(np.arange(len(genomes)), len(inputs))
        tiled = np.tile(inputs, (len(genomes), 1))
        return self._run(tiled, which, padded).reshape(len(genomes), len(inputs), -1)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Up to so many genomes of the living, or while there are none, of the latest lives."""
        if len(seats := self.seats):
            rows = self._row[rng.choice(seats, min(count, len(seats)), False)]
            living: Array = self._genomes.take(rows, axis=0)
            return living
        dead = [self._latest[world, :deaths] for world, deaths in enumerate(self._deaths)]
        left = np.concatenate(
            [self._genomes[:0], *dead, *dict(sorted(self._stock.items())).values()]
        )
        return left.take(rng.choice(len(left), min(count, len(left)), False), axis=0)

    def begin(
        self, seats: Array, worlds: Array, parents: Array, ticks: Array, rng: np.random.Generator
    ) -> None:
        """Give each newborn a mutated copy of its parent's genome.

        With no parent here, one born during an episode copies a random life of any world.
        """
        self._make_room(int(max(seats.max(), parents.max())) + 1, int(worlds.max()) + 1)
        parents = np.where(self._row[parents] < 0, -1, parents)
        arrivals = np.flatnonzero((parents < 0) & (ticks > 0))
        # Before the first death nothing is selected, and copies would only cost variety.
        selected = self._stock or self._deaths.any()
        if len(arrivals) and selected and len(living := self.seats):
            parents[arrivals] = rng.choice(living, len(arrivals))
        genomes = rng.standard_normal((len(seats), self._size), np.float32) * self._mutation
        generations = self._generation[parents] + 1
        if (children := parents >= 0).all():
            genomes += self._genomes[self._row[parents]]
        else:
            genomes[children] += self._genomes[self._row[parents[children]]]
            founders, generations[~children] = self._founders(worlds[~children], rng)
            genomes[~children] += founders
        self._seat(seats, worlds, genomes, generations)

    def _founders(self, worlds: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Their genomes before mutation, and their generations."""
        genomes = np.empty((len(worlds), self._size), np.float32)
        # Where it died out before the episode's end, nothing has been kept yet.
        for world in np.unique(worlds[self._deaths[worlds] > 0]).tolist():
            self._keep_stock(world, worlds[:0], with_dead=True)
        if not self._stock:
            origin = self._origin
            genomes[:] = random_genomes(len(worlds), self._size, rng) if origin is None else origin
            return genomes, np.zeros(len(worlds), np.int64)
        # A world in which many survived sends more of them abroad.
        sources, weights = worlds.copy(), self._survivors / self._survivors.sum()
        abroad = (rng.random(len(worlds)) < self._migration) | (self._survivors[worlds] == 0)
        sources[abroad] = rng.choice(len(weights), abroad.sum(), p=weights)
        for source in np.unique(sources).tolist():
            stock, own = self._stock[source], sources == source
            genomes[own] = stock[rng.integers(len(stock), size=own.sum())]
        return genomes, self._stock_generation[sources] + 1

    def _seat(self, seats: Array, worlds: Array, genomes: Array, generations: Array) -> None:
        if (lacking := len(seats) - len(self._free)) > 0:
            # The last rows stay unused, for the kernel's loads past a genome's end.
            spare = -(-NARROW // self._size)
            held = max(len(self._genomes) - spare, 0)
            length = held + lacking + held // 4
            self._genomes = grown(self._genomes, length + spare)
            self._free = np.r_[np.arange(held, length)[::-1], self._free]
        kept = len(self._free) - len(seats)
        self._free, rows = self._free[:kept], self._free[kept:][::-1]
        self._genomes[rows], self._row[seats] = genomes, rows
        self._world[seats], self._generation[seats] = worlds, generations

    def _make_room(self, seats: int, worlds: int) -> None:
        if seats > len(self._row):
            seats += seats // 4
            self._row = grown(self._row, seats, -1)
            self._world = grown(self._world, seats)
            self._generation = grown(self._generation, seats)
        if worlds > len(self._deaths):
            self._latest, self._deaths = grown(self._latest, worlds), grown(self._deaths, worlds)
            self._survivors = grown(self._survivors, worlds)
            self._stock_generation = grown(self._stock_generation, worlds)

    def end(self, seats: Array, worlds: Array, last: Array, terminated: Array) -> None:
        """Free these lives' genomes, but for those that may found an episode. `worlds` ascend."""
        rows, self._stock_generation[worlds] = self._row[seats], self._generation[seats]
        if not last.all():
            self._note_deaths(rows[~last], worlds[~last])
        for world in np.unique(worlds[last]).tolist() if last.any() else ():
            final = worlds == world
            # Some envs terminate everyone at their time limit, which looks like an extinction.
            cut = final & ~terminated
            self._keep_stock(world, seats[cut if cut.any() else final], with_dead=not cut.any())
        self._row[seats], self._free = -1, np.r_[self._free, rows]

    def _note_deaths(self, rows: Array, worlds: Array) -> None:
        counts = np.bincount(worlds, minlength=len(self._deaths))
        # Counted from each world's last, since a ring can take only so many at once.
        from_last = counts.cumsum()[worlds] - np.arange(len(worlds))
        self._deaths += counts
        rows, worlds, from_last = (part[from_last <= _LATEST] for part in (rows, worlds, from_last))
        self._latest[worlds, (self._deaths[worlds] - from_last) % _LATEST] = self._genomes[rows]

    def _keep_stock(self, world: int, seats: Array, with_dead: bool) -> None:
        deaths = int(self._deaths[world])
        wanted = min(deaths, max(_LATEST - len(seats), 0)) if with_dead else 0
        dead = self._latest[world, (deaths - 1 - np.arange(wanted)) % _LATEST]
        self._stock[world] = np.concatenate([self._genomes[self._row[seats]], dead])
        self._survivors[world], self._deaths[world] = max(len(seats), 1), 0

    def abandon(self) -> None:
        """End every life, because the episodes restart. The living count as their survivors."""
        seats = self.seats[np.argsort(self._world[self.seats], kind="stable")]
        self.end(seats, self._world[seats], np.ones(len(seats), bool), np.zeros(len(seats), bool))

    def restart(self, origin: Array | None, rng: np.random.Generator) -> None:
        """Forget all descent: the living and later founders get this genome, or random ones."""
        seats, self._origin, self._stock = self.seats, origin, {}
        self._deaths[:] = self._survivors[:] = self._generation[:] = 0
        self._genomes[self._row[seats]] = self._founders(self._world[seats], rng)[0]

    def state_dict(self) -> dict[str, Any]:
        seats = self.seats
        return {
            "origin": self._origin,
            "living": [
                seats,
                self._world[seats],
                self._genomes[self._row[seats]],
                self.generations,
            ],
            "worlds": [self._latest, self._deaths, self._survivors, self._stock_generation],
            "stock": [self._stock.get(world) for world in range(len(self._deaths))],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._origin, seats = state["origin"], state["living"][0]
        self._latest, self._deaths, self._survivors, self._stock_generation = state["worlds"]
        self._stock = {world: kept for world, kept in enumerate(state["stock"]) if kept is not None}
        self._make_room(int(seats.max(initial=0)) + 1, 0)
        self._seat(*state["living"])


@kernel
def _forward(inputs: Array, which: Array, genomes: Array, widths: Array, relu: bool) -> Array:
    """Run row r of `inputs` through the network `genomes[which[r]]`.

    A genome holds each layer's bias, then its weights as [inputs, outputs]. Nothing is padded,
    since reading 10,000 networks costs more than their arithmetic. So a vector load may reach up
    to NARROW values past a genome's end, and `genomes` must have that many after the last in use.
    """
    result = np.empty((len(inputs), widths[-1]), f32)
    room = widths.max() + NARROW
    values, sums = np.zeros(room, f32), np.zeros(room, f32)
    every, table = np.arange(room).astype(np.int32), genomes.reshape(-1)
    for row in range(len(inputs)):
        at, count = which[row] * genomes.shape[1], widths[0]
        for i in range(count):
            values[i] = inputs[row, i]
        for layer in range(1, len(widths)):
            width = widths[layer]
            for i in range(width):
                sums[i] = table[at + i]
            at += width
            for done in range(0, width, NARROW):
                add_narrow(sums, done, table, at + done, width, every, values, 0, count)
            at += width * count
            count = width
            for i in range(room):
                values[i], sums[i] = sums[i], 0
            if layer < len(widths) - 1:
                activate(values, count, relu)
        for i in range(count):
            result[row, i] = values[i]
    return result

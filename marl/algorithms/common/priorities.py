"""A sum tree, for drawing in proportion to priority in logarithmic time."""

import numpy as np

from marl.data.batch import Array
from marl.kernels import sum_tree


class Priorities:
    def __init__(self, capacity: int) -> None:
        self._leaves = 1 << max(capacity - 1, 1).bit_length()
        self._tree = np.zeros(2 * self._leaves)

    @property
    def total(self) -> float:
        return float(self._tree[1])

    def get(self, places: Array) -> Array:
        priorities: Array = self._tree[self._leaves + places]
        return priorities

    def set(self, places: Array, priorities: Array) -> None:
        sum_tree.set_leaves(self._tree, places + self._leaves, priorities.astype(np.float64))

    def clear(self, chosen: Array) -> None:
        """Set those to 0 that a flag per place has chosen."""
        places = np.flatnonzero(chosen & (self._tree[self._leaves :][: len(chosen)] > 0))
        self.set(places, np.zeros(len(places)))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return sum_tree.find_leaves(self._tree, rng.random(count) * self.total) - self._leaves

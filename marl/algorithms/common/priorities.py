"""A sum tree, for drawing in proportion to priority in logarithmic time."""

import numpy as np

from marl.data.batch import Array
from marl_envs.compiled import kernel


class Priorities:
    def __init__(self, capacity: int) -> None:
        self._leaves = 1 << max(capacity - 1, 1).bit_length()
        self._tree = np.zeros(2 * self._leaves)
        """Node n is the sum of nodes 2n and 2n + 1. The leaves are the second half."""

    @property
    def total(self) -> float:
        return float(self._tree[1])

    def get(self, places: Array) -> Array:
        priorities: Array = self._tree[self._leaves + places]
        return priorities

    def set(self, places: Array, priorities: Array) -> None:
        self._tree[self._leaves + places] = priorities  # Numpy checks the places for the kernel.
        _renew_sums(self._tree, self._leaves + places)

    def clear(self, chosen: Array) -> None:
        """Set the priority to 0 wherever `chosen`, a flag per place, is true."""
        places = np.flatnonzero(chosen & (self._tree[self._leaves :][: len(chosen)] > 0))
        self.set(places, np.zeros(len(places)))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return _find_leaves(self._tree, rng.random(count) * self.total) - self._leaves


@kernel
def _renew_sums(tree: Array, leaves: Array) -> None:
    for node in leaves:
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _find_leaves(tree: Array, points: Array) -> Array:
    nodes = np.ones(len(points), np.int64)
    for i in range(len(points)):
        node, point = 1, points[i]
        while 2 * node < len(tree):
            node *= 2
            # Rounding must never lead into an empty branch.
            if point >= tree[node] and tree[node + 1] > 0:
                point -= tree[node]
                node += 1
        nodes[i] = node
    return nodes

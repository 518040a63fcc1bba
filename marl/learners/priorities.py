"""A sum tree, for drawing in proportion to priority in logarithmic time."""

import numba
import numpy as np

from marl.data.batch import Array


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
        _set(self._tree, places + self._leaves, priorities.astype(np.float64))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return _find(self._tree, rng.random(count) * self.total) - self._leaves


@numba.njit(cache=True)
def _set(tree: Array, nodes: Array, priorities: Array) -> None:
    for i in range(len(nodes)):
        node = nodes[i]
        tree[node] = priorities[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@numba.njit(cache=True)
def _find(tree: Array, points: Array) -> Array:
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

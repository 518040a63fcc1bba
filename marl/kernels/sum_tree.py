"""A binary tree in an array, each node the sum of its two children."""

import numpy as np

from marl.kernels import Array
from marl_envs.compiled import kernel


@kernel
def set_leaves(tree: Array, nodes: Array, priorities: Array) -> None:
    for i in range(len(nodes)):
        node = nodes[i]
        tree[node] = priorities[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def find_leaves(tree: Array, points: Array) -> Array:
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

"""A random stream per world (SplitMix64), callable from numba kernels and from Python.

The streams are one uint64 array, so saving them is a copy, and no world draws from another's.
"""

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import kernel

Streams = NDArray[np.uint64]


def new_streams(num_worlds: int) -> Streams:
    """Room for one stream per world. Seed them with `streams[worlds] = seeds`."""
    return np.zeros(num_worlds, np.uint64)


@kernel(boundscheck=True)
def uniform(streams: Streams, world: int) -> float:
    """The world's next number in [0, 1)."""
    streams[world] += np.uint64(0x9E3779B97F4A7C15)
    bits = streams[world]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@kernel
def below(streams: Streams, world: int, bound: int) -> int:
    """The world's next integer in [0, bound)."""
    return int(uniform(streams, world) * bound)

"""Action masks in Gymnasium's form."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray


def space_mask(space: Space[Any], flat: NDArray[np.int8]) -> Any:
    """A mask with a flag for each option of each choice, as `space.sample` takes it."""
    if isinstance(space, spaces.MultiBinary):
        # 0 and 1 force that value, and 2 leaves the bit free.
        zero, one = flat.reshape(-1, 2).T
        return np.where(zero == one, np.int8(2), one).reshape(space.shape)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(np.split(flat, np.cumsum(space.nvec)[:-1]))
    return flat

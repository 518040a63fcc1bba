"""Compiled CPU loops. `gate` says when one may stand in for torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl_envs import compiled

Array = NDArray[Any]
f32 = np.float32

# Not fastmath=True: that assumes no NaN, and would hide one from the check before each step.
_RELAXED = {"contract", "reassoc", "arcp", "nsz"}
kernel = compiled.kernel(fastmath=_RELAXED, error_model="numpy")
inline = compiled.kernel(inline="always", fastmath=_RELAXED, error_model="numpy")

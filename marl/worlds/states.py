"""The env's `state()`, for learners that can do without it."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from marl.worlds.faults import UNUSABLE_STATE, Warner

States = bool | Literal["optional"]
"""Whether ticks hold states. With "optional", an env that has none is no error."""


def optional_state(
    read: Callable[[], NDArray[np.float32]], name: str, warner: Warner
) -> NDArray[np.float32] | None:
    """None if the env defines no state. One that fails is left out too, with a warning."""
    try:
        return read()
    except NotImplementedError:
        return None
    except Exception as error:
        problem = f"state() failed ({type(error).__name__}: {error})"
        warner.once(UNUSABLE_STATE, f"env {name}: {problem}, so such ticks are learned without it")
        return None


def strictest(wishes: Iterable[States]) -> States:
    return max(wishes, key=(False, "optional", True).index)

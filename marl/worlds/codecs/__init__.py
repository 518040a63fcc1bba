"""From the values of an env's spaces to rows of arrays, and back."""

from marl.worlds.codecs.actions import RULED_OUT, ActionCodec, as_flags, find_mask, is_mapping
from marl.worlds.codecs.observations import ObsCodec
from marl.worlds.codecs.pairs import Pairs, widened
from marl.worlds.codecs.parts import (
    CHOICES,
    Path,
    children,
    field,
    infinite_within_bounds,
    leaves,
    nest,
)

__all__ = [
    "CHOICES",
    "RULED_OUT",
    "ActionCodec",
    "ObsCodec",
    "Pairs",
    "Path",
    "as_flags",
    "children",
    "field",
    "find_mask",
    "infinite_within_bounds",
    "is_mapping",
    "leaves",
    "nest",
    "widened",
]

"""Moved to marl.sampling.naming."""

from marl.sampling.naming import Birth as Birth
from marl.sampling.naming import with_birth as with_birth

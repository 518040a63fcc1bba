"""Moved to `step.py`."""

from marl.algorithms.common.step import microbatches as microbatches

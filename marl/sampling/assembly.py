"""Moved to marl.sampling.rollout_loop."""

from marl.sampling.rollout_loop import open_loop as open_loop

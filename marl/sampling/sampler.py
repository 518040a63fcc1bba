"""Moved to marl.evaluation.sampler."""

from marl.evaluation.sampler import Sampler as Sampler

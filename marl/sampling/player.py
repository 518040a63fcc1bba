"""Moved to marl.evaluation.player."""

from marl.evaluation.player import Player as Player

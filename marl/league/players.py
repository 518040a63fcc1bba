"""Moved to marl.league.entrants."""

from marl.league.entrants import Entrant

Player = Entrant

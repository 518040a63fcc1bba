"""The numbers of the ecosystem, and where things are in its actions and observations.

Pairs are (prey, predator).
"""

from typing import Final

SPECIES: Final = ("prey", "predator")
PREY, PREDATOR = range(2)

MAX_ENERGY: Final = (40, 80)
MEAL_ENERGY: Final = (22, 60)
BIRTH_ENERGY: Final = (6, 20)
"""What a parent hands to its child. It needs twice as much to breed."""
MATURITY: Final = (3, 60)
"""Ticks from a birth until the child, or its parent, can breed."""
LIFESPAN: Final = (150, 100)
SIGHT: Final = (3, 4)
POUNCE_REACH: Final = 2
DIGESTION: Final = 8
"""Ticks from a catch until the next pounce."""

MEAL_REWARD: Final = (0.2, 1.0)
BIRTH_REWARD: Final = (0.2, 0.5)

SUNLIGHT: Final = 100
"""A tick's growth on average. It is twice as much in summer, and none in deep winter."""
SEASON_SWING: Final = 170

DEATHS: Final = ("", "starved", "old_age", "eaten")
ALIVE, STARVED, OLD_AGE, EATEN = range(4)

# Actions. Only predators can leap: LEAP + d goes two cells where RIGHT + d goes one.
REST, RIGHT, LEFT, UP, DOWN, EAT, BREED, LEAP = range(8)
NUM_ACTIONS: Final = (LEAP, LEAP + 4)

# A thing in sight takes a block of three values: dx, dy and whether there is one.
BLOCK: Final = 3
OTHERS_SEEN: Final = (2, 3)

OBS_ENERGY, OBS_AGE, OBS_BREED_WAIT, OBS_SUN, OBS_SUN_RISING, OBS_CROWD = range(6)
OBS_BLOCKED: Final = 6
OBS_KIN: Final = 10
OBS_OTHERS: Final = OBS_KIN + BLOCK
# Prey only.
OBS_ON_PLANT: Final = OBS_OTHERS + BLOCK * OTHERS_SEEN[PREY]
OBS_IN_COVER: Final = OBS_ON_PLANT + 1
OBS_PLANTS_BESIDE: Final = OBS_IN_COVER + 1
OBS_PLANT: Final = OBS_PLANTS_BESIDE + 4
OBS_COVER: Final = OBS_PLANT + BLOCK
# Predators only.
OBS_DIGESTING: Final = OBS_OTHERS + BLOCK * OTHERS_SEEN[PREDATOR]
OBS_SIZE: Final = (OBS_COVER + BLOCK, OBS_DIGESTING + 1)

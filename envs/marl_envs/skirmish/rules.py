"""The numbers of skirmish, and where things are in its actions and observations."""

from typing import Final

TEAMS: Final = ("red", "blue")
CLASSES: Final = ("sword", "axe", "spear")
"""Each class counters the next, and the last counters the first."""
SWORD, AXE, SPEAR, UNARMED = range(4)

FULL_HEALTH: Final = 16
DAMAGE: Final = (1, 2, 4)
"""Dealt at a disadvantage, on even terms, and at an advantage."""
GIFT_DAMAGE: Final = 1
"""Added for a unit that took up the class it has a gift for."""
HEALING: Final = 4
"""Regained per tick in the unit's own camp."""
KILL_POINTS: Final = 10
REACH: Final = 2
SIGHT: Final = 4

POINT_REWARD: Final = 0.1
DAMAGE_REWARD: Final = 0.02
WIN_REWARD: Final = 0.5

ENEMIES_SEEN: Final = 3
ALLIES_SEEN: Final = 2
OBJECTIVES_SEEN: Final = 3
OBJECTIVE_RANGE: Final = 8
"""Offsets to objectives are divided by this, and clipped."""

# Actions. ATTACK + k strikes the k-th nearest enemy, and PICK + k takes up the class k places
# after the unit's gift. With an action per class, self-play settles on one class after another
# within moments, and who beats whom then says nothing about skill.
STAND, FORWARD, BACK, UP, DOWN, ATTACK = range(6)
PICK: Final = ATTACK + ENEMIES_SEEN
NUM_ACTIONS: Final = PICK + len(CLASSES)

# An objective and a unit in sight each take a block of five values.
BLOCK: Final = 5
DX, DY = range(2)
HOLDER, ALLIES_ON, ENEMIES_ON = range(2, BLOCK)
PRESENT, VIGOUR, ADVANTAGE = range(2, BLOCK)

OBS_CLASS: Final = 0
OBS_HEALTH: Final = 3
OBS_POSITION: Final = 4
OBS_ON_OBJECTIVE: Final = 6
OBS_BLOCKED: Final = 7
OBS_OBJECTIVES: Final = 11
OBS_ENEMIES: Final = OBS_OBJECTIVES + BLOCK * OBJECTIVES_SEEN
OBS_ALLIES: Final = OBS_ENEMIES + BLOCK * ENEMIES_SEEN
OBS_ENEMY_CENSUS: Final = OBS_ALLIES + BLOCK * ALLIES_SEEN
OBS_ALLY_CENSUS: Final = OBS_ENEMY_CENSUS + len(CLASSES)
OBS_LEAD: Final = OBS_ALLY_CENSUS + len(CLASSES)
OBS_TIME: Final = OBS_LEAD + 1
OBS_GIFTED: Final = OBS_TIME + 1
# Zero except at birth. Prospects are by pick: the enemies it counters, less those that counter it.
OBS_GIFT: Final = OBS_GIFTED + 1
OBS_PROSPECTS: Final = OBS_GIFT + len(CLASSES)
OBS_SIZE: Final = OBS_PROSPECTS + len(CLASSES)

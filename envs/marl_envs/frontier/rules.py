"""The numbers of frontier, and where things are in its actions and observations."""

from typing import Final

import numpy as np

TEAMS: Final = ("red", "blue")
KINDS: Final = ("hall", "worker", "knight", "archer", "tower", "mine")
HALL, WORKER, KNIGHT, ARCHER, TOWER, MINE = range(6)

# By kind. A mine's health is its gold.
COST: Final = np.array([300, 50, 80, 80, 80, 0])
FULL_HEALTH: Final = np.array([100, 10, 24, 12, 40, 480])
DAMAGE: Final = np.array([3, 1, 4, 3, 12, 0])
REACH: Final = np.array([3.0, 1.2, 1.2, 4.5, 3.5, 0.0])
SPEED: Final = np.array([0.0, 1.5, 2.5, 1.5, 0.0, 0.0])

HALF_WIDTH: Final = 12.0
HALF_HEIGHT: Final = 7.0
SIGHT: Final = 7.0
BESIDE: Final = 1.2
"""How near a unit goes to what it visits, digs or builds at."""
ELBOW_ROOM: Final = 1.0

MINES: Final = 6
FIRST_WORKERS: Final = 2
FIRST_GOLD: Final = 50
DIG: Final = 6
MINE_YIELD: Final = 12
"""The most gold that a mine gives in a tick, to all its diggers together."""
BUSY_TICKS: Final = 3
"""For which a hall that has trained, and a new tower, can only wait."""

GOLD_REWARD: Final = 0.002
WIN_REWARD: Final = 1.0

VERBS: Final = ("wait", "go", "attack", "dig", "build", "worker", "knight", "archer")
WAIT, GO, ATTACK, GATHER, BUILD, TRAIN_WORKER, TRAIN_KNIGHT, TRAIN_ARCHER = range(8)

ROWS: Final = 20
"""Of the list of entities. Row 0 is the unit itself, and rows beyond the list are zeros."""
# Columns of the list. The first are a flag for each kind.
ALLY, ENEMY, HEALTH, DX, DY, DISTANCE, IN_RANGE, THREAT, CLAIMS, COLUMNS = range(6, 16)
CLAIM: Final = 0.25
"""What each older ally whose last order named an entity adds to its CLAIMS."""

# The flat part of the observation. It too starts with a flag for each kind of unit.
OWN_HEALTH, OWN_X, OWN_Y, OWN_GOLD, OWN_LEAD, OWN_TIME = range(5, 11)
OWN_ALLIES: Final = 11
OWN_ENEMIES: Final = OWN_ALLIES + MINE
OWN_SIZE: Final = OWN_ENEMIES + MINE
HEAD: Final = 0.125
"""What each unit adds to the count of its kind. A hall's entry is its health instead."""
GOLD_SCALE: Final = 400
LEAD_SCALE: Final = 800

"""Scripted players. Each is a function of one unit's observation and info, with no memory."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from marl_envs.frontier import rules
from marl_envs.frontier.rules import (
    ALLY,
    ARCHER,
    ATTACK,
    BUILD,
    CLAIMS,
    DISTANCE,
    ENEMY,
    GATHER,
    GO,
    HALL,
    HEALTH,
    IN_RANGE,
    KNIGHT,
    MINE,
    TOWER,
    WORKER,
)

Order = tuple[int, int]
Bot = Callable[[Mapping[str, Any], Mapping[str, Any]], Order]

_PLACE = slice(rules.DX, rules.DY + 1)
_STEP = 1 / (2 * rules.HALF_WIDTH)
"""A distance of 1, as it is observed."""


class _View:
    """An observation in the terms that the bots think in. Entities are rows of the list."""

    def __init__(self, obs: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        self.own, self.legal = obs["own"].tolist(), info["action_mask"]
        self.rows: list[list[float]] = obs["entities"].tolist()
        self.kind: int = self.own.index(1)
        self.gold: float = self.own[rules.OWN_GOLD] * rules.GOLD_SCALE

    def allies(self, kind: int) -> float:
        return float(self.own[rules.OWN_ALLIES + kind] / rules.HEAD)

    def foes(self, kind: int) -> float:
        return float(self.own[rules.OWN_ENEMIES + kind] / rules.HEAD)

    def having(self, column: int) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row[column]]

    def nearest(self, among: Iterable[int], to: int = 0) -> int:
        place = self.rows[to][_PLACE]
        return min(among, key=lambda at: math.dist(self.rows[at][_PLACE], place))

    def enemies(self, within: float) -> list[int]:
        return [at for at in self.having(ENEMY) if self.rows[at][DISTANCE] <= within * _STEP]

    def hall(self, side: int) -> int:
        return next(at for at in self.having(HALL) if self.rows[at][side])

    def train(self, kind: int) -> Order:
        verb = rules.TRAIN_WORKER + kind - WORKER
        return (verb, 0) if self.legal[verb][0] else self.hold()

    def hold(self) -> Order:
        return self.strike() or (rules.WAIT, 0)

    def strike(self) -> Order | None:
        """At the weakest enemy in range, and at a hall only if there is no other."""
        rows, legal = self.rows, self.legal[ATTACK]
        targets = [at for at in self.having(ENEMY) if rows[at][IN_RANGE] and legal[at]]
        if not targets:
            return None
        return ATTACK, min(targets, key=lambda at: rows[at][HALL] + rows[at][HEALTH])

    def engage(self, within: float) -> Order | None:
        enemies = self.enemies(within)
        return (self.strike() or (ATTACK, self.nearest(enemies))) if enemies else None

    def besiege(self) -> Order | None:
        """Shoot at soldiers first, and then at the nearest tower, from beyond its reach."""
        rows, enemies = self.rows, self.enemies(rules.SIGHT)
        soldiers = [at for at in self.enemies(4) if rows[at][KNIGHT] or rows[at][ARCHER]]
        targets = soldiers or [at for at in enemies if rows[at][TOWER]]
        return (ATTACK, self.nearest(targets)) if targets else None

    def dig(self, near: int = 0) -> Order:
        """At the mine nearest to that entity, of those with room and no enemy tower."""
        mines = self.having(MINE)
        towers = [row[_PLACE] for row in self.rows if row[TOWER] and row[ENEMY]]
        free = [
            at
            for at in mines
            if self.rows[at][CLAIMS] < 2 * rules.CLAIM
            and all(math.dist(self.rows[at][_PLACE], tower) > 4 * _STEP for tower in towers)
        ]
        return (GATHER, self.nearest(free or mines, near)) if mines else self.hold()

    def fortify(self, digging: Order) -> Order | None:
        """Build at the mine that this worker digs, if it has no tower yet."""
        verb, mine = digging
        if verb != GATHER or not (self.rows[mine][IN_RANGE] and self.legal[BUILD][mine]):
            return None
        towers = (self.rows[at] for at in self.having(TOWER))
        guarded = any(tower[ALLY] and tower[DISTANCE] < 3 * _STEP for tower in towers)
        return None if guarded or self.rows[mine][CLAIMS] else (BUILD, mine)

    def escort(self) -> Order:
        """Stand by the foremost mine that older allies use, or else by the hall."""
        dug = [at for at in self.having(MINE) if self.rows[at][CLAIMS]]
        return GO, max(dug, key=lambda at: self.rows[at][rules.DX]) if dug else self.hall(ALLY)


def rusher(obs: Mapping[str, Any], info: Mapping[str, Any]) -> Order:
    """Four workers, and then knights, who set out in pairs to hunt whatever they meet."""
    view = _View(obs, info)
    if view.kind == HALL:
        return view.train(WORKER if view.allies(WORKER) < 4 else KNIGHT)
    if view.kind == WORKER:
        return view.dig()
    if view.allies(KNIGHT) < 2:
        return view.engage(5) or (GO, view.hall(ALLY))
    return view.engage(rules.SIGHT) or (ATTACK, view.hall(ENEMY))


def builder(obs: Mapping[str, Any], info: Mapping[str, Any]) -> Order:
    """Six workers, a tower at each mine that they dig, and knights that only defend."""
    view = _View(obs, info)
    if view.kind == HALL:
        workers, towers = view.allies(WORKER), view.allies(TOWER)
        if workers < (4 if towers < 2 else 6):
            return view.train(WORKER)
        saves_for_tower = towers < workers // 2 and view.gold < 2 * rules.COST[TOWER]
        return view.hold() if saves_for_tower else view.train(KNIGHT)
    if view.kind == WORKER:
        order = view.dig(view.hall(ALLY))
        return view.fortify(order) or order
    return view.hold() if view.kind == TOWER else view.engage(5) or view.escort()


def besieger(obs: Mapping[str, Any], info: Mapping[str, Any]) -> Order:
    """Four workers, a guard for each enemy knight, and archers, who outrange towers."""
    view = _View(obs, info)
    if view.kind == HALL:
        soldier = KNIGHT if view.foes(KNIGHT) > view.allies(KNIGHT) else ARCHER
        return view.train(WORKER if view.allies(WORKER) < 4 else soldier)
    if view.kind == WORKER:
        return view.dig()
    if view.kind == KNIGHT:
        return view.engage(5) or view.escort()
    march = view.escort() if view.allies(ARCHER) < 2 else (ATTACK, view.hall(ENEMY))
    return view.besiege() or view.engage(rules.SIGHT) or march


BOTS: Final[dict[str, Bot]] = {"rusher": rusher, "builder": builder, "besieger": besieger}

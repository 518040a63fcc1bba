"""One copy of a turn-based env, with a short cut for the moves that begin and end no life."""

from collections.abc import Hashable

from marl.worlds.adapters.agent_list import AgentList
from marl.worlds.adapters.drivers import Report
from marl.worlds.adapters.entries import Entries
from marl.worlds.adapters.turn_driver import TurnDriver
from marl.worlds.adapters.world import Orders, Strays, World
from marl_envs.ticks import ACTS, OBSERVED

_Part = tuple[int, AgentList, bytearray, int | None]
"""A kind, its agents, their flags, and the mover's place if it is among them."""
_Turn = tuple[Hashable, dict[int, list[Hashable]], list[_Part]]
"""The mover, `World.acting` for its turn, and a part for each kind."""
_MOST_TURNS_KEPT = 16


class TurnWorld(World):
    """A light game's move takes less time than `World.record`, so most moves go round it.

    A test holds the two ways to the same ticks.
    """

    _driver: TurnDriver
    _turns: dict[Hashable, _Turn]
    """By mover, for as long as the same agents live."""

    def record(self, report: Report, entries: dict[int, Entries], strays: Strays) -> None:
        self._turns = {}
        super().record(report, entries, strays)

    def step(self, orders: Orders, entries: dict[int, Entries], strays: Strays) -> None:
        if not self.acting or self._fillers:
            super().step(orders, entries, strays)
            return
        driver, (kind,) = self._driver, self.acting
        self.tick += 1
        rewards = driver.move(next(orders[kind]))
        mover = driver.next_mover_among(self._listed)
        if mover is None or mover not in self._kinds:
            self.record(driver.settle(rewards), entries, strays)
            return
        mover, self.acting, parts = self._turns.get(mover) or self._turn_of(mover)
        obs, infos = driver.observe(mover)
        paid = None
        for reward in rewards.values():
            if type(reward) not in (int, float) or reward:
                paid = rewards
                if not rewards.keys() <= self._kinds.keys():
                    self._add_strays(rewards, strays)
                break
        for kind, members, flags, index in parts:
            part = entries.get(kind) or self._new_entries(kind, entries)
            if index is not None:
                codec = part.pair.action
                mask = self._masks.read(codec, mover, obs, infos) if codec.mask_width else None
                part.seen.add_one(len(part.ids) + index, mover, obs, mask)
            part.add_lives(self.number, members, flags, paid, infos)

    def _turn_of(self, mover: Hashable) -> _Turn:
        own, parts = self._kinds[mover], []
        for kind, members in self._members.items():
            flags, index = bytearray(len(members.ids)), None
            if kind == own:
                flags[index := members.ids.index(mover)] = ACTS | OBSERVED
            parts.append((kind, members, flags, index))
        turn = mover, {own: [mover]}, parts
        if len(self._turns) < _MOST_TURNS_KEPT:
            self._turns[mover] = turn
        return turn

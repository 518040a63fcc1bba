"""Keeps a league's pool and its store in step. Nothing here loads a policy."""

import json
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Mapping

from marl.data.archive import reading, write_output, writing
from marl.distributed.communicator import Communicator
from marl.league.competitors import OPPONENT_MARK, Competitor, NamedPolicy, stored_competitors
from marl.league.pool import Pool
from marl.policies.policy import Policy
from marl.policies.store import PolicyStore, add_marked, index_of
from marl.policies.store_index import Entry
from marl.sampling.assigners import family
from marl.settings.net import Net


def temporary_store(capacity: int, net: Net | Mapping[str, Net]) -> PolicyStore:
    """Its folder lasts as long as the store does, which may be longer than the league."""
    store = PolicyStore(tempfile.mkdtemp(prefix="marl-pool-"), capacity, net=net)
    weakref.finalize(store, shutil.rmtree, store.path, ignore_errors=True)
    return store


class StoreSync:
    def __init__(
        self, pool: Pool, store: PolicyStore, comm: Communicator, *, writes: bool, infos: bool
    ) -> None:
        """`writes`: whether this rank writes the store. `infos`: whether the worlds give them."""
        self.pool, self.store = pool, store
        self._comm, self._writes, self._infos = comm, writes, infos
        self._index, self._revision = index_of(store), -1
        self._index.hold()
        self._start_file = store.path / ".before-league.json"
        self._needs = {side: pool.layout.spaces_of(side) for side in pool.layout.sides}
        self._seen: dict[str, Entry | None] = {}
        """The store as last seen. None for what a restored pool has and the store lacks."""
        entries = self._index.entries()
        for competitor in pool.competitors.values():
            for named in competitor.policies if competitor.store is not None else ():
                self._seen[named.name] = entries.get(named.name)

    def write(self, player: Competitor) -> None:
        """Move its policies to the store. Each machine writes its own copy, and the rest wait."""
        self._comm.gather(None)
        for named in player.policies if self._writes else ():
            assert isinstance(named.policy, Policy)
            side = player.sides[0] if player.learner else OPPONENT_MARK
            add_marked(self.store, named.name, named.policy, side)
        self._comm.gather(None)
        entries = self._index.entries()
        self._seen |= {named.name: entries[named.name] for named in player.policies}
        player.policies = [named._replace(policy=None) for named in player.policies]
        player.store = self.store

    def leftovers(self, resumed: bool) -> list[str]:
        """The snapshots that this league stored before a crash, and that no checkpoint knows of.

        A new league may be given another's pool, whose snapshots are marked just as its own are.
        So until its first checkpoint, a file lists those that were there before.
        """
        marked = [name for name, entry in self._index.entries().items() if entry.side]
        if resumed:
            return [name for name in marked if name not in self._seen]
        with reading(self._start_file):
            before = (
                json.loads(self._start_file.read_bytes()) if self._start_file.exists() else marked
            )
        return [name for name in marked if name not in before]

    def begin(self, resumed: bool) -> None:
        """Delete the leftovers, since the steps that made them are trained again."""
        for name in self.leftovers(resumed) if self._writes else ():
            del self.store[name]
        if self._writes and not resumed:
            write_output(self._start_file, json.dumps(list(self.store)).encode())
        self._comm.gather(None)

    def note_checkpoint(self) -> None:
        """From now on, a checkpoint tells which snapshots belong to the league."""
        if self._writes:
            with writing(self._start_file):
                self._start_file.unlink(missing_ok=True)

    def follow(self) -> bool:
        """Take in snapshots that others added, and drop those deleted. False if none were."""
        if (revision := self._index.revision) == self._revision:
            return False
        self._revision, entries = revision, self._index.entries()
        if entries == self._seen:
            return False
        gone = {name for name, seen in self._seen.items() if not seen or entries.get(name) != seen}
        new = {name: e for name, e in entries.items() if name in gone or name not in self._seen}
        self._seen = dict(entries)
        for name, competitor in list(self.pool.competitors.items()) if gone else ():
            if any(named.name in gone for named in competitor.policies):
                self.pool.remove(name)
        self._add_externals(stored_competitors(new))
        return True

    def _add_externals(self, players: Mapping[str, list[NamedPolicy]]) -> None:
        pool, externals = self.pool, []
        learners = {name for name, competitor in pool.competitors.items() if competitor.live}
        for name, policies in players.items():
            earlier = pool.competitors.get(name)
            if family(name) in learners or (earlier and not earlier.external):
                _warn([policies[0].name], f"the league already has a player called {name!r}")
                continue
            if earlier:
                policies = earlier.policies + policies
                pool.remove(name)
            pool.add(Competitor(name, "snapshot", policies, self.store, steps=pool.steps))
            externals.append(name)
        self.assign_sides(externals)

    def assign_sides(self, externals: Iterable[str]) -> None:
        """Give each snapshot the sides whose spaces it covers, or warn why it has none."""
        entries, refused = self._index.entries(), dict[str, list[str]]()
        for name in externals:
            player, reason = self.pool.competitors[name], ""
            sides = tuple(side for side in self._needs if player.can_play(side, self._needs))
            if not sides:
                reason = "it lacks a policy for some of the spaces of every team"
            elif not self._infos and any(entries[named.name].infos for named in player.policies):
                reason = "it reads infos, which the worlds give only once the run is resumed"
            self.pool.set_sides(name, () if reason else sides)
            if reason:
                refused.setdefault(reason, []).append(name)
        for reason, names in refused.items():
            _warn(names, reason)

    def exclude(self, name: str, reason: str) -> None:
        self.pool.set_sides(name, ())
        _warn([name], reason)


def _warn(names: list[str], reason: str) -> None:
    others = f" (and {len(names) - 1:,} more)" if len(names) > 1 else ""
    warnings.warn(f"the snapshot {names[0]!r}{others} will not play: {reason}", stacklevel=2)

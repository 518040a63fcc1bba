"""Snapshots on disk, behind a small cache."""

import os
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.data.archive import NewerFormatError, read_archive, reading, write_archive, writing
from marl.errors import SettingsError, StorageError
from marl.policies.policy import Policy, runs_own_code
from marl.policies.serialization import policy_from_tree, policy_to_tree
from marl.policies.store_index import Entry, StoreIndex
from marl.policies.stored_code import policy_code
from marl.runs.migrations import upgrade_policy
from marl.settings.base import Count, convert, suggestion
from marl.settings.encoding import import_own_code
from marl.settings.net import Net, NetLike, as_nets
from marl.settings.per_policy import for_policy


@dataclass
class StoreStats:
    """Counts of one store object's loads, writes and cache hits."""

    loads: int = 0
    writes: int = 0
    hits: int = 0


class PolicyStore:
    """Immutable snapshots by name. At most `capacity` are kept in memory.

    Only `store[name]` and `pin` read weights. There is deliberately no `items()` or `values()`,
    which would hide a read of the whole pool. Snapshots get their own code as in `marl.load`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int = 8,
        *,
        net: NetLike | Mapping[str, NetLike] | None = None,
        trust: bool = False,
    ) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.capacity: int = convert("capacity", capacity, Count)
        self.stats = StoreStats()
        self._net = as_nets(net)
        self._trust: bool = convert("trust", trust, bool)
        self._allowed_code: set[str] = set()
        self._added_nets: dict[str, Net] = {}
        self._index = StoreIndex(self.path)
        self._cache: OrderedDict[str, Policy] = OrderedDict()
        """By file, not by name: a name may be deleted and used again, by another process too."""
        self._pins: Counter[str] = Counter()
        self._pinned_files: dict[str, str] = {}
        with reading(self.path):
            if self.path.is_file():
                raise StorageError(f"{self.path} is a file, but a store needs a folder")
            if not self._index.exists() and any(self.path.glob("*.safetensors")):
                raise StorageError(f"{self.path} holds snapshots, but its index.jsonl is missing")
        self._index.entries()

    def __len__(self) -> int:
        return len(self._index.entries())

    def __iter__(self) -> Iterator[str]:
        """Names, oldest first."""
        return iter(list(self._index.entries()))

    def __contains__(self, name: object) -> bool:
        return name in self._index.entries()

    def __repr__(self) -> str:
        return f"PolicyStore({str(self.path)!r}, capacity={self.capacity})"

    def add(self, name: str, policy: Policy) -> None:
        """Write a snapshot of the policy as it is now."""
        self._add(name, policy, "")

    def _add(self, name: str, policy: Policy, side: str) -> None:
        if not isinstance(name, str) or not name:
            raise SettingsError(f"a snapshot's name must be text, and not empty: {name!r}")
        if not isinstance(policy, Policy):
            raise SettingsError(f"only networks can be stored, not {policy!r}")
        taken = SettingsError(f"the store already has {name!r}, and snapshots never change")
        if name in self:
            raise taken
        self._index.check_in_place()
        entry = Entry(uuid.uuid4().hex, policy.spaces.key, policy.needs_infos, side)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._index.create()
        write_archive(
            self._file(entry), policy_to_tree(policy) | {"name": name, "trainable": False}
        )
        listed = False
        try:
            listed = self._index.change(name, entry)
        finally:
            if not listed and self._index.entries().get(name) != entry:
                self._file(entry).unlink()
        if not listed:
            raise taken
        self._added_nets[entry.file] = policy.net
        self.stats.writes += 1

    def __getitem__(self, name: str) -> Policy:
        entry = self._entry(name)
        if entry.file in self._cache:
            self.stats.hits += 1
            self._cache.move_to_end(entry.file)
            return self._cache[entry.file]
        policy = self._load(name, entry)
        self.stats.loads += 1
        self._cache[entry.file] = policy
        if len(self._cache) > self.capacity:
            pinned = self._pinned_files.values()
            del self._cache[next(file for file in self._cache if file not in pinned)]
        return policy

    def _load(self, name: str, entry: Entry) -> Policy:
        net = self._added_nets.get(entry.file) or for_policy(self._net, name)
        tree = self._read(name, entry)
        if self._trust:
            import_own_code(tree)
        return policy_from_tree(tree, name, net, trust=self._trust, allowed=self._allowed_code)

    def __delitem__(self, name: str) -> None:
        entry = self._entry(name)
        if name in self._pins:
            raise SettingsError(f"{name!r} is in a running game, so it cannot be deleted yet")
        self._index.change(name, None)
        self._cache.pop(entry.file, None)
        self._added_nets.pop(entry.file, None)
        with writing(self._file(entry)):
            self._file(entry).unlink(missing_ok=True)

    def pin(self, name: str) -> Policy:
        """The snapshot, kept in memory until `unpin` has been called as often."""
        if name not in self._pins and len(self._pins) >= self.capacity:
            raise SettingsError(f"cannot pin {name!r}: all {self.capacity} places are pinned")
        policy = self[name]
        self._pins[name] += 1
        self._pinned_files[name] = self._entry(name).file
        return policy

    def unpin(self, name: str) -> None:
        if name not in self._pins:
            raise SettingsError(f"{name!r} is not pinned")
        self._pins[name] -= 1
        if not self._pins[name]:
            del self._pins[name], self._pinned_files[name]

    def _read(self, name: str, entry: Entry) -> dict[str, Any]:
        try:
            tree = read_archive(self._file(entry), upgrade=upgrade_policy)
            if not isinstance(tree, dict) or tree.get("name") != name:
                raise StorageError(
                    f"{self._file(entry)} is damaged: it is not the snapshot {name!r}"
                )
        except NewerFormatError:
            raise
        except StorageError as error:
            self._index.check_in_place()
            raise StorageError(
                f"the snapshot {name!r} cannot be loaded: {error}; restore that file, or go on "
                f"without it after `del marl.PolicyStore({str(self.path)!r})[{name!r}]`"
            ) from error
        return tree

    def _entry(self, name: str) -> Entry:
        entries = self._index.entries()
        if name not in entries:
            raise KeyError(f"no snapshot {name!r} in {self.path}{suggestion(name, entries)}")
        return entries[name]

    def _file(self, entry: Entry) -> Path:
        return self.path / f"{entry.file}.safetensors"


def index_of(store: PolicyStore) -> StoreIndex:
    """For the league's bookkeeping, which must never load a policy."""
    return store._index


def allow_code_of(store: PolicyStore, policies: Iterable[object]) -> None:
    """Let snapshots name the code that these policies run already, whoever signed them."""
    for policy in policies:
        if isinstance(policy, Policy) and runs_own_code(policy):
            store._allowed_code.update(policy_code(policy_to_tree(policy)))


def stored_tree(store: PolicyStore, name: str) -> dict[str, Any]:
    """A snapshot's settings and weights, which need none of its code."""
    return store._read(name, store._entry(name))


def load_uncached(store: PolicyStore, name: str) -> Policy:
    """For games beside a league's own, which must leave its cache and its counts as they are."""
    return store._load(name, store._entry(name))


def add_marked(store: PolicyStore, name: str, policy: Policy, side: str) -> None:
    """For a league, which must tell its learners' snapshots from those that others add."""
    store._add(name, policy, side)

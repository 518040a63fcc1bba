"""The stored networks that a path names: a run's, its best ones, or a snapshot's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl.errors import SettingsError, StorageError
from marl.policies.policy import Policy
from marl.policies.serialization import policy_from_tree
from marl.policies.store import PolicyStore, index_of, stored_tree
from marl.runs.checkpoint_files import BEST, read_checkpoint
from marl.runs.trust import admit_networks
from marl.sampling.assigners import family
from marl.settings.base import suggestion
from marl.settings.net import Net
from marl.settings.per_policy import for_policy

FORMS = "a run's folder, RUN/best, or a snapshot as RUN/pool/NAME"


def load_networks(
    path: str | os.PathLike[str], *, trust: bool = False, net: Net | Mapping[str, Net] | None = None
) -> dict[str, Policy]:
    """The networks of `networks_at`. Their code is imported if it is the user's own, or trusted."""
    trees, _ = networks_at(path)
    admit_networks(trees, path, trust, net, [])
    return {
        name: policy_from_tree(tree, name, for_policy(net, name), trust=trust)
        for name, tree in trees.items()
    }


def networks_at(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bool]:
    """Their trees by name, and whether they are a league's or a store's. No code is imported.

    Of a league, these are the first main player of each side.
    """
    place = Path(path).expanduser()
    if store := next((up for up in place.parents if (up / "index.jsonl").is_file()), None):
        return _snapshot(PolicyStore(store), place.relative_to(store).as_posix()), True
    is_best = place.name == BEST and not (place / "checkpoints").is_dir()
    run = place.parent if is_best else place
    if not (run / "checkpoints").is_dir():
        raise StorageError(f"there is no run or snapshot at {place}; give {FORMS}")
    checkpoint = read_checkpoint(run, best=is_best)
    trees = {name: tree for name, tree in checkpoint.policies.items() if isinstance(tree, dict)}
    if checkpoint.run_config["league"] is None:
        return trees, False
    layout = read_checkpoint(run, with_state=["pool"]).state["pool"]["layout"]
    sides = ["main"] if layout["symmetric"] else layout["teams"]
    return {name: tree for name, tree in trees.items() if family(name) in sides}, True


def _snapshot(store: PolicyStore, name: str) -> dict[str, Any]:
    """`main-<key of its spaces>@3` is a part of `main@3`. Parts are named as their learners are."""
    entries = index_of(store).entries()
    parts = [
        part
        for part, entry in entries.items()
        if name in (part, part.replace(f"-{entry.spaces}", ""), f"{entry.file}.safetensors")
    ]
    if not parts:
        hint = suggestion(name, entries)
        raise SettingsError(f"there is no snapshot {name!r} in {store.path}{hint}")
    return {part.rpartition("@")[0] or part: stored_tree(store, part) for part in parts}

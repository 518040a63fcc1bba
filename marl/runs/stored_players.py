"""The stored networks that a path names: a run's, its best ones, or a snapshot's."""

import os
from pathlib import Path
from typing import Any

from marl.errors import SettingsError, StorageError
from marl.policies.store import PolicyStore, index_of, stored_tree
from marl.runs.checkpoint_files import BEST, read_checkpoint
from marl.sampling.assigners import family
from marl.settings.base import suggestion

FORMS = "a run's folder, RUN/best, or a snapshot as RUN/pool/NAME"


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
    layout = read_checkpoint(run, with_state=True).state["pool"]["layout"]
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

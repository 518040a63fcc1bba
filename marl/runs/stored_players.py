"""The stored player that a path names: a run's, its best one, or a snapshot."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from marl.errors import SettingsError, StorageError
from marl.evaluation.seating import Roster, trainers_roster
from marl.policies.scripted import Scripted
from marl.policies.store import PolicyStore, index_of, stored_tree
from marl.runs.checkpoint_files import BEST, Checkpoint, read_checkpoint
from marl.runs.checkpoints import restored_policies
from marl.runs.trust import admit
from marl.sampling.assigners import family
from marl.settings.base import suggestion
from marl.settings.encoding import completed_fields
from marl.settings.net import Net

FORMS = "a run's folder, RUN/best, or a snapshot as RUN/pool/NAME"
_SEATING = ("assign", "teams")


class Place(NamedTuple):
    """What a path leads to. A snapshot has no `run` if its store stands alone."""

    run: Path | None
    best: bool = False
    store: Path | None = None
    snapshot: str = ""


def locate(path: str | os.PathLike[str]) -> Place | None:
    place = Path(os.path.expanduser(path))
    if _is_run(place):
        return Place(place)
    if place.name == BEST and _is_run(place.parent):
        return Place(place.parent, best=True)
    if store := next((up for up in place.parents if os.path.isfile(up / "index.jsonl")), None):
        run = store.parent if _is_run(store.parent) else None
        return Place(run, store=store, snapshot=place.relative_to(store).as_posix())
    return None


def _is_run(folder: Path) -> bool:
    return os.path.isdir(folder / "checkpoints")


def _place_of(path: str | os.PathLike[str]) -> Place:
    if (place := locate(path)) is None:
        raise StorageError(f"there is no run or snapshot at {path}; give {FORMS}")
    return place


def read_player(place: Place) -> Checkpoint:
    """The run's checkpoint, with only the player's policies: of a league, each side's first main.

    No code is imported. A league's state has its pool.
    """
    checkpoint = Checkpoint(0, {}, {}, {})
    if place.run:
        checkpoint = read_checkpoint(place.run, best=place.best)
    if place.run and checkpoint.run_config["league"] is not None:
        checkpoint.state = read_checkpoint(place.run, with_state=["pool"]).state
        layout = checkpoint.state["pool"]["layout"]
        sides = ["main"] if layout["symmetric"] else layout["teams"]
        trees = checkpoint.policies
        checkpoint.policies = {name: trees[name] for name in trees if family(name) in sides}
    if place.store:
        checkpoint.policies = _snapshot(PolicyStore(place.store), place.snapshot)
    return checkpoint


def networks_at(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bool]:
    """The player's networks as stored, and whether they are a league's or a store's."""
    place = _place_of(path)
    checkpoint = read_player(place._replace(run=None) if place.store else place)
    trees = {name: tree for name, tree in checkpoint.policies.items() if isinstance(tree, dict)}
    return trees, bool(place.store or checkpoint.state)


def roster_at(
    path: str | os.PathLike[str], *, trust: bool = False, net: Net | Mapping[str, Net] | None = None
) -> Roster:
    """A stored player for another env than its own, so only its networks and seating need trust."""
    checkpoint = read_player(_place_of(path))
    admit(checkpoint, path, trust, {"net": net}, only=_SEATING)
    config = checkpoint.run_config
    settings = completed_fields({k: config[k] for k in _SEATING if k in config}, {})
    roster = stored_roster(checkpoint, path, settings, net, trust)
    lost = [name for name in _SEATING if name in config and name not in settings]
    kinds = Counter(policy.spaces for policy in roster.without_fixed().values())
    # Where the spaces tell the policies apart, they seat them as the lost function did.
    if ("teams" if roster.by_team else "assign") in lost and max(kinds.values()) > 1:
        raise SettingsError(
            f"{path} shared its agents among {list(roster)} with a function that cannot be stored; "
            f"name it from Python, as marl.Run({str(path)!r}, {lost[0]}=...)"
        )
    return roster.frozen()


def stored_roster(
    checkpoint: Checkpoint,
    path: object,
    settings: Mapping[str, Any],
    net: Net | Mapping[str, Net] | None,
    trust: bool,
) -> Roster:
    """Of what `read_player` gave, once it is admitted. `settings` are its decoded ones."""
    restored = restored_policies(checkpoint, net, trust=trust)
    policies = {
        name: restored[name] if name in restored else _lost_bot(name, path)
        for name in checkpoint.policies
    }
    inherit = checkpoint.run_config.get("run", {}).get("fields", {}).get("inherit", False)
    by_team = checkpoint.state or not checkpoint.run_config
    roster = Roster(policies) if by_team else trainers_roster(policies, settings.get("assign"))
    return replace(roster, teams=settings.get("teams"), inherit=inherit)


def _lost_bot(name: str, path: object) -> Scripted:
    """Keeps a bot's seat, so that nobody else takes it unnoticed. An opponent may replace it."""

    def refuse(obs: Any, info: Any) -> Any:
        raise SettingsError(
            f"{path} was trained beside the bot {name!r}, which cannot be stored; name an opponent "
            f"with --against, or give the bot again: marl.Run(..., policies={{{name!r}: bot}})"
        )

    return Scripted(refuse)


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

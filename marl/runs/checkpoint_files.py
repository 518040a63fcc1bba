"""Checkpoints: written whole or not at all, and read without running code.

Each is a folder. `policies.safetensors` has the settings and the networks, and `state.safetensors`
the rest, of which a reader takes only the keys that it names. Nothing here imports torch, which
would triple the memory of a report.
"""

import os
import re
import shutil
import uuid
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from marl.data.archive import (
    NewerFormatError,
    read_archive,
    refuse_link,
    sync_folder,
    write_archive,
    writing,
)
from marl.errors import StorageError
from marl.runs.config_file import check_config_version
from marl.runs.migrations import upgrade_head, upgrade_state
from marl.runs.run_folder import check_run
from marl.runs.trust import signatures

BEST = "best"
"""The folder, beside "checkpoints", of the one that did best in evaluation."""


class UnreadableError(StorageError):
    """The system refused to read a checkpoint, which may be whole."""


@dataclass
class Checkpoint:
    steps: int
    run_config: dict[str, Any]
    """See `encode_run_config`."""
    policies: dict[str, Any]
    """By name: a network's tree, "random" or "scripted"."""
    state: dict[str, Any]
    signatures: list[str] = field(default_factory=list)
    """As read: what marks it as the user's own. See `marl.runs.trust`."""


def _listed(parent: Path) -> list[tuple[int, int, Path]]:
    """(serial, steps, folder), oldest first."""
    matches = (re.fullmatch(r"(\d+)-step-(\d+)", path.name) for path in parent.glob("*"))
    return sorted((int(m[1]), int(m[2]), parent / m[0]) for m in matches if m)


def write_checkpoint(run: Path, checkpoint: Checkpoint, keep: int, *, best: bool = False) -> Path:
    parent = run / (BEST if best else "checkpoints")
    older = _listed(parent)
    final = parent / f"{older[-1][0] + 1 if older else 0:06d}-step-{checkpoint.steps}"
    draft = parent / f".{uuid.uuid4().hex}"
    _remove_debris(parent)
    try:
        with writing(final):
            draft.mkdir(parents=True)
            head = {
                "steps": checkpoint.steps,
                "recipe": checkpoint.run_config,  # Its name since format 1.
                "policies": checkpoint.policies,
                "signatures": signatures(checkpoint),
            }
            write_archive(draft / "policies.safetensors", head)
            write_archive(
                draft / "state.safetensors", {"steps": checkpoint.steps, "state": checkpoint.state}
            )
            draft.rename(final)
            sync_folder(parent)
            # Those at or beyond this step are superseded: saved twice, or damaged and passed over.
            earlier = [path for _, steps, path in older if steps < checkpoint.steps]
            for path in {path for *_, path in older} - set(earlier[::-1][: keep - 1]):
                path.rename(parent / f".{uuid.uuid4().hex}")
    finally:
        _remove_debris(parent)
    return final


def drop_checkpoints(run: Path, from_steps: int) -> None:
    """So that a resume goes on from an earlier one. The caller holds the run's lock."""
    parent = run / "checkpoints"
    with writing(parent):
        for path in [path for _, steps, path in _listed(parent) if steps >= from_steps]:
            path.rename(parent / f".{uuid.uuid4().hex}")
    _remove_debris(parent)


def _remove_debris(parent: Path) -> None:
    """Drafts and pruned checkpoints. Those that a kill left may hold the room that we need."""
    for leftover in parent.glob(f".{'[0-9a-f]' * 32}"):
        shutil.rmtree(leftover, ignore_errors=True)


def read_checkpoint(
    path: str | os.PathLike[str], *, with_state: bool | Collection[str] = False, best: bool = False
) -> Checkpoint:
    """The newest whole checkpoint of a run. Warns of any damaged one that it passes over.

    `with_state` names the keys of the state to read, such as `["pool"]`. True reads all of it, with
    the replays, which only a resume needs.
    """
    run, faults = Path(os.path.expanduser(path)), list[str]()
    check_run(run)
    check_config_version(run / "config.toml")
    parent = run / (BEST if best else "checkpoints")
    listed = _listed(parent)
    if best and not listed:
        raise StorageError(
            f"{run} has no best checkpoint; one is kept from the first evaluation on, if the run "
            "has eval_every"
        )
    untried = listed.copy()
    while untried:
        _, steps, folder = untried.pop()
        try:
            checkpoint = _read(folder, steps, with_state)
        except NewerFormatError:
            raise
        except StorageError as error:
            faults.append(str(error))
            if (now := _listed(parent)) != listed:  # A running trainer pruned it while we read.
                listed, untried, faults = now, now.copy(), []
            elif isinstance(error.__cause__, OSError | MemoryError):
                # A resume from an older one would delete this one, and all that was logged since.
                raise UnreadableError(
                    f"{error}; try again, or move {folder} away to do without it"
                ) from error
            continue
        if faults:
            warnings.warn(f"{'; '.join(faults)}; using {folder.name} instead", stacklevel=2)
        return checkpoint
    raise StorageError(f"{run} has no whole checkpoint: {'; '.join(faults) or 'none was written'}")


def _read(folder: Path, steps: int, with_state: bool | Collection[str]) -> Checkpoint:
    def read_tree(name: str, *keys: str, **options: Any) -> dict[str, Any]:
        tree = read_archive(folder / name, **options)
        if not (isinstance(tree, dict) and tree.keys() >= {*keys} and tree.get("steps") == steps):
            raise StorageError(f"{folder / name} is damaged: another file has taken its place")
        return tree

    refuse_link(folder)
    head = read_tree("policies.safetensors", "recipe", "policies", upgrade=upgrade_head)
    state = {}
    if with_state:
        part = {"full_length": True} if with_state is True else {"only": {"state": with_state}}
        state = read_tree("state.safetensors", "state", upgrade=upgrade_state, **part)["state"]
    return Checkpoint(steps, head["recipe"], head["policies"], state, head.get("signatures", []))

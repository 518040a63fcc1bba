"""Checkpoints: written whole or not at all, and read without running code.

Each is a folder. `policies.safetensors` has the recipe and the networks, and `state.safetensors`
the rest, so that loading a policy never reads a replay ring.
"""

import os
import re
import shutil
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.data.archive import NewerFormatError, read_archive, refuse_link, write_archive, writing
from marl.errors import StorageError
from marl.policies.policy import Policy
from marl.policies.scripted import Random
from marl.policies.stored import policy_from_tree, policy_to_tree
from marl.sampling.roster import AnyPolicy
from marl.settings.net import Net
from marl.settings.recipe import for_policy
from marl.training.config_file import check_config_version
from marl.training.run_folder import check_layout


@dataclass
class Checkpoint:
    steps: int
    recipe: dict[str, Any]
    """See `encode_recipe`."""
    policies: dict[str, Any]
    """By name: a network's tree, "random" or "scripted"."""
    state: dict[str, Any]

    def restored_policies(self, net: Net | Mapping[str, Net] | None) -> dict[str, AnyPolicy]:
        """All but the scripted ones."""
        return {
            name: Random()
            if tree == "random"
            else policy_from_tree(tree, name, for_policy(net, name))
            for name, tree in self.policies.items()
            if tree != "scripted"
        }


def stored_policies(policies: Mapping[str, AnyPolicy]) -> dict[str, Any]:
    def stored(policy: AnyPolicy) -> Any:
        if isinstance(policy, Policy):
            return policy_to_tree(policy)
        return "random" if isinstance(policy, Random) else "scripted"

    return {name: stored(policy) for name, policy in policies.items()}


def _listed(run: Path) -> list[tuple[int, int, Path]]:
    """(serial, steps, folder), oldest first."""
    matches = (re.fullmatch(r"(\d+)-step-(\d+)", path.name) for path in run.glob("checkpoints/*"))
    return sorted((int(m[1]), int(m[2]), run / "checkpoints" / m[0]) for m in matches if m)


def write_checkpoint(run: Path, checkpoint: Checkpoint, keep: int) -> Path:
    older, parent = _listed(run), run / "checkpoints"
    final = parent / f"{older[-1][0] + 1 if older else 0:06d}-step-{checkpoint.steps}"
    draft = parent / f".{uuid.uuid4().hex}"
    try:
        with writing(final):
            draft.mkdir(parents=True)
            head = {name: getattr(checkpoint, name) for name in ("steps", "recipe", "policies")}
            write_archive(draft / "policies.safetensors", head)
            write_archive(draft / "state.safetensors", checkpoint.state)
            draft.rename(final)
        # Those at or beyond this step are superseded: saved twice, or damaged and passed over.
        earlier = [path for _, steps, path in older if steps < checkpoint.steps]
        for path in {path for *_, path in older} - set(earlier[::-1][: keep - 1]):
            path.rename(parent / f".{uuid.uuid4().hex}")
    finally:
        for leftover in parent.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)
    return final


def read_checkpoint(path: str | os.PathLike[str], *, with_state: bool = False) -> Checkpoint:
    """The newest whole checkpoint of a run. Warns of any damaged one that it passes over."""
    run, faults = Path(path), []
    check_layout(run)
    check_config_version(run / "config.toml")
    for *_, folder in reversed(_listed(run)):
        try:
            refuse_link(folder)
            head = read_archive(folder / "policies.safetensors")
            state = read_archive(folder / "state.safetensors") if with_state else {}
        except NewerFormatError:
            raise
        except StorageError as error:
            faults.append(str(error))
            continue
        if faults:
            warnings.warn(f"{'; '.join(faults)}; using {folder.name} instead", stacklevel=2)
        return Checkpoint(head["steps"], head["recipe"], head["policies"], state)
    if faults:
        raise StorageError(f"{run} has no whole checkpoint: {'; '.join(faults)}")
    raise StorageError(f"{run} has no checkpoint, so it is not a run folder")


def load(
    path: str | os.PathLike[str], net: Net | Mapping[str, Net] | None = None
) -> dict[str, Policy]:
    """The networks of a run's newest checkpoint, by name, on the CPU.

    `net` is needed only to supply an encoder of your own.
    """
    policies = read_checkpoint(path).restored_policies(net)
    return {name: policy for name, policy in policies.items() if isinstance(policy, Policy)}

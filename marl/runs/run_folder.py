"""A run's folder: who may write to it, and its small files."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from marl.data.archive import (
    FORMAT_VERSION,
    NewerFormatError,
    check_version,
    reading,
    refuse_link,
    remove_drafts,
    write_atomically,
    writing,
)
from marl.errors import StorageError

_PARTS = (
    "lock",
    "checkpoints",
    "best",
    "pool",
    "tensorboard",
    "metrics.jsonl",
    "config.toml",
    "target.json",
    "ancestors",
)
_MAX_TARGET_BYTES = 4096


def _refuse_links(path: Path) -> None:
    for part in _PARTS:
        refuse_link(path / part)


def check_run(path: Path) -> None:
    with reading(path):
        if not path.is_dir():
            raise StorageError(f"there is no run folder at {path}")
        _refuse_links(path)
        if not (path / "checkpoints").is_dir():
            is_best = path.name == "best" and (path.parent / "checkpoints").is_dir()
            hint = f"; give {path.parent} instead, and choose the checkpoint best" * is_best
            raise StorageError(f"{path} has no checkpoints, so it is not a run folder{hint}")


def has_checkpoint(path: Path) -> bool:
    return any(path.glob("checkpoints/[!.]*"))


def is_used(path: Path) -> bool:
    """A pool does not count, nor does what a kill before the first checkpoint leaves."""
    with writing(path):
        if not path.is_dir():
            return path.exists()
        names = {entry.name for entry in path.iterdir()}
    return bool(names - {"lock", "pool", "checkpoints"}) or has_checkpoint(path)


def check_unused(path: Path) -> None:
    if is_used(path):
        raise StorageError(
            f"{path} already exists and is not empty, and a run is never overwritten; "
            f"choose another folder, or carry on with `marl resume {path}`"
        )


def numbered_folder(parent: Path, stem: str) -> Path:
    """Make `stem-1`, or the next that is free."""
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for count in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := parent / f"{stem}-{count}").mkdir()
                break
    return folder


class RunFolder:
    """Holds the folder's lock. The system releases it if the process dies."""

    def __init__(self, path: Path, *, new: bool) -> None:
        self.path, self._ours, existed = path, False, os.path.exists(path)
        self._rescued_in: Path | None = None
        self._target = b""
        self._held = contextlib.ExitStack()
        if new:
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
            _refuse_links(path)
        else:
            check_run(path)
        try:
            self._take_lock()
            if new:
                check_unused(path)
            remove_drafts(path)
        except BaseException:
            self.close()
            raise
        self._ours = not existed

    def _take_lock(self) -> None:
        file = self.path / "lock"
        with writing(file):
            lock = FileLock(file, thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise StorageError(
                    f"{self.path} is in use: another process or trainer is running in it"
                ) from None
            self._held.callback(lock.release)
            # An open file keeps its identity, and tells where its folder has been moved to.
            self._lock_file = self._held.enter_context(file.open("rb"))
            self._identity = self.path.stat()

    def _holds_lock(self, folder: Path) -> bool:
        try:
            return os.path.samestat((folder / "lock").stat(), os.fstat(self._lock_file.fileno()))
        except OSError:
            return False

    def is_in_place(self) -> bool:
        """False once the path leads to no folder, or to one that another trainer has taken."""
        if self._holds_lock(self.path):
            return True
        with contextlib.suppress(OSError):
            # Cleaners of scratch disks delete old, empty files such as the lock.
            same = os.path.samestat(self.path.stat(), self._identity)
            if same and not os.path.lexists(self.path / "lock") and has_checkpoint(self.path):
                self._take_lock()
                return True
        return False

    def _moved_to(self) -> Path | None:
        """Only Linux tells."""
        folder = Path(os.path.realpath(f"/proc/self/fd/{self._lock_file.fileno()}")).parent
        return folder if self._holds_lock(folder) else None

    def checkpoint_home(self) -> Path:
        """Where a checkpoint goes: this folder wherever it now is, or else a new one beside it."""
        if self.is_in_place():
            return self.path
        self._rescued_in = self._moved_to() or self._rescued_in or self._new_neighbour()
        return self._rescued_in

    def _new_neighbour(self) -> Path:
        folder = numbered_folder(self.path.parent, f"{self.path.name[:60]}-rescued")
        if self._target:
            write_atomically(folder / "target.json", self._target)
        return folder

    def check_in_place(self) -> None:
        if self.is_in_place():
            return
        moved = self._moved_to()
        fate = f"moved to {moved}" if moved else "deleted or replaced"
        message = f"the run folder {self.path} was {fate} during training, so the run stops"
        if saved := self._rescued_in:
            message += f"; it is saved, and `marl resume {shlex.quote(str(saved))}` carries on"
        raise StorageError(message)

    def write_target(self, steps: int) -> None:
        self._target = json.dumps({"version": FORMAT_VERSION, "steps": steps}).encode()
        write_atomically(self.checkpoint_home() / "target.json", self._target)

    def abandon(self) -> None:
        """After a failed start. A league's first snapshots must not join the next attempt."""
        if self._ours and self._holds_lock(self.path) and not has_checkpoint(self.path):
            shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        self._held.close()


def read_target(path: str | os.PathLike[str]) -> int | None:
    """Where the last `train` was heading, if one was started."""
    file = Path(os.path.expanduser(path), "target.json")
    refuse_link(file)
    if not os.path.exists(file):
        return None
    with reading(file), file.open("rb") as opened:
        text = opened.read(_MAX_TARGET_BYTES)
    try:
        target = json.loads(text)
        check_version(target["version"], file)
        return int(target["steps"])
    except NewerFormatError:
        raise
    except (StorageError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise StorageError(
            f"{file} is damaged ({error}); delete it to go by the run's `steps` setting"
        ) from error

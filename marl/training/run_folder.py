"""A run's folder: who may write to it, and its small files."""

import json
import os
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from marl.data.archive import (
    FORMAT_VERSION,
    NewerFormatError,
    check_version,
    refuse_link,
    remove_drafts,
    write_atomically,
    writing,
)
from marl.errors import StorageError

_PARTS = (
    "lock",
    "checkpoints",
    "pool",
    "tensorboard",
    "metrics.jsonl",
    "config.toml",
    "target.json",
)


def _refuse_links(path: Path) -> None:
    for part in _PARTS:
        refuse_link(path / part)


def check_run(path: Path) -> None:
    if not path.is_dir():
        raise StorageError(f"there is no run folder at {path}")
    _refuse_links(path)
    if not (path / "checkpoints").is_dir():
        raise StorageError(f"{path} has no checkpoints, so it is not a run folder")


def _has_checkpoint(path: Path) -> bool:
    return any(path.glob("checkpoints/[!.]*"))


def check_unused(path: Path) -> None:
    """A pool may be there already, and so may what a kill before the first checkpoint leaves."""
    if not path.exists():
        return
    used = not path.is_dir() or any(
        entry.name not in ("lock", "pool", "checkpoints") for entry in path.iterdir()
    )
    if used or _has_checkpoint(path):
        raise StorageError(
            f"{path} already exists and is not empty, and a run is never overwritten; "
            f"choose another folder, or carry on with `marl resume {path}`"
        )


class RunFolder:
    """Holds the folder's lock. The system releases it if the process dies."""

    def __init__(self, path: Path, *, new: bool) -> None:
        self.path, self._ours, existed = path, False, path.exists()
        if new:
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
            _refuse_links(path)
        else:
            check_run(path)
        self._lock = FileLock(path / "lock", thread_local=False)
        try:
            with writing(path / "lock"):
                try:
                    self._lock.acquire(blocking=False)
                except Timeout:
                    raise StorageError(
                        f"{path} is in use: another process or trainer is running in it"
                    ) from None
            if new:
                check_unused(path)
        except BaseException:
            self.close()
            raise
        self._ours = not existed
        remove_drafts(path)

    def write_target(self, steps: int) -> None:
        text = json.dumps({"version": FORMAT_VERSION, "steps": steps})
        write_atomically(self.path / "target.json", text.encode())

    def abandon(self) -> None:
        """After a failed start. A league's first snapshots must not join the next attempt."""
        if self._ours and not _has_checkpoint(self.path):
            shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()


def read_target(path: str | os.PathLike[str]) -> int | None:
    """Where the last `train` was heading, if one was started."""
    file = Path(path) / "target.json"
    if not file.exists():
        return None
    try:
        target = json.loads(file.read_bytes())
        check_version(target["version"], file)
        return int(target["steps"])
    except NewerFormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise StorageError(
            f"{file} is damaged ({error}); delete it to go by the run's `steps` setting"
        ) from error

"""The list of a store's snapshots: an append-only file that several processes share."""

import json
import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from marl.data.archive import FORMAT_VERSION, check_version, refuse_link, writing
from marl.errors import StorageError
from marl.runs.migrations import upgrade_index_line


@dataclass(frozen=True, slots=True)
class Entry:
    file: str
    """A random token. Names are data and never reach the file system."""
    spaces: str
    infos: bool = False
    """Whether it reads infos. Worlds must be told before they are opened."""
    side: str = ""
    """Of the league's learner that it was taken from. Empty if anyone else added it."""


class StoreIndex:
    """Reads only the lines that are new, so that each change costs the same in any pool."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.jsonl"
        self._entries: dict[str, Entry] = {}
        self._read = self._lines = self._revision = 0
        self._last = b""
        """The last line read. If it is no longer in its place, the file was replaced."""
        self._seen: tuple[int, int, int] | None = None
        self._held = self._lost = False

    def hold(self) -> None:
        """Stop following a folder that is moved, deleted or replaced.

        A league must not take that for the deletion of every snapshot. It keeps the last entries,
        so that it can still be saved, and `check_in_place` raises.
        """
        self._held = True

    def check_in_place(self) -> None:
        self.entries()
        if self._lost:
            raise StorageError(
                f"the pool {self._path.parent} was moved, deleted or replaced while a league was "
                "using it; put it back, and resume the run"
            )

    def entries(self) -> dict[str, Entry]:
        self._lost = False
        try:
            stat = self._path.lstat()  # The only system call, as a league asks before many games.
            state = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if state != self._seen or stat.st_size != self._read:
                refuse_link(self._path)
                with self._path.open("rb") as file:
                    self._catch_up(file)
                self._seen = None if self._lost else state
        except (FileNotFoundError, NotADirectoryError):
            self._forget()
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"cannot read {self._path}: {error.strerror}") from error
        return self._entries

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(self._read - len(self._last))
        if file.read(len(self._last)) != self._last:
            self._forget()
            if self._lost:
                return
            file.seek(0)
        # A last line with no newline is being written, or was torn by a crash.
        for line in takewhile(lambda line: line.endswith(b"\n"), file):
            self._apply(line)
            self._read, self._last = self._read + len(line), line
            self._lines += 1
            self._revision += 1

    def _forget(self) -> None:
        if self._held and self._read:
            self._lost, self._seen = True, None
            return
        self._revision += bool(self._read)
        self._entries, self._read, self._lines, self._last, self._seen = {}, 0, 0, b"", None

    @property
    def revision(self) -> int:
        """Changes whenever any process adds or deletes."""
        self.entries()
        return self._revision

    def exists(self) -> bool:
        return self._path.exists()

    def create(self) -> None:
        """Comes before the first snapshot, so that snapshots with no index always mean damage."""
        refuse_link(self._path)
        self._path.open("ab").close()

    def _apply(self, line: bytes) -> None:
        try:
            change = json.loads(line)
            if check_version(change["version"], self._path) < FORMAT_VERSION:
                upgrade_index_line(change)
            if "delete" in change:
                self._entries.pop(change["delete"], None)
            elif re.fullmatch(r"[0-9a-f]{32}", change["file"]):
                infos, side = bool(change["infos"]), str(change["side"])
                self._entries[change["add"]] = Entry(change["file"], change["spaces"], infos, side)
            else:
                raise ValueError("a snapshot's file is not a token")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise StorageError(
                f"{self._path} is damaged in line {self._lines + 1} ({error}); "
                "delete that line to keep the other snapshots"
            ) from error

    def change(self, name: str, entry: Entry | None) -> bool:
        """Add a name, or delete it. False if that is already so."""
        change: dict[str, Any] = {"version": FORMAT_VERSION}
        if entry is None:
            change["delete"] = name
        else:
            change |= {
                "add": name,
                "file": entry.file,
                "spaces": entry.spaces,
                "infos": entry.infos,
                "side": entry.side,
            }
        lock = self._path.with_name("index.lock")
        refuse_link(self._path)
        refuse_link(lock)
        self.check_in_place()
        with writing(self._path), FileLock(lock):
            if (name in self.entries()) == (entry is not None):
                return False
            with self._path.open("ab") as file:
                file.truncate(self._read)
                file.write(json.dumps(change).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        return True

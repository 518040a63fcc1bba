"""Writing metrics.jsonl and TensorBoard's events. After a resume, neither shows a step twice.

TensorBoard has two readers, and each may be running or start later. The Python one forgets steps
from a START event on. The default, fast one ignores START, and forgets steps from a repeated one
on. So a resume cuts the old files, and opens a new one with START and the last update that is kept.
"""

import contextlib
import json
import os
import struct
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from marl.data.archive import FORMAT_VERSION, refuse_link, writing
from marl.runs.metric_lines import updates_with_ends

_OUR_EVENT_FILES = f"events.out.tfevents.{'[0-9]' * 19}.{'[0-9a-f]' * 8}"
"""A user's own SummaryWriter may share the folder, and its files must not be cut."""


class MetricsLog:
    """Opening it drops whatever was logged after `steps`, and any torn last entry.

    No file stays open, so a log that is deleted or saved anew during training goes on by its name.
    """

    def __init__(self, run: Path, steps: int) -> None:
        self._path = run / "metrics.jsonl"
        with writing(self._path):
            lines = updates_with_ends(self._path)
            end = max((end for metrics, end in lines if 0 < metrics["steps"] <= steps), default=0)
            self._path.open("ab").close()
            os.truncate(self._path, end)
        self._events = _EventFiles(run / "tensorboard", steps)

    def write(self, metrics: Mapping[str, float]) -> None:
        line = json.dumps({"version": FORMAT_VERSION, **metrics}).encode() + b"\n"
        with writing(self._path), self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            # An editor may have saved the log without its last line break.
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
        self._events.write(metrics)


class _EventFiles:
    def __init__(self, folder: Path, steps: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns():019d}.{uuid.uuid4().hex[:8]}"
        with writing(folder):
            older = sorted(folder.glob(_OUR_EVENT_FILES))
            updates = (event for path in older for event, _ in _events(path) if event.summary.value)
            kept = (event for event in updates if event.step <= steps)
            last = max(kept, key=lambda event: event.step, default=None)
            step = last.step if last else 0
            self._append(*_opening(step), *([last] if last else []))
            # Only now, so that a kill loses nothing. Deleting a file would stall the Python reader.
            for path in older:
                os.truncate(path, _end_before(path, step))

    def write(self, metrics: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=int(metrics["steps"]))
        for key, value in metrics.items():
            if key != "steps":
                tag = key.encode(errors="replace").decode()
                event.summary.value.add(tag=tag, simple_value=value)
        with writing(self._path):
            self._append(*([] if self._path.exists() else _opening(event.step)), event)

    def _append(self, *events: Event) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _opening(step: int) -> list[Event]:
    start = Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))
    # Twice, because the Python reader takes the first START that it ever sees for no restart.
    return [Event(wall_time=time.time(), file_version="brain.Event:2"), start, start]


def _events(path: Path) -> Iterator[tuple[Event, int]]:
    """Each whole event, and where it ends.

    TensorBoard's own loader works out checksums in Python, which takes half a minute for 100,000
    updates.
    """
    refuse_link(path)
    size = path.stat().st_size
    with path.open("rb") as file, contextlib.suppress(DecodeError):
        # A record is its length, a checksum, the event, and another checksum.
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if file.tell() + length + 4 > size:
                return
            yield Event.FromString(file.read(length + 4)[:-4]), file.tell()


def _end_before(path: Path, step: int) -> int:
    kept = (end for event, end in _events(path) if event.file_version or event.step < step)
    return max(kept, default=0)

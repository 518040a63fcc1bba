"""metrics.jsonl and TensorBoard events. After a resume, neither shows a step twice."""

import contextlib
import io
import json
import os
import struct
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from marl.data.archive import FORMAT_VERSION, refuse_link, writing
from marl.training.metric_lines import updates_with_ends


class MetricsLog:
    """Opening it drops whatever was logged after `steps`, and any torn last entry."""

    def __init__(self, run: Path, steps: int) -> None:
        self._path, folder = run / "metrics.jsonl", run / "tensorboard"
        with writing(self._path), contextlib.ExitStack() as files:
            folder.mkdir(exist_ok=True)
            if self._path.exists():
                os.truncate(self._path, _end_of(_line_ends(self._path), steps))
            for events in folder.glob("events.out.tfevents.*"):
                refuse_link(events)
                if end := _end_of(_event_ends(events), steps):
                    os.truncate(events, end)
                else:
                    events.unlink()
            # Unbuffered: each entry is one write, and a full disk shows at once.
            self._lines = files.enter_context(self._path.open("ab", buffering=0))
            name = f"events.out.tfevents.{time.time_ns():019d}.{uuid.uuid4().hex[:8]}"
            self._events = files.enter_context((folder / name).open("wb", buffering=0))
            _append(
                self._events, _record(Event(wall_time=time.time(), file_version="brain.Event:2"))
            )
            self._files = files.pop_all()

    def write(self, metrics: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=int(metrics["steps"]))
        for key, value in metrics.items():
            if key != "steps":
                event.summary.value.add(
                    tag=key.encode(errors="replace").decode(), simple_value=value
                )
        line = json.dumps({"version": FORMAT_VERSION, **metrics}).encode() + b"\n"
        with writing(self._path):
            _append(self._lines, line)
            _append(self._events, _record(event))

    def close(self) -> None:
        self._files.close()


def _record(event: Event) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _append(file: io.FileIO, data: bytes) -> None:
    # A disk that fills takes part of a write in silence, and refuses only the rest.
    while data:
        data = data[file.write(data) :]


def _line_ends(path: Path) -> Iterator[tuple[float, int]]:
    return ((metrics["steps"], end) for metrics, end in updates_with_ends(path))


def _event_ends(path: Path) -> Iterator[tuple[float, int]]:
    size = path.stat().st_size
    with path.open("rb") as file, contextlib.suppress(DecodeError):
        # A record is its length, a checksum, the event, and another checksum.
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if file.tell() + length + 4 > size:
                return
            yield Event.FromString(file.read(length + 4)[:-4]).step, file.tell()


def _end_of(entries: Iterator[tuple[float, int]], steps: int) -> int:
    """Where the last entry to keep ends. An event file's header, at step 0, is none."""
    return max((end for step, end in entries if 0 < step <= steps), default=0)

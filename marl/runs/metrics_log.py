"""metrics.jsonl and TensorBoard events. After a resume, neither shows a step twice."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from marl.data.archive import FORMAT_VERSION, writing
from marl.runs.event_files import EventFiles
from marl.runs.metric_lines import updates_with_ends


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
        self._events = EventFiles(run / "tensorboard", steps)

    def write(self, metrics: Mapping[str, float]) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **metrics}).encode() + b"\n")
        self._events.write(metrics)

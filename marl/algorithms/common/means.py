"""The metrics that a learner or a hook reports."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError


class Means:
    """Per-row values, averaged over microbatches and ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, per_row: Mapping[str, Tensor]) -> None:
        for name, values in per_row.items():
            self.add_sum(name, values.detach().sum().item(), values.numel())

    def add_sum(self, name: str, total: float, rows: float) -> None:
        self._sums[name][0] += total
        self._sums[name][1] += rows

    def result(self, comm: Communicator) -> dict[str, float]:
        joined = Means()
        for sums in comm.gather(dict(self._sums)):
            for name, (total, rows) in sums.items():
                joined.add_sum(name, total, rows)
        return {name: total / rows for name, (total, rows) in joined._sums.items() if rows}


def checked_metrics(returned: object, source: str) -> dict[str, float]:
    """What a user's code returned, as plain numbers. NaN means that there is no value just now."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise SettingsError(
            f"{source} must return a dict of metrics or None, not {returned!r:.100}"
        )
    metrics = {}
    for name, value in returned.items():
        single = math.prod(getattr(value, "shape", (0,))) == 1
        number: Any = value.item() if single else value
        if not (isinstance(name, str) and name and isinstance(number, int | float)):
            raise SettingsError(
                f"{source} must give a number for each name, not {name!r}: {value!r:.100}"
            )
        if math.isfinite(number):
            metrics[name] = number + 0
        elif not math.isnan(number):
            raise SettingsError(f"{source} gave {number} for {name!r}, which no log can hold")
    return metrics

"""The machine's cores, and bounds far above real use."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

# Beyond these we refuse at once, before memory is gone.
MAX_LIVING_AGENTS = 10_000_000
MAX_OBSERVATION_VALUES = 2**24
MAX_ACTION_CHOICES = 2**20
MAX_SPACE_DEPTH = 16
MAX_CONFIG_BYTES = 2**20
MAX_WORLDS = 2**16

_QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
"""Where versions 2 and 1 of Linux's control groups keep a quota and its period."""


def usable_cores() -> int:
    """Within this process's affinity, and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores

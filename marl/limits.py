"""The machine's cores, and bounds far above real use."""

import contextlib
import math
import os
from pathlib import Path

# Beyond these we refuse at once, before memory is gone.
MAX_LIVING_AGENTS = 10_000_000
MAX_OBSERVATION_VALUES = 2**24
MAX_ACTION_CHOICES = 2**20
MAX_SPACE_DEPTH = 16
MAX_CONFIG_BYTES = 2**20
MAX_WORLDS = 2**16


def visible_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def usable_cores() -> int:
    cores = visible_cores()
    # A container may see all of its host's cores, yet be held to a quota.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores

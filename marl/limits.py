"""The machine's cores, and bounds far above real use."""

# Beyond these we refuse at once, before memory is gone.
MAX_LIVING_AGENTS = 10_000_000
MAX_OBSERVATION_VALUES = 2**24
MAX_ACTION_CHOICES = 2**20
MAX_SPACE_DEPTH = 16
MAX_CONFIG_BYTES = 2**20
MAX_WORLDS = 2**16


def usable_cores() -> int:
    """Within this process's affinity, and its container's quota."""
    import loky  # Here, because `marl --help` and env workers never ask.

    return int(loky.cpu_count())

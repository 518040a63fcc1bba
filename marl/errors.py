"""Errors whose message is meant for the user. The command line shows them without a traceback."""


class MarlError(Exception):
    """The base of every error that this library raises on purpose."""


class SettingsError(MarlError, ValueError):
    """A setting, an argument or a config file is wrong."""


class EnvError(MarlError, RuntimeError):
    """An env raised, gave bad data, or was lost with its worker."""


class StorageError(MarlError, OSError):
    """A run folder, checkpoint or snapshot cannot be read or written."""


class TrainingError(MarlError, RuntimeError):
    """Training cannot go on: a loss is not finite, or a rank was lost."""

"""Errors whose message is meant for the user. The command line shows them without a traceback."""


class MarlError(Exception):
    """The base of every error that this library raises on purpose."""


class SettingsError(MarlError, ValueError):
    """A setting, an argument or a config file is wrong."""


class TrustError(SettingsError):
    """A run from elsewhere names code, and the user has not said that they trust it."""

    @classmethod
    def listing(cls, what: object, code: list[str]) -> "TrustError":
        # The names are a stranger's, and must not move a terminal's cursor or start a line.
        lines = "".join(f"\n  {repr(line)[1:-1]}" for line in dict.fromkeys(code))
        return cls(
            f"{what} is not signed as your own, and would run:{lines}\n"
            "If you trust where it came from, give --trust, or trust=True in Python"
        )


class EnvError(MarlError, RuntimeError):
    """An env raised, gave bad data, or was lost with its worker."""


class StorageError(MarlError, OSError):
    """A run folder, checkpoint or snapshot cannot be read or written."""


class TrainingError(MarlError, RuntimeError):
    """Training cannot go on: a loss is not finite, or a rank was lost."""

"""Errors whose message is meant for the user. The command line shows them without a traceback."""

import sys

ERROR_PREFIX, WARNING_PREFIX = "marl: error: ", "marl: warning: "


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


def error_text(error: MarlError) -> str:
    """As a command prints it: with its notes, and with no traceback."""
    return "\n".join([f"{ERROR_PREFIX}{error}", *getattr(error, "__notes__", ())])


def print_warning(message: Warning | str, *details: object, **more: object) -> None:
    """A `warnings.showwarning` that prints one line."""
    print(f"{WARNING_PREFIX}{' '.join(str(message).split())}", file=sys.stderr, flush=True)

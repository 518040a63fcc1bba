"""Before worlds share a process, try whether two copies of the env can."""

from marl.errors import EnvError
from marl.worlds import EnvSource
from marl.worlds.trial import safe_workers


def shared_state(source: EnvSource, worlds: int, processes: int) -> EnvError | None:
    try:
        safe_workers(source, worlds, processes)
    except EnvError as error:
        return error
    return None


def refusal(source: EnvSource, found: EnvError, worlds: int) -> EnvError:
    return found

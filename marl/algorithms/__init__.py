"""The built-in algorithms. Each is found by its import path, as a user's is."""

from marl.algorithms.base import Algorithm
from marl.errors import SettingsError
from marl.settings.base import suggestion
from marl.settings.own_code import import_code, path_of

PATHS = {
    "ppo": "marl.algorithms.actor_critic.settings:PPO",
    "a2c": "marl.algorithms.actor_critic.settings:A2C",
    "dqn": "marl.algorithms.dqn.settings:DQN",
    "sac": "marl.algorithms.sac.settings:SAC",
    "vdn": "marl.algorithms.qmix.settings:VDN",
    "qmix": "marl.algorithms.qmix.settings:QMIX",
    "alphazero": "marl.algorithms.alphazero.settings:AlphaZero",
    "evolution": "marl.algorithms.evolution.settings:Evolution",
    "klent": "marl.algorithms.klent.settings:KLENT",
}
"""The short names that `--algo` takes. None of these modules imports torch."""


def find_algorithm(name: str) -> type[Algorithm]:
    """By its short name, or as "file.py:Name" or "package.module:Name"."""
    path = PATHS.get(name.lower(), name)
    if ":" not in path:
        raise SettingsError(
            f"algo must be {' or '.join(map(repr, PATHS))}, or your own as 'file.py:Name', "
            f"not {name!r}{suggestion(name, PATHS)}"
        )
    kind = import_code(path)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise SettingsError(f"algo {name} must be a subclass of marl.Algorithm, not {kind!r}")
    return kind


def name_of(kind: type[Algorithm]) -> str | None:
    """What `find_algorithm` takes for this class, if any text leads to it."""
    path = path_of(kind)
    return next((name for name in PATHS if PATHS[name] == path), path)


def table_of(name: str) -> str:
    """The title of an algorithm's table in a config file."""
    return name.lower() if name.lower() in PATHS else name.rpartition(":")[2].rpartition(".")[2]

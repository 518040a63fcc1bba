"""Every kind of env behind one tick format, in this process or in workers."""

from marl.worlds.adapters import open_local
from marl.worlds.adapters.drivers import is_extra_key
from marl.worlds.base import Request, States, Worlds, strictest
from marl.worlds.faults import Warner
from marl.worlds.first_round import starting_groups
from marl.worlds.mask_forms import Mask
from marl.worlds.source import EnvSource, list_envs
from marl.worlds.spaces import Spaces
from marl.worlds.styles import close_env, env_style
from marl.worlds.workers.worker_pool import WorkerWorlds

__all__ = [
    "EnvSource",
    "Mask",
    "Spaces",
    "States",
    "Worlds",
    "close_env",
    "env_style",
    "is_extra_key",
    "list_envs",
    "open_worlds",
    "starting_groups",
    "strictest",
]


def open_worlds(
    source: EnvSource,
    num_worlds: int,
    *,
    workers: int = 0,
    infos: bool = False,
    states: States = False,
    first_world: int = 0,
    restarts: int = 0,
    timeout: float = 300.0,
) -> Worlds:
    """Make `num_worlds` copies of an env, shared among `workers` processes or kept in this one.

    `infos` and `states` fill those parts of each tick. `first_world` is added to the world numbers
    in messages and for `PerWorld`, so sets of worlds that are open together need ranges of their
    own. A worker that fails, or is silent for `timeout` seconds, is replaced; after `restarts`
    replacements in all, the next failure is an error.
    """
    request = Request(num_worlds, first_world, infos, states)
    worlds: Worlds
    if workers:
        worlds = WorkerWorlds(source, request, min(workers, num_worlds), restarts, timeout)
    else:
        worlds = open_local(source, request, Warner())
    worlds.source = source
    return worlds

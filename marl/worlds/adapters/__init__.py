"""From each style of env to the tick format, in this process."""

from marl.errors import SettingsError
from marl.worlds.adapters.dict_worlds import DictWorlds
from marl.worlds.adapters.native_worlds import NativeWorlds
from marl.worlds.base import States, Worlds
from marl.worlds.faults import Warner
from marl.worlds.source import EnvSource
from marl.worlds.styles import env_style


def open_local(
    source: EnvSource,
    num_worlds: int,
    *,
    infos: bool,
    states: States,
    first_world: int,
    warner: Warner,
) -> Worlds:
    env = source.make(first_world)
    if env_style(env) == "native":
        if source.mask is not None:
            raise SettingsError(
                f"env {source.name} is a native env, which gives its action masks in the column "
                f"`mask`; leave out {source.mask}"
            )
        return NativeWorlds(
            source.name, env, num_worlds, infos=infos, states=states, first_world=first_world
        )
    return DictWorlds(
        source, env, num_worlds, infos=infos, states=states, first_world=first_world, warner=warner
    )

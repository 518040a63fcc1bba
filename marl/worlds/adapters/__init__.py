"""From each style of env to the tick format, in this process."""

from marl.errors import SettingsError
from marl.worlds.adapters.dict_worlds import DictWorlds
from marl.worlds.adapters.native_worlds import NativeWorlds
from marl.worlds.base import Request, Worlds
from marl.worlds.faults import Warner
from marl.worlds.source import EnvSource
from marl.worlds.styles import env_style


def open_local(source: EnvSource, request: Request, warner: Warner) -> Worlds:
    env = source.make(request.first_world)
    if env_style(env) == "native":
        if source.mask is not None:
            raise SettingsError(
                f"env {source.name} is a native env, which gives its action masks in the column "
                f"`mask`; leave out {source.mask}"
            )
        return NativeWorlds(source.name, env, **request._asdict())
    return DictWorlds(source, env, request, warner)

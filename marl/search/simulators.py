"""The simulator for a run's env, or for an env in the user's hands."""

import hashlib
from typing import Any
from weakref import WeakKeyDictionary, finalize

from marl.errors import SettingsError
from marl.search.board_simulator import BoardSimulator
from marl.search.copies import Snapshot
from marl.search.env_simulator import EnvSimulator
from marl.search.probe import probe
from marl.search.simulator import Simulator
from marl.search.turns import TurnReader
from marl.worlds import EnvSource, env_style
from marl_envs import NativeEnv, as_pettingzoo
from marl_envs.boards.face import BoardFace

# The probe takes about a second, so its result is kept for as long as the game is.
_BY_SOURCE: WeakKeyDictionary[EnvSource, Simulator] = WeakKeyDictionary()
_BY_ENV: dict[tuple[int, str], Simulator] = {}
_BY_START: dict[bytes, Simulator] = {}
_MOST_KEPT = 16


def simulator_for_source(source: EnvSource) -> Simulator:
    if source not in _BY_SOURCE:
        if source.differs_by_world:
            raise SettingsError(
                f"search cannot play {source.name}: PerWorld makes its worlds differ"
            )
        env = source.make()
        spare = as_pettingzoo(env) if isinstance(env, NativeEnv) else env
        _BY_SOURCE[source] = _probed(spare, source.name, source.mask)
    return _BY_SOURCE[source]


def simulator_for_env(env: Any, mask: Any = None) -> Simulator:
    """Works on a copy. Envs that are alike once they are reset share a simulator."""
    name = getattr(env, "metadata", {}).get("name") or type(env).__name__
    _require_turns(env, name)
    own = id(env), repr(mask)
    if own in _BY_ENV:
        return _BY_ENV[own]
    try:
        spare = Snapshot(env).open()
    except Exception as error:
        raise SettingsError(
            f"search.act cannot copy {name} ({type(error).__name__}: {error}). Make the env "
            "picklable, or use marl.evaluate, which replays games in place of copying them"
        ) from error
    spare.reset(seed=0)
    key = hashlib.sha256(Snapshot(spare).identity() + repr(mask).encode()).digest()
    if key not in _BY_START:
        if len(_BY_START) == _MOST_KEPT:
            del _BY_START[next(iter(_BY_START))]
        _BY_START[key] = _probed(spare, name, mask)
    _BY_ENV[own] = _BY_START[key]
    finalize(env, _BY_ENV.pop, own, None)
    return _BY_START[key]


def _require_turns(env: Any, name: str) -> None:
    if env_style(env) != "aec":
        raise SettingsError(
            f"search cannot play {name}: it needs a turn-based game, as a PettingZoo AECEnv. Where "
            "players move at once, a copy of the game would see their moves; use PPO for it"
        )


def _probed(spare: Any, name: str, mask: Any) -> Simulator:
    _require_turns(spare, name)
    spare.reset(seed=0)
    reader = TurnReader(spare, name, mask)
    stakes = probe(spare, reader)
    if isinstance(spare, BoardFace) and mask is None:
        return BoardSimulator(spare.native, reader.spaces, stakes)
    return EnvSimulator(spare, reader, stakes)

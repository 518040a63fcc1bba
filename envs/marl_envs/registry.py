"""The ids of our envs. An env's module is imported only when the env is made."""

import difflib
from pkgutil import resolve_name
from typing import Any, Final

import pettingzoo

from marl_envs.native import NativeEnv
from marl_envs.pettingzoo_adapters import AECFace, ParallelFace, aec_face

NATIVE_ENVS: Final[dict[str, str]] = {
    "churn/skirmish-v0": "marl_envs.skirmish:Skirmish",
    "churn/ecosystem-v0": "marl_envs.ecosystem:Ecosystem",
    "churn/rps-v0": "marl_envs.games:RockPaperScissors",
    "churn/kuhn-v0": "marl_envs.games:KuhnPoker",
    "churn/leduc-v0": "marl_envs.games:LeducPoker",
    "churn/othello-v0": "marl_envs.boards.othello:othello",
    "fast/tictactoe-v3": "marl_envs.boards.in_a_row:tictactoe",
    "fast/connect_four-v3": "marl_envs.boards.in_a_row:connect_four",
}
_TURN_BASED: Final = (
    "churn/kuhn-v0",
    "churn/leduc-v0",
    "churn/othello-v0",
    "fast/tictactoe-v3",
    "fast/connect_four-v3",
)


def make_native(env_id: str, **settings: Any) -> NativeEnv:
    """The array form of one of our envs, not yet allocated."""
    if env_id not in NATIVE_ENVS:
        closest = difflib.get_close_matches(str(env_id), NATIVE_ENVS, n=1)
        hint = f"Did you mean {closest[0]!r}?" if closest else f"Known: {', '.join(NATIVE_ENVS)}."
        raise ValueError(f"There is no native env {env_id!r}. {hint}")
    env: NativeEnv = resolve_name(NATIVE_ENVS[env_id])(**settings)
    return env


def _make_parallel(env_id: str, render_mode: str | None = None, **settings: Any) -> ParallelFace:
    return ParallelFace(make_native(env_id, **settings), render_mode)


def _make_aec(env_id: str, render_mode: str | None = None, **settings: Any) -> AECFace:
    return aec_face(make_native(env_id, **settings), render_mode)


def register_with_pettingzoo() -> None:
    """Make the ids known to `pettingzoo.make`."""
    for env_id in NATIVE_ENVS:
        which = {"env_id": env_id}
        pettingzoo.register("aec", env_id, f"{__name__}:_make_aec", kwargs=which)
        if env_id not in _TURN_BASED:
            pettingzoo.register("parallel", env_id, f"{__name__}:_make_parallel", kwargs=which)

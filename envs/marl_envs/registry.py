"""The ids of our envs. An env's module is imported only when the env is made."""

import difflib
import re
from pkgutil import resolve_name
from typing import Any, Final

import pettingzoo

from marl_envs.native import NativeEnv
from marl_envs.pettingzoo_adapters import AECFace, ParallelFace, aec_face

_FORAGING: Final = "marl_envs.foraging:Foraging"
_FORAGING_ID: Final = re.compile(
    r"fast/Foraging(?:-(?P<sight>\d+)s)?-(?P<side>\d+)x(?P=side)"
    r"-(?P<players>\d+)p-(?P<foods>\d+)f(?P<coop>-coop)?-v3"
)
NATIVE_ENVS: Final[dict[str, str]] = {
    "churn/skirmish-v0": "marl_envs.skirmish:Skirmish",
    "churn/ecosystem-v0": "marl_envs.ecosystem:Ecosystem",
    "churn/frontier-v0": "marl_envs.frontier:Frontier",
    "churn/rps-v0": "marl_envs.games:RockPaperScissors",
    "churn/kuhn-v0": "marl_envs.games:KuhnPoker",
    "churn/leduc-v0": "marl_envs.games:LeducPoker",
    "churn/othello-v0": "marl_envs.boards.othello:othello",
    "fast/tictactoe-v3": "marl_envs.boards.in_a_row:tictactoe",
    "fast/connect_four-v3": "marl_envs.boards.in_a_row:connect_four",
    "fast/simple_spread-v4": "marl_envs.particles:Spread",
    "fast/simple_tag-v4": "marl_envs.particles:Tag",
    "fast/simple_adversary-v3": "marl_envs.particles:Adversary",
    "fast/simple_speaker_listener-v4": "marl_envs.particles:SpeakerListener",
    "fast/simple_reference-v3": "marl_envs.particles:Reference",
    # The tasks of the EPyMARL benchmark. Any other id of this form works too.
    "fast/Foraging-8x8-2p-2f-coop-v3": _FORAGING,
    "fast/Foraging-2s-8x8-2p-2f-coop-v3": _FORAGING,
    "fast/Foraging-10x10-3p-3f-v3": _FORAGING,
    "fast/Foraging-2s-10x10-3p-3f-v3": _FORAGING,
    "fast/Foraging-15x15-3p-5f-v3": _FORAGING,
    "fast/Foraging-15x15-4p-3f-v3": _FORAGING,
    "fast/Foraging-15x15-4p-5f-v3": _FORAGING,
}
_TURN_BASED: Final = (
    "churn/kuhn-v0",
    "churn/leduc-v0",
    "churn/othello-v0",
    "fast/tictactoe-v3",
    "fast/connect_four-v3",
)


def is_native(env_id: str) -> bool:
    return env_id in NATIVE_ENVS or _FORAGING_ID.fullmatch(str(env_id)) is not None


def make_native(env_id: str, **settings: Any) -> NativeEnv:
    """The array form of one of our envs, not yet allocated."""
    if not is_native(env_id):
        closest = difflib.get_close_matches(str(env_id), NATIVE_ENVS, n=1)
        hint = f"Did you mean {closest[0]!r}?" if closest else f"Known: {', '.join(NATIVE_ENVS)}."
        raise ValueError(f"There is no native env {env_id!r}. {hint}")
    if task := _FORAGING_ID.fullmatch(env_id):
        settings = {
            "field_size": (int(task["side"]),) * 2,
            "sight": int(task["sight"] or task["side"]),
            "players": int(task["players"]),
            "max_num_food": int(task["foods"]),
            "force_coop": bool(task["coop"]),
        } | settings
    env: NativeEnv = resolve_name(_FORAGING if task else NATIVE_ENVS[env_id])(**settings)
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

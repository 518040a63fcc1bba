"""The opponents that `eval_against` names."""

import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl.errors import SettingsError
from marl.policies.scripted import Random, Scripted
from marl.policies.serialization import policy_from_tree
from marl.runs.stored_players import FORMS, networks_at
from marl.sampling.actor_table import AnyPolicy, check_policies
from marl.sampling.starters import Starters
from marl.settings.base import suggestion
from marl.settings.own_code import import_code
from marl.training.launch import Launch
from marl.worlds import EnvSource
from marl_envs.registry import NATIVE_ENVS

Opponent = Mapping[str, AnyPolicy]
"""One policy for everyone, or one for each team or name of a policy."""


def env_bots(env: str | None) -> dict[str, AnyPolicy]:
    """The scripted players that come with one of our envs."""
    if env not in NATIVE_ENVS:
        return {}
    home = importlib.import_module(NATIVE_ENVS[env].partition(":")[0])
    return {name: _as_policy(bot) for name, bot in getattr(home, "BOTS", {}).items()}


def find_opponents(launch: Launch, source: EnvSource) -> dict[str, Opponent]:
    """A league's games against itself measure nothing, so it always gets some."""
    fixed = {name: player for team in launch.opponents.values() for name, player in team.items()}
    bots = env_bots(source.reference)
    # A bot that is named after a team can play no other.
    by_team = bool(bots) and bots.keys() == set(Starters(source, None).teams)
    known: dict[str, Any] = {"random": Random(), **({"bots": bots} if by_team else bots)}
    known |= fixed | dict(launch.eval_opponents)
    names = launch.run_config.run.eval_against
    if not names and launch.run_config.league is not None:
        names = ("random",)
    opponents: dict[str, Opponent] = {}
    for name in names:
        found = known[name] if name in known else _from_elsewhere(name, known)
        parts = found if isinstance(found, Mapping) else {name: found}
        opponents[name] = {part: _as_policy(policy) for part, policy in parts.items()}
        check_policies(opponents[name], "eval_against")
    return opponents


def _as_policy(bot: Any) -> Any:
    if isinstance(bot, type):
        try:
            inspect.signature(bot).bind()
        except TypeError as error:
            raise SettingsError(
                f"eval_against cannot make a {bot.__name__}: {error}. Name an instance of it"
            ) from error
        return bot()
    return Scripted(bot) if callable(bot) and not isinstance(bot, AnyPolicy) else bot


def _from_elsewhere(name: str, known: Mapping[str, Any]) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() or any((up / "index.jsonl").is_file() for up in path.parents):
        trees, _ = networks_at(path)
        return {part: policy_from_tree(tree, part, None).frozen() for part, tree in trees.items()}
    if ":" in name:
        return import_code(name)
    hint = suggestion(name, known) or "; if it was a dict, pass eval_against to resume() again"
    raise SettingsError(
        f"eval_against has {name!r}, but takes {', '.join(known)}, 'file.py:name', {FORMS}{hint}"
    )

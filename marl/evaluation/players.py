"""Every form in which a user may name a player, as a Roster."""

import importlib
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from marl.errors import SettingsError
from marl.evaluation.seating import UNNAMED, Roster
from marl.policies.policy import Policy
from marl.policies.scripted import Random, Script, Scripted
from marl.runs.stored_players import FORMS, locate, roster_at
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import family, variant
from marl.settings.base import suggestion
from marl.settings.own_code import import_code
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource
from marl_envs import NativeEnv
from marl_envs.registry import NATIVE_ENVS


class UnknownPlayer(SettingsError):
    """Text that names no player."""


def as_roster(
    player: Any,
    env: Any = None,
    *,
    name: str | None = None,
    assign: Naming | None = None,
    argument: str = "player",
    trust: bool = False,
    net: Any = None,
) -> Roster:
    """`env` is an EnvSource or an env object, whose bots may be named. `argument` is for messages.

    An `assign` replaces the player's own, and must name policies that it has.
    """
    name = name or short_name(player)
    if isinstance(player, str | os.PathLike):
        roster = _from_text(os.fspath(player), env, name, argument, trust, net)
    elif isinstance(own := getattr(player, "roster", player), Roster):
        roster = own
    elif isinstance(player, Mapping):
        roster = _from_dict(player, env, argument, trust)
    else:
        roster = Roster({name: _as_policy(player, argument)})
    roster = replace(roster, name=name)
    return roster if assign is None else replace(roster, assign=assign, strict=True)


def whole_roster(policies: Any, assign: Naming | None, env: Any) -> Roster:
    """A player with no opponent. A dict is then read as a Trainer reads it: by name only."""
    roster = as_roster(policies, env, assign=assign, argument="policies")
    by_name = isinstance(policies, Mapping) and not isinstance(policies, Roster)
    return replace(roster, strict=True, by_team=False) if by_name else roster


def as_policies(policies: Any, env: Any = None, *, trust: bool = False) -> dict[str, AnyPolicy]:
    """For a Trainer, whose checkpoints hold policies by name and no rule but its own `assign`."""
    roster = as_roster(policies, env, argument="policies", trust=trust)
    for name in [name for name, own in roster.nested.items() if own.assign is not None]:
        raise SettingsError(
            f"policies[{name!r}] shares its agents among {list(roster.nested[name])} with an "
            "assign of its own; give those policies one by one, and name them in this assign"
        )
    return dict(roster)


def bot_references(given: Any, policies: Mapping[str, AnyPolicy]) -> dict[str, str]:
    """For the bots that `given` names by text: text that gives them again, from any directory."""
    named = given.items() if isinstance(given, Mapping) else ()
    return {
        name: _absolute(text)
        for name, text in named
        if isinstance(text, str) and not _is_stored(text)
        if not isinstance(policies.get(name), Policy | Random)
    }


def short_name(player: Any) -> str:
    """Such as "rock" for "bots.py:rock", or "a/best" for "runs/a/best"."""
    if isinstance(player, str | os.PathLike):
        text = os.fspath(player)
        if not _is_stored(text):
            return text.rpartition(":")[2] or text
        path = Path(text).expanduser().resolve()
        run = next((up for up in (path, *path.parents) if (up / "checkpoints").is_dir()), path)
        return path.relative_to(run.parent).as_posix()
    if isinstance(roster := getattr(player, "roster", player), Roster):
        return roster.name
    if isinstance(player, Random):
        return "random"
    name = getattr(player.act if isinstance(player, Scripted) else player, "__name__", "")
    return name if name.isidentifier() else UNNAMED


def name_players(players: Any) -> dict[str, Any]:
    """One player or a list, as a dict by name. Players with one short name get longer ones."""
    if isinstance(players, Mapping) and not isinstance(players, Roster):
        return dict(players)
    is_list = isinstance(players, Sequence) and not isinstance(players, str)
    listed = list(players) if is_list else [players]
    names, named = [short_name(player) for player in listed], {}
    for place, (name, player) in enumerate(zip(names, listed, strict=True)):
        if names.count(name) > 1:
            is_text = isinstance(player, str | os.PathLike)
            name = os.fspath(player) if is_text else f"{name}{names[: place + 1].count(name)}"
        if name in named:
            raise SettingsError(f"{name} is given twice")
        named[name] = player
    return named


def env_bots(env: Any) -> dict[str, Roster]:
    """The bots of one of our envs. Those that are named after teams are one player, "bots"."""
    if isinstance(env, EnvSource):
        home = NATIVE_ENVS.get(env.reference or "", "").partition(":")[0]
    else:
        env = getattr(getattr(env, "unwrapped", env), "native", env)
        home = ".".join(type(env).__module__.split(".")[:2])
    if not home.startswith("marl_envs."):
        return {}
    if not (bots := getattr(importlib.import_module(home), "BOTS", {})):
        return {}
    native = env.make() if isinstance(env, EnvSource) else env
    teams = native.teams or [k.name for k in native.kinds] if isinstance(native, NativeEnv) else ()
    players = {"bots": bots} if bots.keys() == set(teams) else bots
    return {
        name: replace(as_roster(player, name=name), reference=name)
        for name, player in players.items()
    }


def _is_stored(text: str) -> bool:
    return text not in ("", "random") and locate(text) is not None


def _from_text(text: str, env: Any, name: str, argument: str, trust: bool, net: Any) -> Roster:
    if text == "random":
        return Roster({name: Random()}, reference=text)
    if text in (bots := env_bots(env)):
        return _renamed(bots[text], name)
    if _is_stored(text):
        roster = roster_at(text, trust=trust, net=net)
        return replace(roster, reference=str(Path(text).expanduser().resolve()))
    if text.rpartition(":")[0]:
        roster = as_roster(import_code(text), env, name=name, argument=text, trust=trust)
        return replace(roster, reference=_absolute(text))
    known = ["random", *bots]
    raise UnknownPlayer(
        f"{argument} has {text!r}, but takes {', '.join(known)}, 'file.py:name', {FORMS}. That "
        f"is not a policy, a bot or a run{suggestion(text, known)}"
    )


def _absolute(text: str) -> str:
    file, _, attribute = text.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{attribute}" if file.endswith(".py") else text


def _renamed(roster: Roster, name: str) -> Roster:
    return (
        replace(roster, policies={name: next(iter(roster.values()))})
        if len(roster) == 1
        else roster
    )


def _from_dict(players: Mapping[Any, Any], env: Any, argument: str, trust: bool) -> Roster:
    policies: dict[str, AnyPolicy] = {}
    nested = {}
    for name, player in players.items():
        if not isinstance(name, str) or not name:
            raise SettingsError(f"{argument} must have text for names, not {name!r}")
        if isinstance(player, AnyPolicy):
            policies[name] = player
            continue
        inner = as_roster(player, env, name=name, argument=f"{argument}[{name!r}]", trust=trust)
        inner = inner.without_fixed()
        # In {"prey": "runs/a"} the run's own policy "prey" is meant, if it has one.
        own = [inner[key] for key in inner if family(key) == name] or [*inner.values()]
        kinds = [policy.spaces for policy in own if policy.spaces is not None]
        if len(own) == 1 or len({*kinds}) == len(own) > 0:
            policies[name] = own[0]
            policies |= {variant(name, k): p for k, p in zip(kinds[1:], own[1:], strict=False)}
        else:
            nested[name] = inner
            policies |= {f"{name}/{key}": policy for key, policy in inner.items()}
    return Roster(policies, nested=nested)


def _as_policy(bot: Any, argument: str) -> AnyPolicy:
    if isinstance(bot, AnyPolicy):
        return bot
    if not isinstance(bot, type):
        return Scripted(_script(bot, argument))
    try:
        inspect.signature(bot).bind()
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"{argument} cannot make a {bot.__name__}: {error}. Give an instance of it"
        ) from error
    if isinstance(_as_policy(made := bot(), argument), Scripted) and not isinstance(made, Scripted):
        # An instance may keep state, which agents and worlds must not share.
        return Scripted.per_life(partial(_new_script, bot))
    return _as_policy(made, argument)


def _script(bot: Any, argument: str) -> Script:
    script: Script = getattr(bot, "act", bot)
    if not callable(script) or isinstance(script, torch.nn.Module):
        raise SettingsError(
            f"{argument} is not a policy: {bot!r:.100}. Give a marl.Policy, a function "
            f"(obs, info) -> action, a dict of them by name, 'random', 'file.py:name', {FORMS}"
        )
    return script


def _new_script(bot: type, agent: Any, rng: Any) -> Script:
    return _script(bot(), bot.__name__)

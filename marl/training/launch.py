"""What a rank needs to start: a new run's arguments, or a stored run's."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from marl.algorithms.actor_critic.settings import PPO
from marl.errors import SettingsError
from marl.evaluation.players import as_policies, bot_references, name_players
from marl.policies.policy import Policy
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint
from marl.runs.checkpoints import restored_policies
from marl.runs.run_config import RunConfig, new_run_config
from marl.runs.run_folder import read_target
from marl.runs.trust import admit
from marl.sampling.actor_table import AnyPolicy
from marl.settings.base import hints, refuse_unknown
from marl.settings.encoding import (
    completed_fields,
    encode,
    is_plain,
    unstored_parts,
    why_undecodable,
)
from marl.settings.net import as_nets, has_own_code
from marl.settings.per_policy import for_policy
from marl.settings.run import LeagueSettings, RunSettings
from marl.training.hooks import Hook, check_hooks, rebuilt_hook
from marl.training.resume_changes import check_changes, check_passed, completed, overlaid
from marl.training.warm_start import stored_net
from marl.worlds import EnvSource

_OBJECTS = ("env", "env_args", "algo", "net", "teams", "mask", "policies", "hooks")
_LEAGUE_OBJECTS = ("matchmaking", "outcome", "opponents")


@dataclass
class Launch:
    run_config: RunConfig
    policies: Mapping[str, AnyPolicy]
    out: Path | None
    opponents: Any = field(default_factory=dict)
    """A league's, in any form."""
    pool: Path | None = None
    """A league's, which is outside `out` if there is none."""
    checkpoint: Checkpoint | None = None
    target: int | None = None
    same_worlds: bool = True
    """False if a resume changes something that the saved episodes depend on."""
    passed: Mapping[str, AnyPolicy] = field(default_factory=dict)
    """The policies given to a resume."""
    bot_references: Mapping[str, str] = field(default_factory=dict)
    """By name, the text by which a resume finds a Trainer's bots again."""
    settings_given: frozenset[str] = frozenset()
    """The arguments that the caller named. The others are chosen for the env, or stay as stored."""
    trust: bool = False
    """Whether code that a stored run names may run, even if another user stored it."""
    hooks: list[Hook] = field(default_factory=list)
    eval_opponents: Mapping[str, Any] = field(default_factory=dict)
    """The players of an `eval_against` that was given as a dict. The setting keeps their names."""

    def __getstate__(self) -> dict[str, Any]:
        """A hook that only rank 0 runs may hold what cannot be sent, such as an open file."""
        hooks = [hook for hook in self.hooks if hook.every_rank]
        return vars(self) | {"hooks": hooks, "eval_opponents": {}}

    def go_on_from(self, checkpoint: Checkpoint, trust: bool) -> None:
        self.checkpoint = checkpoint
        # Trained weights win over a network that is passed again, which only lends its code.
        nets = {name: for_policy(self.run_config.net, name) for name in checkpoint.policies}
        for name, policy in self.passed.items():
            if isinstance(policy, Policy) and has_own_code(policy.net):
                nets[name] = policy.net
        restored = restored_policies(checkpoint, nets, trust=trust)
        networks = {name: each for name, each in restored.items() if isinstance(each, Policy)}
        policies = {**restored, **self.passed, **networks}
        self.policies = {name: policies[name] for name in {**checkpoint.policies, **policies}}


def split_settings(
    given: Mapping[str, Any], league: bool, others: tuple[str, ...]
) -> list[dict[str, Any]]:
    """The run's settings and the league's. `others` are only named in the hint for a mistake."""
    if league and "assign" in given:
        raise SettingsError("a league has no assign, as a line-up decides who plays; give teams")
    known = [hints(RunSettings), hints(LeagueSettings) if league else {}]
    refuse_unknown(given, [*known[0], *known[1], *others])
    return [{name: given[name] for name in given if name in part} for part in known]


def new_launch(
    arguments: Mapping[str, Any], settings: Mapping[str, Any], *, league: bool = False
) -> Launch:
    given = {name: value for name, value in arguments.items() if value is not None}
    settings = _without_open_workers(settings)
    of_algorithm = hints(PPO) if league and "algo" not in given else ()
    run, _ = split_settings(settings, league, (*arguments, *of_algorithm))
    eval_opponents = _eval_opponents(run)
    run_config = with_stored_net(new_run_config(given | settings | run, league), "net" in given)
    policies = _policies(given.get("policies", {}), vars(run_config), trust=False)
    return Launch(
        run_config,
        policies,
        Path(os.path.expanduser(given["out"])).absolute() if "out" in given else None,
        given.get("opponents", {}),
        bot_references=bot_references(given.get("policies"), policies),
        settings_given=frozenset({*given, *settings} - (set() if policies else {"policies"})),
        hooks=check_hooks(given.get("hooks", ())),
        eval_opponents=eval_opponents,
    )


def with_stored_net(config: RunConfig, net_given: bool) -> RunConfig:
    """What is left open of the net is as in the networks that the run starts from."""
    if not (config.run.start_from and (net := stored_net(config.run.start_from))):
        return config
    return dataclasses.replace(config, net=completed(config.net, net) if net_given else net)


def _without_open_workers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`workers=None` leaves the number open, as leaving it out does."""
    return {name: value for name, value in settings.items() if (name, value) != ("workers", None)}


def _policies(given: Any, fields: Mapping[str, Any], trust: bool) -> dict[str, AnyPolicy]:
    """The env is needed only for the names of its bots."""
    known = given and "env" in fields
    source = EnvSource(fields["env"], fields.get("env_args")) if known else None
    return as_policies(given, source, trust=trust)


def _eval_opponents(run: dict[str, Any]) -> Mapping[str, Any]:
    """The players that are objects, by name. Only their names are left in the settings."""
    given = run.get("eval_against", ())
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        texts = [os.fspath(each) for each in listed if isinstance(each, str | os.PathLike)]
        given = name_players([each for each in listed if not isinstance(each, str | os.PathLike)])
        run |= {"eval_against": (*texts, *given)} if "eval_against" in run else {}
    return dict(given)


def resumed_launch(
    path: str | os.PathLike[str], given: Mapping[str, Any], league: bool, trust: bool
) -> Launch:
    objects = _OBJECTS + (_LEAGUE_OBJECTS if league else ("assign",))
    given = _without_open_workers(given)
    run, league_settings = split_settings(given, league, objects)
    checkpoint = read_checkpoint(path, with_state=True)
    if "imitation" in checkpoint.state:
        raise SettingsError(f"{path} imitates games; to train it, give it as --start-from")
    if (checkpoint.run_config["league"] is not None) != league:
        right = "Trainer" if league else "League"
        raise SettingsError(f"{path} was made by a {right}; resume it with marl.{right}.resume")

    given = {name: value for name, value in given.items() if value is not None}
    given |= {"net": as_nets(given["net"])} if "net" in given else {}
    admit(checkpoint, path, trust, given)
    stored_hooks = [] if "hooks" in given else checkpoint.state["hooks"]
    stored_fields = completed_fields(checkpoint.run_config, given)
    fields = stored_fields | _changed_fields(checkpoint.run_config, stored_fields, given)
    policies = _policies(given.get("policies", {}), fields, trust)
    found_by_path = checkpoint.state.get("opponents", {})
    bots = {} if league else {n: text for n, text in found_by_path.items() if n not in policies}
    policies = _policies(bots, fields, trust) | policies
    eval_opponents = _eval_opponents(run)
    missing = [
        _lacking(name, stored)
        for name, stored in checkpoint.run_config.items()
        if name not in fields
    ]
    hooks = [rebuilt_hook(stored) for stored in stored_hooks]
    if None in hooks:
        missing.append(f"hooks= with {[stored['name'] for stored in stored_hooks]}")
    scripted = [name for name, tree in checkpoint.policies.items() if tree == "scripted"]
    if lacking := [name for name in scripted if name not in policies]:
        missing.append(f"policies= with the scripted {lacking}")
    lacking = [name for name in checkpoint.state.get("bots", ()) if name not in found_by_path]
    if lacking and "opponents" not in given:  # The league checks the ones that are given.
        missing.append(f"opponents= with the scripted {lacking}")
    if missing:
        raise SettingsError(
            f"{path} used functions or objects that cannot be stored; "
            f"give them to resume() again: {', '.join(missing)}"
        )

    stored_run, before = fields["run"], RunConfig(**stored_fields)
    fields["run"] = dataclasses.replace(stored_run, **run)
    if league:
        if league_settings.get("symmetric") is None:  # The sides were found at the start.
            league_settings.pop("symmetric", None)
        fields["league"] = dataclasses.replace(fields["league"], **league_settings)
    run_config = RunConfig(**fields)
    out = Path(os.path.expanduser(path)).absolute()
    launch = Launch(run_config, {}, out, given.get("opponents") or {}, passed=policies)
    launch.hooks, launch.trust = check_hooks(given.get("hooks", hooks)), trust
    launch.target = run_config.run.steps if "steps" in run else read_target(path)
    launch.same_worlds = _same_worlds(checkpoint.run_config, before, run_config)
    launch.eval_opponents = eval_opponents
    launch.bot_references = bots | bot_references(given.get("policies"), policies)
    launch.settings_given = frozenset(given)
    launch.go_on_from(checkpoint, trust)
    check_changes(before, run_config, launch.policies)
    for name, passed in policies.items():
        if isinstance(kept := launch.policies[name], Policy) and kept is not passed:
            check_passed(name, kept, passed)
    return launch


def _changed_fields(
    stored: Mapping[str, Any], fields: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    changed = {
        name: given[name] if is_plain(stored[name]) else overlaid(fields[name], given[name])
        for name in fields
        if name in given
    }
    for name in changed.keys() & {"algo", "net"}:
        changed[name] = completed(changed[name], fields[name])
    if isinstance(nets := changed.get("net"), Mapping):  # Policies that it leaves out keep theirs.
        old = fields["net"]
        changed["net"] = {**(old if isinstance(old, Mapping) else {"*": old}), **nets}
    return changed


def _lacking(name: str, stored: Any) -> str:
    parts, why = " and ".join(unstored_parts(stored)), why_undecodable(stored)
    return f"{name}={f' with {parts}' if parts else ''}{f' ({why})' if why else ''}"


def _same_worlds(stored: Mapping[str, Any], earlier: RunConfig, run_config: RunConfig) -> bool:
    """Compares stored forms, so that a class passed again equals its stored name."""
    source = EnvSource(run_config.env, run_config.env_args)
    now = {"env": source.reference or object(), "env_args": source.args}
    now |= {name: getattr(run_config, name) for name in ("algo", "assign", "teams", "league")}
    now["mask"] = run_config.mask
    before = completed_fields(stored, {}) | {"algo": earlier.algo, "env_args": earlier.env_args}
    same = all(encode(now[name]) == encode(before[name]) for name in now if name in before)
    fixed = ("seed", "num_envs", "workers", "ranks", "log_infos")
    return same and all(getattr(earlier.run, n) == getattr(run_config.run, n) for n in fixed)

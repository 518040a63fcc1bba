"""`marl.imitate`: from a folder of games to a run."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from marl.algorithms.actor_critic.settings import PPO
from marl.distributed.communicator import Communicator
from marl.distributed.devices import Devices
from marl.imitation.cloner import Cloner
from marl.imitation.data_set import Selection, by_policy, hold_out, read_folder
from marl.imitation.game_files import GameFile, as_folder
from marl.imitation.game_writer import check_same_env
from marl.imitation.settings import ImitationSettings
from marl.imitation.windows import info_example
from marl.policies.extra_inputs import info_sizes
from marl.policies.policy import Policy, seeded
from marl.runs.checkpoint_files import Checkpoint, write_checkpoint
from marl.runs.checkpoints import stored_policies
from marl.runs.config_file import write_config
from marl.runs.metrics_log import MetricsLog
from marl.runs.run import Run
from marl.runs.run_config import RunConfig, encode_run_config
from marl.runs.run_folder import RunFolder, check_unused
from marl.runs.trust import admit
from marl.sampling.threads import torch_threads
from marl.settings.base import convert, field_values
from marl.settings.encoding import completed_fields
from marl.settings.net import Net, NetLike, as_nets, has_own_code
from marl.settings.per_policy import Naming, each, for_policy
from marl.settings.run import RunSettings
from marl.terminal import number, progress_lines
from marl.training.metrics import policy_key
from marl.worlds import EnvSource, open_worlds, starting_groups

_RULES = ("env", "env_args", "mask", "teams", "outcome", "max_ticks")
_LOST: Any = object()


def imitate(
    games: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    net: NetLike | Mapping[str, NetLike] | None = None,
    assign: Naming | None = None,
    env: Any = None,
    env_args: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Fit policies and their critics to a folder of games, and keep them as a run in `out`.

    `settings` are the fields of `ImitationSettings`, such as player and steps. The run plays on the
    env of the games, or on `env`. Games from elsewhere that name any code need `trust=True`.
    The last of the run's `metrics` has each policy's agreement with the held-out games.
    """
    options, nets = ImitationSettings.from_mapping(settings), as_nets(net)
    path, trust = as_folder(out, "out"), convert("trust", trust, bool)
    check_unused(path)
    files = read_folder(as_folder(games, "games"))
    rules = _rules(files[0], env, env_args, trust)
    run = RunSettings(seed=options.seed, device=options.device, max_ticks=rules.pop("max_ticks"))
    cloners = [
        _cloner(name, lives, for_policy(nets, name) or Net(), options)
        for name, lives in by_policy(files, options.player, assign).items()
    ]
    with contextlib.closing(RunFolder(path, new=True)) as folder:
        try:
            with torch_threads(options.threads), progress_lines(progress) as show:
                lines = _fit(cloners, options.seed, show)
            config = RunConfig(
                **rules,
                algo=PPO(gamma=options.gamma),
                net=nets,
                assign=assign,
                run=dataclasses.replace(run, steps=int(lines[-1]["steps"])),
            )
            _save(path, config, cloners, lines, options)
        except BaseException:
            folder.abandon()
            raise
    own_code = any(map(has_own_code, each(nets)))
    return Run(path, net=nets if own_code else None, env=env, env_args=env_args, assign=assign)


def _rules(file: GameFile, env: Any, env_args: Any, trust: bool) -> dict[str, Any]:
    """The env and its rules. The run is signed as the user's own, so they must be trusted here."""
    stored = dict(file.settings)
    given = {} if env is None else {"env": env}
    admit(Checkpoint(0, stored, {}, {}, file.signatures), file.path, trust, given)
    stored = {name: stored.get(name) for name in _RULES}
    # What could not be stored stays so, and the run asks for it when it plays.
    rules = dict.fromkeys(_RULES, _LOST) | completed_fields(stored, {})
    if env is not None:
        source = EnvSource(env, env_args)
        same = source.reference == rules["env"] and rules["env_args"] is not _LOST
        source = EnvSource(env, (rules["env_args"] if same else {}) | source.args)
        with contextlib.closing(open_worlds(source, 1)) as worlds:
            starting_groups(worlds, np.zeros(1, np.int64))
            check_same_env(file, worlds.kinds, f"env {source.name}")
        return rules | {"env": source.reference or env, "env_args": source.args}
    if env_args:
        rules["env_args"] = {
            **({} if rules["env_args"] is _LOST else rules["env_args"]),
            **env_args,
        }
    return rules


def _cloner(name: str, lives: list[Selection], net: Net, options: ImitationSettings) -> Cloner:
    fitted, held_out = hold_out(lives, options.held_out, options.seed)
    if not held_out:
        warnings.warn(
            f"{name!r} has only one distinct game, so none is held out, and its agreement and "
            "losses are those on the game that it is fitted to",
            stacklevel=3,
        )
    sizes = info_sizes(net, info_example(lives, list(net.info_keys)))
    spaces, net = lives[0].spaces, dataclasses.replace(net, info_keys=sizes or ())
    policy = Policy(spaces.obs.space, spaces.action.space, net, seed=options.seed)
    policy.to(Devices(options.device, Communicator()).for_network(policy))
    return Cloner(name, policy, options, fitted, held_out)


def _fit(
    cloners: Sequence[Cloner], seed: int, show: Callable[[str], None]
) -> list[dict[str, float]]:
    """Returns the metrics of each test, and last those of the weights that are kept."""
    lines: list[dict[str, float]] = []
    started, before = time.perf_counter(), 0

    def log(steps: int, metrics: Mapping[str, float]) -> None:
        seconds = time.perf_counter() - started
        lines.append({"steps": steps, "update": len(lines) + 1, "seconds": seconds, **metrics})

    for cloner in cloners:
        name, latest = cloner.name, ""
        with seeded(seed, cloner.policy.device):
            for test in cloner.fit():
                if test:
                    log(before + cloner.steps, {policy_key(name, k): v for k, v in test.items()})
                    latest = (
                        f", held-out agreement {test['agreement']:.1%}, "
                        f"loss {number(test['held_out_loss'])}"
                    )
                done = min(cloner.steps, cloner.target)
                show(f"{name}: {done:,}/{cloner.target:,} decisions{latest}")
        before += cloner.steps
    lines.pop()
    log(before, {policy_key(c.name, k): v for c in cloners for k, v in (c.best | c.sizes).items()})
    return lines


def _save(
    path: Path,
    config: RunConfig,
    cloners: Sequence[Cloner],
    lines: Sequence[Mapping[str, float]],
    options: ImitationSettings,
) -> None:
    policies = stored_policies({cloner.name: cloner.policy for cloner in cloners})
    state = {"imitation": field_values(options)}
    write_checkpoint(
        path, Checkpoint(config.run.steps, encode_run_config(config), policies, state), 1
    )
    write_config(path / "config.toml", config)
    log = MetricsLog(path, 0)
    for line in lines:
        log.write(line)

"""Fills in the settings that the user has left open. docs/defaults.md gives the reasons."""

import dataclasses
from collections.abc import Collection, Mapping

from marl.algorithms.base import Algorithm
from marl.runs.run_config import RunConfig
from marl.settings.base import filled, hints, is_auto
from marl.settings.net import PLAIN_LAYERS, Net
from marl.settings.per_policy import each, for_policy
from marl.settings.run import RunSettings
from marl.settings.task import Task, round_size
from marl.training.survey import survey
from marl.worlds import EnvSource
from marl.worlds.trial import remembered_verdict

_HORIZON, _SHORTEST_HORIZON = 16, 4
"""A life's decisions in one batch. Advantages look no further than that."""
_FEWEST_EPISODES = 16
"""That each world should finish within the budget."""
_MOST_NATIVE_WORLDS, _MOST_PYTHON_WORLDS, _MOST_PYTHON_INPUTS = 1024, 128, 2**17


def has_open_settings(config: RunConfig) -> bool:
    algos = each(config.algo)
    parts = [*algos, *each(config.net), *filter(None, (algo.needs_exploration for algo in algos))]
    return any(is_auto(getattr(part, name)) for part in parts for name in hints(type(part)))


def with_surveyed_defaults(
    config: RunConfig, source: EnvSource, given: Collection[str]
) -> RunConfig:
    """A Trainer's, from a little random play of its env."""
    return with_defaults(config, survey(source, config.run, config.teams), given)


def with_defaults(config: RunConfig, task: Task, given: Collection[str]) -> RunConfig:
    """`given` names the run's own settings that stay. Other settings say "auto" if they do not."""
    algos, nets = config.algo, _chosen_nets(config, task)
    if isinstance(algos, Mapping):
        algos = {name: algo.for_task(task) for name, algo in algos.items()}
    else:
        algos = algos.for_task(task)
    run = config.run
    if "num_envs" not in given:
        source = EnvSource(config.env, config.env_args, config.mask)
        batch_size = max(algo.batch_size for algo in each(algos))
        worlds = default_worlds(source, run, task, batch_size)
        run = dataclasses.replace(run, num_envs=max(worlds, run.ranks))
    return dataclasses.replace(config, algo=algos, net=nets, run=run)


def chosen_net(algo: Algorithm, net: Net | None, task: Task) -> Net:
    default = filled(algo.default_net, {**PLAIN_LAYERS, **algo.recipe(task)})
    return filled(net or default, vars(default))


def _chosen_nets(config: RunConfig, task: Task) -> Net | dict[str, Net]:
    """One net turns into several where the policies' algorithms choose differently."""
    algos = config.algo if isinstance(config.algo, Mapping) else {"*": config.algo}
    given = config.net if isinstance(config.net, Mapping) else {"*": config.net}
    nets = {
        name: chosen_net(for_policy(algos, name) or each(algos)[0], net, task)
        for name, net in given.items()
    }
    for name, algo in algos.items():
        if (net := chosen_net(algo, for_policy(given, name), task)) != for_policy(nets, name):
            nets[name] = net
    return nets if isinstance(config.net, Mapping) or len(nets) > 1 else nets["*"]


def default_worlds(source: EnvSource, run: RunSettings, task: Task, batch_size: int) -> int:
    """As many as learning can bear, since they share the fixed cost of a tick."""
    if source.differs_by_world or remembered_verdict(source, run.timeout).sharing:
        return RunSettings.num_envs  # Each takes a port, a process or a whole simulator.
    plain = round_size(batch_size / (task.agents * _SHORTEST_HORIZON), 1, RunSettings.num_envs)
    horizon = min(task.life, _HORIZON) * (1 if task.native else 2)
    wanted = min(
        batch_size / (task.agents * horizon),
        task.steps / (task.ticks * task.movers * _FEWEST_EPISODES),
        _MOST_NATIVE_WORLDS if task.native else _MOST_PYTHON_INPUTS / max(task.inputs, 1),
    )
    return round_size(wanted, plain, _MOST_NATIVE_WORLDS if task.native else _MOST_PYTHON_WORLDS)

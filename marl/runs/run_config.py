"""Everything that defines a run."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from marl.algorithms.actor_critic.settings import PPO
from marl.algorithms.base import Algorithm
from marl.errors import SettingsError
from marl.settings.base import hints
from marl.settings.encoding import encode, encode_argument, is_whole
from marl.settings.net import Net, as_nets
from marl.settings.per_policy import Naming, each
from marl.settings.run import LeagueSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The arguments of a Trainer or a League, less the policies that it was given."""

    env: Any
    env_args: Mapping[str, Any] = field(default_factory=dict)
    algo: Algorithm | Mapping[str, Algorithm] = field(default_factory=PPO)
    net: Net | Mapping[str, Net] = field(default_factory=Net)
    assign: Naming | None = None
    teams: Naming | None = None
    mask: str | Callable[..., Any] | None = None
    run: RunSettings = field(default_factory=RunSettings)
    league: LeagueSettings | None = None
    matchmaking: Any = None
    outcome: Callable[..., Mapping[str, float]] | None = None
    opponents: Any = None
    """For the record: a league's fixed opponents, if all of them are named by text."""

    def __post_init__(self) -> None:
        if not all(isinstance(algo, Algorithm) for algo in each(self.algo) or [None]):
            raise SettingsError(
                "algo must be settings such as marl.PPO(), or a dict of them by policy name, "
                f"not {self.algo!r}"
            )
        object.__setattr__(self, "net", as_nets(self.net))
        if not (self.opponents and is_whole(encode(self.opponents))):
            object.__setattr__(self, "opponents", None)


def new_run_config(arguments: Mapping[str, Any], league: bool) -> RunConfig:
    """From the keywords of a Trainer or a League. Those that are not its fields are passed over."""
    run, of_league = (
        {name: arguments[name] for name in hints(kind) if name in arguments}
        for kind in (RunSettings, LeagueSettings)
    )
    names = [part.name for part in dataclasses.fields(RunConfig)]
    given = {name: arguments[name] for name in names if name in arguments}
    if league and "algo" not in given:  # Until the league has looked at its game.
        given["algo"] = PPO(**{name: arguments[name] for name in hints(PPO) if name in arguments})
    given = {"env": None, "net": _default_nets(given.get("algo"))} | given
    return RunConfig(
        **given, run=RunSettings(**run), league=LeagueSettings(**of_league) if league else None
    )


def _default_nets(algo: object) -> Net | dict[str, Net]:
    """The algorithms' own default nets. `algo` is not checked yet, and may be anything."""
    if not isinstance(algo, Mapping):
        return getattr(algo, "default_net", Net())
    nets = {name: getattr(own, "default_net", Net()) for name, own in algo.items()}
    return nets if any(net != Net() for net in nets.values()) else Net()


def encode_run_config(run_config: RunConfig) -> dict[str, Any]:
    """A function or a class among the arguments is stored by its path, if it has one."""
    names = (part.name for part in dataclasses.fields(run_config))
    return {name: encode_argument(getattr(run_config, name)) for name in names}

"""A run's newest policies, with what is needed to play them."""

import warnings
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

from marl.cli.commands import Play
from marl.cli.flags import env_args
from marl.cli.own_code import own_net, warn_if_unused
from marl.cli.shared_state import refusal, shared_state
from marl.errors import SettingsError
from marl.league.layout import Layout
from marl.league.pool import Pool
from marl.league.stored_pool import pool_from_tree
from marl.policies.policy import Policy
from marl.runs.checkpoint_files import read_checkpoint
from marl.runs.checkpoints import restored_policies
from marl.sampling.assigners import family
from marl.sampling.births import with_birth
from marl.sampling.naming import chosen_name, prefix
from marl.sampling.starters import Starters
from marl.settings.encoding import decode_fields, import_own_code
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource


class StoredRun:
    """Of a league, only the first main player of each side."""

    def __init__(self, path: str, options: Play) -> None:
        self.path = Path(path).expanduser()
        checkpoint = read_checkpoint(self.path, best=options.checkpoint == "best")
        typed = env_args(options.env_arg)
        import_own_code(checkpoint.run_config.setdefault("mask", None))
        fields = decode_fields(
            checkpoint.run_config, {"mask": options.mask} if options.mask else {}
        )
        if "env_args" not in fields:
            fields |= decode_fields(
                {"env_args": checkpoint.run_config["env_args"]}, {"env_args": typed}
            )
        if options.env is not None:
            fields["env"] = options.env
        lost = [
            name for name in ("env", "env_args", "mask", "assign", "teams") if name not in fields
        ]
        lost += [f"policy {k!r}" for k, tree in checkpoint.policies.items() if tree == "scripted"]
        if lost:
            flags = {"env": "--env", "env_args": "--env-arg", "mask": "--mask"}
            flag = f"give {flags[lost[0]]}, or " if lost[0] in flags else ""
            raise SettingsError(
                f"{self.path} used functions or objects that cannot be stored ({', '.join(lost)}); "
                f"{flag}play it from Python, with marl.load and marl.evaluate"
            )
        if "outcome" not in fields:
            warnings.warn(
                f"the outcome function of {self.path} could not be stored, so the env's own "
                "outcome or the summed rewards decide who wins",
                stacklevel=2,
            )

        self.env: str = fields["env"]
        self.env_args: dict[str, Any] = fields["env_args"] | typed
        self._mask = fields["mask"]
        self.teams: Naming | None = fields["teams"]
        self.max_ticks: int | None = options.max_ticks or fields["run"].max_ticks
        self.inherit: bool = fields["run"].inherit
        self._assign: Naming | None = fields["assign"]
        self._worlds_were_apart = fields["run"].num_envs <= max(
            fields["run"].workers, fields["run"].ranks
        )
        self.layout: Layout | None = None
        self.pool: Pool | None = None
        if fields["league"] is not None:
            with warnings.catch_warnings(action="ignore"):
                state = read_checkpoint(self.path, with_state=True).state
            self.pool = pool_from_tree(state["pool"])
            self.layout = self.pool.layout
            checkpoint.policies = {
                name: tree
                for name, tree in checkpoint.policies.items()
                if family(name) in self.layout.sides
            }
        self.net = own_net(options.net) if options.net else None
        import_own_code(checkpoint.policies)
        self.policies = restored_policies(checkpoint, self.net)
        nets = (policy.net for policy in self.policies.values() if isinstance(policy, Policy))
        warn_if_unused(self.net, nets, self.path)

    @cached_property
    def source(self) -> EnvSource:
        """The env with its arguments and its `mask`. Every function that takes `env` takes it."""
        return EnvSource(self.env, self.env_args, self._mask)

    def require_separate_worlds(self, worlds: int, workers: int) -> None:
        """If the run's worlds shared a process, its training has tried that already."""
        source = self.source
        if self._worlds_were_apart and (found := shared_state(source, worlds, workers)):
            raise refusal(source, found, worlds)

    @property
    def assign(self) -> Naming | None:
        if self.layout is None:
            return self._assign
        if self.layout.symmetric:
            return None
        # Learners are named by team. With `teams` itself, a team that has none plays randomly.
        return self.policy_of if self.starters.solo or self.starters.native else self.teams

    def policy_of(self, agent: Hashable) -> str:
        if with_birth(self._assign):
            raise SettingsError(
                f"the assign function of {self.path} needs each agent's birth, so an id alone "
                "does not tell its policy; play it from Python, with marl.load and marl.evaluate"
            )
        if self.layout is None:
            return chosen_name(self._assign, agent, "assign") or prefix(agent)
        return self.layout.side_of(self.starters.team_of(agent))

    @cached_property
    def starters(self) -> Starters:
        return Starters(self.source, self.teams)

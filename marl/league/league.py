"""Self-play against a pool of past snapshots."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from marl.algorithms.base import Algorithm
from marl.errors import SettingsError
from marl.evaluation.referee import Outcome
from marl.league.defaults import with_default_method
from marl.league.matchmaking import Matchmaker
from marl.league.opponents import Opponents
from marl.league.payoff import PayoffTable
from marl.league.ratings import Rating
from marl.league.self_play import SelfPlay
from marl.policies.policy import Policy
from marl.policies.store import PolicyStore
from marl.settings.net import NetLike
from marl.settings.per_policy import Naming
from marl.training.hooks import Hook
from marl.training.launch import Launch, new_launch
from marl.training.trainer import Trainer
from marl.worlds import Mask


class League(Trainer):
    """A Trainer whose learners play themselves, each other, and a pool on disk.

    `settings` are the fields of `RunSettings` and of `LeagueSettings`, such as capacity and
    snapshot_every. `policies` gives learners networks to start from. A line-up, not `assign`,
    decides who plays an agent, so `assign` is only another way to say `teams`.

    With no `algo` and no `policies`, it looks at the game and chooses the algorithm, and with it
    `net`, `matchmaking` and `num_envs` unless they are given.
    """

    _scheme_class = SelfPlay
    _scheme: SelfPlay

    def __init__(
        self,
        env: Any,
        algo: Algorithm | Mapping[str, Algorithm] | None = None,
        *,
        net: NetLike | Mapping[str, NetLike] | None = None,
        policies: Mapping[str, Policy] | None = None,
        assign: Naming | None = None,
        teams: Naming | None = None,
        matchmaking: Matchmaker | str | None = None,
        opponents: Opponents | None = None,
        outcome: Outcome | None = None,
        env_args: Mapping[str, Any] | None = None,
        mask: Mask | None = None,
        out: str | os.PathLike[str] | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Any,
    ) -> None:
        if assign is not None and teams is not None:
            raise SettingsError("in a league, assign means the same as teams; give only teams")
        arguments = {"env": env, "env_args": env_args, "algo": algo, "net": net, "out": out}
        arguments |= {"policies": policies, "teams": assign if teams is None else teams}
        arguments |= {"matchmaking": matchmaking, "opponents": opponents, "outcome": outcome}
        arguments |= {"mask": mask, "hooks": hooks}

        def make_launch() -> Launch:
            launch = new_launch(arguments, settings, league=True)
            if algo is None and not policies:
                given = [*settings, *(() if net is None else ("net",))]
                launch.run_config, _ = with_default_method(
                    launch.run_config, given, has_opponents=bool(opponents)
                )
            return launch

        self._start(make_launch)

    @property
    def store(self) -> PolicyStore:
        """The pool. What you add to it or delete from it takes effect by the next update."""
        return self._scheme.store

    @property
    def payoff(self) -> PayoffTable:
        """Every rated game. A learner's games move to its next snapshot when that is taken."""
        return self._scheme.pool.payoff

    def ratings(self) -> dict[str, Rating]:
        """Elo ratings, with intervals, of every snapshot, fixed opponent and learner."""
        return self._scheme.current_pool().ratings()

    def equilibrium(self) -> dict[str, float]:
        """The hardest mixture of the pool to beat, by name. Each side's shares sum to 1."""
        return self._scheme.current_pool().equilibrium()

"""A league's learners, after AlphaStar: their roles, networks, snapshots and resets."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.evaluation.layout import Layout
from marl.league.competitors import Competitor, NamedPolicy
from marl.league.matchmaking import PFSP, CurrentMains, Field, Matchmaker
from marl.league.payoff import PayoffTable
from marl.league.pool import PastGames
from marl.league.store_sync import StoreSync
from marl.policies.policy import Policy
from marl.sampling.assigners import family, variant
from marl.settings.run import LeagueSettings, RunSettings
from marl.training.learner_group import LearnerGroup
from marl.training.metrics import policy_key
from marl.worlds import Spaces

_EVIDENCE = 20
"""Recent games that an exploiter needs behind a win rate before it counts."""
_TIMEOUT_SHARE, _SHORTEST_TIMEOUT = 0.01, 1000
"""By default an exploiter times out after this share of the budget, in its own decisions."""
_RESET_CHANCE = {"main": 0.0, "main_exploiter": 1.0, "league_exploiter": 0.25}


@dataclass
class LeagueLearner:
    """A live player, and its progress towards its next snapshot."""

    player: Competitor
    snapshots: int = 0
    rows: int = 0
    """Its own decisions since its last snapshot."""
    last_games: list[PastGames] = field(default_factory=list)
    """An exploiter's games, by update: just enough of the latest to hold _EVIDENCE games."""

    @property
    def name(self) -> str:
        return self.player.name

    def matchmaker(self, for_mains: Matchmaker) -> Matchmaker:
        return {"main": for_mains, "main_exploiter": CurrentMains()}.get(self.player.role, PFSP())

    def note_games(self, results: PayoffTable) -> None:
        if own := [row for row in results.to_json() if self.name in row[:2]]:
            self.last_games.append(PastGames(PayoffTable.from_json(own), {}))
        counts = [sum(result.games for *_, result in table.pairs()) for table, _ in self.last_games]
        while sum(counts[1:]) >= _EVIDENCE:
            del counts[0], self.last_games[0]

    def has_succeeded(self, fields: list[Field], win_rate: float) -> bool:
        """Whether a main exploiter beats each current main, or a league exploiter all the pool."""
        for found in fields:
            if self.player.role == "main_exploiter":
                targets = found.live & found.main
                rates, games = found.win_rate[targets], found.games[targets]
            else:
                # A win rate with no games behind it is 0.5, so each player must have been met.
                rates, games = found.win_rate[~found.live], found.games[~found.live].sum()
            if not ((rates >= win_rate) & (games >= _EVIDENCE)).all():
                return False
        return True


def live_competitors(layout: Layout, settings: LeagueSettings) -> list[Competitor]:
    """The first main of a side has the side's name, and the others `<side>.<role>`."""
    counts = {
        "main": settings.mains,
        "main_exploiter": settings.main_exploiters,
        "league_exploiter": settings.league_exploiters,
    }
    found = []
    for side in layout.sides:
        for role, count in counts.items():
            for line in (f"{role}{number if number > 1 else ''}" for number in range(1, count + 1)):
                name = line if layout.symmetric else side if line == "main" else f"{side}.{line}"
                found.append(
                    Competitor(name, "live", sides=(side,), learner=name, role=role, line=line)
                )
    return found


def policy_name(learner_group: LearnerGroup, learner: str, spaces: Spaces) -> str:
    """The learner's first spaces get its name, and any others a variant of it."""
    first = learner_group.controllers.get(learner)
    return learner if first is None or first.spaces == spaces else variant(learner, spaces)


def _alike(policy: Policy, other: Policy | None) -> bool:
    """Whether one can take the other's weights."""
    if other is None:
        return False
    return (type(policy), policy.head, policy.net) == (type(other), other.head, other.net)


class LeagueLearners:
    def __init__(
        self,
        sync: StoreSync,
        learner_group: LearnerGroup,
        comm: Communicator,
        settings: LeagueSettings,
        run: RunSettings,
    ) -> None:
        self._sync, self._pool, self._learner_group = sync, sync.pool, learner_group
        self._comm, self._settings, self._seed = comm, settings, run.seed
        self._timeout = settings.exploiter_timeout or max(
            run.steps * _TIMEOUT_SHARE, _SHORTEST_TIMEOUT
        )
        self._learners = [
            LeagueLearner(self._pool.competitors.get(player.name, player))
            for player in live_competitors(self._pool.layout, settings)
        ]

    def __iter__(self) -> Iterator[LeagueLearner]:
        return iter(self._learners)

    def make_networks(self, infos: Mapping[Spaces, Mapping[str, Any]]) -> None:
        """Give each learner a network for each of its team's spaces, where the user has not."""
        learner_group, names = self._learner_group, [learner.name for learner in self]
        for name in learner_group.policies:
            if family(name) not in names or name not in learner_group.trained:
                raise SettingsError(
                    f"a league's `policies` must be trainable networks for its learners {names}, "
                    f"which {name!r} is not; give bots and frozen policies as opponents="
                )
        for learner in self:
            wanted = self._pool.layout.spaces_of(learner.player.sides[0])
            given = learner_group.controllers.get(learner.name)
            if given is not None and given.spaces not in wanted:
                raise SettingsError(
                    f"the policy {learner.name!r} has {given.spaces}, but its team has {wanted[0]}"
                )
            for spaces in wanted:
                name = policy_name(learner_group, learner.name, spaces)
                if name not in learner_group.controllers:
                    learner_group.create(name, spaces, infos.get(spaces, {}))

    def begin(self) -> list[LeagueLearner]:
        """Enter the learners that are new. Returns those that are due a first snapshot."""
        new = [learner for learner in self if learner.name not in self._pool.competitors]
        for learner in new:
            learner.player.steps = self._pool.steps
            self._pool.add(learner.player)
        return [learner for learner in new if learner.player.main]

    def advance(
        self, metrics: Mapping[str, float], fresh: int, results: PayoffTable
    ) -> list[LeagueLearner]:
        """Count an update of `fresh` decisions. Returns the learners that are due a snapshot."""
        steps, every = self._pool.steps, self._settings.snapshot_every
        new_period = steps // every > (steps - fresh) // every
        for learner in self:
            learner.rows += sum(
                int(metrics[policy_key(n, "rows")]) for n in self._networks(learner)
            )
            if not learner.player.main:
                learner.note_games(results)
            if self._pool.incomparable:
                learner.last_games = []
        due = [new_period if each.player.main else self._exploiter_is_due(each) for each in self]
        if not all(learner.player.main for learner in self):
            # Ranks may see a user's change to the store at different times, but must agree.
            due = self._comm.gather(due)[0]
        return list(itertools.compress(self, due))

    def _exploiter_is_due(self, learner: LeagueLearner) -> bool:
        pool, settings = self._pool, self._settings
        rivals = pool.layout.rivals_of(learner.player.sides[0])
        fields = [pool.field(learner.name, side) for side in rivals]
        timed_out = learner.rows >= self._timeout
        return timed_out or learner.has_succeeded(fields, settings.exploiter_win_rate)

    def snapshot(self, learner: LeagueLearner) -> Competitor:
        """Put the learner in the pool as it is now."""
        pool = self._pool
        while (name := f"{learner.name}@{learner.snapshots}") in pool.competitors:
            learner.snapshots += 1
        policies = [
            NamedPolicy(f"{key}@{learner.snapshots}", policy.spaces.key, policy=policy)
            for key, policy in self._networks(learner).items()
        ]
        snapshot = replace(
            learner.player, name=name, kind="snapshot", policies=policies, steps=pool.steps
        )
        self._sync.write(snapshot)
        if not learner.player.main:
            # Its earlier games were those of a beginner, and would hide the snapshot from PFSP.
            pool.keep_only(learner.name, learner.last_games)
        pool.add_snapshot(snapshot)
        for games in (games for other in self for games in other.last_games):
            games.snapshots.setdefault(learner.name, snapshot.name)
        if not learner.player.main:
            pool.keep_only(learner.name, [])
        learner.snapshots, learner.rows, learner.last_games = learner.snapshots + 1, 0, []
        return snapshot

    def maybe_reset(self, learner: LeagueLearner) -> bool:
        """After a snapshot, start again from the main if the role says so."""
        # The same draw on every rank, and after a resume.
        stream = [self._seed, zlib.crc32(ascii(learner.name).encode()), learner.snapshots]
        reset = np.random.default_rng(stream).random() < _RESET_CHANCE[learner.player.role]
        return reset and self._copy_main(learner)

    def _copy_main(self, exploiter: LeagueLearner) -> bool:
        """Make it a copy of its side's first main. False if their networks differ."""
        group, main, own = self._learner_group, exploiter.player.sides[0], self._networks(exploiter)
        origins = {name: policy_name(group, main, policy.spaces) for name, policy in own.items()}
        origins = {a: b for a, b in origins.items() if _alike(own[a], group.trained.get(b))}
        group.restart(origins)
        return bool(origins)

    def win_rates(self) -> dict[str, float]:
        """The share of its recent games that each learner won, with a draw as half, as metrics."""
        return {
            policy_key(name, "win_rate"): float(score / games)
            for name, (score, games) in sorted(self._pool.recent_games.items())
            if games > 1e-3
        }

    def _networks(self, learner: LeagueLearner) -> dict[str, Policy]:
        trained = self._learner_group.trained
        return {name: trained[name] for name in trained if family(name) == learner.name}

    def save(self) -> dict[str, Any]:
        return {
            learner.name: {
                "snapshots": learner.snapshots,
                "rows": learner.rows,
                "last_games": [games.results.to_json() for games in learner.last_games],
                "last_snapshots": [games.snapshots for games in learner.last_games],
            }
            for learner in self
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for learner in (learner for learner in self if learner.name in saved):
            own = saved[learner.name]
            learner.snapshots, learner.rows = own["snapshots"], own["rows"]
            tables = itertools.zip_longest(own["last_games"], own.get("last_snapshots", ()))
            learner.last_games = [
                PastGames(PayoffTable.from_json(rows), dict(snapshots or {}))
                for rows, snapshots in tables
            ]

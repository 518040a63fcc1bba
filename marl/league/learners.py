"""A league's learners at work: their networks, and when each is snapshotted or reset."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.league.payoff import PayoffTable
from marl.league.players import Part, Player
from marl.league.roles import LeagueLearner, live_players
from marl.league.store_sync import StoreSync
from marl.policies.policy import Policy
from marl.policies.serialization import weights_of
from marl.sampling.assigners import family, variant
from marl.settings.run import LeagueSettings
from marl.training.learner_group import LearnerGroup
from marl.training.metrics import policy_key
from marl.worlds import Spaces


def part_name(learner_group: LearnerGroup, learner: str, spaces: Spaces) -> str:
    """The learner's first spaces get its name, and any others a variant of it."""
    first = learner_group.bindings.get(learner)
    return learner if first is None or first.spaces == spaces else variant(learner, spaces)


class LeagueLearners:
    def __init__(
        self,
        sync: StoreSync,
        learner_group: LearnerGroup,
        comm: Communicator,
        settings: LeagueSettings,
        seed: int,
    ) -> None:
        self._sync, self._pool, self._learner_group = sync, sync.pool, learner_group
        self._comm, self._settings, self._seed = comm, settings, seed
        self._learners = [
            LeagueLearner(self._pool.entrants.get(player.name, player))
            for player in live_players(self._pool.layout, settings)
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
            wanted, given = (
                self._pool.layout.spaces_of(learner.player.sides[0]),
                learner_group.bindings.get(learner.name),
            )
            if given is not None and given.spaces not in wanted:
                raise SettingsError(
                    f"the policy {learner.name!r} has {given.spaces}, but its team has {wanted[0]}"
                )
            for spaces in wanted:
                name = part_name(learner_group, learner.name, spaces)
                if name not in learner_group.bindings:
                    learner_group.create(name, spaces, infos.get(spaces, {}))

    def begin(self) -> list[LeagueLearner]:
        """Enter the learners that are new. Returns those that are due a first snapshot."""
        new = [learner for learner in self if learner.name not in self._pool.entrants]
        for learner in new:
            learner.player.steps = self._pool.steps
            self._pool.add(learner.player)
            self._note_first_weights(learner)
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
            self._note_first_weights(learner)
            if not learner.player.main:
                learner.note_games(results)
        due = [new_period if each.player.main else self._exploiter_is_due(each) for each in self]
        if not all(learner.player.main for learner in self):
            # Ranks may see a user's change to the store at different times, but must agree.
            due = self._comm.gather(due)[0]
        return list(itertools.compress(self, due))

    def _exploiter_is_due(self, learner: LeagueLearner) -> bool:
        pool, settings = self._pool, self._settings
        rivals = pool.layout.rivals_of(learner.player.sides[0])
        fields = [pool.field(learner.name, side) for side in rivals]
        timed_out = learner.rows >= settings.exploiter_timeout
        return timed_out or learner.has_succeeded(fields, settings.exploiter_win_rate)

    def snapshot(self, learner: LeagueLearner) -> Player:
        """Put the learner in the pool as it is now."""
        pool = self._pool
        while (name := f"{learner.name}@{learner.snapshots}") in pool.entrants:
            learner.snapshots += 1
        parts = [
            Part(f"{part}@{learner.snapshots}", policy.spaces.key, policy=policy)
            for part, policy in self._networks(learner).items()
        ]
        snapshot = replace(
            learner.player, name=name, kind="snapshot", parts=parts, steps=pool.steps
        )
        self._sync.write(snapshot)
        if not learner.player.main:
            # Its earlier games were those of a beginner, and would hide the snapshot from PFSP.
            pool.keep_only(learner.name, learner.last_games)
        pool.add_snapshot(snapshot)
        if not learner.player.main:
            pool.keep_only(learner.name, [])
        learner.snapshots, learner.rows, learner.last_games = learner.snapshots + 1, 0, []
        return snapshot

    def maybe_reset(self, learner: LeagueLearner) -> bool:
        """After a snapshot, go back to the first weights if the role says so."""
        # The same draw on every rank, and after a resume.
        stream = [self._seed, zlib.crc32(ascii(learner.name).encode()), learner.snapshots]
        reset = learner.is_reset(np.random.default_rng(stream))
        if reset:
            self._learner_group.reset(learner.first_weights)
        return reset

    def win_rates(self) -> dict[str, float]:
        """Each learner's recent win rate against all its opponents, as metrics."""
        rates = {}
        for learner in self:
            # `recent_results` has spare room, which differs after a resume and changes rounding.
            score, games = self._pool.recent_results_in_order(learner.name).sum(axis=1)
            if games > 1e-3:
                rates[policy_key(learner.name, "win_rate")] = float(score / games)
        return rates

    def _networks(self, learner: LeagueLearner) -> dict[str, Policy]:
        trained = self._learner_group.trained
        return {name: trained[name] for name in trained if family(name) == learner.name}

    def _note_first_weights(self, learner: LeagueLearner) -> None:
        for name, policy in () if learner.player.main else self._networks(learner).items():
            if name not in learner.first_weights:
                learner.first_weights[name] = weights_of(policy.frozen())

    def save(self) -> dict[str, Any]:
        return {
            learner.name: {
                "snapshots": learner.snapshots,
                "rows": learner.rows,
                "first_weights": learner.first_weights,
                "last_games": [table.to_json() for table in learner.last_games],
            }
            for learner in self
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for learner in (learner for learner in self if learner.name in saved):
            own = saved[learner.name]
            learner.snapshots, learner.rows = own["snapshots"], own["rows"]
            learner.first_weights = own["first_weights"]
            learner.last_games = [*map(PayoffTable.from_json, own.get("last_games", ()))]
        self._sync.discard_later_snapshots()

"""A league's learners at work: their networks, and when each is snapshotted or reset."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.league.members import Member, Part
from marl.league.pool import Entrant
from marl.league.roles import Career, careers_for
from marl.league.shelf import Shelf
from marl.learners.communicator import Communicator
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


class Careers:
    def __init__(
        self,
        shelf: Shelf,
        learner_group: LearnerGroup,
        comm: Communicator,
        settings: LeagueSettings,
        seed: int,
    ) -> None:
        self._shelf, self._pool, self._learner_group = shelf, shelf.pool, learner_group
        self._comm, self._settings, self._seed = comm, settings, seed
        self._careers = careers_for(shelf.pool.layout, settings)

    def __iter__(self) -> Iterator[Career]:
        return iter(self._careers)

    def make_networks(self, infos: Mapping[Spaces, Mapping[str, Any]]) -> None:
        """Give each learner a network for each of its team's spaces, where the user has not."""
        learner_group, names = self._learner_group, [career.name for career in self]
        for name in learner_group.policies:
            if family(name) not in names or name not in learner_group.learners:
                raise SettingsError(
                    f"a league's `policies` must be trainable networks for its learners {names}, "
                    f"which {name!r} is not; give bots and frozen policies as opponents="
                )
        for career in self:
            wanted, given = (
                self._pool.layout.spaces_of(career.side),
                learner_group.bindings.get(career.name),
            )
            if given is not None and given.spaces not in wanted:
                raise SettingsError(
                    f"the policy {career.name!r} has {given.spaces}, but its team has {wanted[0]}"
                )
            for spaces in wanted:
                if (
                    name := part_name(learner_group, career.name, spaces)
                ) not in learner_group.bindings:
                    learner_group.create(name, spaces, infos.get(spaces, {}))

    def begin(self) -> list[Career]:
        """Enter the learners that are new. Returns those that are due a first snapshot."""
        new = [career for career in self if career.name not in self._pool.entrants]
        for career in new:
            member = Member(career.name, live=True)
            self._pool.add(Entrant(member, "live", (career.side,), career.line, self._pool.steps))
            self._note_first_weights(career)
        return [career for career in new if career.role == "main"]

    def advance(self, metrics: Mapping[str, float], fresh: int) -> list[Career]:
        """Count an update of `fresh` decisions. Returns the learners that are due a snapshot."""
        steps, every = self._pool.steps, self._settings.snapshot_every
        new_era = steps // every > (steps - fresh) // every
        for career in self:
            career.rows += sum(int(metrics[policy_key(n, "rows")]) for n in self._networks(career))
            self._note_first_weights(career)
        due = [new_era if c.role == "main" else self._exploiter_is_due(c) for c in self]
        if any(career.role != "main" for career in self):
            # Ranks may see a user's change to the store at different times, but must agree.
            due = self._comm.gather(due)[0]
        return list(itertools.compress(self, due))

    def _exploiter_is_due(self, career: Career) -> bool:
        pool, settings = self._pool, self._settings
        fields = [pool.field(career.name, side) for side in pool.layout.rivals_of(career.side)]
        timed_out = career.rows >= settings.exploiter_timeout
        return timed_out or career.has_succeeded(fields, settings.exploiter_win_rate)

    def snapshot(self, career: Career) -> Entrant:
        """Put the learner in the pool as it is now."""
        pool = self._pool
        while (name := f"{career.name}@{career.snapshots}") in pool.entrants:
            career.snapshots += 1
        parts = [
            Part(f"{part}@{career.snapshots}", policy.spaces.key, policy=policy)
            for part, policy in self._networks(career).items()
        ]
        pool.add_snapshot(career.name, self._shelf.write(name, parts))
        career.snapshots, career.rows = career.snapshots + 1, 0
        if career.role != "main":
            pool.form(career.name)[:] = 0
        return pool.entrants[name]

    def maybe_reset(self, career: Career) -> bool:
        """After a snapshot, go back to the first weights if the role says so."""
        # The same draw on every rank, and after a resume.
        stream = [self._seed, zlib.crc32(ascii(career.name).encode()), career.snapshots]
        reset = career.is_reset(np.random.default_rng(stream))
        for part, weights in career.first_weights.items() if reset else ():
            self._learner_group.learners[part].restart(weights)
        return reset

    def win_rates(self) -> dict[str, float]:
        """Each learner's recent win rate against all its opponents, as metrics."""
        rates = {}
        for career in self:
            # Not `form`, whose spare room differs after a resume and changes how a sum rounds.
            score, games = self._pool.form_by_entrant(career.name).sum(axis=1)
            if games > 1e-3:
                rates[policy_key(career.name, "win_rate")] = float(score / games)
        return rates

    def _networks(self, career: Career) -> dict[str, Policy]:
        learners = self._learner_group.learners
        return {name: learners[name].policy for name in learners if family(name) == career.name}

    def _note_first_weights(self, career: Career) -> None:
        for name, policy in self._networks(career).items() if career.role != "main" else ():
            if name not in career.first_weights:
                career.first_weights[name] = weights_of(policy.frozen())

    def save(self) -> dict[str, Any]:
        return {
            c.name: {"snapshots": c.snapshots, "rows": c.rows, "first_weights": c.first_weights}
            for c in self
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Snapshots taken after the checkpoint are deleted: that past is about to be replayed."""
        later = []
        for career in (career for career in self if career.name in saved):
            own = saved[career.name]
            career.snapshots, career.rows = own["snapshots"], own["rows"]
            career.first_weights = own["first_weights"]
            names = (f"{career.name}@{number}" for number in itertools.count(career.snapshots))
            written = itertools.takewhile(self._shelf.store.__contains__, names)
            later += [name for name in written if name not in self._pool.entrants]
        self._shelf.discard(later)

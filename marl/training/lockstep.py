"""What ranks must agree on between updates. With one rank, each agreement is immediate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from marl.errors import EnvError, TrainingError
from marl.learners.peers import Peers
from marl.policies.stored import set_weights, weights_of
from marl.sampling import saving
from marl.sampling.engine import Engine
from marl.training import ranks
from marl.training.job import Job
from marl.training.local_ranks import Leader
from marl.training.squad import Squad


def join_ranks(job: Job, kind: type) -> Peers:
    """Join torchrun's ranks, or start the job's own, each with a trainer of this kind."""
    run = job.recipe.run
    if (size := ranks.torchrun_size()) > 1:
        job.recipe = dataclasses.replace(job.recipe, run=dataclasses.replace(run, ranks=size))
        peers = ranks.join_torchrun(run.timeout)
        # Each machine saves by its own clock, so their newest checkpoints may differ.
        own = (None, None) if peers.rank else (job.checkpoint, job.target)
        checkpoint, job.target = peers.gather(own)[0]
        if checkpoint:
            job.go_on_from(checkpoint)
        return peers
    return Leader(run.ranks, run.timeout, (kind, job)) if run.ranks > 1 else Peers()


class Lockstep:
    def __init__(self, peers: Peers, squad: Squad, engine: Engine) -> None:
        self._peers, self._squad, self._engine = peers, squad, engine
        self._counters: list[dict[str, int]] = []

    def share_weights(self) -> None:
        """Start from rank 0's weights, which the user may have changed since the last call."""
        if self._peers.size > 1:
            networks = {name: learner.policy for name, learner in self._squad.learners.items()}
            own = {} if self._peers.rank else {name: weights_of(p) for name, p in networks.items()}
            for name, weights in self._peers.gather(own)[0].items():
                set_weights(networks[name], weights)

    def anyone(self, wish: bool) -> bool:
        return bool(self._peers.total(np.array([wish], np.float64))[0])

    def sample(self, work: Callable[[], Any]) -> Any:
        """Run the engine, then agree with the other ranks on errors and on new policies."""
        if self._peers.size == 1:
            return work()
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        report = None if failure is None else (isinstance(failure, EnvError), str(failure))
        news = report, self._squad.take_newcomers(), saving.save_counters(self._engine)
        reports, newcomers, counters = zip(*self._peers.gather(news), strict=True)
        self._counters = list(counters)
        if failure is not None:
            raise failure
        for rank, reported in enumerate(reports):
            if reported:
                raise (EnvError if reported[0] else TrainingError)(f"rank {rank}: {reported[1]}")
        if any(newcomers):
            self._squad.agree(list(newcomers))
            self._engine.cast.forget_names()
        return result

    def counters(self) -> dict[str, int]:
        """The highest on any rank, since another rank's worlds may have used more seeds."""
        own = saving.save_counters(self._engine)
        return {name: max(part[name] for part in (own, *self._counters)) for name in own}

"""What ranks must agree on between updates. With one rank, each agreement is immediate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from marl.errors import EnvError, TrainingError
from marl.learners.communicator import Communicator
from marl.policies.serialization import set_weights, weights_of
from marl.sampling import saving
from marl.sampling.rollout_loop import RolloutLoop
from marl.training import ranks
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.local_ranks import Leader


def join_ranks(launch: Launch, kind: type) -> Communicator:
    """Join torchrun's ranks, or start the job's own, each with a trainer of this kind."""
    run = launch.run_config.run
    if (size := ranks.torchrun_size()) > 1:
        launch.run_config = dataclasses.replace(
            launch.run_config, run=dataclasses.replace(run, ranks=size)
        )
        comm = ranks.join_torchrun(run.timeout)
        # Each machine saves by its own clock, so their newest checkpoints may differ.
        own = (None, None) if comm.rank else (launch.checkpoint, launch.target)
        checkpoint, launch.target = comm.gather(own)[0]
        if checkpoint:
            launch.go_on_from(checkpoint)
        return comm
    return Leader(run.ranks, run.timeout, (kind, launch)) if run.ranks > 1 else Communicator()


class RankSync:
    def __init__(self, comm: Communicator, learner_group: LearnerGroup, loop: RolloutLoop) -> None:
        self._comm, self._learner_group, self._loop = comm, learner_group, loop
        self._counters: list[dict[str, int]] = []

    def share_weights(self) -> None:
        """Start from rank 0's weights, which the user may have changed since the last call."""
        if self._comm.size > 1:
            networks = {
                name: learner.policy for name, learner in self._learner_group.learners.items()
            }
            own = {} if self._comm.rank else {name: weights_of(p) for name, p in networks.items()}
            for name, weights in self._comm.gather(own)[0].items():
                set_weights(networks[name], weights)

    def anyone(self, wish: bool) -> bool:
        return bool(self._comm.all_reduce_sum(np.array([wish], np.float64))[0])

    def sample(self, work: Callable[[], Any]) -> Any:
        """Run the engine, then agree with the other ranks on errors and on new policies."""
        if self._comm.size == 1:
            return work()
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        report = None if failure is None else (isinstance(failure, EnvError), str(failure))
        news = report, self._learner_group.take_newcomers(), saving.save_counters(self._loop)
        reports, newcomers, counters = zip(*self._comm.gather(news), strict=True)
        self._counters = list(counters)
        if failure is not None:
            raise failure
        for rank, reported in enumerate(reports):
            if reported:
                raise (EnvError if reported[0] else TrainingError)(f"rank {rank}: {reported[1]}")
        if any(newcomers):
            self._learner_group.agree(list(newcomers))
            self._loop.assigner.forget_names()
        return result

    def counters(self) -> dict[str, int]:
        """The highest on any rank, since another rank's worlds may have used more seeds."""
        own = saving.save_counters(self._loop)
        return {name: max(part[name] for part in (own, *self._counters)) for name in own}

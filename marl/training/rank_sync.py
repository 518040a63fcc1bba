"""What ranks must agree on between updates. With one rank, each agreement is immediate."""

import contextlib
import dataclasses
import signal
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from marl.distributed import ranks
from marl.distributed.communicator import Communicator, T
from marl.distributed.local_ranks import Leader
from marl.errors import EnvError, MarlError, TrainingError
from marl.policies.serialization import set_weights, weights_of
from marl.runs.run_config import RunConfig
from marl.sampling import saving
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.encoding import decode, encode
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.signals import StopSignals
from marl.worlds.workers.worker import WHILE_WAITING

# Why a rank stops, if not for a signal, whose number is positive.
_WISH, _CALLBACK_FAILED = -1, -2
_ENV_CALL = -3
JOIN_ENV_CALL = -1
"""The command, in place of a target, for local ranks that wait outside `train`."""


def join_ranks(launch: Launch, kind: type) -> Communicator:
    """Join torchrun's ranks, or start the run's own, each with a trainer of this kind."""
    run = launch.run_config.run
    if (size := ranks.torchrun_size()) > 1:
        worlds = run.num_envs if "num_envs" in launch.settings_given else max(run.num_envs, size)
        launch.run_config = dataclasses.replace(
            launch.run_config, run=dataclasses.replace(run, ranks=size, num_envs=worlds)
        )
        comm = ranks.join_torchrun(run.timeout)
        # Each machine saves by its own clock, so their newest checkpoints may differ.
        own = (None, None) if comm.rank else (launch.checkpoint, launch.target)
        checkpoint, launch.target = comm.gather(own)[0]
        launch.run_config = _with_first_ranks_choices(launch.run_config, comm)
        if checkpoint:
            # Rank 0 has admitted it, and another machine cannot check that user's signature.
            launch.go_on_from(checkpoint, launch.trust or comm.rank > 0)
        return comm
    if run.ranks == 1:
        return Communicator()
    return Leader(run.ranks, run.timeout, (kind, launch), launch.out)


def _with_first_ranks_choices(config: RunConfig, comm: Communicator) -> RunConfig:
    """Each rank has surveyed the env, and one that ignores its seed may have looked different."""
    own = encode(config.algo), encode(config.net), config.run.num_envs
    algo, net, worlds = comm.gather(own)[0]
    return dataclasses.replace(
        config,
        algo=decode(algo, config.algo) if algo != own[0] else config.algo,
        net=decode(net, config.net) if net != own[1] else config.net,
        run=dataclasses.replace(config.run, num_envs=worlds),
    )


class RankSync:
    def __init__(
        self,
        comm: Communicator,
        learner_group: LearnerGroup,
        loop: RolloutLoop,
        timeout: float,
    ) -> None:
        self._comm, self._learner_group, self._loop = comm, learner_group, loop
        self._counters: list[dict[str, int]] = []
        self._timeout, self._heard_at = timeout, 0.0
        self._failed_rank: int | None = None
        self._noted: list[int] = []
        self._together = False
        self.join_env_call: Callable[[], Any] = bool

    def share_weights(self) -> None:
        """Start from rank 0's weights, which the user may have changed since the last call."""
        if self._comm.size > 1:
            networks = self._learner_group.networks
            own = {} if self._comm.rank else {name: weights_of(p) for name, p in networks.items()}
            for name, weights in self._comm.gather(own)[0].items():
                set_weights(networks[name], weights)

    def share_changed_weights(self) -> None:
        """After hooks and callbacks, which may have changed them on one rank alone."""
        if self._comm.size > 1 and any(self._exchange_reasons(self._checksums() != self._noted)):
            self.share_weights()

    def note_weights(self) -> None:
        if self._comm.size > 1:
            self._noted = self._checksums()

    def _checksums(self) -> list[int]:
        """Of the weights, since torch's own count of changes misses those made through `.data`."""
        networks = self._learner_group.networks.values()
        arrays = (array for policy in networks for array in weights_of(policy).values())
        return [zlib.crc32(array.tobytes()) for array in arrays]

    def should_stop(self, wish: bool, signals: StopSignals) -> bool:
        """Whether any rank wants to. One rank's signal becomes every rank's."""
        reasons = self._share_reason(signals.received or _WISH * wish)
        for rank, reason in enumerate(reasons):
            if reason == _CALLBACK_FAILED:
                self._failed_rank = rank
            elif reason > 0 and signals.received is None:
                signals.received = reason
                if self._comm.writes:
                    name = signal.Signals(reason).name
                    warnings.warn(f"rank {rank} received {name}, so all stop", stacklevel=2)
        return any(reasons)

    def report_failed_callback(self) -> None:
        """Tell the other ranks to stop. They take it as this rank's next `should_stop`."""
        self._share_reason(_CALLBACK_FAILED)

    def check_callbacks(self) -> None:
        """A run that another rank's error cut short must not look finished."""
        rank, self._failed_rank = self._failed_rank, None
        if rank is not None:
            raise ranks.CallbackFailed(
                f"a callback, a hook or a write failed on rank {rank}, so training stopped"
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Within this, the other ranks are at work too, and need no command to join a call."""
        before, self._together = self._together, True
        try:
            yield
        finally:
            self._together = before

    def meet(self) -> None:
        """Wait for the other ranks after a user's code, and serve any `call_envs` that it made."""
        self._share_reason(0)

    def announce_env_call(self) -> None:
        if not self._together:
            self._comm.command(JOIN_ENV_CALL)
        self._exchange_reasons(_ENV_CALL)

    def join_announced_call(self) -> None:
        self._exchange_reasons(0)
        self.join_env_call()

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Every rank gets its result or its error. Long work should call `keep_alive`."""
        result: T = self._comm.gather(self.sample(bool if self._comm.rank else work))[0]
        return result

    def _share_reason(self, reason: int) -> list[int]:
        while _ENV_CALL in (reasons := self._exchange_reasons(reason)):
            self.join_env_call()
        return reasons

    def _exchange_reasons(self, reason: int) -> list[int]:
        reasons = np.zeros(self._comm.size, np.int64)
        reasons[self._comm.rank] = reason
        shared: list[int] = self._comm.all_reduce_sum(reasons).tolist()
        return shared

    def keep_alive(self) -> bool:
        """Within `sample`, tell waiting ranks now and then that this one still works.

        A long rollout, or the wait for a worker that hangs, must not count as silence. Returns
        False, so that it can stand in for a check on interruptions.
        """
        if time.monotonic() - self._heard_at > self._timeout / 4:
            self._comm.gather(None)
            self._heard_at = time.monotonic()
        return False

    def sample(self, work: Callable[[], Any]) -> Any:
        """Run the loop, then agree with the other ranks on errors and on new policies."""
        if self._comm.size == 1:
            return work()
        result, failure = None, None
        self._heard_at, token = time.monotonic(), WHILE_WAITING.set(self.keep_alive)
        try:
            result = work()
        except ranks.RankLost:
            raise
        except Exception as error:
            failure = error
        finally:
            WHILE_WAITING.reset(token)
        report = None if failure is None else (isinstance(failure, EnvError), _described(failure))
        news = report, self._learner_group.take_newcomers(), saving.save_counters(self._loop)
        everyones: list[Any] = [None]
        while any(part is None for part in everyones):  # None is from `keep_alive`.
            everyones = self._comm.gather(news)
        reports, newcomers, counters = zip(*everyones, strict=True)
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


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, MarlError) else f"{type(error).__name__}: {error}"

"""Collect, learn, log, repeat."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from marl.algorithms.base import Algorithm
from marl.distributed import ranks
from marl.distributed.communicator import Communicator
from marl.distributed.devices import Devices
from marl.errors import MarlError, SettingsError, TrainingError
from marl.runs.checkpoint_files import Checkpoint
from marl.runs.plan import make_plan
from marl.runs.run_config import RunConfig
from marl.runs.run_folder import RunFolder, check_unused
from marl.sampling import saving
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import PolicyAssigner
from marl.sampling.life_log import LifeLog
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.sampling.threads import torch_threads
from marl.settings.base import Whole, convert
from marl.settings.net import NetLike
from marl.settings.per_policy import Naming, each
from marl.training.defaults import has_open_settings, with_surveyed_defaults
from marl.training.env_calls import EnvArgsWatch, EnvCalls
from marl.training.hooks import (
    Hook,
    Metrics,
    describe_hooks,
    hook_states,
    load_hook_states,
    run_hook,
)
from marl.training.launch import Launch, new_launch, resumed_launch
from marl.training.learner_group import LearnerGroup
from marl.training.metrics import Counts, InfoMetrics, sampling_metrics
from marl.training.periodic_evaluation import BestCheckpoint, PeriodicEvaluation
from marl.training.progress import ProgressDisplay
from marl.training.rank_sync import RankSync, join_ranks
from marl.training.run_writer import RunWriter
from marl.training.scheme import Scheme
from marl.training.signals import StopSignals
from marl.training.warm_start import WarmStart
from marl.training.workers import choose_workers
from marl.worlds import EnvSource, Mask, strictest


class Trainer:
    """Trains policies on an env: one for each id prefix, or for each name that `assign` gives.

    `policies` gives networks to start from, and bots or frozen policies that do not train.

    `algo` and `net` may be dicts by policy name. `settings` are the fields of `RunSettings`,
    such as num_envs, workers, ranks, device and seed. With `out`, the run is kept in that folder.
    Settings that are not given are chosen for the env, and for the budget of `steps` decisions.
    """

    _scheme_class = Scheme
    _target: int

    def __init__(
        self,
        env: Any,
        algo: Algorithm | Mapping[str, Algorithm] | None = None,
        *,
        net: NetLike | Mapping[str, NetLike] | None = None,
        policies: Mapping[str, AnyPolicy] | None = None,
        assign: Naming | None = None,
        teams: Naming | None = None,
        env_args: Mapping[str, Any] | None = None,
        mask: Mask | None = None,
        out: str | os.PathLike[str] | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Any,
    ) -> None:
        arguments = {"env": env, "env_args": env_args, "algo": algo, "net": net, "out": out}
        arguments |= {"policies": policies, "assign": assign, "teams": teams, "hooks": hooks}
        self._start(lambda: new_launch(arguments | {"mask": mask}, settings))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """A new run with the settings of a TOML file, such as another run's config.toml.

        `changes` override the file. They are the constructor's keywords, or single settings of the
        algorithm and the net, such as `lr` and `hidden`.
        """
        plan = make_plan({**changes, "config": path}, cls._scheme_class.is_league)
        config, arguments = plan.run_config, plan.arguments
        if not changes.keys() & {"env", "env_args", "mask"}:  # So that workers may be chosen.
            arguments["env"] = EnvSource(config.env, config.env_args, config.mask)
        return cls(**arguments)

    @classmethod
    def resume(cls, path: str | os.PathLike[str], *, trust: bool = False, **objects: Any) -> Self:
        """Carry on from a run's newest whole checkpoint, with its settings.

        This imports the env, classes and functions that the run names, so a run from elsewhere
        may need `trust=True`. Pass again, under the constructor's names, what has no import path,
        such as lambdas and bots. Settings such as `ranks` or `device` may be changed the same way.
        """
        trainer = cls.__new__(cls)
        league, trust = cls._scheme_class.is_league, convert("trust", trust, bool)
        folder = Path(os.path.expanduser(path))
        trainer._start(lambda: resumed_launch(path, objects, league, trust), folder)
        return trainer

    @classmethod
    def _follow(cls, launch: Launch, comm: Communicator) -> Self:
        trainer = cls.__new__(cls)
        trainer._start(lambda: launch, comm=comm)
        return trainer

    @property
    def steps(self) -> int:
        """Decisions of trainable policies so far."""
        return self._learner_group.steps

    @property
    def target(self) -> int:
        """The total number of decisions at which the current or last `train` stops."""
        return self._target

    @property
    def algo(self) -> Algorithm | Mapping[str, Algorithm]:
        """The algorithm with its settings, including those that were chosen for the run."""
        return self._launch.run_config.algo

    @property
    def policies(self) -> Mapping[str, Any]:
        """Every policy by name. They stay usable after the trainer closes."""
        return MappingProxyType(self._learner_group.policies)

    def train(
        self,
        steps: int | None = None,
        callback: Callable[[Self, Metrics], Any] | None = None,
        *,
        progress: bool | None = None,
    ) -> Metrics:
        """Train for at least `steps` more decisions, or up to `target`. Returns the last metrics.

        Once `target` is reached, a call without `steps` trains to the end of a given budget.
        `callback(trainer, metrics)` runs after each update, and stops training by returning False.
        `progress` is shown by default in a terminal or a notebook.
        The run is saved at the end, and before Ctrl-C, SIGTERM or an error is passed on.
        """
        if self._closed:
            raise MarlError("this trainer is closed, or was stopped by an error; resume the run")
        convert("callback", callback, Callable[..., Any] | None)
        progress = convert("progress", progress, bool | None)
        target = self._target if steps is None else self.steps + convert("steps", steps, Whole)
        if steps is None and self.steps >= target and "steps" in self._launch.settings_given:
            target = max(target, self._run.steps)
        self._learner_group.check_replays_fit(target)
        self._target = target
        if self._folder:
            self._folder.write_target(self._target)
        self._comm.command(self._target)
        with (
            StopSignals() as signals,
            torch_threads(self._run.threads),
            self._rank_sync.together(),
            self._display.showing(self.steps, target, progress) as show,
        ):
            with self._saving_on_fault():
                self._rank_sync.meet()
                self._rank_sync.share_weights()
                self._rank_sync.note_weights()
            stop = False
            while self.steps < self._target and self._update(signals, stop):
                with self._between_updates():
                    self._run_hooks()
                    if self._writer.is_due():
                        self.save()
                    show(self._metrics)
                    stop = callback is not None and self._call(callback)
                    if self._folder:
                        self._folder.check_in_place()
            if self.steps >= self._target:
                with self._saving_on_fault():
                    self._rank_sync.meet()
            if self._folder:
                self.save()
        signals.deliver()
        self._rank_sync.check_callbacks()
        return dict(self._metrics)

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, in any worker or rank. Returns the answers in order.

        A native env holds many worlds, and answers once for each process. Calls are not stored
        with the run, so after a resume make them again, as in a hook's `start`.
        """
        if self._closed:
            raise MarlError("this trainer is closed, and so are its envs")
        return self._env_calls.call(name, args, kwargs)

    def save(self) -> None:
        """Write a checkpoint now."""
        if self._launch.out is None:
            raise SettingsError("there is nowhere to save: give the trainer out='runs/name'")
        if self._closed:
            raise MarlError("this trainer is closed, so it no longer owns its run folder")
        self._writer.save(exact=self._comm.size == 1)

    def close(self) -> None:
        """Stop workers and ranks, and release the run folder."""
        self._closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # Starting

    def _start(
        self,
        make_launch: Callable[[], Launch],
        resumed: Path | None = None,
        comm: Communicator | None = None,
    ) -> None:
        self._cleanup, self._closed = contextlib.ExitStack(), False
        self._folder: RunFolder | None = None
        writes = comm is None and ranks.first_on_machine()
        try:
            # The lock comes first, so that we never read a run that is still being written.
            if resumed and writes:
                self._open_folder(resumed.absolute(), new=False)
            launch = self._launch = make_launch()
            if launch.out and writes and not resumed:
                check_unused(launch.out)
            config = launch.run_config
            self._source = EnvSource(config.env, config.env_args, config.mask)
            self._display = ProgressDisplay(launch, self._source, allowed=writes)
            if comm is None:
                self._choose_settings(launch)
            self._scheme = self._scheme_class(launch, self._source)
            self._comm = comm or join_ranks(launch, type(self))
            self._cleanup.callback(self._comm.close)
            self._run = launch.run_config.run
            with torch_threads(self._run.threads):
                self._build(launch)
                if launch.out and writes and not resumed:
                    self._open_folder(launch.out, new=True)
                self._begin_run(launch)
                if self._folder and not resumed:
                    self.save()
                self._writer.begin()
                self._scheme.after_first_checkpoint()
        except BaseException:
            if self._folder:
                self._folder.abandon()
            self.close()
            raise

    def _choose_settings(self, launch: Launch) -> None:
        """Settle what the caller has left open, before other ranks get the launch."""
        given = launch.settings_given | ({"algo", "num_envs"} if launch.checkpoint else set())
        if self._is_open(launch.run_config) or not {"algo", "num_envs"} <= given:
            launch.run_config = self._with_defaults(launch, given)
        choose_workers(launch, self._source)

    def _is_open(self, config: RunConfig) -> bool:
        return has_open_settings(config)

    def _with_defaults(self, launch: Launch, given: frozenset[str]) -> RunConfig:
        return with_surveyed_defaults(launch.run_config, self._source, given)

    def _open_folder(self, path: Path, *, new: bool) -> None:
        self._folder = RunFolder(path, new=new)
        self._cleanup.callback(self._folder.close)

    def _build(self, launch: Launch) -> None:
        run_config, run, comm, scheme = launch.run_config, self._run, self._comm, self._scheme
        algos: list[Algorithm] = each(run_config.algo)
        self._metrics = Metrics()
        self._target = run.steps if launch.target is None else launch.target
        self._batch_size = max(algo.batch_size for algo in algos)
        devices = Devices(run.device, comm)

        def make_assigner(loop: RolloutLoop) -> PolicyAssigner:
            self._learner_group = LearnerGroup(run_config, loop, comm, devices)
            self._learner_group.steps = launch.checkpoint.steps if launch.checkpoint else 0
            if run.start_from is not None:
                self._learner_group.warm_start = WarmStart(
                    run.start_from,
                    league=scheme.is_league,
                    resumed=bool(launch.checkpoint),
                    warns=not comm.rank,
                )
            for name, policy in launch.policies.items():
                self._learner_group.adopt(name, policy)
            return scheme.make_assigner(loop, self._learner_group, comm)

        self._cleanup.callback(scheme.close)
        self._loop = open_loop(
            self._source,
            run,
            make_assigner,
            rank=comm.rank,
            infos=scheme.needs_infos,
            states=strictest(algo.needs_state for algo in algos),
            track_teams=scheme.is_league or any(algo.needs_team_records for algo in algos),
            teams=run_config.teams,
            keep_lives=run_config.outcome is not None,
        )
        self._cleanup.callback(self._loop.close)
        self._rank_sync = RankSync(comm, self._learner_group, self._loop, run.timeout)
        self._env_calls = EnvCalls(self._loop.worlds, comm, self._rank_sync)

    def _begin_run(self, launch: Launch) -> None:
        if self._folder:
            self._learner_group.folder = self._folder.checkpoint_home
            self._loop.life_cycle.log = LifeLog()
        self._writer = RunWriter(
            self._folder, self._scheme, self._learner_group, self._loop, self._state
        )
        self._hooks = self._built_in_hooks()
        self._scheme.before_sampling()
        restarts = launch.checkpoint is not None and not self._restore(launch.checkpoint)
        if launch.checkpoint is None:
            self._reset_worlds()
        self._learner_group.make_learners()
        self._start_hooks(launch)
        if restarts:  # Only now, so that a hook can first put its envs back as they were.
            self._reset_worlds()

    def _built_in_hooks(self) -> list[Hook]:
        """Those that the settings ask for. They run first, so a user's hooks see their metrics."""
        run, env_args, comm = self._run, self._launch.run_config.env_args, self._comm
        hooks: list[Hook] = []
        if run.log_infos:
            hooks.append(InfoMetrics(run.log_infos, self._loop, comm))
        if run.eval_every:
            best = BestCheckpoint(self._folder, self._writer.run_config) if self._folder else None
            hooks.append(PeriodicEvaluation(self._scheme, self._rank_sync, best))
        hooks += self._scheme.built_in_hooks(self._rank_sync)
        if env_args and (run.workers or comm.size > 1) and not comm.rank:
            hooks.append(EnvArgsWatch(env_args))
        return hooks

    def _reset_worlds(self) -> None:
        self._rank_sync.sample(self._loop.tick)
        if self._learner_group.warm_start:
            self._learner_group.warm_start.report()

    def _start_hooks(self, launch: Launch) -> None:
        own = [hook for hook in launch.hooks if hook.every_rank or not self._comm.rank]
        self._hooks += sorted(own, key=lambda hook: not hook.every_rank)
        if launch.checkpoint:
            load_hook_states(self._hooks, launch.checkpoint.state["hook_states"])
        launch.checkpoint = None
        with self._rank_sync.together():
            for hook in self._hooks:
                self._cleanup.callback(hook.close)
                hook.start(self)
            self._rank_sync.meet()

    # Updating

    def _call(self, callback: Callable[[Self, Metrics], Any]) -> bool:
        """Returns whether the callback asks to stop."""
        verdict = callback(self, dict(self._metrics))
        if self._closed:
            raise MarlError("the callback closed the trainer; return False to stop training")
        return isinstance(verdict, bool | np.bool_) and not verdict

    @contextlib.contextmanager
    def _between_updates(self) -> Iterator[None]:
        """After an error here the trainer is whole, and may go on. The other ranks stop too."""
        try:
            yield
        except BaseException as error:
            if not self._closed:
                self._save_before_raising(error, exact=self._comm.size == 1)
                self._rank_sync.report_failed_callback()
            raise

    @contextlib.contextmanager
    def _saving_on_fault(self) -> Iterator[None]:
        """For work that leaves the weights alone. Its episodes are lost, but no learning is."""
        try:
            yield
        except BaseException as error:
            with contextlib.closing(self):
                self._save_before_raising(error, exact=False)
            raise

    def _update(self, signals: StopSignals, stop: bool) -> bool:
        """False if a rank wants to stop. Rows collected by then stay for the next update."""
        loop, comm = self._loop, self._comm
        started, loop.env_seconds = time.perf_counter(), 0.0
        rows = max(len(comm.share(self._batch_size)), 1)
        interrupted = signals.pending if comm.size == 1 else self._rank_sync.keep_alive
        with self._saving_on_fault():
            if self._rank_sync.should_stop(stop, signals):
                return False
            self._rank_sync.share_changed_weights()
            self._learner_group.refresh_frozen()
            if not self._rank_sync.sample(lambda: loop.run(rows, interrupted)):
                return False
        before = self.steps
        try:
            self._learn(started)
        except BaseException as error:
            with contextlib.closing(self):
                if self._is_worth_saving(error, learned=self.steps > before):
                    self._save_before_raising(error, exact=False)
            raise
        self._rank_sync.note_weights()
        return True

    def _is_worth_saving(self, error: BaseException, *, learned: bool) -> bool:
        """After an error within an update. Between two gradient steps the weights are sound."""
        if self.steps == self._writer.saved_steps or not isinstance(error, Exception):
            return False  # An interruption may have come in the middle of a step.
        if isinstance(error, ranks.RankLost):
            return not learned  # Later, a snapshot may have reached some machines only.
        return not isinstance(error, TrainingError)  # A loss that is not finite has diverged.

    def _learn(self, started: float) -> None:
        loop, learner_group, comm = self._loop, self._learner_group, self._comm
        if not self.steps and comm.size == 1:
            learner_group.warn_of_unused_names()
            learner_group.suggest_targets()
        counts = comm.gather(Counts.take(loop, learner_group.controllers, learner_group.policies))
        rollouts, sampled = loop.cut(), time.perf_counter()
        fresh = sum(rows for part in counts for rows in part.rows.values())
        metrics: Metrics = {
            "steps": self.steps + fresh,
            "update": self._metrics.get("update", 0) + 1,
        }
        metrics |= sampling_metrics(counts, self._metrics)

        self._scheme.before_learning(rollouts)
        metrics |= learner_group.update(rollouts, fresh)
        loop.steps, learned_at = self.steps, time.perf_counter()
        metrics |= self._scheme.after_update(self, metrics) or {}

        now = time.perf_counter()
        self._metrics = metrics | {
            "seconds": self._metrics.get("seconds", 0.0) + now - started,
            "decisions_per_second": fresh / (now - started),
            "time/env": loop.env_seconds,
            "time/act": sampled - started - loop.env_seconds,
            "time/learn": learned_at - sampled,
            "time/other": now - learned_at,
        }

    def _run_hooks(self) -> None:
        """Then log the update, even if one of them raised."""
        try:
            for hook in self._hooks:
                self._metrics |= run_hook(hook, self, self._metrics)
        finally:
            self._writer.log(self._metrics)

    # Saving

    def _save_before_raising(self, error: BaseException, *, exact: bool) -> None:
        try:
            self._writer.save(exact=exact)
        except Exception as failure:
            if self._folder and not self._folder.is_in_place() and isinstance(error, MarlError):
                self.close()
                raise failure from error  # The likely cause, and it says where the run now is.
            if str(failure) != str(error):
                error.add_note(f"While saving the run: {failure}")

    def _restore(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the running episodes carry on too."""
        state, loop = checkpoint.state, self._loop
        loop.steps = checkpoint.steps
        self._metrics = state["metrics"]
        self._learner_group.load_state_dict(state)
        if state["running"] and self._launch.same_worlds and self._comm.size == 1:
            saving.restore_loop(loop, state["running"])
            return True
        if not self._comm.rank:
            warnings.warn(
                f"the running episodes of {self._source.name} restart; they carry on exactly only "
                "for a native env on one rank, with unchanged settings and no fault",
                stacklevel=2,
            )
        saving.restore_counters(loop, state["counters"])
        for learner in self._learner_group.learners.values():
            learner.forget_open_rows()
        return False

    def _state(self) -> dict[str, Any]:
        return {
            "metrics": self._metrics,
            "counters": self._rank_sync.counters(),
            "hooks": describe_hooks(self._launch.hooks),
            "hook_states": hook_states(self._hooks),
            **self._learner_group.state_dict(),
            **self._scheme.state_dict(),
        }

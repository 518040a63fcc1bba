"""The hooks that a run's settings ask for. They run first, so a user's hooks see their metrics."""

from marl.distributed.communicator import Communicator
from marl.sampling.rollout_loop import RolloutLoop
from marl.training.best import BestCheckpoint
from marl.training.env_args_watch import EnvArgsWatch
from marl.training.hooks import Hook
from marl.training.info_metrics import InfoMetrics
from marl.training.periodic_evaluation import PeriodicEvaluation
from marl.training.rank_sync import RankSync
from marl.training.scheme import Scheme


def built_in_hooks(
    scheme: Scheme,
    loop: RolloutLoop,
    comm: Communicator,
    rank_sync: RankSync,
    best: BestCheckpoint | None,
) -> list[Hook]:
    config = scheme.launch.run_config
    hooks: list[Hook] = []
    if config.run.log_infos:
        hooks.append(InfoMetrics(config.run.log_infos, loop, comm))
    if config.run.eval_every:
        hooks.append(PeriodicEvaluation(scheme, rank_sync, best))
    hooks += scheme.built_in_hooks(rank_sync)
    if config.env_args and (config.run.workers or comm.size > 1) and not comm.rank:
        hooks.append(EnvArgsWatch(config.env_args))
    return hooks

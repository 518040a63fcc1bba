"""From an env and a run's settings to a sampling loop with worlds of its own."""

from collections.abc import Callable

from marl.sampling.assigners import PolicyAssigner
from marl.sampling.episodes import Episodes
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, open_worlds
from marl.worlds.states import States


def open_loop(
    source: EnvSource,
    run: RunSettings,
    make_assigner: Callable[[RolloutLoop], PolicyAssigner],
    *,
    rank: int = 0,
    first_world: int = 0,
    infos: bool = False,
    states: States = False,
    greedy: bool = False,
    track_teams: bool = False,
    teams: Naming | None = None,
    keep_ids: bool = False,
    keep_lives: bool = False,
) -> RolloutLoop:
    """A loop over this rank's share of the worlds and workers. The caller closes it.

    `first_world` moves the worlds' numbers for `PerWorld`, where other worlds are open too.
    """

    def share(count: int) -> range:
        return range(count * rank // run.ranks, count * (rank + 1) // run.ranks)

    own = share(run.num_envs)
    worlds = open_worlds(
        source,
        len(own),
        workers=len(share(run.workers)),
        infos=infos,
        states=states,
        first_world=first_world + own.start,
        restarts=run.worker_restarts,
        timeout=run.timeout,
    )
    try:
        return RolloutLoop(
            worlds,
            Episodes(len(own), own.start, run.num_envs, run.seed),
            make_assigner,
            rank=rank,
            greedy=greedy,
            teams=Teams(teams, worlds.teams) if track_teams else None,
            max_ticks=run.max_ticks,
            inherit=run.inherit,
            # Whoever reads infos, as a script does, may want to know whose they are.
            keep_ids=keep_ids or infos,
            keep_lives=keep_lives,
        )
    except BaseException:
        worlds.close()
        raise

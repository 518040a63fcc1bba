"""`marl.record`: play as `evaluate` does, and keep the games."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from marl.evaluation.arena import Arena, Quota, arena_for
from marl.evaluation.evaluate import Evaluation, play_against, play_alone
from marl.evaluation.players import as_roster, whole_roster
from marl.evaluation.referee import Outcome
from marl.imitation.game_files import as_folder, file_paths
from marl.imitation.game_writer import GameWriter, stored_settings
from marl.sampling.assigners import PolicyAssigner
from marl.sampling.episodes import Episode
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert
from marl.settings.per_policy import Naming
from marl.terminal import progress_lines
from marl.worlds import EnvSource, Mask

_SECONDS_BETWEEN_WRITES = 1.0


def record(
    env: Any,
    policies: Any,
    assign: Naming | None = None,
    *,
    out: str | os.PathLike[str],
    against: Any = None,
    episodes: int = 100,
    seed: int | None = None,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int | None = None,
    max_ticks: int | None = None,
    inherit: bool | None = None,
    progress: bool | None = None,
) -> Evaluation:
    """As `marl.evaluate`, and every decision is added to the folder `out`.

    By default the seed is 1,000 for each earlier recording there, so that the games are new ones.
    """
    folder, episodes = as_folder(out, "out"), convert("episodes", episodes, Count)
    greedy = convert("greedy", greedy, bool)
    source = EnvSource(env, env_args, mask)
    if against is None:
        roster, opponents = whole_roster(policies, assign, source), []
    else:
        roster = as_roster(policies, source, assign=assign, argument="policies")
        opponents = [as_roster(against, source, argument="against")]
    recordings = len({path.name.rpartition("-")[0] for path in file_paths(folder)})
    seed = 1000 * recordings if seed is None else seed
    run = {"num_envs": num_envs, "seed": seed, "max_ticks": max_ticks, "inherit": inherit}
    plain = arena_for(source, [roster], teams, outcome, workers, episodes, **run)
    rules = {"teams": plain.teams, "outcome": outcome, "max_ticks": plain.run.max_ticks}
    writer = GameWriter(folder, stored_settings(source, **rules))
    with progress_lines(progress) as show:
        arena = _RecordingArena(**vars(plain), writer=writer, show=show)
        if opponents:
            return play_against(arena, roster, opponents, episodes, greedy)[0]
        return play_alone(arena, roster, episodes, greedy)[0]


@dataclass(frozen=True, kw_only=True)
class _RecordingArena(Arena):
    writer: GameWriter
    show: Callable[[str], None]

    def restart_apart(self) -> Self:
        self.writer.delete_files()
        return super().restart_apart()

    def open_with(
        self,
        assigner: Callable[[RolloutLoop], PolicyAssigner],
        infos: bool,
        teams: Naming | None,
        most_worlds: int | None = None,
    ) -> RolloutLoop:
        loop = super().open_with(assigner, True, teams, most_worlds)
        loop.actors.records_all = True
        return loop

    def play(self, loop: RolloutLoop) -> list[Episode]:
        quota, written_at = loop.assigner, time.monotonic()
        assert isinstance(quota, Quota)
        with closing(loop), torch_threads(1):
            try:
                while len(quota.finished) < quota.episodes:
                    self.writer.tick(loop)
                    done, decisions = len(quota.finished), loop.steps + loop.closed
                    self.show(f"{done:,}/{quota.episodes:,} games, {decisions:,} decisions")
                    if time.monotonic() - written_at >= _SECONDS_BETWEEN_WRITES:
                        self.writer.write_finished(loop)
                        written_at = time.monotonic()
            except Exception:  # Ctrl-C may have come while rows were moved, and leaves them alone.
                self.writer.write_finished(loop)
                raise
            self.writer.write_finished(loop)
        return sorted(quota.finished, key=lambda episode: (episode.world, episode.number))

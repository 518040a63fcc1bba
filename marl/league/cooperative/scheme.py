"""The scheme of a league with partners."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.partners import own_random_streams
from marl.league.competitors import Competitor, NamedPolicy
from marl.league.cooperative.pairing import (
    NO_WINNER,
    ByShortfall,
    Earnings,
    PartnerAssigner,
    PartnerScheduler,
)
from marl.league.cooperative.population import POPULATION_SHARE, PartnerLearners
from marl.league.cooperative.rivalry import find_rivalry
from marl.league.cross_play import CrossPlay, play_pairings
from marl.league.learners import LeagueLearner
from marl.league.matchmaking import Equilibrium, Lookahead, Matchmaker, members_of
from marl.league.self_play import SelfPlay
from marl.policies.policy import Policy
from marl.sampling.assigners import PolicyAssigner, family
from marl.sampling.rollout_loop import RolloutLoop
from marl.training.hooks import Hook, Metrics
from marl.training.learner_group import LearnerGroup
from marl.training.rank_sync import RankSync
from marl.training.trainer import Trainer
from marl.worlds import open_worlds

_MEMBERS_IN_TABLE = 8
_TABLE_SHARE, _FEWEST_GAMES, _MOST_GAMES = 0.05, 4, 100
"""The table of pairings takes this share of the run's games, within these bounds for each cell."""
_LONGEST_GAME = 10
"""Without `max_ticks`, the table lets a game last this many times the mean of training's games."""


class CoPlay(SelfPlay):
    """Members learn by self-play, and the main learns with their snapshots."""

    _scheduler_class = PartnerScheduler
    _assigner_class = PartnerAssigner
    _learners: PartnerLearners
    _scheduler: PartnerScheduler
    _assigner: PartnerAssigner

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        config, checkpoint = self.launch.run_config, self.launch.checkpoint
        if config.outcome is not None:
            raise SettingsError("partners share a return and nobody wins, so leave outcome= out")
        for member in members_of(self._matchmaking):
            if isinstance(member, Lookahead | Equilibrium):
                raise SettingsError(
                    f"the matchmaker {type(member).__name__} is for games between rivals, and "
                    "partners for cooperative games; use latest, uniform or pfsp in its place"
                )
        saved = checkpoint.state["partners"] if checkpoint else {}
        self._stage_end = saved.get("stage_end", round(config.run.steps * POPULATION_SHARE))
        self._earnings, self._table = Earnings(saved), saved.get("table")
        self._has_own_budget = bool(checkpoint) or "steps" in self.launch.settings_given
        assigner = super().make_assigner(loop, learner_group, comm)
        looks = not (checkpoint or comm.rank or self.why_no_spare_worlds)
        why = find_rivalry(self._arena(), self.pool.layout) if looks else ""
        if why := comm.gather(why)[0]:
            raise SettingsError(
                f"partners= is for cooperative games, but in random games of {self.source.name} "
                f"{why}; leave it out, to train by self-play against rivals"
            )
        self.pool.incomparable = NO_WINNER
        members = (member.player for member in self._learners.members)
        self._scheduler.set_stage(members, self._stage_end)
        self._assigner.follow(loop.episodes, self._earnings)
        return assigner

    def join_partners(self, loop: RolloutLoop, comm: Communicator) -> bool:
        """All seats are partners here, and each must stay free for a stranger."""
        return False

    def _make_learners(self, learner_group: LearnerGroup) -> PartnerLearners:
        config = self.launch.run_config
        learners = PartnerLearners(
            self._sync, learner_group, self._comm, self._settings, config.run
        )
        learners.stage_end = self._stage_end
        learners.add_members(config)
        return learners

    def _check_names(self) -> None:
        super()._check_names()
        lines = {learner.player.line for learner in self._learners}  # The table's names for them.
        for name in (opponent.name for opponent in self._opponents if opponent.name in lines):
            raise SettingsError(f"the opponent {name!r} is named like a learner; rename it")

    def _matchmakers(self) -> dict[Competitor, Matchmaker]:
        matchmaker = ByShortfall(self._matchmaking, self.pool, self._earnings)
        return {each.player: matchmaker for each in self._learners if each.player.main}

    def _take_snapshots(self, due: Iterable[LeagueLearner]) -> None:
        for learner in due:
            self._earnings.show_possible(self._learners.snapshot(learner).name, by=learner.name)
        self._scheduler.refresh()

    # The table of pairings

    @property
    def pairings(self) -> CrossPlay | None:
        names = (part.name for part in dataclasses.fields(CrossPlay))
        return CrossPlay(*(self._table[name] for name in names)) if self._table else None

    def built_in_hooks(self, rank_sync: RankSync) -> list[Hook]:
        self._rank_sync = rank_sync
        return []

    def after_update(self, trainer: Trainer, metrics: Metrics) -> Metrics:
        steps, budget = trainer.steps, self.launch.run_config.run.steps
        before, measured = self.pool.steps, self._table["steps"] if self._table else 0
        own = super().after_update(trainer, metrics)
        if trainer.target <= steps < self._stage_end and not (
            self._has_own_budget or self._comm.rank
        ):
            self._referee.warn_once(
                "budget",
                f"the main has hardly trained: its population learns first, for {self._stage_end:,}"
                " decisions, which is half of the default budget; give the League steps=",
            )
        # Many short calls of `train` must not each pay for a table.
        is_due = before < budget <= steps or steps >= max(trainer.target, 2 * measured)
        if is_due and not self.why_no_spare_worlds:
            usual = metrics["ticks"] / self.pool.games if self.pool.games else 0
            table = self._rank_sync.on_first_rank(lambda: self._measure(trainer.policies, usual))
            self._table = table | {"steps": steps}
        return own

    def _arena(self) -> Arena:
        """Its worlds are numbered after training's, and its seeds are its own."""
        config = self.launch.run_config
        seed = zlib.crc32(f"{config.run.seed} pairings".encode())
        run = dataclasses.replace(config.run, seed=seed, ranks=1)
        first = 2 * run.num_envs
        return Arena(source=self.source, run=run, teams=config.teams, first_world=first)

    def _measure(self, policies: Mapping[str, Any], usual_ticks: float) -> dict[str, Any]:
        arena = self._arena()
        cap = arena.run.max_ticks or max(arena.max_ticks, round(_LONGEST_GAME * usual_ticks))
        run = dataclasses.replace(arena.run, max_ticks=cap)
        arena = dataclasses.replace(arena, run=run, keep_alive=self._rank_sync.keep_alive)
        fixed = [each for each in self.pool.competitors.values() if each.kind == "fixed"]
        players = [*self._whole_players(policies), *fixed]
        cells = len(players) * (len(players) + 1) // 2
        games = min(max(round(_TABLE_SHARE * self.pool.games / cells), _FEWEST_GAMES), _MOST_GAMES)
        with own_random_streams(run.seed, quiet=True):
            worlds = open_worlds(
                self.source,
                run.num_envs,
                first_world=arena.first_world,
                workers=run.workers,
                infos=self.needs_infos,
                timeout=run.timeout,
            )
            with closing(worlds):
                table = play_pairings(arena, worlds, self.pool.layout, players, games)
        return dataclasses.asdict(table)

    def _whole_players(self, policies: Mapping[str, Policy]) -> list[Competitor]:
        """The main and the first members as they are now, each with its networks for all sides."""
        lines: dict[str, list[NamedPolicy]] = {}
        for player in (learner.player for learner in self._learners):
            lines.setdefault(player.line, []).extend(
                NamedPolicy(name, policy.spaces.key, player.sides[0], policy.frozen())
                for name, policy in policies.items()
                if family(name) == player.name
            )
        sides = tuple(self.pool.layout.sides)
        players = [Competitor(line, "fixed", own, sides=sides) for line, own in lines.items()]
        return players[: 1 + _MEMBERS_IN_TABLE]

    def state_dict(self) -> dict[str, Any]:
        own = {"stage_end": self._stage_end, "table": self._table}
        return super().state_dict() | {"partners": own | vars(self._earnings)}

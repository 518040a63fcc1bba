"""The scheme that makes a trainer a league: line-ups, results and snapshots."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from marl.distributed.communicator import Communicator
from marl.errors import MarlError, SettingsError
from marl.evaluation.layout import PARTNERS, Layout, check_rivals, starting_layout
from marl.evaluation.referee import Referee, Sums, check_outcome
from marl.evaluation.seating import Roster
from marl.league.assigner import LeagueAssigner
from marl.league.competitors import Competitor
from marl.league.defaults import WITH_THE_POOL
from marl.league.learners import LeagueLearner, LeagueLearners
from marl.league.matchmaking import Matchmaker, format_matchmaker, parse_matchmaker
from marl.league.opponents import FixedOpponents
from marl.league.payoff_games import PayoffGames
from marl.league.periodic_exploit import PeriodicExploit
from marl.league.pool import Pool, pool_from_tree, pool_to_tree
from marl.league.scheduler import GameScheduler
from marl.league.store_sync import StoreSync, temporary_store
from marl.policies.store import PolicyStore, allow_code_of, index_of
from marl.runs.run_config import RunConfig
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import PolicyAssigner, family
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.per_policy import each
from marl.training.hooks import Hook, Metrics
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.rank_sync import RankSync
from marl.training.scheme import Scheme
from marl.training.trainer import Trainer
from marl.worlds import EnvSource, Worlds, open_worlds

_RESULTS_HALF_LIFE = 2
"""In periods of `snapshot_every`: how fast matchmaking forgets results."""
_LONG_GAME = 2000
"""Ticks after which a league that has finished no game says so."""
_MANY_DRAWS = 100


class SelfPlay(Scheme):
    is_league = True
    _scheduler_class, _assigner_class = GameScheduler, LeagueAssigner

    def __init__(self, launch: Launch, source: EnvSource) -> None:
        super().__init__(launch, source)
        run_config, self._cleanup, self._warned = launch.run_config, ExitStack(), False
        assert run_config.league is not None
        self._settings = run_config.league
        chosen = WITH_THE_POOL if run_config.matchmaking is None else run_config.matchmaking
        self._matchmaking = parse_matchmaker(chosen) if isinstance(chosen, str) else chosen
        if not isinstance(self._matchmaking, Matchmaker):
            raise SettingsError(f"matchmaking must be a Matchmaker or its name, not {chosen!r}")
        check_outcome(run_config.outcome)
        state = launch.checkpoint.state if launch.checkpoint else {}
        self._fixed = FixedOpponents(launch.opponents, state, source, launch.trust)
        folder = launch.pool or (launch.out and launch.out / "pool")
        self._store_is_private = folder is None
        if folder is None:
            self.store = temporary_store(self._settings.capacity, run_config.net)
        else:
            self.store = PolicyStore(
                folder, self._settings.capacity, net=run_config.net, trust=launch.trust
            )
        launch.pool = self.store.path
        self.needs_infos = (
            self.needs_infos
            or self._fixed.needs_infos
            or any(entry.infos for entry in index_of(self.store).entries().values())
        )

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        """Everything that can be refused is refused here, before anything is written."""
        launch, settings, seed = self.launch, self._settings, self.launch.run_config.run.seed
        worlds, episodes, teams = loop.worlds, loop.episodes, loop.teams
        self._episodes, self._comm = episodes, comm
        assert teams is not None
        referee = self._referee = Referee(worlds.name, launch.run_config.outcome)
        if launch.checkpoint:
            pool = pool_from_tree(launch.checkpoint.state["pool"], self.store)
            self._check_sides(pool.layout, loop)
            saved = launch.checkpoint.state["league"]
            referee.partners = () if "teams" in launch.settings_given else saved["partners"]
            if launch.run_config.outcome is None:
                referee.sums = Sums(**saved["sums"])
        else:
            layout = self._find_layout(loop)
            if len(layout.teams) > 2 and self.join_partners(loop, comm):
                layout = self._find_layout(loop)
                referee.partners = layout.joined
            check_rivals(layout, teams, worlds.name)
            pool = Pool(layout)
        referee.sides_swap = pool.layout.symmetric
        loop.keep_lives |= bool(referee.partners)
        if (needed := pool.layout.places_per_game) > settings.capacity:
            raise SettingsError(
                f"one game of this env can need {needed} snapshots; raise capacity to at least that"
            )
        writes = comm.writes or self._store_is_private
        self.pool = pool
        self._sync = StoreSync(pool, self.store, comm, writes=writes, infos=self.needs_infos)
        self._learners = self._make_learners(learner_group)
        starters = reversed(pool.layout.starters)
        self._learners.make_networks({starter.spaces: starter.info for starter in starters})
        allow_code_of(self.store, learner_group.policies.values())
        self._opponents = self._fixed.competitors(pool)
        self._check_names()

        stream, count = [seed, comm.rank, pool.steps, 4], len(episodes.number)
        self._scheduler = self._scheduler_class(pool, self._matchmakers(), settings, count, stream)
        self._assigner = self._assigner_class(
            loop.actors, teams, referee, learner_group, self._sync, self._scheduler
        )
        self._cleanup.callback(self._assigner.close)
        self._payoff_games = None
        if settings.payoff_games:
            self._payoff_games = PayoffGames(
                pool, launch.run_config, comm, self._open_more_worlds, referee
            )
        return self._assigner

    def _make_learners(self, learner_group: LearnerGroup) -> LeagueLearners:
        run = self.launch.run_config.run
        return LeagueLearners(self._sync, learner_group, self._comm, self._settings, run)

    def _matchmakers(self) -> dict[Competitor, Matchmaker]:
        return {each.player: each.matchmaker(self._matchmaking) for each in self._learners}

    def _find_layout(self, loop: RolloutLoop) -> Layout:
        assert loop.teams is not None
        keys = [key for net in each(self.launch.run_config.net) for key in net.info_keys]
        symmetric = self._settings.symmetric
        return starting_layout(loop.worlds, loop.episodes, loop.teams, self._comm, symmetric, keys)

    def may_join(self, teams: Mapping[str, str]) -> bool:
        """Teams stay apart if the user's arguments name any of those that would be joined."""
        config = self.launch.run_config
        by_name = [own for own in (config.algo, config.net) if isinstance(own, Mapping)]
        names = {*self.launch.policies, *self._fixed.keys, *(key for own in by_name for key in own)}
        joined = {
            name for team in teams.values() if PARTNERS in team for name in team.split(PARTNERS)
        }
        if named := sorted(names & joined):
            warnings.warn(
                f"some teams of {self.source.name} share a reward, but stay rivals because "
                f"{named[0]!r} is named in the arguments; to join them, pass teams={dict(teams)}",
                stacklevel=2,
            )
        return not named

    def _check_sides(self, layout: Layout, loop: RolloutLoop) -> None:
        """A resume keeps the run's learners and ratings, and with them its teams and sides."""
        if self._settings.symmetric not in (None, layout.symmetric):
            raise SettingsError(
                f"a resume cannot change symmetric, which is {layout.symmetric} in this league; "
                "leave it out, or start a new run"
            )
        if "teams" in self.launch.settings_given:
            found = self._find_layout(loop)
            if not (found.solo and layout.solo) and not found.teams.keys() <= layout.teams.keys():
                raise SettingsError(
                    f"teams= makes the teams {list(found.teams)}, but a resume keeps this league's "
                    f"{list(layout.teams)}; leave it out, or start a new run"
                )

    @property
    def why_no_spare_worlds(self) -> str:
        """Why no more worlds may be opened unasked. Each may need its own port or simulator."""
        run = self.launch.run_config.run
        if run.eval_every:  # The user has asked for more worlds.
            return ""
        if self.source.differs_by_world:
            return "more worlds would need PerWorld values of their own; eval_every allows them"
        if run.num_envs == 1 and not self.source.is_known_native:
            return "an env with one world may not bear a second; eval_every allows one"
        return ""

    def _open_more_worlds(self, numbers: range) -> Worlds:
        run = self.launch.run_config.run
        # With a worker each, the run's worlds may be of an env whose copies must stay apart.
        workers = len(numbers) if run.workers >= run.num_envs else 0
        first, infos = run.num_envs + numbers.start, self.needs_infos
        worlds = open_worlds(
            self.source, len(numbers), workers=workers, infos=infos, first_world=first
        )
        return self._cleanup.enter_context(closing(worlds))

    def _check_names(self) -> None:
        learners, competitors = {learner.name for learner in self._learners}, self.pool.competitors
        stored = {*self.store} - {*self._sync.leftovers(self.launch.checkpoint is not None)}
        for name in (opponent.name for opponent in self._opponents):
            learner, at, number = name.rpartition("@")
            if name in learners or (at and learner in learners and number.isdecimal()):
                raise SettingsError(
                    f"the opponent {name!r} is named like a learner or its snapshot; rename it"
                )
            if name in stored and (name not in competitors or competitors[name].kind != "fixed"):
                raise SettingsError(f"the pool already has {name!r}; rename that opponent")

    def before_sampling(self) -> None:
        launch, due = self.launch, self._learners.begin()
        self._sync.begin(resumed=launch.checkpoint is not None)
        if launch.checkpoint:
            launch.same_worlds &= self._restore_league(launch.checkpoint.state["league"])
        self._sync.follow()
        self._fixed.enter(self._opponents, self._sync)
        self._take_snapshots(due)

    def after_first_checkpoint(self) -> None:
        self._sync.note_checkpoint()

    def close(self) -> None:
        self._cleanup.close()

    def built_in_hooks(self, rank_sync: RankSync) -> list[Hook]:
        return [PeriodicExploit(self, rank_sync)] if self._settings.exploit_every else []

    def evaluated(self, policies: Mapping[str, AnyPolicy]) -> Roster:
        """The first main player of each side."""
        sides = self.pool.layout.sides
        return Roster({name: policies[name] for name in policies if family(name) in sides})

    def opponents(self) -> Mapping[str, Roster]:
        return self._fixed.rosters

    @property
    def sums(self) -> Sums:
        """What its rated games show of whether summed rewards can name a winner."""
        return self._referee.sums

    def current_pool(self) -> Pool:
        """With whatever has been added to the store, or deleted from it."""
        self._assigner.follow_store()
        return self.pool

    # Updating

    def after_update(self, trainer: Trainer, metrics: Metrics) -> Metrics:
        pool = self.pool
        fresh, pool.steps = trainer.steps - pool.steps, trainer.steps
        pool.games += int(metrics["episodes"])
        self._warn_if_no_game_ends()
        fade = 0.5 ** (fresh / (_RESULTS_HALF_LIFE * self._settings.snapshot_every))
        results, of_games = self._assigner.take_results(self._comm)
        pool.take_results(results, fade)
        self._sync.follow()
        self._assigner.lookaheads.follow()
        win_rates = {} if pool.no_winner else self._learners.win_rates()
        if pool.no_winner and not pool.incomparable and pool.drawn >= _MANY_DRAWS:
            self._referee.warn_once("draws", f"nobody is rated, as {pool.no_winner}")
        self._take_snapshots(self._learners.advance(metrics, fresh, results.pairs))
        index_of(self.store).check_in_place()
        return win_rates | {
            **of_games,
            "league/unrated": pool.unrated,
            "league/pool": len(self.store),
            "league/in_play": self._assigner.places_in_play,
            "league/games": pool.games,
            **{f"store/{name}": count for name, count in vars(self.store.stats).items()},
        }

    def _warn_if_no_game_ends(self) -> None:
        ticks = self._episodes.ticks.max()
        if not self.pool.games and ticks >= _LONG_GAME and not self._warned:
            self._warned = True
            warnings.warn(
                f"no game of {self.source.name} has ended in {ticks:,} ticks, so nobody is rated "
                "and no opponent is redrawn; if its games never end, set max_ticks",
                stacklevel=2,
            )

    def _take_snapshots(self, due: Iterable[LeagueLearner]) -> None:
        """The matchmakers are then asked again, whether or not a snapshot was due."""
        for learner in due:
            snapshot = self._learners.snapshot(learner)
            if self._learners.maybe_reset(learner):
                self._assigner.void_games(learner.name)
            if self._payoff_games:
                self._payoff_games.measure(snapshot)
        self._scheduler.refresh()

    # Saving

    def stored_config(self, run_config: RunConfig) -> RunConfig:
        text = format_matchmaker(self._matchmaking)
        return dataclasses.replace(run_config, matchmaking=text or self._matchmaking)

    def state_dict(self) -> dict[str, Any]:
        self.current_pool()
        return {
            "pool": pool_to_tree(self.pool),
            "league": {
                "careers": self._learners.save(),
                "infos": self.needs_infos,
                "in_play": [player.name for player in self._assigner.in_play],
                "sums": dataclasses.asdict(self._referee.sums),
                "partners": list(self._referee.partners),
            },
            **self._fixed.save(self.pool),
        }

    def _restore_league(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether the games that were running can carry on."""
        competitors = self.pool.competitors
        before = dict(competitors)
        self._learners.restore(saved["careers"])
        self._sync.follow()
        if gone := [name for name in before if competitors.get(name) is not before[name]]:
            warnings.warn(
                f"{len(gone)} snapshots have left the pool, such as {gone[0]!r}", stacklevel=2
            )
            return False
        self._sync.assign_sides([name for name, e in before.items() if e.external and not e.sides])
        try:
            for name in saved["in_play"]:
                for named in competitors[name].policies:
                    self.store[named.name]
        except (KeyError, MarlError):
            return False
        return bool(saved["infos"] == self.needs_infos)

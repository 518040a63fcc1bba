"""The scheme that makes a trainer a league: line-ups, results and snapshots."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from marl.distributed.communicator import Communicator
from marl.errors import MarlError, SettingsError
from marl.evaluation.referee import Referee, check_outcome
from marl.league.assigner import LeagueAssigner
from marl.league.layout import Layout, find_layout
from marl.league.learners import LeagueLearners
from marl.league.matchmaking import Matchmaker, format_matchmaker, parse_matchmaker
from marl.league.opponents import check_opponents, enter, fixed_entrants, opponents_read_infos
from marl.league.payoff_games import PayoffGames
from marl.league.periodic_exploit import PeriodicExploit
from marl.league.pool import Pool
from marl.league.roles import MAIN_MATCHMAKING, LeagueLearner
from marl.league.scheduler import GameScheduler
from marl.league.store_sync import StoreSync, temporary_store
from marl.league.stored_pool import needs_code, pool_from_tree, pool_to_tree
from marl.policies.store import PolicyStore, index_of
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
from marl.worlds import EnvSource, Spaces, Worlds, open_worlds

_RESULTS_HALF_LIFE = 2
"""In periods of `snapshot_every`: how fast matchmaking forgets results."""
_LONG_GAME = 2000
"""Ticks after which a league that has finished no game says so."""


class SelfPlay(Scheme):
    is_league = True

    def __init__(self, launch: Launch, source: EnvSource) -> None:
        super().__init__(launch, source)
        run_config, self._cleanup, self._warned = launch.run_config, ExitStack(), False
        assert run_config.league is not None
        self._settings = run_config.league
        chosen = MAIN_MATCHMAKING if run_config.matchmaking is None else run_config.matchmaking
        self._matchmaking = parse_matchmaker(chosen) if isinstance(chosen, str) else chosen
        if not isinstance(self._matchmaking, Matchmaker):
            raise SettingsError(f"matchmaking must be a Matchmaker or its name, not {chosen!r}")
        check_outcome(run_config.outcome)
        check_opponents(launch.opponents)

        folder = launch.pool or (launch.out and launch.out / "pool")
        self._store_is_private = folder is None
        if folder is None:
            self.store = temporary_store(self._settings.capacity, run_config.net)
        else:
            self.store = PolicyStore(folder, self._settings.capacity, net=run_config.net)
        launch.pool = self.store.path
        self.needs_infos = (
            self.needs_infos
            or opponents_read_infos(launch.opponents)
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
        infos: Mapping[Spaces, Mapping[str, Any]] = {}
        if launch.checkpoint:
            pool = pool_from_tree(launch.checkpoint.state["pool"], self.store)
            self._check_sides(pool.layout, loop)
        else:
            keys = [key for net in each(launch.run_config.net) for key in net.info_keys]
            layout, infos = find_layout(worlds, episodes, teams, comm, settings.symmetric, keys)
            pool = Pool(layout)
        if (needed := pool.layout.places_per_game) > settings.capacity:
            raise SettingsError(
                f"one game of this env can need {needed} snapshots; raise capacity to at least that"
            )
        writes = comm.writes or self._store_is_private
        self.pool = pool
        self._sync = StoreSync(pool, self.store, comm, writes=writes, infos=self.needs_infos)
        self._learners = LeagueLearners(self._sync, learner_group, comm, settings, seed)
        self._learners.make_networks(infos)
        self._opponents = fixed_entrants(launch.opponents, pool.layout)
        self._check_names()

        matchmakers = {each.player: each.matchmaker(self._matchmaking) for each in self._learners}
        stream = [seed, comm.rank, pool.steps, 4]
        self._scheduler = GameScheduler(pool, matchmakers, settings, len(episodes.number), stream)
        self._assigner = LeagueAssigner(
            loop.actors,
            teams,
            Referee(worlds.name, launch.run_config.outcome),
            learner_group,
            self._sync,
            self._scheduler,
        )
        self._cleanup.callback(self._assigner.close)
        self._payoff_games = None
        if settings.payoff_games:
            self._payoff_games = PayoffGames(pool, launch.run_config, comm, self._open_more_worlds)
        return self._assigner

    def _check_sides(self, layout: Layout, loop: RolloutLoop) -> None:
        """A resume keeps the run's learners and ratings, and with them its teams and sides."""
        if self._settings.symmetric not in (None, layout.symmetric):
            raise SettingsError(
                f"a resume cannot change symmetric, which is {layout.symmetric} in this league; "
                "leave it out, or start a new run"
            )
        if "teams" in self.launch.given_again:
            assert loop.teams is not None
            found, _ = find_layout(loop.worlds, loop.episodes, loop.teams, self._comm)
            if not (found.solo and layout.solo) and not found.teams.keys() <= layout.teams.keys():
                raise SettingsError(
                    f"teams= makes the teams {list(found.teams)}, but a resume keeps this league's "
                    f"{list(layout.teams)}; leave it out, or start a new run"
                )

    def _open_more_worlds(self, numbers: range) -> Worlds:
        first = self.launch.run_config.run.num_envs + numbers.start
        worlds = open_worlds(self.source, len(numbers), infos=self.needs_infos, first_world=first)
        return self._cleanup.enter_context(closing(worlds))

    def _check_names(self) -> None:
        learners, entrants = {learner.name for learner in self._learners}, self.pool.entrants
        for name in (opponent.name for opponent in self._opponents):
            learner, at, number = name.rpartition("@")
            if name in learners or (at and learner in learners and number.isdecimal()):
                raise SettingsError(
                    f"the opponent {name!r} is named like a learner or its snapshot; rename it"
                )
            if name in self.store and (name not in entrants or entrants[name].kind != "fixed"):
                raise SettingsError(f"the pool already has {name!r}; rename that opponent")

    def before_sampling(self) -> None:
        launch, due = self.launch, self._learners.begin()
        if launch.checkpoint:
            launch.same_worlds &= self._restore_league(launch.checkpoint.state["league"])
        self._sync.follow()
        for opponent in self._opponents:
            enter(opponent, self._sync)
        self._take_snapshots(due)

    def close(self) -> None:
        self._cleanup.close()

    def built_in_hooks(self, rank_sync: RankSync) -> list[Hook]:
        return [PeriodicExploit(self, rank_sync)] if self._settings.exploit_every else []

    def evaluated(self, policies: Mapping[str, AnyPolicy]) -> Mapping[str, AnyPolicy]:
        """The first main player of each side."""
        return {name: policies[name] for name in policies if family(name) in self.pool.layout.sides}

    def policy_name(self, agent: Hashable, team: str) -> str:
        return self.pool.layout.side_of(team)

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
        win_rates = self._learners.win_rates()
        self._take_snapshots(self._learners.advance(metrics, fresh, results))
        index_of(self.store).check_in_place()
        return win_rates | {
            **of_games,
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
        """Then matchmaking starts afresh, whether or not anyone was due."""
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
        entrants = self.current_pool().entrants
        return {
            "pool": pool_to_tree(self.pool),
            "league": {
                "careers": self._learners.save(),
                "infos": self.needs_infos,
                "in_play": [player.name for player in self._assigner.in_play],
            },
            "bots": [name for name, entrant in entrants.items() if needs_code(entrant)],
        }

    def _restore_league(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether the games that were running can carry on."""
        entrants = self.pool.entrants
        before = dict(entrants)
        self._learners.restore(saved["careers"])
        self._sync.follow()
        if gone := [name for name in before if entrants.get(name) is not before[name]]:
            warnings.warn(
                f"{len(gone)} snapshots have left the pool, such as {gone[0]!r}", stacklevel=2
            )
            return False
        self._sync.assign_sides([name for name, e in before.items() if e.external and not e.sides])
        try:
            for name in saved["in_play"]:
                for part in entrants[name].parts:
                    self.store[part.name]
        except (KeyError, MarlError):
            return False
        return bool(saved["infos"] == self.needs_infos)

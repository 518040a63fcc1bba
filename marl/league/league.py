"""Self-play against a pool of past snapshots."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from marl.errors import MarlError, SettingsError
from marl.league.assigner import LeagueAssigner
from marl.league.layout import find_layout
from marl.league.learners import LeagueLearners
from marl.league.matchmaking import Matchmaker, format_matchmaker, parse_matchmaker
from marl.league.opponents import (
    Opponents,
    check_opponents,
    enter,
    fixed_entrants,
    opponents_read_infos,
)
from marl.league.payoff import PayoffTable
from marl.league.payoff_games import PayoffGames
from marl.league.pool import Pool
from marl.league.ratings import Rating
from marl.league.roles import MAIN_MATCHMAKING, LeagueLearner
from marl.league.scheduler import GameScheduler
from marl.league.store_sync import StoreSync, temporary_store
from marl.league.stored_pool import needs_code, pool_from_tree, pool_to_tree
from marl.policies.policy import Policy
from marl.policies.store import PolicyStore, index_of
from marl.sampling.actor_table import ActorTable
from marl.sampling.assigners import PolicyAssigner
from marl.sampling.episodes import Episodes
from marl.sampling.naming import Teams
from marl.sampling.results import Outcome, Referee, check_outcome
from marl.settings.algorithms import Algorithm
from marl.settings.net import Net
from marl.settings.run_config import Naming, RunConfig, each
from marl.training.launch import Launch, new_launch
from marl.training.trainer import Metrics, Trainer
from marl.worlds import Spaces, Worlds, open_worlds

_RESULTS_HALF_LIFE = 2
"""In periods of `snapshot_every`: how fast matchmaking forgets results."""
_LONG_GAME = 2000
"""Ticks after which a league that has finished no game says so."""


class League(Trainer):
    """A Trainer whose learners play themselves, each other, and a pool on disk.

    `settings` are the fields of `RunSettings` and of `LeagueSettings`, such as capacity and
    snapshot_every. `policies` gives learners networks to start from. A line-up, not `assign`,
    decides who plays an agent, so `assign` is only another way to say `teams`.
    """

    _is_league = True
    _warned = False

    def __init__(
        self,
        env: Any,
        algo: Algorithm | Mapping[str, Algorithm] | None = None,
        *,
        net: Net | Mapping[str, Net] | None = None,
        policies: Mapping[str, Policy] | None = None,
        assign: Naming | None = None,
        teams: Naming | None = None,
        matchmaking: Matchmaker | str | None = None,
        opponents: Opponents | None = None,
        outcome: Outcome | None = None,
        env_args: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if assign is not None and teams is not None:
            raise SettingsError("in a league, assign means the same as teams; give only teams")
        arguments = {"env": env, "env_args": env_args, "algo": algo, "net": net, "out": out}
        arguments |= {"policies": policies, "teams": assign if teams is None else teams}
        arguments |= {"matchmaking": matchmaking, "opponents": opponents, "outcome": outcome}
        self._start(lambda: new_launch(arguments, settings, league=True))

    @property
    def store(self) -> PolicyStore:
        """The pool. What you add to it or delete from it takes effect by the next update."""
        return self._store

    @property
    def payoff(self) -> PayoffTable:
        """Every rated game. A learner's games move to its next snapshot when that is taken."""
        return self._pool.payoff

    def ratings(self) -> dict[str, Rating]:
        """Elo ratings, with intervals, of every snapshot, fixed opponent and learner."""
        self._assigner.follow_store()
        return self._pool.ratings()

    def equilibrium(self) -> dict[str, float]:
        """The hardest mixture of the pool to beat, by name. Each side's shares sum to 1."""
        self._assigner.follow_store()
        return self._pool.equilibrium()

    # Starting

    def _prepare(self, launch: Launch) -> Launch:
        run_config = launch.run_config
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
            self._store = temporary_store(self._settings.capacity, run_config.net)
        else:
            self._store = PolicyStore(folder, self._settings.capacity, net=run_config.net)
        launch.pool = self._store.path
        self._gives_infos = (
            super()._needs_infos(launch)
            or opponents_read_infos(launch.opponents)
            or any(entry.infos for entry in index_of(self._store).entries().values())
        )
        return launch

    def _needs_infos(self, launch: Launch) -> bool:
        return self._gives_infos

    def _make_assigner(
        self, actors: ActorTable, worlds: Worlds, episodes: Episodes, teams: Teams | None
    ) -> PolicyAssigner:
        """Everything that can be refused is refused here, before anything is written."""
        launch, settings, comm, seed = self._launch, self._settings, self._comm, self._run.seed
        assert teams is not None
        infos: Mapping[Spaces, Mapping[str, Any]] = {}
        if launch.checkpoint:
            pool = pool_from_tree(launch.checkpoint.state["pool"], self._store)
        else:
            keys = [key for net in each(launch.run_config.net) for key in net.info_keys]
            layout, infos = find_layout(worlds, episodes, teams, comm, settings.symmetric, keys)
            pool = Pool(layout)
        if (needed := pool.layout.places_per_game) > settings.capacity:
            raise SettingsError(
                f"one game of this env can need {needed} snapshots; raise capacity to at least that"
            )
        writes = comm.writes or self._store_is_private
        self._pool = pool
        self._sync = StoreSync(pool, self._store, comm, writes=writes, infos=self._gives_infos)
        self._learners = LeagueLearners(self._sync, self._learner_group, comm, settings, seed)
        self._learners.make_networks(infos)
        self._opponents = fixed_entrants(launch.opponents, pool.layout)
        self._check_names()

        matchmakers = {each.player: each.matchmaker(self._matchmaking) for each in self._learners}
        stream = [seed, comm.rank, pool.steps, 4]
        self._scheduler = GameScheduler(pool, matchmakers, settings, len(episodes.number), stream)
        self._assigner = LeagueAssigner(
            actors,
            teams,
            Referee(worlds.name, launch.run_config.outcome),
            self._learner_group,
            self._sync,
            self._scheduler,
        )
        self._cleanup.callback(self._assigner.close)
        self._payoff_games = None
        if settings.payoff_games:
            self._payoff_games = PayoffGames(pool, launch.run_config, comm, self._open_more_worlds)
        return self._assigner

    def _open_more_worlds(self, numbers: range) -> Worlds:
        first = self._run.num_envs + numbers.start
        worlds = open_worlds(self._source, len(numbers), infos=self._gives_infos, first_world=first)
        return self._cleanup.enter_context(closing(worlds))

    def _check_names(self) -> None:
        learners, entrants = {learner.name for learner in self._learners}, self._pool.entrants
        for name in (opponent.name for opponent in self._opponents):
            learner, at, number = name.rpartition("@")
            if name in learners or (at and learner in learners and number.isdecimal()):
                raise SettingsError(
                    f"the opponent {name!r} is named like a learner or its snapshot; rename it"
                )
            if name in self._store and (name not in entrants or entrants[name].kind != "fixed"):
                raise SettingsError(f"the pool already has {name!r}; rename that opponent")

    def _begin_run(self, launch: Launch) -> None:
        due = self._learners.begin()
        if launch.checkpoint:
            launch.same_worlds &= self._restore_league(launch.checkpoint.state["league"])
        self._sync.follow()
        for opponent in self._opponents:
            enter(opponent, self._sync)
        self._take_snapshots(due)
        super()._begin_run(launch)

    # Updating

    def _after_update(self, metrics: Metrics) -> Metrics:
        pool = self._pool
        fresh, pool.steps = self._steps - pool.steps, self._steps
        pool.games += int(metrics["episodes"])
        self._warn_if_no_game_ends()
        fade = 0.5 ** (fresh / (_RESULTS_HALF_LIFE * self._settings.snapshot_every))
        results, of_games = self._assigner.take_results(self._comm)
        pool.take_results(results, fade)
        self._sync.follow()
        win_rates = self._learners.win_rates()
        self._take_snapshots(self._learners.advance(metrics, fresh, results))
        return win_rates | {
            **of_games,
            "league/pool": len(self._store),
            "league/in_play": self._assigner.places_in_play,
            "league/games": pool.games,
            **{f"store/{name}": count for name, count in vars(self._store.stats).items()},
        }

    def _warn_if_no_game_ends(self) -> None:
        ticks = self._loop.episodes.ticks.max()
        if not self._pool.games and ticks >= _LONG_GAME and not self._warned:
            self._warned = True
            warnings.warn(
                f"no game of {self._source.name} has ended in {ticks:,} ticks, so nobody is rated "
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

    def _stored_config(self) -> RunConfig:
        text = format_matchmaker(self._matchmaking)
        return dataclasses.replace(super()._stored_config(), matchmaking=text or self._matchmaking)

    def _state(self) -> dict[str, Any]:
        self._assigner.follow_store()
        entrants = self._pool.entrants
        return super()._state() | {
            "pool": pool_to_tree(self._pool),
            "league": {
                "careers": self._learners.save(),
                "infos": self._gives_infos,
                "in_play": [player.name for player in self._assigner.in_play],
            },
            "bots": [name for name, entrant in entrants.items() if needs_code(entrant)],
        }

    def _restore_league(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether the games that were running can carry on."""
        entrants = self._pool.entrants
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
                    self._store[part.name]
        except (KeyError, MarlError):
            return False
        return bool(saved["infos"] == self._gives_infos)

    def _running_state(self) -> dict[str, Any] | None:
        loop, assigner = super()._running_state(), self._assigner.save()
        return None if loop is None or assigner is None else loop | {"cast": assigner}

    def _restore_running(self, saved: dict[str, Any]) -> None:
        self._assigner.restore(saved["cast"])
        super()._restore_running(saved)

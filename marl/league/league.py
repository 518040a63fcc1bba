"""Self-play against a pool of past snapshots."""

import dataclasses
import math
import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.league import matches
from marl.league.cast import LeagueCast, part_name
from marl.league.draws import Draws
from marl.league.layout import Layout, survey
from marl.league.lineups import Member
from marl.league.matchmaking import Matchmaker, format_matchmaker, parse_matchmaker
from marl.league.opponents import Opponents, opponent_members, opponent_sides
from marl.league.payoff import PayoffTable
from marl.league.pool import Entrant, Pool
from marl.league.ratings import Rating
from marl.league.roles import MAIN_MATCHMAKING, Career, careers
from marl.policies.policy import Policy
from marl.policies.scripted import Scripted
from marl.policies.store import PolicyStore
from marl.policies.stored import weights_of
from marl.sampling.cast import Cast, family, variant
from marl.sampling.episodes import Episodes, Outcome
from marl.sampling.naming import Teams
from marl.sampling.roster import Roster, reads_infos
from marl.settings.algorithms import Algorithm
from marl.settings.net import Net
from marl.settings.recipe import Naming, Recipe, each
from marl.training.checkpoints import Checkpoint
from marl.training.job import Job, new_job
from marl.training.metrics import policy_key
from marl.training.trainer import Metrics, Trainer
from marl.worlds import Worlds, open_worlds

_ROWS_PER_LOAD = 8192
"""A snapshot plays for about this many decisions at least, so that loading it costs little."""
_PAYOFF_RIVALS = 32


class League(Trainer):
    """A Trainer whose learners play themselves, each other, and a pool on disk.

    `settings` are the fields of `RunSettings` and of `LeagueSettings`, such as capacity and
    snapshot_every. `policies` gives learners networks to start from. A line-up, not `assign`,
    decides who plays an agent, so `assign` is only another way to say `teams`.
    """

    _is_league = True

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
        self._start(lambda: new_job(arguments, settings, league=True))

    @property
    def store(self) -> PolicyStore:
        """The pool. A snapshot that you add to it joins the league at the next update."""
        return self._pool.store

    @property
    def payoff(self) -> PayoffTable:
        """Every rated game. A learner's games move to its next snapshot when that is taken."""
        return self._pool.payoff

    def ratings(self) -> dict[str, Rating]:
        """Elo ratings, with intervals, of every snapshot, fixed opponent and learner."""
        self._follow_store()
        return self._pool.ratings()

    def equilibrium(self) -> dict[str, float]:
        """The hardest mixture of the pool to beat, by name. Each side's shares sum to 1."""
        self._follow_store()
        return self._pool.equilibrium()

    # Starting

    def _prepare(self, job: Job) -> Job:
        recipe = job.recipe
        assert recipe.league is not None
        self._settings, self._opponents = recipe.league, opponent_members(job.opponents)
        chosen = MAIN_MATCHMAKING if recipe.matchmaking is None else recipe.matchmaking
        self._matchmaking = parse_matchmaker(chosen) if isinstance(chosen, str) else chosen
        if not isinstance(self._matchmaking, Matchmaker):
            raise SettingsError(f"matchmaking must be a Matchmaker or its name, not {chosen!r}")
        if recipe.outcome is not None and not callable(recipe.outcome):
            raise SettingsError(f"outcome must be a function of an episode, not {recipe.outcome!r}")
        self._scratch = None
        if job.pool is None and job.out is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="marl-pool-")
        job.pool = (
            job.pool or (job.out or Path(self._scratch.name if self._scratch else "")) / "pool"
        )
        return job

    def _needs_infos(self, job: Job) -> bool:
        policies = [part.policy for member in self._opponents.values() for part in member.parts]
        stored = job.checkpoint is not None and job.checkpoint.state["reads_infos"]
        self._reads_infos = getattr(self, "_reads_infos", False) or stored
        self._reads_infos |= super()._needs_infos(job) or any(
            p and reads_infos(p) for p in policies
        )
        return self._reads_infos

    def _make_cast(
        self, roster: Roster, worlds: Worlds, episodes: Episodes, teams: Teams | None
    ) -> Cast:
        job, settings = self._job, self._settings
        assert teams is not None and job.pool is not None
        if job.checkpoint:
            layout, infos = Layout.restore(job.checkpoint.state["pool"]["layout"]), {}
        else:
            keys = [key for net in each(job.recipe.net) for key in net.info_keys]
            layout, infos = survey(worlds, episodes, teams, self._peers, settings.symmetric, keys)
        self._careers = careers(layout, settings)
        self._make_learners(layout, infos)
        self._check_capacity(layout)
        self._opponent_sides = {
            name: opponent_sides(job.opponents, member, layout)
            for name, member in self._opponents.items()
        }
        self._pool = Pool(layout, PolicyStore(job.pool, settings.capacity, net=job.recipe.net))
        # The store may outlive the league, and its folder must last as long as it does.
        vars(self.store)["scratch"] = self._scratch
        self._writes_pool = self._peers.writes or self._scratch is not None
        self._cast = LeagueCast(
            roster, layout, teams, settings.capacity, lambda: self._draws(), job.recipe.outcome
        )
        self._cast.squad = self._squad
        return self._cast

    def _make_learners(self, layout: Layout, infos: Mapping[Any, Any]) -> None:
        squad, names = self._squad, [career.name for career in self._careers]
        for name in squad.policies:
            if family(name) not in names or name not in squad.learners:
                raise SettingsError(
                    f"a league's `policies` must be trainable networks for its learners {names}, "
                    f"which {name!r} is not; give bots and frozen policies as opponents="
                )
        if clash := sorted(self._opponents.keys() & names):
            raise SettingsError(f"the opponent {clash[0]!r} has a learner's name; rename it")
        for career in self._careers:
            wanted, given = layout.spaces_of(career.side), squad.roles.get(career.name)
            if given is not None and given.spaces not in wanted:
                raise SettingsError(
                    f"the policy {career.name!r} has {given.spaces}, but its team has {wanted[0]}"
                )
            for spaces in wanted:
                if (name := part_name(squad, career.name, spaces)) not in squad.roles:
                    squad.create(name, spaces, infos.get(spaces, {}))

    def _check_capacity(self, layout: Layout) -> None:
        needed = max(
            sum(len(layout.spaces_of(rival)) for rival in layout.rivals_of(side))
            for side in layout.sides
        )
        if needed > self._settings.capacity:
            raise SettingsError(
                f"one game of this env can need {needed} snapshots; raise capacity to at least that"
            )

    def _begin_run(self, job: Job) -> None:
        pool, self._games = self._pool, 0
        if job.checkpoint:
            self._restore_pool(job.checkpoint)
        self._follow_store(announce=False)
        if clash := [career.name for career in self._careers if career.name in self.store]:
            raise SettingsError(f"the pool has a snapshot with a learner's name, {clash[0]!r}")
        for name in self._opponents:
            if not job.checkpoint or name not in pool.entrants:
                self._add_opponent(self._opponents[name])
        for career in self._careers:
            if career.name not in pool.entrants:
                pool.add(
                    Entrant(Member(career.name, live=True), "live", (career.side,), career.line)
                )
                self._note_first_weights(career)
                if career.role == "main":
                    self._snapshot(career)
        matchmakers = {
            career.name: career.matchmaker(self._matchmaking) for career in self._careers
        }
        self._draws = Draws(
            pool, matchmakers, [self._run.seed, self._peers.rank, len(pool.entrants), 4]
        )
        self._refresh_draws()
        super()._begin_run(job)

    def _add_opponent(self, member: Member) -> None:
        """Networks go into the store, and load only to play, like any snapshot."""
        if member.name in self._pool.entrants:
            raise SettingsError(f"the pool already has {member.name!r}; rename that opponent")
        facts = "fixed", self._opponent_sides[member.name]
        networks = [part.policy for part in member.parts if isinstance(part.policy, Policy)]
        if len(networks) < len(member.parts) or any(p.net.encoder is not None for p in networks):
            self._pool.add(Entrant(member, *facts))  # type: ignore[arg-type]
            return
        by_spaces = {policy.spaces: policy for policy in reversed(networks)}
        names = [member.name, *(variant(member.name, spaces) for spaces in list(by_spaces)[1:])]
        self._store(dict(zip(names, by_spaces.values(), strict=True)))
        self._pool.add_stored(member.name, names, *facts)

    # Updating

    def _after_update(self, metrics: Metrics) -> Metrics:
        cast, pool, settings = self._cast, self._pool, self._settings
        results, games = self._pool_results(cast.results), int(metrics["episodes"])
        cast.results, self._games = PayoffTable(), self._games + games
        fresh = self._steps - self._metrics.get("steps", 0)
        pool.take_results(results, fade=0.5 ** (fresh / (2 * settings.snapshot_every)))
        self._follow_store()

        found: Metrics = {}
        era = (
            self._steps // settings.snapshot_every
            > (self._steps - fresh) // settings.snapshot_every
        )
        for career in self._careers:
            career.rows += sum(
                int(metrics[policy_key(name, "rows")]) for name in self._parts(career)
            )
            score, played = pool.form(career.name).sum(axis=0)
            if played > 1e-3:
                found[policy_key(career.name, "win_rate")] = float(score / played)
            if era if career.role == "main" else self._exploiter_is_due(career):
                self._snapshot(career)
        self._refresh_draws()
        stats = dataclasses.asdict(self.store.stats)
        return found | {
            "league/pool": len(self.store),
            "league/in_play": len(cast.in_play),
            "league/games": self._games,
            **{f"store/{name}": count for name, count in stats.items()},
        }

    def _pool_results(self, own: PayoffTable) -> PayoffTable:
        """Every rank's games. These are all that ranks need to exchange about the pool."""
        if self._peers.size == 1:
            return own
        return PayoffTable.from_json(
            [row for part in self._peers.gather(own.to_json()) for row in part]
        )

    def _follow_store(self, announce: bool = True) -> None:
        gone = set(self._pool.follow_store(self._steps))
        if gone and announce:
            waiting = list(self._cast.waiting)
            self._cast.waiting.clear()
            self._cast.waiting.extend(
                game for game in waiting if gone.isdisjoint(m.name for m in game.members.values())
            )
            self._refresh_draws()

    def _refresh_draws(self) -> None:
        """A slot's quota is large enough that the games under way fit the cache, and pay for a load."""
        settings, worlds = self._settings, len(self._engine.episodes.number)
        rows_per_game = max(self._steps / self._games, 1) if self._games else math.inf
        worth_a_load = min(_ROWS_PER_LOAD, settings.snapshot_every / 8) / rows_per_game
        self._draws.quota = math.ceil(max(1.25 * worlds / settings.capacity, worth_a_load))
        self._draws.refresh()

    def _parts(self, career: Career) -> dict[str, Policy]:
        learners = self._squad.learners
        return {name: learners[name].policy for name in learners if family(name) == career.name}

    def _exploiter_is_due(self, career: Career) -> bool:
        pool, settings = self._pool, self._settings
        self._note_first_weights(career)
        learner = pool.entrants[career.name]
        fields = [pool.field(learner, side)[1] for side in pool.layout.rivals_of(career.side)]
        timed_out = career.rows >= settings.exploiter_timeout
        return timed_out or career.has_succeeded(fields, settings.exploiter_win_rate)

    def _note_first_weights(self, career: Career) -> None:
        for name, policy in self._parts(career).items():
            if career.role != "main" and name not in career.first_weights:
                career.first_weights[name] = weights_of(policy.frozen())

    def _snapshot(self, career: Career) -> None:
        pool = self._pool
        while (name := f"{career.name}@{career.snapshots}") in pool.entrants:
            career.snapshots += 1
        parts = {
            f"{part}@{career.snapshots}": policy for part, policy in self._parts(career).items()
        }
        self._store(parts)
        pool.add_stored(name, list(parts), "snapshot", (career.side,), career.line, self._steps)
        pool.payoff.rename(career.name, name)
        career.snapshots, career.rows = career.snapshots + 1, 0
        if self._settings.payoff_games:
            self._play_payoff_games(pool.entrants[name])
        if career.role != "main":
            pool.form(career.name)[:] = 0
        if career.is_reset(np.random.default_rng([self._run.seed, pool.entrants[name].number, 5])):
            for part, weights in career.first_weights.items():
                self._squad.learners[part].restart(weights)

    def _store(self, policies: Mapping[str, Policy]) -> None:
        """Ranks hold equal weights, so each machine writes its own copy, and the rest wait for it."""
        self._peers.gather(None)
        for name, policy in policies.items() if self._writes_pool else ():
            self.store.add(name, policy)
        self._peers.gather(None)

    def _play_payoff_games(self, new: Entrant) -> None:
        """Measure the snapshot itself against the equilibrium's members and the newest others."""
        pool, recipe, peers = self._pool, self._job.recipe, self._peers
        sides = pool.layout.rivals_of(new.sides[0])
        names = [
            n
            for side in sides
            for n in pool.names(side, "fixed", "snapshot")
            if n != new.member.name
        ]
        shares = pool.equilibrium() if len(names) > _PAYOFF_RIVALS else {}
        rivals = sorted(reversed(names), key=lambda name: -shares.get(name, 0))[:_PAYOFF_RIVALS]
        if peers.size > 1:
            rivals = [name for name in peers.gather(rivals)[0] if name in pool.entrants]
        # A cache of its own, since the running games have pinned the league's.
        store = PolicyStore(self.store.path, 2 * self._settings.capacity, net=recipe.net)
        player, *others = (
            dataclasses.replace(member, store=store) if member.places else member
            for member in (new.member, *(pool.entrants[name].member for name in rivals))
        )
        own_games = len(peers.share(self._settings.payoff_games))
        games = (
            game
            for other in others
            for game in matches.repeated(
                [g for g in matches.seatings(pool.layout, player, other) if self._allowed(g)],
                own_games,
            )
        )
        count = len(self._engine.episodes.number)
        seed = self._run.seed + (new.number + 1 << 64)
        episodes = Episodes(count, self._engine.episodes.first_world, self._run.num_envs, seed)
        with closing(open_worlds(self._source, count, infos=self._reads_infos)) as worlds:
            teams, cap = Teams(recipe.teams, worlds.teams), self._run.max_ticks
            own = matches.play(
                worlds, episodes, pool.layout, teams, games, store.capacity, recipe.outcome, cap
            )
        results = self._pool_results(own)
        for a, b, _ in results.pairs():
            pool.payoff.forget(a, b)
        pool.payoff.merge(results)

    def _allowed(self, game: Any) -> bool:
        pool = self._pool
        return all(
            pool.layout.side_of(t) in pool.entrants[m.name].sides for t, m in game.members.items()
        )

    # Saving

    def _stored_recipe(self) -> Recipe:
        text = format_matchmaker(self._matchmaking)
        return dataclasses.replace(super()._stored_recipe(), matchmaking=text or self._matchmaking)

    def _state(self) -> dict[str, Any]:
        in_memory = [
            entrant.member for entrant in self._pool.entrants.values() if not entrant.member.places
        ]
        return super()._state() | {
            "pool": self._pool.save(),
            "careers": {c.name: (c.snapshots, c.rows, c.first_weights) for c in self._careers},
            "games": self._games,
            "reads_infos": self._reads_infos,
            "bots": [
                member.name
                for member in in_memory
                if any(isinstance(part.policy, Scripted | Policy) for part in member.parts)
            ],
        }

    def _restore_pool(self, checkpoint: Checkpoint) -> None:
        state, pool = checkpoint.state, self._pool
        self._steps, self._games = checkpoint.steps, state["games"]
        if missing := pool.restore(state["pool"], self._opponents):
            warnings.warn(
                f"{len(missing)} snapshots have left the pool, such as {missing[0]!r}", stacklevel=2
            )
            self._job.same_worlds = False
        for career in self._careers:
            career.snapshots, career.rows, career.first_weights = state["careers"].get(
                career.name, (0, 0, {})
            )
        # Snapshots taken after the checkpoint belong to a past that is about to be played again.
        known = {part.name for entrant in pool.entrants.values() for part in entrant.member.parts}
        taken = {career.name: career.snapshots for career in self._careers}
        for name in self.store if self._writes_pool else ():
            match = re.fullmatch(r"(.*)@(\d+)", name, re.DOTALL)
            if (
                match
                and name not in known
                and int(match[2]) >= taken.get(family(match[1]), math.inf)
            ):
                del self.store[name]
        self._peers.gather(None)

    def _running_state(self) -> dict[str, Any] | None:
        playing = [*self._cast.games.values(), *self._cast.waiting]
        engine = super()._running_state()
        if engine is None or any(
            m.name not in self._pool.entrants for g in playing for m in g.members.values()
        ):
            return None
        return engine | {"cast": self._cast.save(), "draws": self._draws.save()}

    def _restore_running(self, saved: dict[str, Any]) -> None:
        self._cast.restore(saved["cast"], self._pool)
        self._draws.restore(saved["draws"])
        super()._restore_running(saved)

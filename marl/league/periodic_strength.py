"""`strength_share`: a league spares a few games to measure itself against fixed opponents."""

import dataclasses
import math
import time
import warnings
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marl.distributed.ranks import RankLost
from marl.evaluation.players import as_roster, env_bots
from marl.evaluation.referee import DEFAULT_MAX_TICKS
from marl.evaluation.seating import Roster
from marl.league.competitors import Competitor
from marl.league.self_play import SelfPlay
from marl.league.strength import RANDOM, Strength, Tallies, Tally
from marl.league.strength_games import Lineup, StrengthGames
from marl.policies.policy import Policy, runs_own_code
from marl.policies.store import load_uncached
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import variant
from marl.training.hooks import Metrics
from marl.training.periodic_evaluation import PeriodicEvaluation
from marl.training.rank_sync import RankSync
from marl.worlds.child import may_fork
from marl_envs.registry import is_native

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

_MARKS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
"""The shares of the budget at which it measures, before the end."""
_SHORTEST_RUN, _GAP = 10_000, 100_000
"""The fewest decisions between measurements, since opening worlds costs time whatever they play."""
_ENOUGH_GAMES, _ENOUGH_ON_THE_WAY = 3000, 200
"""Against one opponent. Luck hides a gain at cards in fewer than some thousands."""

Opponent = tuple[Roster | Competitor, list[str]]
"""With the teams that the main player has against it."""


class PeriodicStrength(PeriodicEvaluation):
    """An evaluation whose times, opponents and games follow from the run. It keeps no checkpoint.

    Only counts decide what it plays, so it repeats exactly, across a resume too.
    """

    _scheme: SelfPlay

    def __init__(self, scheme: SelfPlay, rank_sync: RankSync) -> None:
        super().__init__(scheme, rank_sync, None)
        config = scheme.launch.run_config
        assert config.league is not None
        # One rank plays while the others wait.
        self._share = config.league.strength_share / config.run.ranks
        self._worlds = config.run.num_envs // config.run.ranks
        why_not = scheme.why_no_spare_worlds if self._share else "strength_share is 0"
        self.strength = Strength(len(scheme.pool.layout.teams), why_not=why_not)
        self._ticks = self._games = 0.0
        """Of training, since it began to count."""
        self._spent, self._game_ticks, self._max_ticks = 0, 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        counts = [self._ticks, self._games, self._spent, self._game_ticks, self._max_ticks]
        return super().state_dict() | {"strength": self.strength.save(), "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.strength = Strength.restore({**state["strength"], "why_not": self.strength.why_not})
        self._ticks, self._games, self._spent, self._game_ticks, self._max_ticks = state["counts"]

    def _find_opponents(self, policies: Mapping[str, AnyPolicy]) -> None:
        """Those of `eval_against`, which the user's own evaluation has tried."""
        if self._share:
            self._opponents = [self._opponent(name) for name in self._run.eval_against]

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Metrics:
        before, self._steps, strength = self._steps, trainer.steps, self.strength
        self._ticks += metrics["world_ticks"]
        self._games += metrics["episodes"]
        strength.has_winners = not self._scheme.pool.incomparable
        if strength.why_not or not self._is_due(before, trainer.target):
            return {}
        started, is_final = time.perf_counter(), self._steps >= min(self._run.steps, trainer.target)
        found = self._rank_sync.on_first_rank(lambda: self._measure(trainer.policies, is_final))
        if isinstance(found, str):
            strength.why_not = f"its games beside training failed ({found})"
        if isinstance(found, str | None):
            return {}
        now, start, ticks, self._max_ticks = found
        self._spent += ticks
        self._game_ticks = ticks / sum(tally.games for tally in (*now.values(), *start.values()))
        strength.history[self._steps] = now
        for pairing, tally in start.items():
            strength.start[pairing] = strength.start.get(pairing, Tally()).plus(tally)
        return _metrics(strength) | {"time/strength": time.perf_counter() - started}

    def _is_due(self, before: int, target: int) -> bool:
        steps, budget = self._steps, self._run.steps
        since = steps - self.strength.steps
        # Many short calls of `train` must not each pay for a measurement.
        if before < budget <= steps or (steps >= target and since >= steps / 3):
            return since >= _SHORTEST_RUN
        is_at_mark = _marks_passed(steps, budget) > _marks_passed(before, budget)
        return is_at_mark and since >= _GAP

    def _measure(
        self, policies: Mapping[str, AnyPolicy], is_final: bool
    ) -> tuple[Tallies, Tallies, int, int] | str | None:
        """The results of the mains and of their first snapshots, the ticks played and the cap on a
        game. Or else what went wrong, or None if it cannot afford enough games."""
        usual = self._ticks / self._games if self._games else 0
        cap = self._run.max_ticks or self._max_ticks or max(DEFAULT_MAX_TICKS, round(4 * usual))
        # Half of what has been saved up is kept for later, so the last measurement is the largest.
        ticks = (self._share * self._ticks - self._spent) / (1 if is_final else 2)
        affordable = ticks / min(max(usual, self._game_ticks) or cap, cap)
        try:
            if not (lineups := self._lineups(policies, affordable, is_final)):
                return None
            return *self._games_of(lineups, cap).play(self._rank_sync.keep_alive), cap
        except RankLost:
            raise
        except Exception as error:  # Nobody asked for these games, so they must not end the run.
            cause = str(error).partition("\n")[0] or type(error).__name__
            warnings.warn(
                f"the league is no longer measured against fixed opponents: {cause}. Training is "
                "not affected; strength_share=0 turns these games off",
                stacklevel=2,
            )
            return cause

    def _lineups(
        self, policies: Mapping[str, AnyPolicy], affordable: float, is_final: bool
    ) -> list[Lineup]:
        """One for each game. In a round, a player meets each opponent on each team."""
        opponents = self._fixed_opponents()

        def per_round() -> int:
            return sum(len(teams) for _, teams in opponents)

        while is_final and len(opponents) > 1 and affordable < 4 * per_round():
            opponents.pop()
        enough = (_ENOUGH_GAMES if is_final else _ENOUGH_ON_THE_WAY) * len(opponents)
        rounds = int(min(affordable, max(enough, 2 * per_round())) / per_round())
        if rounds < (1 if is_final else 2):
            return []
        mains = _on_cpu(self._scheme.evaluated(policies))
        first = self._first_snapshots(mains)
        of_first = math.ceil((rounds - 1) / 3) if first else 0
        seated = [(self._as_roster(opponent), teams) for opponent, teams in opponents]
        return [
            Lineup(player, team, opponent, is_start=player is first)
            for player, count in ((mains, rounds - of_first), (first, of_first))
            for _ in range(count)
            for opponent, teams in seated
            for team in teams
        ]

    def _fixed_opponents(self) -> list[Opponent]:
        """The user's, then the env's own bots, and otherwise random play."""
        pool, layout = self._scheme.pool, self._scheme.pool.layout

        def teams_against(opponent: Roster | Competitor) -> list[str]:
            def can_play(team: str) -> bool:
                if isinstance(opponent, Competitor):
                    return layout.side_of(team) in opponent.sides
                return all(map(opponent.fitting, layout.teams[team]))

            return [own for own in layout.teams if all(map(can_play, layout.teams.keys() - {own}))]

        fixed = [player for player in pool.competitors.values() if player.kind == "fixed"]
        bots = env_bots(self._scheme.source).values()
        found: dict[str, Opponent] = {}
        candidates: list[Roster | Competitor] = [*fixed, *self._opponents, *bots]
        for opponent in candidates:
            if teams := teams_against(opponent):
                found.setdefault(opponent.name, (opponent, teams))
        # A side that none of them can face would otherwise not be measured.
        met = {team for _, teams in found.values() for team in teams}
        if rest := [team for team in layout.teams if team not in met]:
            found[RANDOM] = as_roster(RANDOM), [*found.get(RANDOM, (None, []))[1], *rest]
        return list(found.values())

    def _as_roster(self, opponent: Roster | Competitor) -> Roster:
        if isinstance(opponent, Roster):
            return _on_cpu(opponent)
        policies: dict[str, AnyPolicy] = {}
        for named in opponent.policies:
            policy = named.policy or load_uncached(self._scheme.store, named.name)
            taken = named.team in policies and policy.spaces
            policies[variant(named.team, taken) if taken else named.team] = policy
        rule = Roster({}) if opponent.rule is None else opponent.rule
        return _on_cpu(dataclasses.replace(rule, policies=policies, name=opponent.name))

    def _first_snapshots(self, mains: Roster) -> Roster:
        """Empty if the user has deleted any."""
        store = self._scheme.store
        if not all(f"{name}@0" in store for name in mains):
            return Roster({})
        return Roster({name: load_uncached(store, f"{name}@0") for name in mains})

    def _games_of(self, lineups: list[Lineup], cap: int) -> StrengthGames:
        run, source, worlds = self._run, self._scheme.source, self._worlds
        native, bots = source.is_known_native, {RANDOM, *env_bots(source)}
        rosters = {id(own): own for each in lineups for own in (each.player, each.opponent)}
        has_users_code = self._arena.outcome is not None or any(
            runs_own_code(policy) if isinstance(policy, Policy) else roster.reference not in bots
            for roster in rosters.values()
            for policy in roster.values()
        )
        # A new interpreter would take longer to import torch than these games take, and a batched
        # simulator may be on a GPU, which a fork cannot use.
        is_ours = is_native(source.reference or "")
        apart = may_fork() and (not native or (is_ours and has_users_code))
        workers = 0 if native else -(-run.workers * worlds // run.num_envs)
        if apart and workers < min(worlds, 3):  # Starting so few costs more than they save.
            workers = 0
        elif not (apart or native) and worlds == 1:  # It may never have had company.
            workers = 1
        seed = zlib.crc32(f"{run.seed} {self._steps}".encode())
        run = dataclasses.replace(run, seed=seed, num_envs=worlds, workers=workers, max_ticks=cap)
        arena = dataclasses.replace(self._arena, run=run, keep_alive=bool)
        return StrengthGames(arena, self._scheme.pool.layout, lineups, self._scheme.sums, apart)


def _marks_passed(steps: int, budget: int) -> int:
    """Beyond the budget, there is a mark whenever the run has grown by a quarter."""
    share = steps / max(budget, 1)
    beyond = 1 + math.floor(math.log(share, 1.25)) if share >= 1 else 0
    return sum(share >= mark for mark in _MARKS) + beyond


def _on_cpu(roster: Roster) -> Roster:
    """With copies of its networks. A child process cannot use its parent's GPU."""
    copies = roster.frozen()
    for policy in copies.values():
        if isinstance(policy, Policy):
            policy.cpu()
    return copies


def _metrics(strength: Strength) -> Metrics:
    metrics: Metrics = {}
    for (side, opponent), tally in strength.latest.items():
        own = {"games": tally.games, "return": tally.mean_return.value}
        own |= {"score": tally.score.value} if strength.by_score else {}
        metrics |= {f"strength/{side}/against/{opponent}/{key}": own[key] for key in own}
    return metrics

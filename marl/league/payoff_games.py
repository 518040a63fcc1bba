"""`payoff_games`: the games that measure a new snapshot against the pool."""

from collections.abc import Callable, Iterator

from marl.distributed.communicator import Communicator
from marl.evaluation.referee import Referee
from marl.league.competitors import Competitor, Game
from marl.league.lineups import Scorer
from marl.league.matches import play_games, repeated
from marl.league.pool import Pool
from marl.runs.run_config import RunConfig
from marl.sampling.episodes import Episodes
from marl.worlds import Worlds

_RIVALS = 32
"""The most that a snapshot meets on each side."""
_MAX_TICKS = 10_000
"""Training plays games whole, so this cap is high. It keeps an endless env from hanging the run."""


class PayoffGames:
    """Measures new snapshots in worlds of its own, since the league's are in mid-game."""

    def __init__(
        self,
        pool: Pool,
        run_config: RunConfig,
        comm: Communicator,
        open_worlds: Callable[[range], Worlds],
        league_referee: Referee,
    ) -> None:
        assert run_config.league is not None
        self._pool, self._comm = pool, comm
        self._run_config, self._settings = run_config, run_config.league
        self._share = comm.share(run_config.run.num_envs)
        self._worlds = open_worlds(self._share)
        default_cap = None if run_config.run.max_ticks else _MAX_TICKS
        self._referee = Referee(self._worlds.name, run_config.outcome, default_cap)
        self._referee.sides_swap, self._league_referee = league_referee.sides_swap, league_referee

    def measure(self, new: Competitor) -> None:
        """The snapshot's results replace those of its learner against the same rivals."""
        pool, run, share = self._pool, self._run_config.run, self._share
        # Seeds that no training episode has, and that a resumed run finds again.
        seed = run.seed + (len(pool.competitors) << 64) + (pool.steps << 128)
        self._referee.sums = self._league_referee.sums
        assigner = play_games(
            self._worlds,
            Episodes(len(share), share.start, run.num_envs, seed),
            pool.layout,
            self._games(new, self._rivals(new)),
            capacity=self._settings.capacity + new.places,
            teams=self._run_config.teams,
            scorer=Scorer(self._referee),
            max_ticks=run.max_ticks or _MAX_TICKS,
            keep_lives=self._run_config.outcome is not None,
            inherit=run.inherit,
        )
        results = assigner.scorer.take(self._comm)
        pool.take_verdict(results)
        for a, b, _ in results.pairs.pairs():
            if new.name in (a, b):  # Among three teams, a result may be between two others.
                pool.payoff.forget(a, b)
        pool.payoff.merge(results.pairs)

    def _rivals(self, new: Competitor) -> dict[str, list[Competitor]]:
        """By side: the equilibrium's players, then the newest others."""
        pool, chosen = self._pool, {}
        for side in pool.layout.rivals_of(new.sides[0]):
            names = [name for name in pool.side(side).frozen[::-1] if name != new.name]
            if len(names) > _RIVALS:
                shares = pool.equilibrium()
                names.sort(key=lambda name: shares.get(name, 0.0), reverse=True)
            chosen[side] = names[:_RIVALS]
        return {
            side: [pool.competitors[name] for name in names if name in pool.competitors]
            for side, names in self._comm.gather(chosen)[0].items()
        }

    def _games(self, new: Competitor, rivals: dict[str, list[Competitor]]) -> Iterator[Game]:
        """With more than two sides, each of the others is played by its first rival."""
        if not all(rivals.values()):
            return
        sides = self._pool.layout.sides
        others = {team: players[0] for side, players in rivals.items() for team in sides[side]}
        count = len(self._comm.share(self._settings.payoff_games))
        for side, players in rivals.items():
            for rival in players:
                seated = others | dict.fromkeys(sides[side], rival)
                ways = [Game(home, seated | {home: new}) for home in sides[new.sides[0]]]
                yield from repeated(ways, count)

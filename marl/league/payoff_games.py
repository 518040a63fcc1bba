"""Games that measure a new snapshot itself, without learning."""

from collections.abc import Callable, Iterator

from marl.league.matches import play, repeated
from marl.league.members import Game, Member
from marl.league.payoff import PayoffTable
from marl.league.pool import Entrant, Pool
from marl.learners.communicator import Communicator
from marl.sampling.episodes import Episodes
from marl.settings.run_config import RunConfig
from marl.worlds import Worlds

_RIVALS = 32
"""The most that a snapshot meets on each side."""


def all_results(own: PayoffTable, comm: Communicator) -> PayoffTable:
    """Every rank's games. These are all that ranks need to exchange about the pool."""
    if comm.size == 1:
        return own
    return PayoffTable.from_json([row for part in comm.gather(own.to_json()) for row in part])


class PayoffGames:
    """Has worlds of its own, since the league's are in the middle of their games."""

    def __init__(
        self,
        pool: Pool,
        run_config: RunConfig,
        comm: Communicator,
        open_worlds: Callable[[int], Worlds],
    ) -> None:
        assert run_config.league is not None
        self._pool, self._run_config, self._settings, self._comm = (
            pool,
            run_config,
            run_config.league,
            comm,
        )
        self._share = comm.share(run_config.run.num_envs)
        self._worlds = open_worlds(len(self._share))

    def measure(self, new: Entrant) -> None:
        """Its results replace those that its learner earned against the same rivals."""
        pool, run, share = self._pool, self._run_config.run, self._share
        # Seeds that no training episode has, and that a resumed run finds again.
        seed = run.seed + (len(pool.entrants) << 64) + (pool.steps << 128)
        own = play(
            self._worlds,
            Episodes(len(share), share.start, run.num_envs, seed),
            pool.layout,
            self._games(new, self._rivals(new)),
            capacity=self._settings.capacity + new.member.places,
            teams=self._run_config.teams,
            outcome=self._run_config.outcome,
            max_ticks=run.max_ticks,
        )
        results = all_results(own, self._comm)
        for a, b, _ in results.pairs():
            pool.payoff.forget(a, b)
        pool.payoff.merge(results)

    def _rivals(self, new: Entrant) -> dict[str, list[Member]]:
        """By side: the equilibrium's members, then the newest others."""
        pool, chosen = self._pool, {}
        for side in pool.layout.rivals_of(new.sides[0]):
            names = [name for name in pool.side(side).frozen[::-1] if name != new.member.name]
            if len(names) > _RIVALS:
                shares = pool.equilibrium()
                names.sort(key=shares.__getitem__, reverse=True)
            chosen[side] = names[:_RIVALS]
        return {
            side: [pool.entrants[name].member for name in names if name in pool.entrants]
            for side, names in self._comm.gather(chosen)[0].items()
        }

    def _games(self, new: Entrant, rivals: dict[str, list[Member]]) -> Iterator[Game]:
        """With more than two sides, each of the others is played by its first rival."""
        if not all(rivals.values()):
            return
        sides = self._pool.layout.sides
        others = {team: members[0] for side, members in rivals.items() for team in sides[side]}
        count = len(self._comm.share(self._settings.payoff_games))
        for side, members in rivals.items():
            for rival in members:
                seated = others | dict.fromkeys(sides[side], rival)
                ways = [Game(home, seated | {home: new.member}) for home in sides[new.sides[0]]]
                yield from repeated(ways, count)

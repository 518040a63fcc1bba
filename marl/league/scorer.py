"""The results of finished games, and a count of those that have none."""

from collections import Counter

from marl.distributed.communicator import Communicator
from marl.evaluation.referee import Referee
from marl.league.payoff import PayoffTable
from marl.league.players import Game
from marl.sampling.episodes import Episode

_CAUSES = {
    "absent": (
        "one side's team was not in them. The teams are those of the first reset, so if ids "
        "change between episodes, pass teams= to name each id's team"
    ),
    "neutral": "outcome() gave no score to one side's team",
}
"""Why games go unrated. A lost worker has its own warning, and an exploiter's reset needs none."""
_MANY = 1000


class Scorer:
    def __init__(self, referee: Referee) -> None:
        self.referee = referee
        self.results = PayoffTable()
        self.unrated = Counter[str]()
        """Games between different players that gave no result, by cause."""

    def record(self, game: Game, episode: Episode) -> None:
        """One result against each rival team that has a score."""
        scores = {} if episode.broken else self.referee.scores(episode)
        home, rated = game.players[game.home].name, False
        for team, rival in game.rivals if game.home in scores else ():
            if team in scores:
                self.results.record(home, rival, scores[game.home] - scores[team])
                rated = True
        if not rated:
            met = game.home in episode.returns and any(t in episode.returns for t, _ in game.rivals)
            self.unrated["lost" if episode.broken else "neutral" if met else "absent"] += 1
            if self.unrated["absent"] == _MANY:  # Its learner may never fill an update either.
                self._warn_unrated(self.unrated)

    def take(self, comm: Communicator) -> tuple[PayoffTable, int]:
        """Every rank's results and unrated games since the last call, after any warnings."""
        results, unrated = self.results, self.unrated
        self.results, self.unrated = PayoffTable(), Counter()
        if comm.size > 1:
            parts = comm.gather((results.to_json(), dict(unrated)))
            results = PayoffTable.from_json([row for rows, _ in parts for row in rows])
            unrated = sum((Counter(counts) for _, counts in parts), Counter[str]())
        if comm.rank == 0:
            self.referee.warn()
            self._warn_unrated(unrated)
        return results, unrated.total()

    def _warn_unrated(self, unrated: Counter[str]) -> None:
        for cause in filter(unrated.get, _CAUSES):
            words = f"{unrated[cause]} games went unrated, because {_CAUSES[cause]}"
            self.referee.warn_once(cause, words)

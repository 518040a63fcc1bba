"""Teams that always share a reward are one team. Random games show which do."""

import contextlib
import glob
import hashlib
import pickle
import random
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from marl.data.batch import Array
from marl.data.genealogy import prefix
from marl.distributed.communicator import Communicator
from marl.errors import MarlError
from marl.evaluation.layout import PARTNERS, Layout, starting_layout
from marl.evaluation.referee import Referee, shared_returns
from marl.evaluation.seating import Roster, RosterAssigner
from marl.policies.policy import seeded
from marl.policies.scripted import Random
from marl.sampling.episodes import Episode
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.settings.run import RunSettings
from marl.worlds import EnvSource
from marl.worlds.child import pickled
from marl.worlds.trial import safe_workers

_WORLDS, _GAMES, _TICKS, _DECISIONS = 4, 200, 10_000, 200_000
"""The random games stop at whichever of the last three comes first."""
_SEED = zlib.crc32(b"partners")
"""The same for all runs, so that they agree on the teams, and unlikely to be a run's own."""
_EVIDENCE = 4
"""Games of each kind that partners must have shared."""
_found: dict[object, dict[str, str] | None] = {}


class SharedRewards:
    """One game can show that two teams are not partners. Only many can suggest that they are."""

    def __init__(self, teams: Iterable[str]) -> None:
        self._teams = list(teams)
        self.candidates = [self._teams]
        """Groups of teams that no game has told apart."""
        self.games: list[tuple[dict[str, float], int]] = []
        """Each team's return per life, and the ticks."""

    def split(self, results: Mapping[str, object]) -> None:
        """Teams stay together only if they have equal results, and not None."""
        groups = defaultdict(list)
        for number, group in enumerate(self.candidates):
            for team in (team for team in group if results.get(team) is not None):
                groups[number, results[team]].append(team)
        self.candidates = [group for group in groups.values() if len(group) > 1]

    def add(self, episode: Episode, scores: Mapping[str, float]) -> None:
        """`scores` are the env's own, which can tell apart teams whose rewards are equal."""
        returns = shared_returns(episode)
        self.split({t: (min(own), scores.get(t)) for t, own in returns.items() if len(own) == 1})
        self.games.append(({team: fmean(own) for team, own in returns.items()}, episode.ticks))

    def partners(self) -> list[list[str]]:
        return [group for group in self.candidates if self._is_evident(group)]

    def _is_evident(self, group: list[str]) -> bool:
        """Whether equal rewards show partners. Rivals get them too, as in draws or as losers."""
        own = [(returns[group[0]], ticks) for returns, ticks in self.games]
        per_tick = [round(total / max(ticks, 1), 5) for total, ticks in own]
        if not _varies([total for total, _ in own]) or not _varies(per_tick):
            return False
        if len(group) == len(self._teams):
            return True
        ahead = [returns[group[0]] > min(returns.values()) for returns, _ in self.games]
        behind = [returns[group[0]] < max(returns.values()) for returns, _ in self.games]
        if min(sum(ahead), sum(behind)) >= _EVIDENCE:
            return True
        # Partners that are paid on a scale of their own may never be ahead, or never behind.
        # Unlike fellow losers, they share many different returns in games of one length.
        more_returns = len({*own}) - len({ticks for _, ticks in own})
        return more_returns >= _EVIDENCE and 2 * max(sum(ahead), sum(behind)) > len(own)


def _varies(values: list[float]) -> bool:
    """Whether enough of them differ from the commonest."""
    return len(values) - max(Counter(values).values(), default=0) >= _EVIDENCE


def find_partners(
    source: EnvSource, run: RunSettings, *, rivals: bool, first_world: int = 0
) -> dict[str, str] | None:
    """The `teams=` that joins partners, or None if there are none. It opens worlds of its own.

    With `rivals`, at least two teams must remain.
    """
    count, sent = min(run.num_envs, _WORLDS), pickled(source)
    workers, cap = min(run.workers, count), run.max_ticks or _TICKS // _WORLDS
    few = RunSettings(
        seed=_SEED,
        num_envs=count,
        workers=workers,
        max_ticks=cap,
        inherit=run.inherit,
        timeout=run.timeout,
    )
    key = hashlib.sha256(sent or b"").digest(), few, rivals
    if sent is None or key not in _found:
        # The run itself meets the env's faults, and reports them with a checkpoint.
        with own_random_streams(0, quiet=True):
            try:
                # A run of one world had no trial, and a second copy might share its simulator.
                if run.num_envs == 1 and not workers and safe_workers(source, 2, None):
                    few = replace(few, workers=1)
                # A copy, so that the games leave no trace in a log or counter given to the env.
                copy = source if sent is None else pickle.loads(sent)
                _found[key] = _play(copy, few, rivals, first_world)
            except MarlError:
                return None
    return _found[key]


def _play(source: EnvSource, run: RunSettings, rivals: bool, first: int) -> dict[str, str] | None:
    loop = open_loop(
        source, run, _RandomGames, first_world=first, track_teams=True, keep_lives=True
    )
    with contextlib.closing(loop):
        assert isinstance(loop.assigner, _RandomGames)
        layout = loop.assigner.layout
        groups = loop.assigner.play(loop, rivals)
        return _naming(layout, groups) if groups else None


class _RandomGames(RosterAssigner):
    reads_results = True

    def __init__(self, loop: RolloutLoop) -> None:
        super().__init__(loop.actors, Roster({"random": Random()}))
        assert loop.teams is not None
        self.layout = starting_layout(loop.worlds, loop.episodes, loop.teams, Communicator())
        loop.episodes.number[:] = 0  # That look used the first episodes' seeds.
        self._names = self.layout.fix(loop.teams).names
        self._shared = SharedRewards(self.layout.teams)
        self._referee = Referee(loop.worlds.name, None)

    def play(self, loop: RolloutLoop, rivals: bool) -> list[list[str]]:
        if self.layout.solo and not rivals:  # To a learner they are all one team already.
            return []
        shared, decisions, ticks, everyone = self._shared, 0, 0, [[*self.layout.teams]]
        while shared.candidates and len(shared.games) < _GAMES:
            loop.tick()
            acting, ticks = sum(len(movers.seen) for movers in loop.movers), ticks + 1
            if (decisions := decisions + acting) > _DECISIONS or loop.env_steps > _TICKS:
                break
            if rivals and len(shared.games) > 32 and shared.partners() == everyone:
                break
            if ticks.bit_count() == 1:
                self._compare_so_far(loop, acting)
        return [group for group in shared.partners() if not rivals or [group] != everyone]

    def _compare_so_far(self, loop: RolloutLoop, acting: int) -> None:
        """Tell teams apart in mid-game, but only where all act at once and no reward is owed."""
        lives, alive = loop.lives, np.flatnonzero(loop.lives.controller >= 0)
        founders = alive[(lives.born[alive] == 0) & (alive % lives.worlds == 0)]
        totals: dict[str, set[float]] = defaultdict(set)
        for team, total in zip(lives.team[founders], lives.total[founders].tolist(), strict=True):
            totals[self._names[team]].add(round(total, 5))
        if acting == len(alive) and totals.keys() >= self.layout.teams.keys():
            self._shared.split({team: min(own) for team, own in totals.items() if len(own) == 1})

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        for episode in map(episode_of, worlds.tolist()):
            if not episode.broken:
                self._shared.add(episode, self._referee.env_scores(episode))


def _naming(layout: Layout, groups: list[list[str]]) -> dict[str, str]:
    """Patterns by prefix where a prefix tells the team, so that later agents are covered too."""
    joined = {team: PARTNERS.join(group) for group in groups for team in group}
    by_prefix = defaultdict(set)
    for starter in layout.starters:
        by_prefix[prefix(starter.agent)].add(starter.team)
    naming = {}
    for agent, team, *_ in layout.starters:
        stem = f"{prefix(agent)}_"
        tells = by_prefix[prefix(agent)] == {team} and str(agent).startswith(stem)
        naming[f"{glob.escape(stem)}*" if tells else glob.escape(str(agent))] = joined.get(
            team, team
        )
    # The first match wins, and "red_*" would also match "red_king_0".
    return dict(sorted(naming.items(), key=lambda pair: -pair[0].count("_")))


@contextlib.contextmanager
def own_random_streams(seed: int, *, quiet: bool = False) -> Iterator[None]:
    """For games beside training, whose envs may draw from the global random streams too.

    `quiet` silences warnings, which games that are played again and again would repeat.
    """
    pythons, numpys = random.getstate(), np.random.get_state()
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    silence = warnings.catch_warnings(action="ignore") if quiet else contextlib.nullcontext()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed, gpu), silence:
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)

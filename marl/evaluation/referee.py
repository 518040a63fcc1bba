"""Who won an episode. Training, evaluation, payoff games and tournaments all ask here."""

import math
import numbers
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import combinations
from statistics import fmean

import numpy as np

from marl.errors import EnvError, SettingsError
from marl.sampling.episodes import Episode
from marl.sampling.naming import prefix

Outcome = Callable[[Episode], Mapping[str, float]]

DEFAULT_MAX_TICKS = 1000
_DRAWS = {"draw", "tie"}
_REMEDY = "make outcome() return {team: score}, or pass outcome="


class ResultWarning(UserWarning):
    """Wins or intervals may not mean what they seem to."""


def check_outcome(outcome: object) -> None:
    if outcome is not None and not callable(outcome):
        raise SettingsError(f"outcome must be a function of an episode, not {outcome!r}")


def game_key(episode: Episode) -> int:
    """Equal for episodes that repeat one game: the same start, actions, rewards and scores."""
    totals = episode.ticks, episode.returns, episode.scores, [x["return"] for x in episode.lives]
    # Not hash(), which gives -1.0 and -2.0 the same number.
    return episode._fingerprint ^ zlib.crc32(ascii(totals).encode())


class Referee:
    """Scores episodes by the user's function, else by the env's outcome, else by summed rewards.

    It notes whatever makes the results doubtful, and `warn` says each such thing once.
    """

    def __init__(self, env_name: str, outcome: Outcome | None, default_cap: int | None = None):
        """`default_cap`: the ticks at which episodes are cut, unless the user asked for that."""
        self.decided_by = Counter[str]()
        """Episodes by "function", "env" or "rewards"."""
        self._name, self._outcome, self._default_cap = env_name, outcome, default_cap
        self._counts = Counter[str]()
        self._problem = ""
        self._said: set[str] = set()

    def scores(self, episode: Episode) -> Mapping[str, float]:
        """By team; the higher wins. A team that is left out is neutral, and has no result."""
        self._counts["cut"] += episode.cut
        if len(episode.returns) < 2:
            return {}
        if self._outcome is not None:
            self.decided_by["function"] += 1
            return _checked(self._outcome(episode), episode)
        if episode.scores is not None:
            self.decided_by["env"] += 1
            same = episode.scores.keys() == episode.returns.keys()
            return episode.scores if same else self._by_team(episode.scores, episode)
        if episode._problem and not episode.cut:
            raise EnvError(f"env {self._name}: {episode._problem}; {_REMEDY}")
        self._note_rewards(episode)
        return episode.returns

    def _by_team(self, given: Mapping[str, float], episode: Episode) -> dict[str, float]:
        """Read scores that are keyed by agent or by prefix, or that leave teams out."""
        teams = list(episode.returns)
        found = {team: {team: given[team]} for team in teams if team in given}
        for agent, team in episode._team_of.items():
            keys = [key for key in (team, agent, prefix(agent)) if key in given]
            if keys and team in episode.returns:
                found.setdefault(team, {})[keys[0]] = given[keys[0]]
        gave = f"env {self._name}: outcome() gave {dict(given)!r:.200}"
        known = {*episode._team_of, *(key for own in found.values() for key in own)}
        if len(found) < 2 and (unknown := [k for k in given if k not in known | _DRAWS]):
            raise EnvError(
                f"{gave}, but {unknown[0]!r} is no agent and none of the teams {teams}; {_REMEDY}"
            )
        means = {team: fmean(own.values()) for team, own in found.items()}
        sums = {team: math.fsum(own.values()) for team, own in found.items()}
        for a, b in combinations(found, 2):
            if (means[a] - means[b]) * (sums[a] - sums[b]) < 0:
                raise EnvError(
                    f"{gave}, by which {a!r} or {b!r} wins, depending on whether their agents' "
                    f"scores are summed or averaged; {_REMEDY}"
                )
        if len(means) > 1:
            self._counts["one score"] += len({key for own in found.values() for key in own}) == 1
            return means
        self._counts["lone score"] += any(score <= 0 for score in means.values())
        return dict.fromkeys(teams, 0.0) | means

    def _note_rewards(self, episode: Episode) -> None:
        self.decided_by["rewards"] += 1
        self._problem = self._problem or episode._problem
        totals = episode.returns.values()
        # What one team gains the others lose, in a game whose rewards are its result.
        self._counts["not zero-sum"] += abs(sum(totals)) > 1e-4 * sum(map(abs, totals))
        by_life = {life["return"] for life in episode.lives}
        self._counts["not shared"] += len(set(totals)) > 1 and len(by_life) != 1

    def warn(self) -> None:
        counts, name, by_rewards = self._counts, self._name, self.decided_by["rewards"]
        if counts["cut"] and self._default_cap:
            self.warn_once(
                "cut",
                f"{counts['cut']} episodes were cut at {self._default_cap} ticks; set max_ticks",
            )
        if counts["one score"]:
            self.warn_once(
                "one score",
                f"all teams share one score from outcome() of {name}, so every game is a draw",
            )
        if counts["lone score"]:
            self.warn_once(
                "lone score",
                f"outcome() of {name} scored one team only, at 0 or less; the others were given 0",
            )
        decided = (
            f"summed rewards decided {by_rewards} of {self.decided_by.total()} games of {name}"
        )
        if self._problem or (by_rewards and self.decided_by["env"]):
            self.warn_once("mixed", f"{decided}, since {self._problem or 'outcome() gave None'}")
        elif counts["not zero-sum"] and not counts["not shared"]:
            self.warn_once(
                "shared",
                f"{decided}, and all teams got the same reward in each; if they share one reward, "
                "they do not compete, and wins and ratings mean nothing: compare mean returns",
            )
        elif counts["not zero-sum"]:
            self.warn_once(
                "rewards",
                f"{decided}; they are not zero-sum, so they can name the wrong winner, and teams "
                "that share a reward do not compete at all. Give the env an outcome() method, or "
                "pass outcome=",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            kind = UserWarning if topic == "cut" else ResultWarning
            warnings.warn(message, kind, stacklevel=4)


def _checked(scores: object, episode: Episode) -> dict[str, float]:
    if isinstance(scores, Mapping):  # An agent that is its own team may be named by its int id.
        scores = {str(team): score for team, score in scores.items()}
    if not isinstance(scores, Mapping) or not all(
        isinstance(scores.get(team), numbers.Real | np.bool_) and math.isfinite(scores[team])
        for team in episode.returns
    ):
        raise SettingsError(
            f"outcome must give a finite score for each of {list(episode.returns)}, not {scores!r}"
        )
    return {team: float(scores[team]) for team in episode.returns}

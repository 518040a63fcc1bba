"""`eval_every`: evaluation during training, and the best checkpoint."""

import contextlib
import dataclasses
import os
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl.data.archive import NewerFormatError
from marl.errors import SettingsError, StorageError
from marl.evaluation.arena import Arena
from marl.evaluation.evaluate import Evaluation, play_against, play_alone, teams_against
from marl.evaluation.partners import own_random_streams
from marl.evaluation.players import UnknownPlayer, as_roster
from marl.evaluation.seating import Roster
from marl.policies.scripted import Random
from marl.runs.checkpoint_files import (
    Checkpoint,
    UnreadableError,
    read_checkpoint,
    write_checkpoint,
)
from marl.runs.checkpoints import stored_policies
from marl.runs.metric_lines import MetricLine, over_policies
from marl.runs.run_config import RunConfig, encode_run_config
from marl.runs.run_folder import RunFolder
from marl.sampling.actor_table import AnyPolicy
from marl.settings.base import suggestion
from marl.training.hooks import Hook, Metrics
from marl.training.rank_sync import RankSync
from marl.training.scheme import Scheme

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

_RETURNS = {"return": "mean_return", "episode_return": "episode_return", "population": "population"}
_WINS = {"win_rate": "win_rate", "draw_rate": "draw_rate", "games": "games"}

_CONDITIONS = ("seed", "max_ticks", "eval_episodes", "eval_against", "eval_greedy", "eval_metric")


class PeriodicEvaluation(Hook):
    """Copies of the policies play in new worlds, with the same seeds each time.

    The steps say when it is due, and the best checkpoint has its score, so neither is stored here.
    """

    every_rank = True

    def __init__(self, scheme: Scheme, rank_sync: RankSync, best: "BestCheckpoint | None") -> None:
        self._scheme, self._best, self._rank_sync = scheme, best, rank_sync
        config = scheme.launch.run_config
        seed = zlib.crc32(f"{config.run.seed} evaluation".encode())
        self._run = dataclasses.replace(config.run, seed=seed, ranks=1)
        self._arena = Arena(
            source=scheme.source,
            run=self._run,
            teams=config.teams,
            outcome=config.outcome,
            finds_partners=not scheme.is_league,  # A league keeps the teams that it began with.
            first_world=2 * config.run.num_envs,  # After training's worlds, and the payoff games'.
            keep_alive=rank_sync.keep_alive,
        )
        self._opponents: list[Roster] = []
        self._references: dict[str, str] = {}
        """The opponents' absolute paths, for a resume from another working directory."""
        self._steps, self._has_played = 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"references": self._references}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._references = dict(state["references"])

    def start(self, trainer: "Trainer") -> None:
        self._steps = trainer.steps
        self._rank_sync.on_first_rank(lambda: self._find_opponents(trainer.policies))

    def _find_opponents(self, policies: Mapping[str, AnyPolicy]) -> None:
        """Now, so that a mistake does not wait for the first evaluation."""
        # A league's games against itself measure nothing, so it always gets an opponent.
        names = self._run.eval_against or (("random",) if self._scheme.is_league else ())
        with own_random_streams(self._run.seed):
            self._opponents = [self._opponent(name) for name in names]
            for opponent in self._opponents:
                self._try(opponent, self._scheme.evaluated(policies))

    def _opponent(self, name: str) -> Roster:
        scheme, launch = self._scheme, self._scheme.launch
        known: dict[str, Any] = {**scheme.opponents(), **launch.eval_opponents}
        player = known.get(name, name)
        # A stored reference only says where a path was, so it runs no code that `name` would not.
        found = "" if "eval_against" in launch.settings_given else self._references.get(name, "")
        if name not in known and found.rpartition(":")[1:] == name.rpartition(":")[1:]:
            player = found or name
        elif name not in known and os.path.isdir(found):
            player = found
        try:
            opponent = as_roster(
                player, scheme.source, name=name, argument="eval_against", trust=launch.trust
            )
        except UnknownPlayer as error:
            again = "; if a resumed run had it as an object, pass eval_against to resume() again"
            raise SettingsError(f"{error}{suggestion(name, known) or again}") from None
        if opponent.reference and name not in known:
            self._references[name] = opponent.reference
        # A dict of policies may be named as this run's are.
        if opponent.assign is None and opponent.by_team and len(opponent) > 1:
            opponent = dataclasses.replace(opponent, assign=launch.run_config.assign)
        return opponent.without_fixed()

    def _try(self, opponent: Roster, own: Roster) -> None:
        """A few ticks against random play. Two teams' turns put the opponent on every team."""
        arena, layout = self._arena, self._arena.layout
        teams = teams_against(arena, opponent, own.own_teams(layout) or [*layout.teams])
        for team in teams[:2]:
            loop = arena.open_loop(Roster({"random": Random()}), opponent, team, episodes=1)
            with warnings.catch_warnings(action="ignore"), contextlib.closing(loop):
                for _ in range(2 * len(layout.teams) + 1):
                    if loop.episodes.running.any() or not loop.env_steps:
                        loop.tick()

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Metrics:
        before, self._steps, every = self._steps, trainer.steps, self._run.eval_every
        assert every is not None
        if self._steps // every == before // every and not before < self._run.steps <= self._steps:
            return {}
        started = time.perf_counter()
        results = self._rank_sync.on_first_rank(lambda: self._evaluate(trainer.policies))
        if self._best and results:
            self._best.consider(results, trainer.steps, trainer.policies)
        return {**results, "time/eval": time.perf_counter() - started}

    def _evaluate(self, policies: Mapping[str, AnyPolicy]) -> Metrics:
        with own_random_streams(self._run.seed, quiet=self._has_played):
            self._has_played = True
            roster = self._scheme.evaluated(policies).frozen()
            return self._against_opponents(roster) if self._opponents else self._alone(roster)

    def _alone(self, roster: Roster) -> Metrics:
        run = self._run
        result, episodes = play_alone(self._arena, roster, run.eval_episodes, run.eval_greedy)
        totals = [sum(episode.returns.values()) for episode in episodes]
        all_trained = all(life["policy"] in {*roster} - roster.fixed for life in result.lives)
        cancels = max(map(abs, totals)) < 1e-6
        if all_trained and cancels and any(life["return"] for life in result.lives):
            warnings.warn(
                "in evaluation the policies play each other and their returns add up to 0, which "
                "cannot show progress or the best checkpoint; set eval_against",
                stacklevel=2,
            )
        # One policy on every team wins whatever is not drawn, which says nothing.
        metrics = _metrics(result, roster, "", wins=len(result.win_rate) > 1)
        return metrics | {"eval/episode_return": sum(totals) / len(totals)}

    def _against_opponents(self, roster: Roster) -> Metrics:
        run, opponents = self._run, self._opponents
        pooled, each = play_against(
            self._arena, roster, opponents, run.eval_episodes, run.eval_greedy
        )
        metrics = _metrics(pooled, roster, "")
        for opponent, result in zip(opponents, each, strict=True):
            metrics |= _metrics(result, roster, f"against/{opponent.name}/")
        return metrics


def _metrics(result: Evaluation, roster: Roster, stem: str, wins: bool = True) -> Metrics:
    """Of the trainable policies. `lives` and `games` are the weights of the means."""
    columns = {key: getattr(result, name) for key, name in (_RETURNS | _WINS).items()}
    columns["lives"] = Counter(life["policy"] for life in result.lives)
    return {
        f"eval/{name}/{stem}{key}": values[name]
        for name in roster
        for key, values in columns.items()
        if name in values and name not in roster.fixed and (wins or key not in _WINS)
    }


class BestCheckpoint:
    """The score is stored inside the checkpoint, so that a kill cannot leave a stale one."""

    def __init__(self, folder: RunFolder, stored_config: Callable[[], RunConfig]) -> None:
        self._folder, self._stored_config = folder, stored_config

    def consider(self, results: MetricLine, steps: int, policies: Mapping[str, AnyPolicy]) -> None:
        """Keep the policies if their evaluation's `results` are the best so far."""
        run, settings = self._folder.checkpoint_home(), self._stored_config()
        config, metric = encode_run_config(settings), settings.run.eval_metric
        if not _keys(results, metric):
            warnings.warn(f"the evaluation gave no {metric} to judge by", stacklevel=2)
        if kept := _best_so_far(run):
            score = _score(results, metric, weighted=kept.state["weighted"])
            # After a resume with other conditions, the old score cannot be compared.
            if _conditions(kept.run_config) == _conditions(config) and kept.state["score"] >= score:
                return
        state = {"score": _score(results, metric, weighted=True), "weighted": True}
        checkpoint = Checkpoint(steps, config, stored_policies(policies), state)
        write_checkpoint(run, checkpoint, keep=1, best=True)


def _best_so_far(run: Path) -> Checkpoint | None:
    try:
        return read_checkpoint(run, with_state=["score", "weighted"], best=True)
    except (NewerFormatError, UnreadableError):
        raise
    except StorageError:  # There is none yet, or it is damaged.
        return None


def _score(results: MetricLine, metric: str, *, weighted: bool) -> list[float]:
    """The metric, then the return to break a tie. Earlier releases weighed policies equally."""
    keys = [_keys(results, name) for name in dict.fromkeys([metric, "return"])]
    line = results if weighted else {key: results[key] for own in keys for key in own}
    return [over_policies(line, own)[0] for own in keys]


def _keys(results: MetricLine, metric: str) -> list[str]:
    """Each trainable policy's "eval/<name>/<metric>", without those against single opponents."""
    keys = [key for key in results if key.endswith(f"/{metric}") and key != f"eval/{metric}"]
    against = tuple(f"{key.removesuffix(metric)}against/" for key in keys)
    return [key for key in keys if not key.startswith(against)]


def _conditions(config: Mapping[str, Any]) -> list[Any]:
    return [config["env"], config["env_args"], *map(config["run"]["fields"].get, _CONDITIONS)]

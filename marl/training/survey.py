"""A little random play, by which a run's default settings are chosen."""

import math
import random
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from marl.distributed.communicator import Communicator
from marl.errors import MarlError
from marl.evaluation.layout import starting_layout
from marl.sampling.episodes import Episodes
from marl.sampling.naming import Teams, identify
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.settings.task import Task
from marl.worlds import EnvSource, Worlds, open_worlds, trial
from marl.worlds.base import NO_WORLDS
from marl.worlds.child import START_SECONDS, Child, attempts
from marl.worlds.first_round import random_orders
from marl_envs.ticks import BORN, ENDED, TERMINATED, TRUNCATED, Tick

_MOST_TICKS, _ENOUGH_TICKS, _MOST_DECISIONS = 512, 200, 20_000
_ONLY_WORLD = np.zeros(1, np.int64)
Findings = Iterator[dict[str, Any]]
"""The fields of a Task, as they are known after each tick."""


def survey(
    source: EnvSource, run: RunSettings, teams: Naming | None = None, *, rivals: bool = False
) -> Task:
    """Plays one world from fixed seeds. With `rivals`, it also finds the size of the teams.

    A user's env plays in a child process, where it changes nothing that the run will see. A fault
    ends the survey early, and the run itself then meets and reports it.
    """
    play = partial(_play, run.max_ticks, teams, rivals)
    found: dict[str, Any] = {}
    if source.is_known_native:
        with warnings.catch_warnings(action="ignore"), suppress(MarlError):
            for so_far in play(source):
                found = so_far
    else:
        job = partial(_play_in_child, play, min(run.timeout, START_SECONDS))
        for ended in attempts(job, source, silent=True):
            found = ended.reply or found
            if not (ended.lacked_threads and (ended.hung or not found)):
                break
    return Task(steps=run.steps, warm_start=run.start_from is not None, **found)


def _play_in_child(
    play: Callable[[EnvSource], Findings], timeout: float, source: EnvSource, child: Child
) -> None:
    trial.divert_logs(child.folder)
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    child.end_after(trial.BLOCKED_SECONDS if child.lacks_threads else START_SECONDS)
    for so_far in play(source):
        child.reply(so_far)
        child.end_after(trial.BLOCKED_SECONDS if child.lacks_threads else timeout)


def _play(max_ticks: int | None, teams: Naming | None, rivals: bool, source: EnvSource) -> Findings:
    worlds = open_worlds(source, 1)
    with closing(worlds):
        naming = Teams(teams, worlds.teams)
        if not rivals:
            yield from _random_games(worlds, max_ticks, naming)
            return
        layout = starting_layout(worlds, Episodes(1, 0, 1, 0), naming, Communicator())
        members = Counter(starter.team for starter in layout.starters)
        for found in _random_games(worlds, max_ticks, naming):
            later = 1 if layout.solo else found["agents"] / len(members)
            yield found | {"team_size": max(later, *members.values())}


def _random_games(worlds: Worlds, max_ticks: int | None, naming: Teams) -> Findings:
    rng, lengths, movers, agents = np.random.default_rng(0), list[int](), list[int](), list[int]()
    tick, length, truncated = worlds.advance(NO_WORLDS, [], _ONLY_WORLD, _ONLY_WORLD), 0, 0
    dead, pays_the_dead = set[Hashable](), False
    shared, unequal, deaths = defaultdict[Hashable, set[float]](set), False, False
    while True:
        orders, length = random_orders(worlds, tick, rng), length + 1
        movers.append(sum(len(order.slot) for order in orders))
        agents.append(sum(int((group.flags & ENDED == 0).sum()) for group in tick.groups))
        shapes = [[leaf.shape or () for _, leaf in kind.obs.leaves] for kind in worlds.kinds]
        varies = any(len(rewards) > 1 for rewards in shared.values())
        yield {
            "agents": max(sum(agents) / len(agents), 1),
            "movers": max(sum(movers) / len(movers), 1),
            "turn_based": max(movers) <= 1,
            "ticks": sum(lengths) / len(lengths) if lengths else 2 * length,
            "time_limited": 2 * truncated > len(lengths),
            "inputs": max((sum(map(math.prod, each)) for each in shapes), default=1),
            "native": bool(worlds.teams),
            "pays_the_dead": pays_the_dead,
            "shared_reward": max(movers) > 1 and varies and not unequal,
            "deaths": deaths,
        }
        if sum(movers) > _MOST_DECISIONS or len(movers) > (
            _ENOUGH_TICKS if lengths else _MOST_TICKS
        ):
            return
        tick = worlds.advance(_ONLY_WORLD, orders, NO_WORLDS, NO_WORLDS)
        for team, rewards in () if unequal else _rewards_by_team(worlds, tick, naming).items():
            unequal |= len(set(rewards)) > 1
            shared[team].update(rewards[1:2])  # An agent that is alone shares nothing.
        deaths |= not len(tick.done) and any((x.flags & TERMINATED).any() for x in tick.groups)
        if worlds.teams:
            paid = {agent for _, agent, _ in tick.strays if (0, agent) not in tick.stillborn}
            pays_the_dead |= not dead.isdisjoint(paid)
            for group in tick.groups:
                dead.update(identify(worlds, group, (group.flags & ENDED).nonzero()[0], True)[0])
        if len(tick.done) or length == max_ticks:
            endings = (group.flags & (TERMINATED | TRUNCATED) for group in tick.groups)
            truncated += not len(tick.done) or any(TRUNCATED in flags for flags in endings)
            lengths, length = [*lengths, length], 0
            dead.clear()
            tick = worlds.advance(NO_WORLDS, [], _ONLY_WORLD, np.array([len(lengths) + 1]))


def _rewards_by_team(worlds: Worlds, tick: Tick, naming: Teams) -> dict[Hashable, list[float]]:
    """Without the newborn, who have earned nothing yet."""
    by_team: dict[Hashable, list[float]] = {}
    for group in tick.groups:
        older = np.flatnonzero(group.flags & BORN == 0)
        if naming.from_env and group.team is not None:
            teams = group.team[older].tolist()
        else:
            teams = map(naming.name_of, identify(worlds, group, older, True)[0])
        for team, reward in zip(teams, group.reward[older].tolist(), strict=True):
            by_team.setdefault(team, []).append(reward)
    return by_team

"""Works out the right rows of a timeline, and compares any collector's rows with them.

This is what the sampler is held to, so it must stay plain and share no code with it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from marl.errors import SettingsError
from marl.testing.playthrough import (
    NO_ACTION,
    OBSERVATION_FIELDS,
    STYLES,
    Playthrough,
    action_code,
    agent_id,
)
from marl.testing.script import Script
from marl.testing.timeline import Timeline

_ESSENTIAL = ("agent", "obs", "action", "reward", "next_obs", "terminated", "truncated")
_OPTIONAL = ("world", "episode", "life", "t", "info", "next_info")

Row = dict[str, Any]


@dataclass(frozen=True)
class RightRow:
    life: int
    t: int
    tick: int
    """When the decision is made."""
    next_tick: int
    """When `next_obs` is seen. Equal to `tick` if the life ends with no final observation."""
    closes: int
    """When the life next must act, or ends."""
    reward: float
    terminated: bool
    truncated: bool


def right_rows(script: Script) -> list[RightRow]:
    """One episode's rows, by life and then by time."""
    rows = []
    for index, life in enumerate(script.lives):
        decisions = [tick for tick in range(life.born, life.ended) if tick not in life.waits]
        for t, (tick, closes) in enumerate(pairwise([*decisions, life.ended])):
            last = closes == life.ended
            row = RightRow(
                life=index,
                t=t,
                tick=tick,
                next_tick=tick if last and not life.seen else closes,
                closes=closes,
                reward=sum(script.reward(index, paid) for paid in range(tick + 1, closes + 1)),
                terminated=last and life.terminated,
                truncated=last and not life.terminated,
            )
            rows.append(row)
    return rows


class _EpisodeKey(NamedTuple):
    """Tells the rows of one episode from those of the others."""

    world: Any
    episode: Any
    tag: int
    style: str

    def __str__(self) -> str:
        parts = {"world": self.world, "episode": self.episode, "tag": self.tag}
        return ", ".join(f"{name} {part}" for name, part in parts.items() if part is not None)


class _DifferenceError(Exception):
    pass


def assert_transitions(rows: Iterable[Any], timeline: Timeline, *, partial: bool = False) -> None:
    """Assert that these are the right rows for episodes of the timeline, in any order.

    A row is an object or a mapping with agent, obs, action, reward, next_obs, terminated and
    truncated. Where it has world, episode, life, t, info or next_info, those are checked too.

    Each world's last episode may be unfinished. At least one episode must be whole, or else a
    collector that loses every last row would pass; `partial=True` lifts that.
    """
    __tracebackhide__ = True
    if not isinstance(timeline, Timeline):
        raise SettingsError(f"expected the Timeline that the rows came from, not {timeline!r}")
    try:
        _compare([_fields(row) for row in rows], timeline._script, partial)
    except _DifferenceError as difference:
        raise AssertionError(f"{difference}\n  in {timeline!r}") from None


def _fields(row: Any) -> Row:
    names = _ESSENTIAL + _OPTIONAL
    if isinstance(row, Mapping):
        fields = {name: row[name] for name in names if name in row}
    else:
        fields = {name: getattr(row, name) for name in names if hasattr(row, name)}
    if missing := [name for name in _ESSENTIAL if name not in fields]:
        raise _DifferenceError(f"a row lacks {', '.join(missing)}: {row!r}")
    return dict.fromkeys(_OPTIONAL) | fields


def _compare(rows: list[Row], script: Script, partial: bool) -> None:
    right = sorted(right_rows(script), key=lambda row: (row.tick, row.life))
    if not rows:
        raise _DifferenceError(f"there are no rows, but an episode has {len(right)}")
    games: dict[_EpisodeKey, dict[tuple[int, int], list[Row]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for row in rows:
        game, life, tick = _identify(row, script)
        games[game][life, tick].append(row)
    unfinished = {}
    for game, found in games.items():
        if lacking := _compare_episode(game, found, right, script):
            unfinished[game] = _missing(game, lacking, script)
    _check_episodes(list(games), unfinished)
    if len(unfinished) == len(games) and not partial:
        raise _DifferenceError(
            f"{next(iter(unfinished.values()))}\n  No episode is whole. If the collector only "
            f"stopped early, collect {len(right)} rows per world or pass partial=True."
        )
    _check_life_numbers(games)


def _identify(row: Row, script: Script) -> tuple[_EpisodeKey, int, int]:
    obs = row["obs"]
    try:
        values = obs["observation"] if isinstance(obs, Mapping) else obs
        tag, style, life, tick = (int(value) for value in values[:4])
        if style >= 0 and 0 <= life < len(script.lives):
            return _EpisodeKey(row["world"], row["episode"], tag, STYLES[style]), life, tick
    except (TypeError, ValueError, LookupError, OverflowError):
        pass
    raise _DifferenceError(f"a row of {row['agent']!r} has an obs that no agent saw: {obs!r}")


def _where(game: _EpisodeKey, life: int, tick: int, script: Script) -> str:
    return f"{agent_id(script, script.lives[life].agent)!r} at tick {tick} (life {life}, {game})"


def _missing(game: _EpisodeKey, row: RightRow, script: Script) -> str:
    ending = " terminated" if row.terminated else " truncated" if row.truncated else ""
    where = _where(game, row.life, row.tick, script)
    return f"missing row: {where}, which closes{ending} at {row.closes} with reward {row.reward}"


def _compare_episode(
    game: _EpisodeKey,
    found: dict[tuple[int, int], list[Row]],
    right: list[RightRow],
    script: Script,
) -> RightRow | None:
    """Raise at the earliest difference. Returns the first row still to come, if any."""

    def closing_time(row: RightRow) -> tuple[int, int]:
        waits_for_turn = game.style == "aec" and not (row.terminated or row.truncated)
        return row.closes, row.life if waits_for_turn else -1

    expected = {(row.life, row.tick): row for row in right}
    reached = max((closing_time(expected[key]) for key in found if key in expected), default=(0, 0))
    playthrough = Playthrough(script, game.tag, game.style)
    last_actions: dict[int, float] = {}
    to_come = None
    for life, tick in sorted(expected.keys() | found.keys(), key=lambda key: key[::-1]):
        where, copies = _where(game, life, tick, script), found.get((life, tick), [])
        if (life, tick) not in expected:
            raise _DifferenceError(f"surplus row: {where}, where it makes no decision")
        row = expected[life, tick]
        if len(copies) > 1:
            raise _DifferenceError(
                f"duplicated row: {where} is there {len(copies)} times\n  Episodes that share a "
                "seed can be told apart only by the fields world and episode."
            )
        if copies:
            _compare_row(copies[0], row, playthrough, last_actions.get(life, NO_ACTION), where)
            last_actions[life] = action_code(copies[0]["action"])
        elif closing_time(row) <= reached:
            raise _DifferenceError(_missing(game, row, script))
        else:
            to_come = to_come or row
    return to_come


def _compare_row(
    row: Row, right: RightRow, playthrough: Playthrough, last_action: float, where: str
) -> None:
    life, space = right.life, playthrough.action_space(right.life)
    if not (
        _is_member(row["action"], space) and playthrough.allows(life, right.tick, row["action"])
    ):
        raise _DifferenceError(f"wrong action for {where}: {row['action']!r} was not allowed")
    echo = last_action if right.next_tick == right.tick else action_code(row["action"])
    expected = {
        "agent": agent_id(playthrough.script, playthrough.script.lives[life].agent),
        "obs": playthrough.observation(life, right.tick, last_action),
        "reward": right.reward,
        "terminated": right.terminated,
        "truncated": right.truncated,
        "next_obs": playthrough.observation(life, right.next_tick, echo),
        "t": right.t,
        "info": playthrough.info(life, right.tick),
        "next_info": playthrough.info(life, right.next_tick),
    }
    if right.terminated and right.next_tick == right.tick:
        # The env gave none, and nothing is bootstrapped from it: any filler will do.
        del expected["next_obs"], expected["next_info"]
    for name, value in expected.items():
        if (row[name] is None and name in _OPTIONAL) or _same(row[name], value):
            continue
        hint = ""
        if name.endswith("obs"):
            hint = f"\n  An observation is [{', '.join(OBSERVATION_FIELDS)}]."
        if name == "next_obs":
            hint += f" The row's action is {row['action']!r}."
        raise _DifferenceError(
            f"wrong {name} for {where}\n  expected {_show(value)}\n  got      {_show(row[name])}"
            + hint
        )


def _is_member(action: Any, space: Any) -> bool:
    values = np.asarray(action)
    if values.shape != space.shape or not np.can_cast(values.dtype, space.dtype, "same_kind"):
        return False
    return bool(space.contains(values.astype(space.dtype)))


def _same(got: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        if not isinstance(got, Mapping) or got.keys() != expected.keys():
            return False
        return all(_same(got[key], part) for key, part in expected.items())
    if isinstance(expected, np.ndarray):
        return np.array_equal(got, expected)
    if isinstance(expected, float):
        # A collector may add rewards up in float32.
        is_number = np.ndim(got) == 0 and np.asarray(got).dtype.kind in "iuf"
        return is_number and math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-6)
    return np.array_equal(np.array(got, object), np.array(expected, object))


def _show(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_show(part)}" for key, part in value.items()) + "}"
    return repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def _check_episodes(games: list[_EpisodeKey], unfinished: dict[_EpisodeKey, str]) -> None:
    by_world: dict[Hashable, list[_EpisodeKey]] = defaultdict(list)
    for game in games:
        by_world[game.world].append(game)
    for world, own in by_world.items():
        cut = [game for game in own if game in unfinished]
        if world is not None or len(own) == len({game.episode for game in own}):
            _check_episode_numbers(own, unfinished)
        if len(cut) > 1:
            hint = " Rows from several worlds need the field world." if world is None else ""
            raise _DifferenceError(
                f"{unfinished[cut[0]]}\n  Only a world's last episode may be unfinished.{hint}"
            )


def _check_episode_numbers(games: list[_EpisodeKey], unfinished: dict[_EpisodeKey, str]) -> None:
    numbered = sorted((game for game in games if game.episode is not None), key=lambda g: g.episode)
    for game, following in pairwise(numbered):
        if following.episode == game.episode:
            raise _DifferenceError(f"two episodes have one number: ({game}) and ({following})")
        if game in unfinished:
            raise _DifferenceError(unfinished[game])
        if following.episode != game.episode + 1:
            raise _DifferenceError(f"missing episode: the one after ({game}) has no rows")


def _check_life_numbers(games: Mapping[_EpisodeKey, dict[tuple[int, int], list[Row]]]) -> None:
    owners: dict[Any, tuple[_EpisodeKey, int]] = {}
    numbers: dict[tuple[_EpisodeKey, int], Any] = {}
    for game, found in games.items():
        for (life, tick), (row,) in found.items():
            if (number := row["life"]) is None:
                continue
            subject = f"wrong life for {row['agent']!r} at tick {tick} ({game}): {number!r}"
            if owners.setdefault(number, (game, life)) != (game, life):
                raise _DifferenceError(f"{subject} is also the number of another life")
            if numbers.setdefault((game, life), number) != number:
                raise _DifferenceError(f"{subject}, but {numbers[game, life]!r} in another row")

"""The bookkeeping of a tick, compiled.

A call of numpy costs as much for one agent as for hundreds, and these would take a hundred calls.
Each function takes a tick's entries or worlds, and then columns of `Lives` or `Episodes`.
"""

from typing import Any

from marl.data.batch import Array
from marl_envs.compiled import helper, kernel
from marl_envs.ticks import ACTS, BORN, ENDED, OBSERVED, TERMINATED, TRUNCATED

_checked = kernel(boundscheck=True, _nrt=False, no_cfunc_wrapper=True)
"""Seats come from the env's slots, so they are not trusted."""


@helper
def episode_seed(place: Any, keys: tuple[int, int]) -> Any:
    """Each step maps 31 bits to 31 bits one to one, so no two places share a seed."""
    for key in keys:
        place = ((place + key) % 2**31) * 0x45D9F3B % 2**31
        place ^= place >> 15
    return place


@_checked
def start_episodes(
    worlds: Array,
    first_world: int,
    total_worlds: int,
    keys: tuple[int, int],
    columns: tuple[Array, Array, Array, Array, Array, Array, Array],
    seeds: Array,
) -> None:
    """Clear these worlds' columns for their next episodes, and fill in `seeds`."""
    number, running, ticks, fingerprints, returns, present, census = columns
    for place in range(len(worlds)):
        world = worlds[place]
        number[world] += 1
        running[world], ticks[world], fingerprints[world] = True, 0, 0
        for team in range(returns.shape[1]):
            returns[world, team], present[world, team] = 0.0, False
            for part in range(census.shape[2]):
                census[world, team, part] = 0
        seeds[place] = episode_seed(number[world] * total_worlds + first_world + world, keys)


@_checked
def finish_episodes(
    worlds: Array, running: Array, returns: Array, ticks: Array, totals: Array
) -> None:
    for world in worlds:
        running[world] = False
        totals[0] += 1
        totals[2] += ticks[world]
        for team in range(returns.shape[1]):
            totals[1] += returns[world, team]


@_checked
def sort_entries(
    worlds: Array, slots: Array, flags: Array, num_worlds: int, found: Array
) -> tuple[int, int, int]:
    """Fill the rows of `found`: the seats, then the entries that are born, act and end.

    Returns the lengths of the last three.
    """
    born, acting, ended = 0, 0, 0
    for entry in range(len(flags)):
        # Slot-major, so that a growing population only appends seats.
        found[0, entry] = slots[entry] * num_worlds + worlds[entry]
        if flags[entry] & BORN:
            found[1, born], born = entry, born + 1
        if flags[entry] & ACTS:
            found[2, acting], acting = entry, acting + 1
        if flags[entry] & ENDED:
            found[3, ended], ended = entry, ended + 1
    return born, acting, ended


@_checked
def pay(
    seats: Array, rewards: Array, earned: Array, total: Array, team: Array, paid: Array
) -> None:
    """Add rewards to their lives, and to `paid` [worlds, teams]."""
    for entry in range(len(seats)):
        seat, reward = seats[entry], rewards[entry]
        earned[seat] += reward
        total[seat] += reward
        paid[seat % len(paid), team[seat] if paid.shape[1] > 1 else 0] += reward


@_checked
def count_lives(
    seats: Array,
    flags: Array,
    controller: Array,
    row: Array,
    t: Array,
    total: Array,
    number: int,
    due: Array,
) -> tuple[int, int, float, int, int, int]:
    """The fields of `LifeCounts` for the lives of the controller with this `number`.

    `due` is set where one needs a record, because it must act or it ends with a row open.
    """
    births, ended, returns, lengths, deaths, living = 0, 0, 0.0, 0, 0, 0
    for entry in range(len(seats)):
        seat, flag = seats[entry], flags[entry]
        own = controller[seat] == number
        due[entry] = own and (flag & ACTS != 0 or (flag & ENDED != 0 and row[seat] >= 0))
        if own and not flag & ENDED:
            living, births = living + 1, births + (flag & BORN != 0)
        elif own and not flag & BORN:
            ended, deaths = ended + 1, deaths + (flag & TERMINATED != 0)
            returns, lengths = returns + total[seat], lengths + t[seat]
    return births, ended, returns, lengths, deaths, living


@_checked
def close_rows(
    seats: Array,
    flags: Array,
    row: Array,
    earned: Array,
    start: int,
    columns: tuple[Array, Array, Array, Array],
) -> tuple[int, int]:
    """Make the records from `start` on these lives' open rows, and close their previous ones.

    Returns the rows that closed, and how many of their lives have no new observation.
    """
    (following, reward, terminated, truncated), closed, unseen = columns, 0, 0
    for entry in range(len(seats)):
        seat, flag = seats[entry], flags[entry]
        previous, row[seat] = row[seat], start + entry
        if previous >= 0:
            following[previous], reward[previous] = start + entry, earned[seat]
            terminated[previous] = flag & TERMINATED != 0
            truncated[previous] = flag & ENDED == TRUNCATED
            closed, unseen = closed + 1, unseen + (flag & OBSERVED == 0)
    return closed, unseen

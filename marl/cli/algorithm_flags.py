"""The flags of the chosen algorithm, built-in or a user's, and its settings from their values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from marl.algorithms import TORCH_FREE, find_algorithm, table_of
from marl.algorithms.base import Algorithm
from marl.cli.config import EXPLORATION, explores
from marl.cli.flags import Flag, flags_of, spelled
from marl.cli.own_code import takes_code, with_code
from marl.errors import SettingsError
from marl.settings.base import hints
from marl.settings.exploration import EpsilonGreedy


def _own_flags(algo: str) -> dict[str, Flag]:
    kind = find_algorithm(algo)
    flags = flags_of(kind)
    for name, hint in hints(kind).items():
        if takes_code(hint) and name not in flags and name not in hints(Algorithm):
            flags[name] = Flag(name, str, "", "A function or a class, as file.py:Name.")
    if explores(kind):
        for key, flag in flags_of(EpsilonGreedy, _default_exploration(kind)).items():
            flags[EXPLORATION[key]] = dataclasses.replace(flag, name=EXPLORATION[key])
    return {name: dataclasses.replace(flag, positional=False) for name, flag in flags.items()}


def _default_exploration(kind: type[Algorithm]) -> EpsilonGreedy:
    return getattr(kind, "exploration", None) or EpsilonGreedy()


def algorithm_flags(chosen: str) -> dict[str, Flag]:
    """The chosen one's, with those of the algorithms that are always listed."""
    owners: dict[str, dict[str, Flag]] = {}
    listed = TORCH_FREE if chosen.lower() in TORCH_FREE else (chosen, *TORCH_FREE)
    for algo in listed:
        for name, flag in _own_flags(algo).items():
            owners.setdefault(name, {})[table_of(algo)] = flag
    merged = {}
    for name, flags in owners.items():
        first = next(iter(flags.values()))
        only = "" if len(flags) == len(listed) else f"[{', '.join(flags)}] "
        default = first.default
        if any(flag.default != default for flag in flags.values()):
            default = ", ".join(f"{algo} {f.default}" for algo, f in flags.items() if f.default)
        merged[name] = dataclasses.replace(first, default=default, help=only + first.help)
    return merged


def make_algorithm(
    algo: str, preset: str | None, steps: int, values: Mapping[str, Any]
) -> Algorithm:
    own, kind = _own_flags(algo), find_algorithm(algo)
    for name in [name for name in values if name not in own]:
        if owners := [other for other in TORCH_FREE if name in _own_flags(other)]:
            raise SettingsError(
                f"{spelled(name)} is a setting of {' and '.join(owners)}, but the algorithm is "
                f"{algo}; leave it out, or use --algo {owners[0]}"
            )
    settings = with_code(kind, {name: values[name] for name in hints(kind) if name in values})
    exploration = {key: values[name] for key, name in EXPLORATION.items() if name in values}
    if exploration and explores(kind):
        changes = with_code(EpsilonGreedy, exploration)
        settings["exploration"] = dataclasses.replace(_default_exploration(kind), **changes)
    if preset is None:
        return kind.from_mapping(settings)
    if not hasattr(kind, preset):
        raise SettingsError(f"--preset {preset} is for ppo, but the algorithm is {algo}")
    made: Algorithm = getattr(kind, preset)(max(steps, 1), **settings)
    return made

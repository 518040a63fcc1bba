"""A folder of games as each policy's lives: whose they are, and which of them are held out."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from marl.data.batch import Array
from marl.data.genealogy import prefix
from marl.errors import SettingsError, StorageError
from marl.evaluation.layout import SHARED_SIDE
from marl.imitation.game_files import GameFile, file_paths
from marl.imitation.game_writer import check_same_env
from marl.sampling.assigners import variant
from marl.sampling.naming import check_naming, chosen_name, with_birth
from marl.settings.base import suggestion
from marl.settings.per_policy import Naming
from marl.worlds import Spaces

_ENOUGH_DECISIONS, _ENOUGH_GAMES = 20_000, 10
"""More than both are not held out, as they would only slow each test."""


@dataclass(frozen=True)
class Selection:
    """Some lives of one kind in one file."""

    file: GameFile
    kind: int
    lives: Array

    @property
    def spaces(self) -> Spaces:
        return self.file.kinds[self.kind].spaces

    @property
    def decisions(self) -> Array:
        counts: Array = self.file.kinds[self.kind].decisions[self.lives]
        return counts

    @property
    def games(self) -> Array:
        """The key of each life's game."""
        keys: Array = self.file.games[self.file.kinds[self.kind].game[self.lives]]
        return keys


def count_decisions(selections: Sequence[Selection]) -> int:
    return sum(int(selection.decisions.sum()) for selection in selections)


def read_folder(folder: Path) -> list[GameFile]:
    if not (files := [*map(GameFile.read, file_paths(folder))]):
        raise StorageError(f"there are no games in {folder}; `marl record` makes some")
    recordings: dict[str, list[GameFile]] = defaultdict(list)
    for file in files:
        recordings[file.recording].append(file)
    for own in recordings.values():
        check_same_env(files[0], (kind.spaces for file in own for kind in file.kinds), own[0].path)
    return files


def by_policy(
    files: Sequence[GameFile], wanted: Sequence[str], assign: Naming | None
) -> dict[str, list[Selection]]:
    """One policy for each pair of spaces, unless `assign` or the players set agents apart."""
    check_naming(assign, "assign")
    if with_birth(assign):
        raise SettingsError("recorded games keep no births, so assign must take the id alone")
    kinds = [(file, kind, lives) for file in files for kind, lives in enumerate(file.kinds)]
    seats = {
        seat: None for *_, lives in kinds for seat in zip(lives.player, lives.agent, strict=True)
    }
    names = _policy_names(_chosen(list(seats), wanted), {prefix(a) for _, a in seats}, assign)
    found: dict[str, list[Selection]] = defaultdict(list)
    for file, kind, lives in kinds:
        own = [names.get(seat) for seat in zip(lives.player, lives.agent, strict=True)]
        for name in filter(None, dict.fromkeys(own)):
            selection = Selection(file, kind, np.flatnonzero([each == name for each in own]))
            taken = name in found and found[name][0].spaces != lives.spaces
            found[variant(name, lives.spaces) if taken else name].append(selection)
    return found


Seat = tuple[str, Hashable]
"""A player, and an agent that it played."""


def _chosen(seats: Sequence[Seat], wanted: Sequence[str]) -> list[Seat]:
    players = dict.fromkeys(player for player, _ in seats)
    if not wanted:  # Opponents have their names in brackets.
        return [seat for seat in seats if not seat[0].startswith("(")] or list(seats)
    chosen = []
    for text in wanted:
        name = text if text in players else f"({text})"
        own = [seat for seat in seats if seat[0] == name]
        if not (own := own or [seat for seat in seats if fnmatchcase(str(seat[1]), text)]):
            raise SettingsError(
                f"the games have the players {list(players)}, and no player or agent "
                f"{text!r}{suggestion(text, players)}"
            )
        chosen += own
    return chosen


def _policy_names(
    seats: Sequence[Seat], prefixes: set[str], assign: Naming | None
) -> dict[Seat, str]:
    """As in a league if each player has played every side, and otherwise as in a Trainer."""
    played = {(player, prefix(agent)) for player, agent in seats}
    everywhere = len(played) == len({player for player, _ in seats}) * len(prefixes)
    shared = SHARED_SIDE if everywhere else None
    names = {
        (player, agent): chosen_name(assign, agent, "assign") or shared or prefix(agent)
        for player, agent in seats
    }
    for name in dict.fromkeys(names.values()):
        if len(mixed := sorted({seat[0] for seat in seats if names[seat] == name})) > 1:
            warnings.warn(
                f"the policy {name!r} imitates a mix of {mixed}; choose one with --player, or in "
                "Python with player=",
                stacklevel=4,
            )
    return names


def hold_out(
    selections: Sequence[Selection], share: float, seed: int
) -> tuple[list[Selection], list[Selection]]:
    """Whole games, since the rows of one game resemble each other. Repeats stay together."""
    sizes = Counter[int]()
    for selection in selections:
        for key, count in zip(selection.games.tolist(), selection.decisions.tolist(), strict=True):
            sizes[key] += count
    keys = np.random.default_rng(seed).permutation(sorted(sizes))
    enough = np.searchsorted(np.cumsum([sizes[key] for key in keys.tolist()]), _ENOUGH_DECISIONS)
    count = min(math.ceil(share * len(keys)), max(int(enough) + 1, _ENOUGH_GAMES), len(keys) - 1)
    fitted, held = list[Selection](), list[Selection]()
    for each in selections:
        is_held = np.isin(each.games, keys[:count])
        for side, lives in ((fitted, each.lives[~is_held]), (held, each.lives[is_held])):
            side += [Selection(each.file, each.kind, lives)] if len(lives) else []
    return fitted, held

"""Sorts the rows of a tick loop by game and by life, and writes them."""

import numbers
import secrets
import time
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.archive import why_unstorable, writing
from marl.data.batch import Array, objects, table_of
from marl.errors import StorageError
from marl.imitation.game_files import SUFFIX, GameFile, StoredLives, file_paths, joined
from marl.imitation.unfit_actions import why_forbidden
from marl.policies.distribution import full_mask
from marl.runs.checkpoint_files import Checkpoint
from marl.runs.trust import signatures
from marl.sampling.actor_table import Controller
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.encoding import UNSTORED, encode_argument
from marl.worlds import EnvSource, Spaces
from marl.worlds.masks import MASK_NAMES

_ROWS_PER_FILE = 16_384
"""A file is what a reader loads at once, and shuffles with others. No game is split for this."""
_MOST_INFO_VALUES = 256
_NUMERIC: Any = numbers.Real, np.bool_, np.ndarray, list, tuple
_NOT_INPUTS = {*MASK_NAMES, "parent"}
_KEPT = ("obs", "action", "reward", "terminated", "truncated", "life", "t", "agent", "info")

Columns = dict[str, Array]
Game = tuple[int, int]
"""Its world, and its episode there."""


def stored_settings(source: EnvSource | None, **rules: Any) -> dict[str, Any]:
    """What a clone needs to play as the games were played."""
    mask = source.mask.given if source and source.mask else None
    given = {"env_args": source.args if source else {}, "mask": mask, **rules}
    env = {"env": (source and source.reference) or dict(UNSTORED)}
    return env | {name: encode_argument(value) for name, value in given.items()}


class GameWriter:
    """Follows one loop at a time, whose actors all record."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._settings = folder, settings
        self._signatures = signatures(Checkpoint(0, settings, {}, {}))
        self._earlier = [GameFile.read(path) for path in file_paths(folder)[:1]]
        self._name = f"{time.time_ns():019d}-{secrets.token_hex(4)}"
        self._files: list[Path] = []
        self._forbidden: StorageError | None = None
        """About the first action that its mask forbids."""
        self._rows: dict[Game, list[tuple[Spaces, Columns]]] = defaultdict(list)
        self._finished: dict[Game, int] = {}
        """With their keys."""

    def tick(self, loop: RolloutLoop) -> None:
        running = loop.episodes.running.copy()
        loop.tick()
        if self._earlier:
            check_same_env(self._earlier[0], loop.worlds.kinds, f"env {loop.worlds.name}")
            self._earlier = []
        self._finish(loop, running & ~loop.episodes.running)

    def write_finished(self, loop: RolloutLoop) -> None:
        if self._finished:
            self._take_closed_rows(loop)
            self._write()

    def write_all(self, loop: RolloutLoop, *, goes_on: bool) -> None:
        """Running games too. Unless they go on, their lives are truncated."""
        self._take_closed_rows(loop)
        lives = loop.lives
        for controller in loop.actors.recording:
            assert controller.rows is not None
            seats = np.flatnonzero((lives.controller == controller.number) & (lives.row >= 0))
            columns, rows = controller.rows.save(), lives.row[seats]
            # A mover's row is its final one. Any other has been decided, and needs one after it.
            truncated = np.full(len(rows), not goes_on)
            self._keep(controller, columns, rows, reward=lives.earned[seats], truncated=truncated)
            if not goes_on:
                waiting = seats[columns["t"][rows] < lives.t[seats]]
                self._keep(controller, columns, lives.row[waiting], t=lives.t[waiting])
        self._finish(loop, loop.episodes.running)
        self._write()

    def delete_files(self) -> None:
        """Only those that this writer has made."""
        for path in self._files:
            with writing(path):
                path.unlink(missing_ok=True)
        self._files, self._forbidden = [], None

    def _finish(self, loop: RolloutLoop, chosen: Array) -> None:
        episodes = loop.episodes
        for world in np.flatnonzero(chosen).tolist():
            number = episodes.number.item(world)
            seed = episodes.seeds(np.array([world]), number).item()
            self._finished[world, number] = episodes.fingerprints.item(world) ^ seed

    def _take_closed_rows(self, loop: RolloutLoop) -> None:
        for controller, rollout in loop.cut().items():
            (table, rows), batch = table_of(rollout.batch), rollout.batch
            finals = table.columns["next"][rows[batch["terminated"] | batch["truncated"]]]
            self._keep(controller, table.columns, np.r_[rows, finals])

    def _keep(self, controller: Controller, table: Columns, rows: Array, **own: Array) -> None:
        if not len(rows):
            return
        columns = {name: table[name][rows] for name in _KEPT} | own
        mask = table["mask"][rows] if "mask" in table else None
        columns["mask"] = full_mask(mask, len(rows), controller.spaces.action)
        columns["player"] = objects([controller.name or "(random)"]).repeat(len(rows))
        places = np.stack([table["world"][rows], table["episode"][rows]], axis=1)
        games, game_of = np.unique(places, axis=0, return_inverse=True)
        by_game = np.split(np.argsort(game_of, kind="stable"), np.cumsum(np.bincount(game_of))[:-1])
        for (world, episode), part in zip(games.tolist(), by_game, strict=True):
            kept = {name: column[part] for name, column in columns.items()}
            self._rows[world, episode].append((controller.spaces, kept))

    def _write(self) -> None:
        kinds: dict[Spaces, list[Columns]] = defaultdict(list)
        keys, count, warned = list[int](), 0, self._forbidden
        for game in list(self._finished):
            for spaces, columns in self._rows.pop(game, ()):
                count += (rows := len(columns["t"]))
                kinds[spaces].append(columns | {"game": np.full(rows, len(keys))})
            keys.append(self._finished.pop(game))
            if count >= _ROWS_PER_FILE or not self._finished:
                self._write_file(keys, [_by_life(*kind) for kind in kinds.items()])
                kinds, keys, count = defaultdict(list), [], 0
        if self._forbidden is not warned:  # Last, since a warning may be set to raise.
            advice = "The games are kept, but imitating this player will need --skip-illegal"
            warnings.warn(f"{self._forbidden}. {advice}", stacklevel=1)

    def _write_file(self, keys: list[int], kinds: list[tuple[StoredLives, dict[str, Any]]]) -> None:
        if not (kinds := [(lives, rows) for lives, rows in kinds if len(lives.game)]):
            return
        path = self._folder / f"{self._name}-{len(self._files):06d}{SUFFIX}"
        lives = [lives for lives, _ in kinds]
        file = GameFile(path, self._name, self._settings, self._signatures, np.array(keys), lives)
        file.write([rows for _, rows in kinds])
        self._files.append(path)
        for kind, (_, rows) in enumerate(kinds):
            self._forbidden = self._forbidden or _first_forbidden(file, kind, rows)


def _first_forbidden(file: GameFile, kind: int, rows: Mapping[str, Any]) -> StorageError | None:
    lives = file.kinds[kind]
    codec, actions = lives.spaces.action, rows["action"]
    masks = codec.open_empty_masks(rows["mask"])
    allowed = codec.allows(masks, actions)
    allowed[lives.starts + lives.decisions] = True  # Final observations have no action.
    if allowed[row := int(allowed.argmin())]:
        return None
    return file.fault(kind, row, why_forbidden(codec, masks[row], actions[row]))


def check_same_env(first: GameFile, kinds: Iterable[Spaces], other: object) -> None:
    kinds = list(kinds)
    if kinds and {lives.spaces for lives in first.kinds}.isdisjoint(kinds):
        raise StorageError(
            f"{other} has {kinds[0]}, but {first.path}, from row 0 on, has "
            f"{first.kinds[0].spaces}. A folder holds the games of one env"
        )


def _by_life(spaces: Spaces, parts: Sequence[Columns]) -> tuple[StoredLives, dict[str, Any]]:
    columns = joined(parts)
    order = np.lexsort((columns["t"], columns["life"], columns["game"]))
    same = np.diff(columns["life"][order]) == 0
    # A life that has one row in a running game has not decided yet.
    order = order[np.r_[same, False] | np.r_[False, same]]
    columns = {name: column[order] for name, column in columns.items()}
    finals = np.flatnonzero(np.diff(columns["life"], append=-1))
    truncated = columns["truncated"][finals - 1] | columns["truncated"][finals]
    unfinished = np.where(truncated, "truncated", "continues")
    lives = StoredLives(
        spaces,
        game=columns["game"][finals],
        life=columns["life"][finals],
        decisions=np.diff(finals, prepend=-1) - 1,
        agent=[_storable_id(agent) for agent in columns["agent"][finals]],
        player=columns["player"][finals].tolist(),
        ending=np.where(columns["terminated"][finals - 1], "terminated", unfinished).tolist(),
    )
    columns["action"][finals] = columns["reward"][finals] = 0
    rows = {name: columns[name] for name in ("obs", "mask", "action", "reward")}
    return lives, rows | {"infos": _numeric_entries(columns["info"])}


def _storable_id(agent: Hashable) -> Hashable:
    return str(agent) if why_unstorable(agent) else agent


def _numeric_entries(infos: Iterable[Mapping[Any, Any]]) -> Columns:
    """Those that a network could take as inputs, each as [rows, size]. Absent or None is 0."""
    infos = [{key: value for key, value in info.items() if value is not None} for info in infos]
    found = {}
    for key in {key: None for info in infos for key in info if key not in _NOT_INPUTS}:
        rows = [row for row, info in enumerate(infos) if key in info]
        first = infos[rows[0]][key]
        if not (type(key) is str and isinstance(first, _NUMERIC)):
            continue
        try:
            if np.size(first) <= _MOST_INFO_VALUES:
                values = np.array([infos[row][key] for row in rows], np.float32)
                found[key] = np.zeros((len(infos), np.size(first)), np.float32)
                found[key][rows] = values.reshape(len(rows), -1)
        except (TypeError, ValueError):  # Text, or sizes that differ.
            found.pop(key, None)
    return found

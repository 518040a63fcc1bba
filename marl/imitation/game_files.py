"""The files of a folder of games. docs/imitation.md describes their format.

Each file stands alone and appears whole, so writers need no lock, and a kill damages nothing.
"""

import contextlib
import functools
import json
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.archive import read_archive, reading, write_archive
from marl.data.batch import Array
from marl.data.sequences import starts_of
from marl.errors import SettingsError, StorageError
from marl.worlds.codecs import ObsCodec, widened
from marl.worlds.codecs.parts import field
from marl.worlds.spaces import Spaces

SUFFIX = ".safetensors"
ENDINGS = ("terminated", "truncated", "continues")


@dataclass(frozen=True)
class StoredLives:
    """The lives of one file that have the same spaces.

    Each has a row for each of its decisions, then one for its final observation.
    """

    spaces: Spaces
    game: Array
    """Its place among the file's games."""
    life: Array
    """Its number within the game, by which a life that continues is found in the next file."""
    decisions: Array
    agent: list[Hashable]
    player: list[str]
    ending: list[str]

    @property
    def starts(self) -> Array:
        return starts_of(self.decisions + 1)


@dataclass(frozen=True)
class GameFile:
    """All but the rows."""

    path: Path
    recording: str
    """Shared by the files that one writer made."""
    settings: dict[str, Any]
    """The env and its rules, in the stored form of a run's."""
    signatures: list[str]
    games: Array
    """A key for each. It is equal for games with the same seed and the same actions."""
    kinds: list[StoredLives]

    def write(self, rows: list[dict[str, Any]]) -> None:
        """`rows` has the columns of each kind."""
        kinds = [vars(lives) | {"spaces": lives.spaces.description} for lives in self.kinds]
        head = {name: value for name, value in vars(self).items() if name != "path"}
        packed = [
            own | {"mask": np.packbits(own["mask"], axis=1), "mask_width": own["mask"].shape[1]}
            for own in rows
        ]
        write_archive(
            self.path,
            head | {"kinds": kinds, "rows": {str(kind): own for kind, own in enumerate(packed)}},
        )

    @classmethod
    def read(cls, path: Path) -> "GameFile":
        tree = read_archive(path, only={"rows": ()})
        with _well_formed(path):
            del tree["rows"]
            kinds = [
                StoredLives(**own | {"spaces": _spaces(json.dumps(own["spaces"]))})
                for own in tree["kinds"]
            ]
            file = cls(path, **tree | {"kinds": kinds, "settings": {**tree["settings"]}})
            if not kinds:
                raise ValueError("it has no lives")
            for lives in kinds:
                columns: list[Any] = [
                    lives.game,
                    lives.decisions,
                    lives.agent,
                    lives.player,
                    lives.ending,
                ]
                in_step = len({*map(len, columns)}) == 1 and lives.decisions.min() > 0
                named = {*lives.ending} <= {*ENDINGS} and {*map(type, lives.player)} == {str}
                if not (in_step and named and file.games[lives.game].dtype == np.int64):
                    raise ValueError("its table of lives is malformed")
        return file

    def read_rows(self, kind: int) -> dict[str, Any]:
        """The columns of one kind, checked against its spaces."""
        lives, tree = self.kinds[kind], read_archive(self.path, only={"rows": [str(kind)]})
        with _well_formed(self.path):
            rows: dict[str, Any] = tree["rows"][str(kind)]
            count, spaces = int(lives.decisions.sum()) + len(lives.decisions), lives.spaces
            width = rows.pop("mask_width")
            if width not in (spaces.action.mask_width, spaces.action.pair_mask_width):
                raise ValueError(f"its masks of {width} flags do not fit {spaces.action.space}")
            dtypes: dict[str, Any] = {
                "obs": spaces.obs.dtype,
                "action": spaces.action.dtype,
                "reward": np.float64,
            }
            for name, dtype in (dtypes | {"mask": (np.uint8, (-(-width // 8),))}).items():
                _check_layout(f"its column {name!r}", rows[name], count, np.dtype(dtype))
            for key, values in rows["infos"].items():
                _check_layout(
                    f"its info {key!r}", values, count, np.dtype(("f4", values.shape[1:]))
                )
            flags = np.unpackbits(rows["mask"], axis=1, count=width).view(np.bool_)
            rows["mask"] = spaces.action.open_empty_masks(flags)
            if _problem(spaces, rows, slice(None)):
                problems = (
                    (row, _problem(spaces, rows, slice(row, row + 1))) for row in range(count)
                )
                raise self.fault(kind, *next((row, text) for row, text in problems if text))
        return rows

    def fault(self, kind: int, row: int, problem: str) -> StorageError:
        lives = self.kinds[kind]
        life = int(np.searchsorted(lives.starts, row, side="right")) - 1
        return StorageError(
            f"{self.path}, row {row}{f' of kind {kind}' if len(self.kinds) > 1 else ''} (decision "
            f"{row - lives.starts[life]} of agent {lives.agent[life]!r}, played by "
            f"{lives.player[life]!r}): {problem}"
        )


def as_folder(path: object, argument: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path).strip():
        raise SettingsError(f"{argument} must name a folder, not {path!r:.100}")
    return Path(path).expanduser().absolute()


def file_paths(folder: Path) -> list[Path]:
    """Oldest first. Hidden files are drafts, or what a copy from a Mac leaves."""
    with reading(folder):
        return sorted(folder.glob(f"[!.]*{SUFFIX}"))


def joined(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The columns end to end. The parts are emptied, so that few rows are held twice."""
    width = max(part["mask"].shape[1] for part in parts)  # Only some may have legal pairs.
    for part in parts:
        part["mask"] = widened(part["mask"], width)
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}


@functools.lru_cache(256)
def _spaces(description: str) -> Spaces:
    return Spaces.from_description(json.loads(description))


@contextlib.contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise StorageError(f"{path} is damaged, or is no file of games: {error}") from error


def _check_layout(what: str, values: Array, count: int, dtype: np.dtype[Any]) -> None:
    if (values.dtype, values.shape) != (dtype.base, (count, *dtype.shape)):
        raise ValueError(
            f"{what} is {values.dtype} {list(values.shape)}, but its lives and spaces need "
            f"{dtype.base} {[count, *dtype.shape]}"
        )


def _problem(spaces: Spaces, rows: Mapping[str, Any], part: slice) -> str | None:
    """Why these rows cannot be learned from, if that is so."""
    if problem := _observation_problem(spaces.obs, rows["obs"][part]):
        return f"the observation {problem}"
    actions, codec = rows["action"][part], spaces.action
    for name, values in (("action", actions), ("reward", rows["reward"][part])):
        if not np.isfinite(values).all():
            return f"the {name} holds NaN or infinity"
    chosen = actions.reshape(len(actions), -1)[:, : len(codec.sizes)]
    if ((chosen % 1 != 0) | (chosen < 0) | (chosen >= codec.sizes)).any():
        return f"the action is outside its space {codec.space}"
    return None


def _observation_problem(codec: ObsCodec, rows: Array) -> str | None:
    for path, of_items in codec.items.items() if len(rows) else ():
        items = np.concatenate(field(rows, path))
        _check_layout("a list of items", items, len(items), of_items.dtype)
        if problem := _observation_problem(of_items, items):
            return problem
    return codec.problem(rows)

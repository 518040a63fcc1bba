"""Trees of plain values and arrays, as one safetensors file. Reading one never runs code.

The tensors' bytes go to and from the file a block at a time. safetensors' own `save` and
`get_tensor` would each hold two more copies of a replay.
"""

import contextlib
import itertools
import json
import math
import os
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from marl.data.batch import Array, objects
from marl.errors import MarlError, StorageError

FORMAT_VERSION = 4
_BLOCK_BYTES = 2**22
_DTYPES = {"BOOL": np.dtype(np.bool_)} | {
    f"{code[0].upper()}{8 * int(code[1])}": np.dtype(f"<{code}")
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
"""By their names in safetensors."""
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""What a tree of the wrong shape raises as it is read or upgraded."""


class NewerFormatError(StorageError):
    """The file is whole, but a later release wrote it."""


class UnstorableError(MarlError, TypeError):
    """A value is of a type that an archive cannot hold."""


class FirstRows(np.ndarray[Any, Any]):
    """The rows in use of a longer array, such as a ring that is not full yet.

    Only they are stored. `read_archive(full_length=True)` gives an array of the full length, so
    that the caller need not copy them into one.
    """

    full_length = 0

    @classmethod
    def of(cls, array: Array, rows: int) -> "FirstRows":
        first = array[:rows].view(cls)
        first.full_length = len(array)
        return first


def check_version(version: object, path: Path) -> int:
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{path} is damaged: it has no format version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, which is newer than this release of marl "
            f"reads ({FORMAT_VERSION}); upgrade marl-churn"
        )
    return version


def refuse_link(path: Path) -> None:
    """A run folder from someone else must not lead us to read or write other files.

    Nor to a pipe or a device, which would hang the reader.
    """
    with reading(path):
        if path.is_symlink():
            raise StorageError(
                f"{path} is a symbolic link; marl does not follow links in a run folder"
            )
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise StorageError(f"{path} is neither a regular file nor a folder")


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Name the file and the cause. Even `exists()` raises, for a name that is too long."""
    return _naming_faults("read", path)


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Name the file and the cause, such as a full disk, when a write fails."""
    return _naming_faults("write", path)


@contextlib.contextmanager
def _naming_faults(verb: str, path: Path) -> Iterator[None]:
    if "\0" in str(path):
        raise StorageError(f"cannot {verb} {str(path)!r}: a path cannot hold a null character")
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash, the file is either whole or as it was."""
    _write_chunks(path, [data])


def write_output(path: Path, data: bytes) -> None:
    """As `write_atomically`, for a path that the user chose, whose folder may not exist yet."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def _write_chunks(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(path):
        try:
            with temporary.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
            sync_folder(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Make a rename outlast a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts(folder: Path) -> None:
    """Delete what a kill during `write_atomically` leaves. Nobody may be writing there."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        with writing(draft):
            draft.unlink()


def why_unstorable(tree: Any) -> str | None:
    try:
        _flatten(tree, {})
    except UnstorableError as error:
        return str(error)
    return None


def write_archive(path: Path, tree: Any) -> None:
    """Raises UnstorableError, before anything is written, for a value that cannot be kept."""
    tensors: dict[str, _Tensor] = {}
    text = json.dumps(_flatten(tree, tensors))
    # The tree is a tensor because safetensors limits its header, which a large league outgrows.
    tensors["tree"] = _Tensor([np.frombuffer(text.encode(), np.uint8)])
    # Each tensor has its own checksum, so that a reader can leave the others unread.
    metadata, end = {"version": str(FORMAT_VERSION)}, 0
    header: dict[str, Any] = {"__metadata__": metadata}
    widest_first = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # To align.
    for name in widest_first:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        offsets = [end, end := end + dtype.itemsize * math.prod(shape)]
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
        metadata[f"crc32 {name}"] = f"{_checksum(name, dtype, shape, tensors[name].chunks()):08x}"
    head = json.dumps(header, separators=(",", ":")).encode()
    head += b" " * (-len(head) % 8)
    data = (chunk for name in widest_first for chunk in tensors[name].chunks())
    _write_chunks(path, itertools.chain([len(head).to_bytes(8, "little"), head], data))


def read_archive(
    path: Path,
    only: Mapping[str, Collection[str]] | None = None,
    full_length: bool = False,
    upgrade: Callable[[Any], None] | None = None,
) -> Any:
    """The tree. With `only={"a": ["b"]}`, `tree["a"]` has just "b", and its rest is never read.

    `upgrade` changes a tree of an earlier format in place.
    """
    refuse_link(path)
    if not path.is_file():
        raise StorageError(f"{path} is missing")
    try:
        # We open it first, as safetensors calls any file that it may not open "not found".
        # `safe_open` checks the header against the file's size, before we allocate by it.
        with reading(path), path.open("rb") as file, safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            version = check_version(int(metadata.get("version", 0)), path)
            reader = _Reader(file, metadata, full_length)
            stored = reader.stored_tree()
            for key, part in stored["dict"] if only else ():
                if only and key in only:
                    part["dict"] = [pair for pair in part["dict"] if pair[0] in only[key]]
            tree = reader.inflate(stored)
        if upgrade and version < FORMAT_VERSION:
            upgrade(tree)
        return tree
    except MemoryError as error:
        raise StorageError(f"{path} does not fit in memory: {error}") from error
    except (SafetensorError, *MALFORMED) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


@dataclass(frozen=True)
class _Tensor:
    """The numbers of one tensor, where they lie in memory: a field of some arrays, end to end."""

    arrays: Sequence[Array]
    fields: tuple[str, ...] = ()
    """The names that lead to it, if the arrays are structured."""

    def field(self, name: str) -> "_Tensor":
        return _Tensor(self.arrays, (*self.fields, name))

    def view(self, array: Array) -> Array:
        for name in self.fields:
            array = array[name]
        return array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.view(self.arrays[0]).dtype.newbyteorder("<")

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.view(self.arrays[0]).shape
        return first if len(self.arrays) == 1 else (sum(map(len, self.arrays)), *first[1:])

    def blocks(self) -> Iterator[Array]:
        for array in self.arrays:
            rows = np.atleast_1d(self.view(array))
            if rows.size:
                at_once = max(_BLOCK_BYTES // rows[:1].nbytes, 1)
                yield from (rows[at : at + at_once] for at in range(0, len(rows), at_once))

    def chunks(self) -> Iterator[memoryview]:
        dtype = self.dtype
        return (np.ascontiguousarray(block, dtype).reshape(-1).data for block in self.blocks())


def _checksum(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    chunks: Iterable[bytes | memoryview],
    start: int = 0,
) -> int:
    total = zlib.crc32(f"{name}{dtype}{shape}".encode(), start)
    for chunk in chunks:
        total = zlib.crc32(chunk, total)
    return total


def _flatten(value: Any, tensors: dict[str, _Tensor]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_flatten(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _flatten(list(value), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [_flatten([key, item], tensors) for key, item in value.items()]}
    if not isinstance(value, np.ndarray):
        raise UnstorableError(f"a {type(value).__name__} cannot be stored")
    stored = _flatten_array(_Tensor([np.asarray(value)]), tensors)
    return stored | {"full_length": value.full_length} if isinstance(value, FirstRows) else stored


def _flatten_array(array: _Tensor, tensors: dict[str, _Tensor]) -> dict[str, Any]:
    dtype = array.dtype
    if dtype.names is not None:
        fields = [[name, _flatten_array(array.field(name), tensors)] for name in dtype.names]
        return {"fields": fields, "shape": array.shape}
    if dtype.hasobject:
        cells = [cell for block in array.blocks() for cell in block.reshape(-1)]
        if not _can_join(cells):
            return {"cells": _flatten(cells, tensors), "shape": array.shape}
        # A Sequence's observations. With a tensor each, a replay would outgrow the header.
        lengths = _flatten(np.array([len(cell) for cell in cells]), tensors)
        joined = _flatten_array(_Tensor(cells), tensors)
        return {"joined": joined, "lengths": lengths, "shape": array.shape}
    if dtype not in _DTYPE_NAMES:
        raise UnstorableError(f"an array of {dtype} cannot be stored")
    tensors[name := str(len(tensors))] = array
    return {"array": name}


def _can_join(cells: list[Any]) -> bool:
    if not all(type(cell) is np.ndarray and cell.ndim for cell in cells):
        return False
    return (
        len({(cell.dtype, cell.shape[1:]) for cell in cells}) == 1 and not cells[0].dtype.hasobject
    )


class _Reader:
    """Reads the tensors that a part of a stored tree names, straight into their arrays."""

    def __init__(self, file: BinaryIO, metadata: Mapping[str, str], full_length: bool) -> None:
        self._file, self._metadata, self._full_length = file, metadata, full_length
        self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self._data_start = file.tell()
        del self._header["__metadata__"]
        if "crc32" in metadata:
            self._check_whole_file()

    def stored_tree(self) -> Any:
        """The tree without its arrays. No tensor may be named twice, as each use is allocated."""
        named = {"tree"}

        def check(node: dict[str, Any]) -> dict[str, Any]:
            if "array" in node:
                if node["array"] in named:
                    raise ValueError("it names one tensor twice")
                named.add(node["array"])
            return node

        return json.loads(self.inflate({"array": "tree"}).tobytes(), object_hook=check)

    def inflate(self, stored: Any) -> Any:
        match stored:
            case list():
                return [self.inflate(item) for item in stored]
            case {"dict": pairs}:
                return dict(self.inflate(pairs))
            case {"tuple": items}:
                return tuple(self.inflate(items))
            case dict():
                dtype, shape = self._layout(stored)
                if self._full_length and stored.get("full_length"):
                    whole = np.zeros((stored["full_length"], *shape[1:]), dtype)
                    in_use = whole[: shape[0]]
                else:
                    whole = in_use = np.zeros(shape, dtype)
                self._fill(_Tensor([in_use]), stored)
                return whole
        return stored

    def _layout(self, stored: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """A stored array's dtype and shape, which must fit what the file holds."""
        if "array" in stored:
            entry = self._header[stored["array"]]
            return _DTYPES[entry["dtype"]], tuple(entry["shape"])
        shape = tuple(stored["shape"])
        dtype: np.dtype[Any]
        if "fields" in stored:
            fields = [(name, *self._layout(field)) for name, field in stored["fields"]]
            dtype = np.dtype([(name, kind, own[len(shape) :]) for name, kind, own in fields])
            fits = all(own[: len(shape)] == shape for *_, own in fields)
        else:
            cells = (
                (len(stored["cells"]),) if "cells" in stored else self._layout(stored["lengths"])[1]
            )
            dtype, fits = np.dtype(object), cells == (math.prod(shape),)
        if not fits:
            raise ValueError("an array's shape does not fit its data")
        return dtype, shape

    def _fill(self, target: _Tensor, stored: Any) -> None:
        match stored:
            case {"array": name}:
                found = _checksum(name, target.dtype, target.shape, self._read_into(target, name))
                if (
                    "crc32" not in self._metadata
                    and f"{found:08x}" != self._metadata[f"crc32 {name}"]
                ):
                    raise ValueError("its checksum does not match")
            case {"fields": fields}:
                for name, field in fields:
                    self._fill(target.field(name), field)
            case _:
                cells = self.inflate(stored["cells"]) if "cells" in stored else self._split(stored)
                target.view(target.arrays[0])[...] = objects(cells).reshape(target.shape)

    def _split(self, stored: Any) -> list[Array]:
        """An array for each cell. Views of one would keep it all until the last is dropped."""
        lengths = self.inflate(stored["lengths"]).tolist()
        dtype, shape = self._layout(stored["joined"])
        if sum(lengths) != shape[0] or min(lengths) < 0:
            raise ValueError("an array's shape does not fit its data")
        cells = [np.zeros((length, *shape[1:]), dtype) for length in lengths]
        self._fill(_Tensor(cells), stored["joined"])
        return cells

    def _read_into(self, target: _Tensor, name: str) -> Iterator[bytes]:
        self._file.seek(self._data_start + self._header[name]["data_offsets"][0])
        for block in target.blocks():
            chunk = self._file.read(block.nbytes)
            block[...] = np.frombuffer(chunk, block.dtype).reshape(block.shape)
            yield chunk

    def _check_whole_file(self) -> None:
        """Formats 1 and 2 have one checksum for all tensors, so all are read, block by block."""
        total = 0
        for name in sorted(self._header):
            dtype, shape = self._layout({"array": name})
            start, end = self._header[name]["data_offsets"]
            self._file.seek(self._data_start + start)
            sizes = (min(_BLOCK_BYTES, end - at) for at in range(start, end, _BLOCK_BYTES))
            total = _checksum(name, dtype, shape, map(self._file.read, sizes), total)
        if f"{total:08x}" != self._metadata["crc32"]:
            raise ValueError("its checksum does not match")

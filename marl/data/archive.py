"""Trees of plain values and arrays, as one safetensors file. Reading one never runs code."""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from marl.data.batch import Array, objects
from marl.errors import MarlError, StorageError

FORMAT_VERSION = 2


class NewerFormatError(StorageError):
    """The file is whole, but a later release wrote it."""


class UnstorableError(MarlError, TypeError):
    """A value is of a type that an archive cannot hold."""


def check_version(version: object, path: Path) -> None:
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{path} is damaged: it has no format version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, which is newer than this release of marl "
            f"reads ({FORMAT_VERSION}); upgrade marl-churn"
        )


def refuse_link(path: Path) -> None:
    """A run folder from someone else must not lead us to read or write other files."""
    with reading(path):
        if path.is_symlink():
            raise StorageError(
                f"{path} is a symbolic link; marl does not follow links in a run folder"
            )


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


def write_atomically(path: Path, *chunks: bytes) -> None:
    """After a crash, the file is either whole or as it was."""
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
    arrays: dict[str, Array] = {}
    text = json.dumps(_flatten(tree, arrays))
    # The tree is a tensor because safetensors limits its header, which a large league outgrows.
    arrays["tree"] = np.frombuffer(text.encode(), np.uint8)
    metadata = {"version": str(FORMAT_VERSION), "crc32": _checksum(arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_archive(path: Path) -> Any:
    refuse_link(path)
    if not path.is_file():
        raise StorageError(f"{path} is missing")
    with reading(path):  # safetensors calls any file that it may not open "not found".
        path.open("rb").close()
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            check_version(int(metadata.get("version", 0)), path)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        if _checksum(arrays) != metadata["crc32"]:
            raise ValueError("its checksum does not match")
        return _inflate(json.loads(arrays["tree"].tobytes()), arrays)
    except StorageError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def _checksum(arrays: Mapping[str, Array]) -> str:
    total = 0
    for name in sorted(arrays):
        array = arrays[name]
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _flatten(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_flatten(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _flatten(list(value), arrays)}
    if isinstance(value, Mapping):
        return {"dict": [_flatten([key, item], arrays) for key, item in value.items()]}
    if not isinstance(value, np.ndarray):
        raise UnstorableError(f"a {type(value).__name__} cannot be stored")
    if value.dtype.names is not None:
        fields = [[name, _flatten(value[name], arrays)] for name in value.dtype.names]
        return {"fields": fields, "shape": value.shape}
    if value.dtype == object:
        return {"cells": _flatten(list(value.reshape(-1)), arrays), "shape": value.shape}
    if value.dtype.kind not in "biuf":
        raise UnstorableError(f"an array of {value.dtype} cannot be stored")
    arrays[name := str(len(arrays))] = np.asarray(value, order="C")
    return {"array": name}


def _inflate(stored: Any, arrays: Mapping[str, Array]) -> Any:
    match stored:
        case list():
            return [_inflate(item, arrays) for item in stored]
        case {"array": name}:
            return arrays[name]
        case {"dict": pairs}:
            return dict(_inflate(pairs, arrays))
        case {"tuple": items}:
            return tuple(_inflate(items, arrays))
        case {"cells": cells, "shape": shape}:
            return objects(_inflate(cells, arrays)).reshape(shape)
        case {"fields": fields, "shape": shape}:
            parts = _inflate(fields, arrays)
            layout = [(name, part.dtype, part.shape[len(shape) :]) for name, part in parts]
            rows = np.zeros(shape, layout)
            for name, part in parts:
                rows[name] = part
            return rows
    return stored

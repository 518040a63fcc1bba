import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import marl
from marl.data import archive
from marl.data.archive import FirstRows, read_archive, write_archive
from marl.data.batch import objects

ITEM = np.dtype([("at", np.float32, (2,)), ("kind", [("team", np.int8), ("alive", np.bool_)])])
MEGABYTE = 2**20


def items(count, rng):
    made = np.zeros(count, ITEM)
    made["at"], made["kind"]["team"] = rng.random((count, 2)), rng.integers(9, size=count)
    return made


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        for name in wanted.dtype.names or ():
            assert_same(found[name], wanted[name])
        for pair in zip(found.flat, wanted.flat, strict=True) if not wanted.dtype.names else ():
            assert_same(*pair)
    else:
        assert found == wanted


def peak_memory(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_kind_of_array_comes_back_as_it_was(tmp_path):
    rng = np.random.default_rng(0)
    mixed = np.zeros(3, [("own", np.float16, (2,)), ("others", object)])
    mixed["own"], mixed["others"] = rng.random((3, 2)), objects([items(n, rng) for n in (2, 0, 1)])
    tree = {
        "single": np.array(2.5),
        "empty": np.zeros((0, 3), np.uint16),
        "no columns": np.zeros((3, 0)),
        "strided": rng.random((4, 6)).T[::2],
        "structured": items(6, rng).reshape(2, 3),
        "sequences": objects([rng.random((n, 2)) for n in (0, 3, 1, 2)]).reshape(2, 2),
        "one sequence": objects([np.arange(3)]),
        "mixed": mixed,
        "cells": objects([None, "a", np.arange(2), np.ones(2, bool)]),
        "no cells": objects([]),
    }
    write_archive(tmp_path / "file", tree)
    found = read_archive(tmp_path / "file")
    for name, wanted in tree.items():
        assert_same(found[name], wanted)
    by_the_library = safetensors.numpy.load_file(tmp_path / "file")
    assert any(np.array_equal(each, tree["strided"]) for each in by_the_library.values())


@pytest.mark.parametrize("kind", ["plain", "structured", "sequences"])
def test_a_large_array_is_written_and_read_without_a_copy(tmp_path, kind):
    ring = np.ones((800, MEGABYTE // 16), np.uint8)
    if kind == "structured":
        ring = ring.view([("left", np.uint8, (2**15,)), ("right", np.uint8, (2**15,))])[:, 0]
    elif kind == "sequences":
        ring = objects(list(ring))
    _, writing = peak_memory(lambda: write_archive(tmp_path / "file", FirstRows.of(ring, 799)))
    found, reading = peak_memory(lambda: read_archive(tmp_path / "file", full_length=True))
    assert writing < 10 * MEGABYTE
    assert reading < (50 + 10) * MEGABYTE
    assert len(found) == 800
    assert np.array_equal(found[798], ring[798])
    assert len(read_archive(tmp_path / "file")) == 799


def test_what_is_not_asked_for_is_not_read_and_what_is_read_is_checked(tmp_path):
    path, replay = tmp_path / "file", np.full(100, 77, np.uint8)
    write_archive(path, {"steps": 3, "state": {"pool": np.arange(4), "replay": replay}})
    path.write_bytes(path.read_bytes().replace(replay.tobytes(), bytes(100)))
    found = read_archive(path, only={"state": ["pool"]})
    assert (found["steps"], list(found["state"])) == (3, ["pool"])
    assert found["state"]["pool"].tolist() == [0, 1, 2, 3]
    with pytest.raises(marl.StorageError, match="checksum"):
        read_archive(path, only={"state": ["replay"]})


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "file")
    with pytest.raises(marl.StorageError, match="neither a regular file"):
        read_archive(tmp_path / "file")


def test_a_tree_that_names_one_tensor_twice_is_refused(tmp_path, monkeypatch):
    def twice(tree, tensors):
        monkeypatch.undo()
        return [archive._flatten(tree, tensors)] * 2

    monkeypatch.setattr(archive, "_flatten", twice)
    write_archive(tmp_path / "file", np.arange(3))
    with pytest.raises(marl.StorageError, match="names one tensor twice"):
        read_archive(tmp_path / "file")


def test_a_fault_of_the_disk_is_not_called_damage(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    write_archive(tmp_path / "file", {"a": np.arange(3)})
    monkeypatch.setattr(archive._Reader, "_read_into", fail)
    with pytest.raises(marl.StorageError, match=r"^cannot read .*file: Input/output") as caught:
        read_archive(tmp_path / "file")
    assert caught.value.__cause__.errno == 5

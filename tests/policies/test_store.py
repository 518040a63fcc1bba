import gc
import json
import shutil
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from gymnasium import spaces

import marl
from marl.policies import store_index
from tests.training.envs import Arena
from tests.training.runs import NEWER, QUICK, SMALL, contents, flip_a_bit, make_newer, weights


def network(seed=0, net=SMALL["net"]):
    return marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), net, seed=seed)


def same(first, second):
    return weights({"": first}) == weights({"": second})


def filled(path, names, capacity=2):
    store = marl.PolicyStore(path, capacity)
    for seed, name in enumerate(names):
        store.add(name, network(seed))
    return store


def traffic(store):
    return store.stats.loads, store.stats.hits, store.stats.writes


def file_of(path, name):
    lines = map(json.loads, (path / "index.jsonl").read_text().splitlines())
    return next(path / f"{line['file']}.safetensors" for line in lines if line.get("add") == name)


def test_the_least_recently_used_is_evicted_without_a_write(tmp_path):
    store = filled(tmp_path, "ABC")
    before, evicted = contents(tmp_path), weakref.ref(store["B"])
    for name in "ACAA":
        store[name]
    assert traffic(store) == (3, 2, 3)
    gc.collect()
    assert evicted() is None
    assert contents(tmp_path) == before


def test_a_deletion_does_not_upset_eviction(tmp_path):
    store = filled(tmp_path, "AB")
    store["A"], store["B"]
    del store["A"]
    for name in "CD":
        store.add(name, network(9))
        store[name]
    assert same(store["B"], network(1))
    assert traffic(store) == (5, 0, 4)
    assert list(store) == ["B", "C", "D"]
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_listing_reads_no_snapshot(tmp_path):
    filled(tmp_path, "ABC")
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    store = marl.PolicyStore(tmp_path)
    assert (len(store), list(store), "A" in store, 7 in store) == (3, list("ABC"), True, False)
    assert traffic(store) == (0, 0, 0)


def test_a_snapshot_never_changes_in_any_process(tmp_path, processes):
    def copy_and_delete():
        store = marl.PolicyStore(tmp_path)
        store.add("copy", store["red"])
        del store["old"]

    store = filled(tmp_path, ["old"])
    net = marl.Net(hidden=(8,), normalise="always")
    with marl.Trainer(Arena, QUICK, **SMALL | {"net": net}) as trainer:
        trainer.train(1)
        then = trainer.policies["red"].probabilities([0.5, 0.1]).tolist()
        store.add("red", trainer.policies["red"])
        trainer.train(100)
        assert trainer.policies["red"].probabilities([0.5, 0.1]).tolist() != then
    processes.run(copy_and_delete).result()
    assert list(store) == ["red", "copy"]
    for name in store:
        assert store[name].probabilities([0.5, 0.1]).tolist() == then
        assert not any(parameter.requires_grad for parameter in store[name].parameters())
    with pytest.raises(marl.SettingsError, match="never change"):
        store.add("red", network())


def test_a_name_that_another_store_reuses_is_not_served_from_the_cache(tmp_path):
    store, other = filled(tmp_path, "A"), marl.PolicyStore(tmp_path)
    store["A"]
    del other["A"]
    other.add("A", network(5))
    assert same(store["A"], network(5))


def test_writers_at_once_lose_nothing_and_one_gets_a_contested_name(tmp_path):
    def write(writer):
        store = marl.PolicyStore(tmp_path)
        for number in range(10):
            store.add(f"{writer}-{number}", policy)
            try:
                store.add(str(number), policy)
            except marl.SettingsError:
                refused.append(number)

    policy, refused = network(), []
    threads = [threading.Thread(target=write, args=(writer,)) for writer in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(marl.PolicyStore(tmp_path)) == len(list(tmp_path.glob("*.safetensors"))) == 40
    assert sorted(refused) == sorted([*range(10)] * 2)


def test_names_are_data(tmp_path):
    names = ["../up", str(tmp_path / "abs"), "a/b", "a", "A", ".", "CON", "x" * 5000]
    names += ["line\nbreak", "nul\0", "é", "e\u0301", "\ud800", "index.jsonl", '"}']
    filled(tmp_path / "pool", names)
    store = marl.PolicyStore(tmp_path / "pool")
    assert list(store) == names
    assert all(same(store[name], network(seed)) for seed, name in enumerate(names))
    assert {path.parent for path in tmp_path.rglob("*")} == {tmp_path, tmp_path / "pool"}


def test_pinned_snapshots_stay_and_are_limited_by_capacity(tmp_path):
    store = filled(tmp_path, "ABCD")
    pinned = store.pin("A")
    store["B"], store["C"], store.pin("D")
    assert store["A"] is pinned
    with pytest.raises(marl.SettingsError, match="all 2 places"):
        store.pin("B")
    with pytest.raises(marl.SettingsError, match="running game"):
        del store["A"]
    store.unpin("A")
    del store["A"]


def test_adding_does_the_same_work_in_a_pool_of_10_as_of_10_000(tmp_path):
    def calls_to_add(size):
        path, calls = tmp_path / str(size), []
        path.mkdir()
        line = {"version": 1, "file": "0" * 32, "spaces": ""}
        lines = (json.dumps(line | {"add": f"old{number}"}) + "\n" for number in range(size))
        (path / "index.jsonl").write_text("".join(lines))
        store, policy = filled(path, ["warm"]), network()
        before = (path / "index.jsonl").read_bytes()
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            store.add("new", policy)
        finally:
            sys.setprofile(None)
        assert len(store) == size + 2
        assert (path / "index.jsonl").read_bytes().startswith(before)
        return len(calls)

    assert calls_to_add(10_000) < 1.5 * calls_to_add(10)


def test_a_torn_index_line_is_ignored_and_then_replaced(tmp_path):
    filled(tmp_path, "AB")
    index = tmp_path / "index.jsonl"
    index.write_bytes(index.read_bytes()[:-20])
    store = marl.PolicyStore(tmp_path)
    assert list(store) == ["A"]
    store.add("B", network(7))
    assert same(marl.PolicyStore(tmp_path)["B"], network(7))


def test_a_store_follows_a_folder_that_was_emptied_or_replaced(tmp_path):
    store = filled(tmp_path / "pool", "AB")
    assert len(store) == 2
    shutil.rmtree(tmp_path / "pool")
    filled(tmp_path / "pool", "XYZ")
    assert list(store) == list("XYZ")
    shutil.rmtree(tmp_path / "pool")
    store.add("A", network())
    assert list(marl.PolicyStore(tmp_path / "pool")) == ["A"]


@pytest.mark.parametrize(
    "line", [b"\xff\0", b"[]", b'{"version": 1, "add": "X", "file": "../x", "spaces": ""}']
)
def test_a_damaged_index_line_is_named(tmp_path, line):
    filled(tmp_path, "A")
    with (tmp_path / "index.jsonl").open("ab") as index:
        index.write(line + b"\n")
    with pytest.raises(marl.StorageError, match=r"index\.jsonl is damaged in line 2"):
        marl.PolicyStore(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (flip_a_bit, "is damaged"),
        (lambda file: torch.save(network().state_dict(), file), "is damaged"),
        (lambda file: shutil.copy(file_of(file.parent, "B"), file), "not the snapshot 'A'"),
        (lambda file: file.symlink_to(file.rename(file.parents[1] / "away")), "symbolic link"),
        (make_newer, f"format version {NEWER}.*upgrade"),
    ],
)
def test_a_bad_snapshot_is_named_and_harms_no_other(tmp_path, damage, message):
    store = filled(tmp_path / "pool", "AB")
    damage(file_of(store.path, "A"))
    with pytest.raises(marl.StorageError, match=message):
        store["A"]
    assert same(store["B"], network(1))
    del store["A"]
    assert list(store) == ["B"]


@pytest.mark.parametrize("spared", [0, 2])
def test_a_full_disk_leaves_the_store_whole(tmp_path, monkeypatch, spared):
    def fsync(descriptor):
        if next(calls) == spared:
            raise OSError(28, "No space left on device")

    store, calls = filled(tmp_path, "A"), iter(range(9))
    monkeypatch.setattr(store_index.os, "fsync", fsync)
    with pytest.raises(marl.StorageError, match="No space left"):
        store.add("B", network())
    fresh = marl.PolicyStore(tmp_path)
    assert len([fresh[name] for name in fresh]) == len(list(tmp_path.glob("*.safetensors")))
    assert not list(tmp_path.glob(".*"))


def test_an_own_encoder_must_be_given_again(tmp_path):
    net = marl.Net(encoder=lambda space: torch.nn.Linear(2, 4))
    store = marl.PolicyStore(tmp_path)
    store.add("own", policy := network(net=net))
    assert same(store["own"], policy)
    with pytest.raises(marl.SettingsError, match="own encoder"):
        marl.PolicyStore(tmp_path)["own"]
    assert same(marl.PolicyStore(tmp_path, net=net)["own"], policy)


def test_mistakes_are_named(tmp_path):
    store = filled(tmp_path, ["champion"])
    with pytest.raises(KeyError, match="did you mean 'champion'"):
        store["champoin"]
    for name, policy in ((7, network()), ("", network()), ("bot", marl.Random())):
        with pytest.raises(marl.SettingsError):
            store.add(name, policy)
    with pytest.raises(marl.SettingsError, match="capacity"):
        marl.PolicyStore(tmp_path, 0)
    with pytest.raises(marl.StorageError, match="needs a folder"):
        marl.PolicyStore(tmp_path / "index.jsonl")
    assert not marl.PolicyStore(tmp_path / "absent") and not (tmp_path / "absent").exists()

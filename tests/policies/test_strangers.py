"""What `marl.load`, the store and `start_from` do with a folder that someone else has made."""

import os
import tracemalloc
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.overrides import TorchFunctionMode

import marl
from marl.data.archive import read_archive, write_archive
from marl.settings import signature
from marl.settings.encoding import code_location, encode, encode_argument
from tests.policies.helpers import FOUR, UNIT_BOX, weights

BUILT = []


class Encoder(nn.Linear):
    def __init__(self, width=3):
        super().__init__(5, width)
        BUILT.append(width)


def encoder():
    return Encoder()


class Subclass(marl.Policy):
    def __init__(self, *spaces, note="", seed=0):
        super().__init__(*spaces, seed=seed)
        BUILT.append(note)


@dataclass(frozen=True, kw_only=True)
class OwnNet(marl.Net):
    def __post_init__(self):
        BUILT.append("settings")


class OwnNetwork(marl.Network):
    def __init__(self, spec, note=""):
        super().__init__()
        self.layer = nn.Linear(5, spec.logits)
        BUILT.append(note)

    def forward(self, inputs, state):
        return marl.Outputs(inputs["obs"], self.layer(inputs["obs"]))


class OfSpace(Encoder):
    def __init__(self, obs_space, width=3):
        super().__init__(width)


class OfAnnotatedSpace(Encoder):
    def __init__(self, seen: Box):
        super().__init__()


class OfWorkspace(Encoder):
    def __init__(self, workspace):
        super().__init__()


FOR_THEIR_ROLE = {
    "network": lambda: marl.Policy(UNIT_BOX, FOUR, OwnNetwork),
    "encoder": lambda: marl.Policy(UNIT_BOX, FOUR, marl.Net(encoder=OfSpace)),
    "settings": lambda: marl.Policy(UNIT_BOX, FOUR, OwnNet(encoder=OfAnnotatedSpace)),
    "subclass": lambda: Subclass(UNIT_BOX, FOUR, OwnNet(network=OwnNetwork), seed=3),
}
OWN_CODE = {
    "module": lambda: marl.Policy(UNIT_BOX, FOUR, marl.Net(encoder=Encoder)),
    "function": lambda: marl.Policy(UNIT_BOX, FOUR, marl.Net(encoder=encoder)),
    "partial": lambda: marl.Policy(UNIT_BOX, FOUR, marl.Net(encoder=partial(Encoder, width=7))),
    "network": lambda: marl.Policy(UNIT_BOX, FOUR, partial(OwnNetwork, note="mine")),
    "space and keyword": lambda: marl.Policy(
        UNIT_BOX, FOUR, marl.Net(encoder=partial(OfSpace, width=7))
    ),
    "no space": lambda: marl.Policy(UNIT_BOX, FOUR, marl.Net(encoder=OfWorkspace)),
    "subclass": lambda: Subclass(UNIT_BOX, FOUR, note="mine"),
}


def edit_snapshot(folder, change):
    (file,) = folder.glob("*.safetensors")
    tree = read_archive(file)
    change(tree)
    write_archive(file, tree)


@pytest.mark.parametrize("kind", OWN_CODE)
def test_code_is_built_for_its_owner_and_for_others_only_with_trust(
    kind, tmp_path, become_another_user
):
    marl.PolicyStore(tmp_path).add("a", policy := OWN_CODE[kind]())
    assert torch.equal(weights(marl.PolicyStore(tmp_path)["a"]), weights(policy))
    become_another_user()
    BUILT.clear()
    with pytest.raises(marl.TrustError, match=r"test_strangers.*\n.*trust=True"):
        marl.PolicyStore(tmp_path)["a"]
    assert not BUILT
    assert torch.equal(weights(marl.PolicyStore(tmp_path, trust=True)["a"]), weights(policy))
    if kind != "subclass":
        given = marl.PolicyStore(tmp_path, net=policy.net)["a"]
        assert torch.equal(weights(given), weights(policy))


@pytest.mark.parametrize("kind", FOR_THEIR_ROLE)
def test_an_imported_class_that_was_written_for_its_role_needs_no_trust(
    kind, tmp_path, become_another_user
):
    marl.PolicyStore(tmp_path).add("a", policy := FOR_THEIR_ROLE[kind]())
    become_another_user()
    loaded = marl.PolicyStore(tmp_path)["a"]
    assert (type(loaded), loaded.net) == (type(policy), policy.net)
    assert torch.equal(weights(loaded), weights(policy))


EDITS = {
    "keywords": lambda tree: tree["net"]["fields"].update(
        encoder=encode_argument(partial(Encoder, width=9))
    ),
    "another setting": lambda tree: tree["net"]["fields"].update(hidden=encode(OwnNet())),
    "subclass": lambda tree: tree.update(
        subclass={"class": code_location(Subclass), "args": [], "kwargs": {"note": {"net": True}}}
    ),
    "a network as encoder": lambda tree: tree["net"]["fields"].update(
        encoder=encode_argument(OwnNetwork)
    ),
    "an encoder as network": lambda tree: tree["net"]["fields"].update(
        encoder=None, network=encode_argument(OfSpace)
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_undoes_the_owners_signature(edit, tmp_path):
    marl.PolicyStore(tmp_path).add("a", OWN_CODE["partial"]())
    edit_snapshot(tmp_path, EDITS[edit])
    BUILT.clear()
    with pytest.raises(marl.TrustError):
        marl.PolicyStore(tmp_path)["a"]
    assert not BUILT


def test_a_partial_of_an_installed_class_from_before_signatures_still_opens(tmp_path):
    net = marl.Net(encoder=partial(nn.Linear, in_features=4, out_features=3))
    with marl.Trainer("CartPole-v1", net=net, num_envs=1, out=tmp_path / "run") as trainer:
        (expected,) = map(weights, trainer.policies.values())
    (file,) = tmp_path.glob("run/checkpoints/*/policies.safetensors")
    tree = read_archive(file)
    del tree["policies"]["agent"]["signature"]
    write_archive(file, tree)
    with pytest.raises(marl.TrustError, match=r"Linear with .*out_features"):
        marl.load(tmp_path / "run")
    for remedy in ({"trust": True}, {"net": net}):
        assert torch.equal(weights(marl.load(tmp_path / "run", **remedy)["agent"]), expected)


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        if isinstance(made, torch.Tensor) and not made.is_meta:
            self.size = max(self.size, made.numel())
        return made


def box(*shape, dtype="float32"):
    return {"type": "Box", "shape": [*shape], "dtype": dtype, "low": ["0"], "high": ["1"]}


SIZES = {
    "width": ({"hidden": {"tuple": [8192, 8192]}}, None, None),
    "depth": ({"hidden": {"tuple": [1] * 20_000}}, None, None),
    "memory": ({"recurrent": "lstm", "memory_size": 4096}, None, None),
    "patterns": ({"patterns": 32768}, box(6, 7, 2, dtype="int8"), None),
    "infos": ({"info_keys": {"dict": [[str(key), 32768] for key in range(200)]}}, None, None),
    "frames": ({"frames": 256}, box(500, 500, 3, dtype="uint8"), None),
    "box": ({}, box(4096, 4096), None),
    "choices": ({}, {"type": "Discrete", "n": 10**7, "start": 0}, None),
    "parts": ({}, {"type": "Tuple", "items": [box(30_000)] * 300}, None),
    "dtype": ({}, box(5, dtype="(10000000,)f8"), None),
    "actions": ({}, None, {"type": "MultiBinary", "shape": [2**23]}),
}


@pytest.mark.parametrize("kind", SIZES)
def test_sizes_that_the_weights_do_not_bear_out_are_refused_before_they_are_allocated(
    kind, tmp_path
):
    fields, *spaces = SIZES[kind]

    def change(tree):
        tree["net"]["fields"] |= fields
        tree["spaces"] = [new or old for new, old in zip(spaces, tree["spaces"], strict=True)]

    marl.PolicyStore(tmp_path).add("a", marl.Policy(UNIT_BOX, FOUR))
    edit_snapshot(tmp_path, change)
    tracemalloc.start()
    try:
        with LargestTensor() as largest, pytest.raises(marl.StorageError, match="'a'"):
            marl.PolicyStore(tmp_path)["a"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6 and largest.size < 5e6


def test_a_large_honest_network_from_elsewhere_needs_no_trust(tmp_path, become_another_user):
    screen = Box(0, 255, (210, 160, 3), np.uint8)
    policy = marl.Policy(screen, Discrete(6), marl.Net(frames=4, recurrent="gru"), seed=None)
    marl.PolicyStore(tmp_path).add("a", policy)
    become_another_user()
    assert torch.equal(weights(marl.PolicyStore(tmp_path)["a"]), weights(policy))


def test_start_from_takes_weights_and_builds_nothing(tmp_path, become_another_user):
    net = marl.Net(encoder=partial(nn.Linear, in_features=4, out_features=3))
    with marl.Trainer("CartPole-v1", net=net, num_envs=1) as trainer:
        marl.PolicyStore(tmp_path).add("agent", trainer.policies["agent"])
    become_another_user()
    edit_snapshot(tmp_path, EDITS["keywords"])
    BUILT.clear()
    with marl.Trainer(
        "CartPole-v1", net=net, num_envs=1, seed=1, start_from=tmp_path / "agent"
    ) as warm:
        assert torch.equal(weights(warm.policies["agent"]), weights(trainer.policies["agent"]))
    edit_snapshot(tmp_path, lambda tree: tree["spaces"].__setitem__(0, box(2**20, 2**20)))
    with pytest.raises(marl.SettingsError, match="observation space"):
        marl.Trainer("CartPole-v1", net=net, num_envs=1, start_from=tmp_path / "agent")
    assert not BUILT


def test_the_key_is_private_and_a_home_that_cannot_hold_it_breaks_nothing(tmp_path, monkeypatch):
    signature.sign("anything")
    assert Path(os.environ["XDG_CONFIG_HOME"], "marl", "key").stat().st_mode & 0o077 == 0
    (tmp_path / "home").write_text("a file, so no folder can be made in it")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    marl.PolicyStore(tmp_path / "pool").add("a", policy := OWN_CODE["module"]())
    assert torch.equal(weights(marl.PolicyStore(tmp_path / "pool")["a"]), weights(policy))

"""Encoders of observations that have any number of parts: sequences and graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.data.batch import Array
from marl.kernels import check_indices, gate, pooling
from marl.kernels.autograd import as_node
from marl.policies.mlp import MLP
from marl.policies.normaliser import AllReduce
from marl.settings.net import Net
from marl.worlds.codecs import ObsCodec

Frames = Sequence[Mapping[str, Tensor]]
"""The latest observations, newest first, each as tensors named "obs" or "obs.<key>"."""
MakeEncoder = Callable[[ObsCodec], Any]
"""Gives the Encoder of one item."""
_WIDTH, _HEADS, _ROUNDS = 64, 4, 2
_POOLED = 2 * _WIDTH + 1


def pool(members: Tensor, owners: Tensor, count: int, fused: bool = False) -> Tensor:
    """Members [n, width] -> [count, 2 * width + 1]: by owner, mean, maximum and log count."""
    if fused and gate.suits(members):
        return _compiled_pool(members, owners, count)
    empty = members.new_zeros(count, members.shape[1])
    heads = empty[:, :1].index_add(0, owners, torch.ones_like(members[:, :1]))
    mean = empty.index_add(0, owners, members) / heads.clamp(min=1)
    index = owners[:, None].expand_as(members)
    largest = empty.scatter_reduce(0, index, members, "amax", include_self=False)
    return torch.cat([mean, largest, heads.log1p()], dim=1)


def _compiled_pool(members: Tensor, owners: Tensor, count: int) -> Tensor:
    rows, index = members.detach().contiguous().numpy(), owners.numpy().copy()
    check_indices("owners", index, (len(rows),), count)
    pooled = np.zeros((count, 2 * rows.shape[1] + 1), np.float32)
    counts = pooling.forward(rows, index, pooled)
    return as_node(
        [pooled.copy()],
        lambda given: [pooling.backward(rows, index, pooled, counts, given)],
        [members],
        lambda members: [pool(members, owners, count)],
    )[0]


def sequence_items(
    frame: Mapping[str, Tensor], name: str, owners: Tensor, places: Tensor
) -> dict[str, Tensor]:
    """Some items of a Sequence, named as their own encoder reads them."""
    return {
        "obs" + key.removeprefix(f"{name}.items"): values[owners, places]
        for key, values in frame.items()
        if key.startswith(f"{name}.items")
    }


class SetEncoder(nn.Module):
    """Encodes each item of a Sequence, then pools: mean, maximum and count. Order is ignored."""

    def __init__(self, codec: ObsCodec, net: Net, make_encoder: MakeEncoder) -> None:
        super().__init__()
        self._codec, self.items = codec, make_encoder(codec)
        self.mlp = MLP((self.items.width, _WIDTH, _WIDTH), net.activation, 1.0)

    def width(self, frames: int) -> int:
        return frames * _POOLED

    def observe(self, cells: Array, all_reduce: AllReduce) -> None:
        self.items.observe([np.concatenate([self._codec.blank(0), *cells])], (), all_reduce)

    def embed(self, frame: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor, Tensor]:
        """The real items [n, width], and the row and the place of each."""
        owners, places = frame[f"{name}.present"].nonzero(as_tuple=True)
        items = sequence_items(frame, name, owners, places)
        return self.mlp(self.items([items], ())), owners, places

    def forward(self, frames: Frames, name: str, flat: Tensor) -> Tensor:
        pooled = [
            pool(*self.embed(frame, name)[:2], flat.shape[0], self.mlp.fused) for frame in frames
        ]
        return torch.cat(pooled, dim=1)


class AttentionEncoder(SetEncoder):
    """One layer of self-attention (Vaswani et al. 2017) before the pooling. Order is ignored.

    The flat inputs are one more item, so that they can pick out others. It is never absent.
    """

    def __init__(self, codec: ObsCodec, net: Net, make_encoder: MakeEncoder, flat: int) -> None:
        super().__init__(codec, net, make_encoder)
        self.context = MLP((flat + 1, _WIDTH, _WIDTH), net.activation, 1.0)
        self.project = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mix = MLP((2 * _WIDTH, _WIDTH, _WIDTH), net.activation, 1.0)

    def width(self, frames: int) -> int:
        return frames * (_POOLED + _WIDTH)

    def forward(self, frames: Frames, name: str, flat: Tensor) -> Tensor:
        context, found = self.context(nn.functional.pad(flat, (0, 1), value=1.0)), []
        for frame in frames:
            items, owners, places = self.embed(frame, name)
            present = frame[f"{name}.present"]
            grid = items.new_zeros(*present.shape, _WIDTH).index_put((owners, places), items)
            tokens = torch.cat([context[:, None], grid], dim=1)
            heard = self._attend(tokens, nn.functional.pad(present, (1, 0), value=True))
            both = torch.cat([tokens, heard], dim=2)
            found += [
                self.mix(both[:, 0]),
                pool(self.mix(both[owners, places + 1]), owners, flat.shape[0], self.mix.fused),
            ]
        return torch.cat(found, dim=1)

    def _attend(self, tokens: Tensor, present: Tensor) -> Tensor:
        by_head = self.project(tokens).unflatten(2, (3, _HEADS, _WIDTH // _HEADS))
        queries, keys, values = by_head.permute(2, 0, 3, 1, 4).unbind()
        scores = queries @ keys.transpose(2, 3) * (_WIDTH // _HEADS) ** -0.5
        weights = scores.masked_fill(~present[:, None, None], -torch.inf).softmax(dim=3)
        heard: Tensor = (weights @ values).transpose(1, 2).flatten(2)
        return heard


class GraphEncoder(nn.Module):
    """Two rounds of message passing (Gilmer et al. 2017), then the nodes are pooled.

    Each edge carries a message both ways, and a node keeps apart what comes in and what goes out.
    """

    def __init__(self, codecs: Mapping[str, ObsCodec], net: Net, make_encoder: MakeEncoder) -> None:
        super().__init__()
        self.nodes = SetEncoder(codecs["nodes"], net, make_encoder)
        self.edges = SetEncoder(codecs["edges"], net, make_encoder) if "edges" in codecs else None
        message = (3 if self.edges else 2) * _WIDTH, _WIDTH, 2 * _WIDTH
        update = 3 * _WIDTH + 2, _WIDTH, _WIDTH
        self.messages = nn.ModuleList(MLP(message, net.activation, 1.0) for _ in range(_ROUNDS))
        self.updates = nn.ModuleList(MLP(update, net.activation, 1.0) for _ in range(_ROUNDS))

    def width(self, frames: int) -> int:
        return frames * _POOLED

    def observe(self, graphs: Array, all_reduce: AllReduce) -> None:
        self.nodes.observe(graphs["nodes"], all_reduce)
        if self.edges:
            self.edges.observe(graphs["edges"], all_reduce)

    def forward(self, frames: Frames, name: str, flat: Tensor) -> Tensor:
        return torch.cat([self._encode(frame, name) for frame in frames], dim=1)

    def _encode(self, frame: Mapping[str, Tensor], name: str) -> Tensor:
        nodes, owners, _ = self.nodes.embed(frame, f"{name}.nodes")
        counts = frame[f"{name}.nodes.present"].long().sum(dim=1)
        graph, place = frame[f"{name}.edge_links.present"].nonzero(as_tuple=True)
        links = frame[f"{name}.edge_links.items"][graph, place].long()
        source, target = (links + (counts.cumsum(0) - counts)[graph, None]).unbind(1)
        edges = [self.edges.embed(frame, f"{name}.edges")[0]] if self.edges else []
        for message, update in zip(self.messages, self.updates, strict=True):
            onward, back = message(torch.cat([nodes[source], nodes[target], *edges], 1)).chunk(2, 1)
            heard = _means(onward, target, nodes), _means(back, source, nodes)
            nodes = nodes + update(torch.cat([nodes, *heard], dim=1))
        return pool(nodes, owners, counts.shape[0], self.nodes.mlp.fused)


def _means(messages: Tensor, receivers: Tensor, nodes: Tensor) -> Tensor:
    """For each node, the mean of its messages and their log count."""
    ones = torch.ones_like(messages[:, :1])
    counts = torch.zeros_like(nodes[:, :1]).index_add(0, receivers, ones)
    sums = torch.zeros_like(nodes).index_add(0, receivers, messages)
    return torch.cat([sums / counts.clamp(min=1), counts.log1p()], dim=1)

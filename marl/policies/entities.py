"""The layers that let an action name an entity: a vector for each item, and a score from it.

This is a pointer network (Vinyals et al. 2015), as AlphaStar uses one. No weight belongs to a place
in the list, so a policy takes lists of any length and order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from marl.data.batch import Array
from marl.kernels import check_shape, entities, f32, gate
from marl.kernels.autograd import WeightGradient, as_node
from marl.kernels.entities import POOLED, QUERY, SCORE_SCALE, WIDTH
from marl.policies.mlp import MLP
from marl.policies.normaliser import AllReduce
from marl.policies.set_encoders import Frames, MakeEncoder, attend, pool, sequence_items
from marl.policies.targets import Targets, filled
from marl.policies.tensors import as_input, tensor
from marl.settings.net import Net
from marl.worlds.codecs import ObsCodec, Path


class Entities(NamedTuple):
    """The real items of some rows' lists, end to end. Kernels take the same fields as arrays."""

    values: Any
    owners: Any
    """Each item's row, ascending."""
    places: Any
    longest: int = 0
    """A bound on the places, which torch needs."""


class EntityEncoder(nn.Module):
    """Gives each item a vector, from its own features and the agent's, and pools the vectors."""

    def __init__(
        self,
        space: Space[Any],
        codec: ObsCodec | None,
        net: Net,
        make_encoder: MakeEncoder,
        flat: int,
    ) -> None:
        """`codec` is that of a Sequence's items, and None for a padded Box."""
        super().__init__()
        self._padded, self._net = codec is None, net
        if codec is None:
            assert isinstance(space, spaces.Box)
            low, high = space.low.min(axis=0), space.high.max(axis=0)
            codec = ObsCodec(spaces.Box(low, high, dtype=space.dtype))
        self._codec, self.items = codec, make_encoder(codec)
        self.context = MLP((flat, WIDTH), net.activation, 1.0) if flat else None
        self.mlp = MLP((self.items.width, WIDTH, WIDTH), net.activation, 2**0.5)
        self.project = self.mix = None
        if net.attention:
            self.project = MLP((WIDTH, 3 * WIDTH), net.activation, 1.0)
            self.mix = MLP((2 * WIDTH, WIDTH, WIDTH), net.activation, 0.5)

    def width(self, frames: int) -> int:
        return frames * POOLED

    def real_items(self, lists: Array) -> tuple[Array, Array]:
        """Of packed lists: their items end to end, and which places they fill."""
        present = filled(lists)
        if self._padded:
            return lists[present], present
        return np.concatenate([self._codec.blank(0), *lists]), present

    def observe(self, lists: Array, all_reduce: AllReduce) -> None:
        self.items.observe([self.real_items(lists)[0]], (), all_reduce)

    def forward(self, frames: Frames, name: str, flat: Tensor) -> tuple[Tensor, Entities]:
        """The pooled vectors of every frame, and the newest frame's items."""
        context = self.context(flat) if self.context else flat.new_zeros(flat.shape[0], WIDTH)
        pooled, items = zip(*(self._read(frame, name, context) for frame in frames), strict=True)
        return torch.cat(pooled, dim=1), items[0]

    def _read(
        self, frame: Mapping[str, Tensor], name: str, context: Tensor
    ) -> tuple[Tensor, Entities]:
        present = self._present(frame, name)
        owners, places = (index.contiguous() for index in present.nonzero(as_tuple=True))
        if self._padded:
            items = {"obs": as_input(frame[name][owners, places], self._codec.space, self._net)}
        else:
            items = sequence_items(frame, name, owners, places)
        embedded, pooled = self._embed(self.items([items], ()), owners, context)
        if self.project and self.mix:
            grid = embedded.new_zeros(*present.shape, 3 * WIDTH)
            heard = attend(grid.index_put((owners, places), self.project(embedded)), present)
            embedded = embedded + self.mix(torch.cat([embedded, heard[owners, places]], dim=1))
            pooled = pool(embedded, owners, context.shape[0], self.mix.fused)
        return pooled, Entities(embedded, owners, places, present.shape[1])

    def _present(self, frame: Mapping[str, Tensor], name: str) -> Tensor:
        if not self._padded:
            return frame[f"{name}.present"]
        if gate.takes(self.mlp, frame[name]):
            return torch.from_numpy(filled(frame[name].detach().numpy()))
        return (frame[name] != 0).any(dim=2)

    def _embed(self, items: Tensor, owners: Tensor, context: Tensor) -> Sequence[Tensor]:
        """The items' vectors, and each row's pooled."""
        mlp, activate = self.mlp, torch.relu if self.mlp.relu else torch.tanh

        def in_torch(items: Tensor, context: Tensor, *weights: Tensor) -> list[Tensor]:
            def layer(number: int, inputs: Tensor) -> Any:
                own = weights[2 * number : 2 * number + 2]
                return functional.linear(inputs, *own) if own else mlp.linears[number](inputs)

            embedded = activate(layer(1, activate(layer(0, items) + context[owners])))
            return [embedded, pool(embedded, owners, context.shape[0])]

        fits = gate.takes(mlp, items) and gate.suits(context) and not items.requires_grad
        if not (fits and (weights := mlp.plain_weights()) and all(map(gate.suits, weights))):
            return in_torch(items, context)
        parameters = np.concatenate([weight.detach().numpy().ravel() for weight in weights])
        given = Entities(items.contiguous().numpy(), owners.numpy(), None)
        *outputs, run_backward = embed(
            mlp, parameters, given, context.detach().contiguous().numpy()
        )
        gradient = WeightGradient(weights, mlp.size)

        def backward(of_embedded: Array, of_pooled: Array) -> list[Array | None]:
            flat, of_weights = gradient.target()
            return [None, run_backward(of_embedded.copy(), of_pooled, flat), *of_weights]

        return as_node(outputs, backward, (items, context, *weights), in_torch)


def embed(
    mlp: MLP, parameters: Array, items: Entities, context: Array
) -> tuple[Array, Array, Callable[[Array, Array, Array], Array]]:
    """`EntityEncoder._embed` in kernels, and its backward pass.

    That takes the gradients of the two results, of which it overwrites the first, and the flat one
    of the parameters, to which it adds. It returns the gradient of `context`.
    """
    values, owners = items.values, items.owners
    check_shape("the items", values, (len(owners), mlp.widths[0]))
    check_shape("the items' weights", parameters, (mlp.size,))
    rows = max(len(context), owners[-1] + 1 if len(owners) else 0)
    check_shape("the items' context", context, (rows, WIDTH))
    hidden, embedded = entities.embed(parameters, mlp.relu, values, owners, context)
    pooled, counts, records = entities.pool(embedded, owners, len(context))

    def backward(of_embedded: Array, of_pooled: Array, gradient: Array) -> Array:
        of_context = np.zeros_like(context)
        entities.pool_backward(
            owners, counts, records, np.ascontiguousarray(of_pooled), of_embedded
        )
        entities.embed_backward(
            parameters,
            mlp.relu,
            values,
            owners,
            hidden,
            embedded,
            of_embedded,
            gradient,
            of_context,
        )
        return of_context

    return embedded, pooled, backward


class _Scores(NamedTuple):
    path: Path
    first_query: int
    """Where its queries begin among the actor's outputs."""
    columns: Array
    """Where the scores under each query begin among the logits."""
    places: int


class Pointer:
    """From the actor's outputs to logits. Those are the ordinary options' logits, then queries.

    There is a query for each target and verb. An item's score is its product with the item's
    vector, plus the query's last number. An empty place scores 0.
    """

    def __init__(self, targets: Targets, plain_width: int) -> None:
        codec, pairs = targets.codec, targets.pairs
        self._width = plain_width - codec.mask_width + targets.logits
        starts = [
            pairs.verbs + pairs.shape[1] * np.arange(pairs.verbs) + targets.start_in_table(target)
            if pairs
            else codec.starts[[target.choice]]
            for target in targets.parts
        ]
        both = list(zip(targets.parts, starts, strict=True))
        scored = np.concatenate([(at[:, None] + np.arange(t.places)).ravel() for t, at in both])
        self._ordinary = np.setdiff1d(np.arange(self._width), scored)
        self._order = np.argsort(np.concatenate([self._ordinary, scored]))
        self._scores, self.inputs = list[_Scores](), len(self._ordinary)
        for target, columns in both:
            self._scores.append(_Scores(target.path, self.inputs, columns, target.places))
            self.inputs += len(columns) * QUERY

    def shifts(self, shift: float) -> Array:
        """What to add to the actor's outputs, to shift every logit."""
        shifts, ordinary = np.zeros(self.inputs), len(self._ordinary)
        shifts[:ordinary] = shifts[ordinary + WIDTH :: QUERY] = shift
        return shifts

    def __call__(self, heads: Tensor, lists: Mapping[Path, Entities], fused: bool) -> Tensor:
        def in_torch(heads: Tensor, *vectors: Tensor) -> list[Tensor]:
            by_path, parts = (
                dict(zip(lists, vectors, strict=True)),
                [heads[:, : len(self._ordinary)]],
            )
            for path, first, columns, places in self._scores:
                items = lists[path]
                keys = functional.pad(by_path[path] * float(SCORE_SCALE), (0, 1), value=1.0)
                grid = keys.new_zeros(heads.shape[0], items.longest + places, QUERY)
                grid = grid.index_put((items.owners, items.places), keys)[:, :places]
                queries = heads[:, first : first + len(columns) * QUERY].unflatten(1, (-1, QUERY))
                parts.append((queries @ grid.transpose(1, 2)).flatten(1))
            return [torch.cat(parts, dim=1).index_select(1, tensor(self._order, heads.device))]

        inputs = (heads, *(items.values for items in lists.values()))
        if not (fused and all(map(gate.suits, inputs))):
            return in_torch(*inputs)[0]
        arrays = {
            path: Entities(*(part.detach().contiguous().numpy() for part in items[:3]))
            for path, items in lists.items()
        }
        logits, backward = self.run(heads.detach().contiguous().numpy(), arrays)
        return as_node([logits], backward, inputs, in_torch)[0]

    def run(
        self, heads: Array, lists: Mapping[Path, Entities]
    ) -> tuple[Array, Callable[[Array], list[Array]]]:
        """The logits, and a function from their gradient to those of `heads` and of each list."""
        check_shape("the actor's outputs", heads, (len(heads), self.inputs))
        for items in lists.values():
            check_shape("the items' vectors", items.values, (len(items.owners), WIDTH))
            if len(items.owners) and items.owners[-1] >= len(heads):
                raise ValueError(f"the actor gave outputs for only {len(heads)} rows")
        logits, ordinary = np.zeros((len(heads), self._width), f32), len(self._ordinary)
        logits[:, self._ordinary] = heads[:, :ordinary]
        for path, first, columns, limit in self._scores:
            vectors, owners, places, _ = lists[path]
            entities.score(vectors, owners, places, heads, first, columns, limit, logits)

        def backward(of_logits: Array) -> list[Array]:
            of_heads = np.zeros_like(heads)
            of_heads[:, :ordinary] = of_logits[:, self._ordinary]
            of_lists = {path: np.zeros_like(items.values) for path, items in lists.items()}
            for path, first, columns, limit in self._scores:
                (vectors, owners, places, _), found = lists[path], (of_heads, of_lists[path])
                entities.score_backward(
                    vectors, owners, places, heads, first, columns, limit, of_logits, *found
                )
            return [of_heads, *of_lists.values()]

        return logits, backward

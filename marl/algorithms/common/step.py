"""The one gradient step, and the cutting of rows into the parts that one forward pass takes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam as torch_adam

from marl.data.batch import Array, Batch
from marl.data.sequences import Sequences
from marl.distributed.communicator import Communicator
from marl.errors import SettingsError, TrainingError
from marl.kernels import check_shape, f32, gate, kernel
from marl.kernels.autograd import GradientBuffer

Part = tuple[Batch, Array | None]
"""Rows, and for a recurrent policy the lengths of the sequences that they form."""
AnyPart = TypeVar("AnyPart")
_BETAS, _EPSILON = (0.9, 0.999), 1e-5


class GradientStep:
    """Adam on the mean of a per-row loss, over all microbatches and all ranks.

    Losses are summed, and divided once by the total number of rows. So neither the split into
    microbatches nor that into ranks can change the gradient.
    """

    def __init__(self, name: str, module: nn.Module, comm: Communicator, max_norm: float) -> None:
        self._name, self._module, self._comm, self._max_norm = name, module, comm, max_norm
        self._state: dict[str, list[Tensor]] = {}
        self._parameters: list[Tensor] = []
        self._layout: list[tuple[int, torch.Size]] = []
        self.count = 0
        self.norm = 0.0
        """The last gradient's norm, before clipping."""
        self.track_parameters()

    def track_parameters(self) -> None:
        """Call again after parameters have been added, replaced, frozen or thawed."""
        named = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        layout = [(id(parameter), parameter.shape) for parameter in named.values()]
        if named and layout == self._layout:
            return
        self._layout = layout
        for name, parameter in named.items():
            if name not in self._state or self._state[name][0].shape != parameter.shape:
                moments = [parameter.new_zeros(parameter.shape) for _ in range(2)]
                self._state[name] = [*moments, parameter.new_zeros(())]
        self._parameters = list(named.values())
        self._columns = [[self._state[name][part] for name in named] for part in range(3)]
        if named:
            # One buffer, so that ranks exchange one message. It ends with the loss and the rows.
            self._flat = self._parameters[0].new_zeros(sum(p.numel() for p in named.values()) + 2)
            self._buffer = GradientBuffer(self._parameters, self._flat[:-2])
            self.gradients = self._buffer.gradients
        self._addresses: list[int] = []
        self._views: list[list[Array]] = []
        """For the compiled step: each parameter's gradient, moments and count."""
        # Only our own modules say whether kernels are wanted.
        fused = next(
            (part for part in self._module.modules() if hasattr(type(part), "fused")), None
        )
        if named and fused and all(gate.takes(fused, weight) for weight in self._parameters):
            by_parameter = zip(self.gradients, *self._columns, strict=True)
            self._views = [[part.numpy().reshape(-1) for part in own] for own in by_parameter]

    def __call__(
        self, parts: Iterable[AnyPart], loss: Callable[[AnyPart], Tensor], lr: float
    ) -> None:
        """`loss(part)` gives one value per row. A rank may have no parts."""
        if not self._parameters:
            raise SettingsError(
                f"{self._name!r} has no weights to train; pass policy.frozen() to keep it as it is"
            )
        self._flat.zero_()
        rows, total = 0, 0.0
        for part in parts:
            with torch.enable_grad():
                per_row = loss(part)
                if not isinstance(per_row, Tensor) or per_row.dim() != 1:
                    raise SettingsError(
                        f"the loss of {self._name!r} must be a tensor with one value per row, "
                        f"and not their mean, but is {per_row!r:.100}"
                    )
                summed = per_row.sum()
            self._buffer.add_gradient(summed)
            rows, total = rows + len(per_row), total + summed.item()
        self.finish(total, rows, lr)

    @property
    def buffer(self) -> Array:
        """On the CPU, for a caller that writes the summed loss's gradient itself, then finishes."""
        return self._flat.numpy()[:-2]

    def finish(self, total: float, rows: float, lr: float) -> None:
        """Take the step, given this rank's summed loss and its number of rows."""
        flat = self._flat
        if self._comm.size > 1:
            own = flat.cpu().numpy()
            own[-2:] = total, rows
            message = self._comm.all_reduce_sum(own)
            if not (flat.is_cpu and message is own):
                flat.copy_(torch.from_numpy(message))
            total, rows = message[-2:].tolist()
        if not rows:
            return
        gradient: Any = self.buffer if self._views else flat[:-2]
        self.norm = (_norm(gradient) if self._views else gradient.norm().item()) / rows
        if not math.isfinite(self.norm + total):
            raise TrainingError(
                f"the loss of {self._name!r} or its gradient is not finite (NaN or infinity), so "
                "the step was not taken; check lr, the rewards, and any network or loss of your own"
            )
        gradient *= float(min(1.0, self._max_norm / (self.norm + 1e-12)) / rows)
        for parameter in self._parameters:
            # Adam walks weights, gradients and moments in memory order, strides ignored.
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        if self._views:
            self._compiled_adam(float(lr))
        else:
            self._torch_adam(lr)
        self.count += 1

    def _compiled_adam(self, lr: float) -> None:
        addresses = [parameter.data_ptr() for parameter in self._parameters]
        if addresses != self._addresses:  # Somebody has set a parameter's `data`.
            self._weights = [each.detach().numpy().reshape(-1) for each in self._parameters]
            for weights, (gradient, *_) in zip(self._weights, self._views, strict=True):
                check_shape("a trained weight", weights, gradient.shape)
            self._addresses = addresses
        for weights, (gradient, first, second, count) in zip(
            self._weights, self._views, strict=True
        ):
            _adam(weights, gradient, first, second, count, lr)

    @torch.no_grad()
    def _torch_adam(self, lr: float) -> None:
        # The function, not the Optimizer class, which spends seconds importing torch's compiler.
        first, second, steps = self._columns
        torch_adam(
            self._parameters,
            self.gradients,
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=_EPSILON,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {
            name: [part.cpu().numpy() for part in parts] for name, parts in self._state.items()
        }
        return {"count": self.count, "adam": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.count = saved["count"]
        for name, parts in self._state.items():
            # In format 1 the layers were the policy's own, and not its network's.
            moments = saved["adam"].get(name) or saved["adam"].get(
                name.removeprefix("network."), ()
            )
            for part, values in zip(parts, moments, strict=False):
                part.copy_(torch.from_numpy(values))


@kernel
def _norm(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += float(values[i]) ** 2
    return math.sqrt(total)


@kernel
def _adam(
    weight: Array, gradient: Array, first: Array, second: Array, count: Array, lr: float
) -> None:
    """A step of `torch.optim.Adam` (Kingma and Ba 2015), in place on one flat parameter."""
    count[0] += 1
    size = f32(lr / (1 - _BETAS[0] ** float(count[0])))
    correction = f32(1 / math.sqrt(1 - _BETAS[1] ** float(count[0])))
    for i in range(len(weight)):
        first[i] += f32(1 - _BETAS[0]) * (gradient[i] - first[i])
        second[i] = f32(_BETAS[1]) * second[i] + f32(1 - _BETAS[1]) * gradient[i] * gradient[i]
    for i in range(len(weight)):
        weight[i] -= size * first[i] / (math.sqrt(second[i]) * correction + f32(_EPSILON))


def parts_of(units: Batch | Sequences, size: int | None) -> Iterator[Part]:
    if isinstance(units, Batch):
        yield from ((units[part], None) for part in slices(len(units), size or len(units) + 1))
        return
    for part in microbatches(units.lengths, size):
        sequences = units[part]
        yield sequences.batch, sequences.lengths


def microbatches(lengths: Array, size: int | None) -> Iterator[slice]:
    """Group consecutive units into at most `size` rows. One that is longer stands alone."""
    if size is None:
        yield from [slice(None)] if len(lengths) else []
        return
    ends, start = np.cumsum(lengths), 0
    while start < len(lengths):
        room = ends[start] - lengths[start] + size
        stop = max(int(np.searchsorted(ends, room, side="right")), start + 1)
        yield slice(start, stop)
        start = stop


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]

"""The one gradient step."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adam import adam as torch_adam

from marl.data.batch import Array
from marl.distributed.communicator import Communicator
from marl.errors import SettingsError, TrainingError
from marl.kernels import adam, gate

Part = TypeVar("Part")


class GradientStep:
    """Adam on the mean of a per-row loss, over all microbatches and all ranks.

    Losses are summed, and divided once by the total number of rows. So neither the split into
    microbatches nor that into ranks can change the gradient.
    """

    def __init__(self, name: str, module: nn.Module, comm: Communicator, max_norm: float) -> None:
        self._name, self._module, self._comm, self._max_norm = name, module, comm, max_norm
        self._state: dict[str, list[Tensor]] = {}
        self._parameters: list[Tensor] = []
        self.count = 0
        self.norm = 0.0
        """The last gradient's norm, before clipping."""
        self.track_parameters()

    def track_parameters(self) -> None:
        """Call again after parameters have been added, replaced, frozen or thawed."""
        named = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        if named and [*map(id, named.values())] == [*map(id, self._parameters)]:
            return
        for name, parameter in named.items():
            if name not in self._state or self._state[name][0].shape != parameter.shape:
                moments = [parameter.new_zeros(parameter.shape) for _ in range(2)]
                self._state[name] = [*moments, parameter.new_zeros(())]
        self._parameters = list(named.values())
        self._columns = [[self._state[name][part] for name in named] for part in range(3)]
        if named:
            # One buffer, so that ranks exchange one message. It ends with the loss and the rows.
            sizes = [parameter.numel() for parameter in self._parameters]
            self._flat = self._parameters[0].new_zeros(sum(sizes) + 2)
            pieces = zip(self._flat[:-2].split(sizes), self._parameters, strict=True)
            self.gradients = [piece.view_as(parameter) for piece, parameter in pieces]
        self._views: list[list[Array]] = []
        """For the compiled step: each parameter's gradient, moments and count."""
        # Only our own modules say whether kernels are wanted.
        fused = next(
            (part for part in self._module.modules() if hasattr(type(part), "fused")), None
        )
        if named and fused and all(gate.takes(fused, weight) for weight in self._parameters):
            by_parameter = zip(self.gradients, *self._columns, strict=True)
            self._views = [[part.numpy().reshape(-1) for part in own] for own in by_parameter]

    def __call__(self, parts: Iterable[Part], loss: Callable[[Part], Tensor], lr: float) -> None:
        """`loss(part)` gives one value per row. A rank may have no parts."""
        if not self._parameters:
            raise SettingsError(
                f"{self._name!r} has no weights to train; pass policy.frozen() to keep it as it is"
            )
        for parameter in self._parameters:
            # Adam walks weights, gradients and moments in memory order, strides ignored.
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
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
            found = torch.autograd.grad(summed, self._parameters, materialize_grads=True)
            torch._foreach_add_(self.gradients, found)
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
        self.norm = (adam.norm(gradient) if self._views else gradient.norm().item()) / rows
        if not math.isfinite(self.norm + total):
            raise TrainingError(
                f"the loss of {self._name!r} or its gradient is not finite (NaN or infinity), so "
                "the step was not taken; check lr, the rewards, and any network or loss of your own"
            )
        gradient *= float(min(1.0, self._max_norm / (self.norm + 1e-12)) / rows)
        if self._views:
            for parameter, views in zip(self._parameters, self._views, strict=True):
                weights = parameter.detach().numpy().reshape(-1)
                adam.step(weights, *views, float(lr))  # type: ignore[call-arg, arg-type]
        else:
            self._torch_adam(lr)
        self.count += 1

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
            beta1=adam.BETAS[0],
            beta2=adam.BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=adam.EPSILON,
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

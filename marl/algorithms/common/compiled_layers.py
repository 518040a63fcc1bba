"""An MLP over one batch of inputs, as the block kernels run it."""

import numpy as np
from torch import Tensor

from marl.data.batch import Array
from marl.kernels import blocks, dense, f32
from marl.kernels.blocks import Workspace
from marl.kernels.sparse import NO_ENTRIES, SparseRows, standardise_entries
from marl.policies.mlp import MLP
from marl.policies.normaliser import InputNormaliser

MOST_WEIGHTS = 2**17
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
MOST_INPUTS = 2**26
"""The whole batch's inputs are held at once, which a microbatch size must be able to avoid."""
NO_ROWS = np.zeros((0, 0), f32)


class Inputs:
    """Flat inputs, standardised: as `dense` rows, or as `sparse` differences from `baseline`.

    Standardising turns a grid's zeros into other numbers, but into the same ones in every row.
    So they can go into the first layer's bias, and the layer still skips them.
    """

    def __init__(self, raw: Tensor, normaliser: InputNormaliser, mlp: MLP) -> None:
        sparse = mlp.sparse_form(raw)
        self.sparse: SparseRows = sparse or NO_ENTRIES
        self.dense = NO_ROWS if sparse else normaliser(raw).contiguous().numpy()
        self.baseline = None
        if sparse and normaliser.active:
            scaling = normaliser.scaling.numpy()
            self.baseline = dense.standardise(np.zeros((1, raw.shape[1]), f32), scaling)[0]
            standardise_entries(sparse, scaling, self.baseline)


class CompiledLayers:
    def __init__(self, mlp: MLP, baseline: Array | None = None) -> None:
        self._views = [parameter.detach().numpy().reshape(-1) for parameter in mlp.parameters()]
        self._workspace, self._baseline = blocks.workspace(mlp.widths, mlp.relu), baseline
        self._first_shape = mlp.widths[1], mlp.widths[0]
        self.size = sum(map(len, self._views))

    def _first_layer(self, flat: Array) -> tuple[Array, Array]:
        weights, outputs = len(self._views[0]), self._first_shape[0]
        return flat[:weights].reshape(self._first_shape), flat[weights : weights + outputs]

    def loaded(self) -> Workspace:
        """With the weights as they are now, and a gradient of 0."""
        parameters = np.concatenate(self._views)
        if self._baseline is not None:
            weight, bias = self._first_layer(parameters)
            bias += weight @ self._baseline
        blocks.load(self._workspace, parameters)
        return self._workspace

    def store_gradient(self, out: Array) -> None:
        """Into the start of `out`, in the order of the MLP's parameters."""
        blocks.store_gradient(self._workspace, out)
        if self._baseline is not None:
            weight, bias = self._first_layer(out)
            weight += bias[:, None] * self._baseline

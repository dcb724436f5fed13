"""The persistent kernels as an implementation of the GPU engine, for inference and for gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pylstm.cell import Cell, Layer
from pylstm.engines.base import DifferentiableLayer, LayerWeights, State
from pylstm.engines.gpu.backends import CupyBackend
from pylstm.engines.gpu.biases import fold_biases
from pylstm.engines.gpu.dense import DenseShape
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.persistent import CellWeights, KernelLayer, PersistentLayer, RowLayout, StatePair
from pylstm.engines.gpu.plan_rows import PlanRows
from pylstm.engines.runner import LayerRunner, use_contiguous_state
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array

type PackedLayer = tuple[list[CellWeights], Array]  # each direction's weights, and their W as one matrix

MAX_GATE_COUNT = 1 << 28  # elements of W x in one call
_MAX_PADDING_FACTOR = 4  # rows multiplied in place per row that is run. Beyond it, a gather is cheaper.


def upload_layer(layer: Layer, device: GpuDevice, dtype: np.dtype) -> PackedLayer:
    stacked_W = device.upload_weights(np.concatenate([cell.W.astype(dtype) for cell in layer.cells]), dtype)

    def upload_cell(direction: int, cell: Cell) -> CellWeights:
        tensors = cell.R, *fold_biases(cell), cell.peepholes
        W = stacked_W[direction * len(cell.W) : (direction + 1) * len(cell.W)]
        return CellWeights(W, *(None if tensor is None else device.upload_weights(tensor, dtype) for tensor in tensors))

    return [upload_cell(direction, cell) for direction, cell in enumerate(layer.cells)], stacked_W


class PersistentRunner(LayerRunner):
    """Layers of one `CellConfig`, on the kernels that were chosen for a call's shape."""

    name = "persistent"

    def __init__(self, layers: Sequence[PackedLayer], kernels: KernelLayer, backend: CupyBackend) -> None:
        self._layers, self._kernels, self._backend, self._dtype = layers, kernels, backend, kernels.config.dtype
        self._directions, self._hidden_size = len(layers[0][0]), kernels.config.hidden_size

    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        backend, outputs = self._backend, (y, cell_states)
        max_span = min(_MAX_PADDING_FACTOR * plan.total_steps, MAX_GATE_COUNT // len(self._layers[0][1]))
        is_contiguous = all(output is None or output.flags.c_contiguous for output in outputs)
        rows = PlanRows(backend, plan, max(max_span, plan.total_steps) if is_contiguous else 0)
        with use_contiguous_state(state) as first, rows.open_outputs(*outputs) as buffers:
            # The step kernel cannot update h in place, and a failed allocation must leave the state unchanged.
            last = [backend.allocate_empty(part.shape, self._dtype) for part in first]
            self._run_layers(backend, rows.read_rows(x), rows.layout, first, last, *buffers)
            for part, new_part in zip(first, last, strict=True):
                part[...] = new_part

    def run_dense(
        self, backend: CupyBackend, shape: DenseShape, x: Array, first: State | None, output: bool
    ) -> tuple[Array | None, Sequence[Array]]:
        """Return y and the final state, in the library and the form of the input."""
        allocate, dtype = backend.allocate_empty, self._dtype
        y = allocate(shape.y_shape, dtype) if output else None
        last = [allocate(part_shape, dtype) for part_shape in shape.state_shapes]
        x, first = backend.make_contiguous(x), first and tuple(map(backend.make_contiguous, first))
        self._run_layers(backend, x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), shape.rows, first, last, y)
        return y, last

    def _run_layers(
        self,
        backend: CupyBackend,
        x: Array,
        rows: RowLayout,
        first: State | None,
        last: Sequence[Array],
        y: Array | None,
        cell_states: Any = None,
    ) -> None:
        directions, top_index = self._directions, len(self._layers) - 1
        for index, (weights, stacked_W) in enumerate(self._layers):
            output = y
            if index < top_index:
                output = backend.allocate_empty((len(x), directions * self._hidden_size), self._dtype)
            state = StatePair(first, last, index * directions)
            self._kernels.forward(backend, weights, x, rows, state, output, cell_states, stacked_W)
            x = output


class PersistentDifferentiableLayer(DifferentiableLayer):
    """Padding may hold NaN, which would reach the gradient of W, so a plan with unused rows is gathered."""

    def __init__(self, kernels: PersistentLayer, backend: CupyBackend, reverse: bool) -> None:
        self._kernels, self._backend, self._reverse = kernels, backend, reverse

    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> Any:
        backend, cells = self._backend, [CellWeights(*cell[:4]) for cell in weights]
        rows = PlanRows(backend, plan.slice_steps(None, self._reverse), plan.total_steps)
        with use_contiguous_state(state) as parts, rows.open_outputs(y) as (y_rows,):
            state_pair = StatePair(parts, parts)
            return self._kernels.forward(backend, cells, rows.read_rows(x), rows.layout, state_pair, y_rows)

    def backward(
        self,
        weights: LayerWeights,
        x: Array,
        plan: SequencePlan,
        tape: Any,
        dy: Array | None,
        dstate: State,
        dx: Array | None,
        gradients: LayerWeights,
    ) -> None:
        cells, outputs = ([CellWeights(*cell[:4]) for cell in arrays] for arrays in (weights, gradients))
        rows = PlanRows(self._backend, plan.slice_steps(None, self._reverse), plan.total_steps)
        x, dy = rows.read_rows(x), None if dy is None else rows.read_rows(dy)
        with use_contiguous_state(dstate) as parts, rows.open_outputs(dx) as (dx_rows,):
            state_pair = StatePair(parts, parts)
            self._kernels.backward(self._backend, cells, x, rows.layout, tape, dy, state_pair, dx_rows, outputs)

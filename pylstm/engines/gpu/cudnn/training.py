"""Gradients through cuDNN: the forward call in training mode, then the backward calls for the data and the weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pylstm.cell import Layer
from pylstm.engines.base import DifferentiableLayer, LayerWeights, State
from pylstm.engines.gpu.cudnn.call import Operands, Recording, is_aligned
from pylstm.engines.gpu.cudnn.network import Network
from pylstm.engines.gpu.cudnn.splitting import PlanChunk, PlanSplitter, gather_state, scatter_state
from pylstm.engines.gpu.cudnn.weight_space import WeightSpaces
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.runner import get_direction_columns, use_contiguous_state
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array

type _Tape = list[tuple[PlanChunk, Recording]]  # one network's calls, in the order in which they ran


class _Pass(NamedTuple):
    """A network, and the directions of the layer that it runs."""

    network: Network
    plan: SequencePlan
    cells: slice  # its entries of the state and the weights
    direction: int | None  # its half of a bidirectional y, or None for all of y


class CudnnLayer(DifferentiableLayer):
    """Both directions share a call, unless they differ in width or a sequence has to be split in time."""

    def __init__(self, layer: Layer, device: GpuDevice, dtype: np.dtype) -> None:
        self._layer, self._device, self._xp, self._dtype = layer, device, device.xp, dtype
        has_one_width = len({cell.R.shape for cell in layer.cells}) == 1
        self._combined_network = Network([layer], device, dtype) if has_one_width else None

    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> Any:
        tapes: list[_Tape] = []
        for network, directed_plan, cells, direction in self._get_passes(plan):
            tapes.append([])
            spaces = WeightSpaces(weights[cells], self._device, self._dtype, shared=False)
            with use_contiguous_state(tuple([part[cells] for part in state])) as parts:
                operands = Operands(x, self._get_columns(y, direction), parts)
                run_chunk = partial(self._run_forward_chunk, network, spaces, operands, tapes[-1])
                PlanSplitter(network.shape).run_chunks(run_chunk, PlanChunk(directed_plan))
        return tapes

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
        for (network, _, cells, direction), calls in zip(self._get_passes(plan), tape, strict=True):
            totals = [array for array in chain(*gradients[cells]) if array is not None]
            with use_contiguous_state(tuple([part[cells] for part in dstate])) as parts:
                upstream = Operands(x if totals else None, self._get_columns(dy, direction), parts)
                for index, (chunk, recording) in enumerate(reversed(calls)):
                    outputs = self._allocate_like(gradients[cells]) if index else gradients[cells]
                    chunk_dx = self._run_backward_chunk(network, chunk, recording, upstream, outputs)
                    if dx is not None:
                        rows = _get_row_indices(chunk.plan, dx)
                        dx[rows] = dx[rows] + chunk_dx if direction == 1 else chunk_dx
                    if index:
                        for total, term in zip(totals, (a for a in chain(*outputs) if a is not None), strict=True):
                            total += term

    def _run_forward_chunk(
        self, network: Network, weights: WeightSpaces, operands: Operands, tape: _Tape, chunk: PlanChunk
    ) -> None:
        x, y, state = operands
        assert y is not None
        state_indices = chunk.get_state_indices(x)
        inputs = _gather_rows(x, chunk.plan), gather_state(state, state_indices), chunk.get_lengths()
        recording, final_state = network.run_training(weights, *inputs)
        scatter_state(state, state_indices, final_state)
        y[_get_row_indices(chunk.plan, x)] = recording.y
        tape.append((chunk, recording))

    def _run_backward_chunk(
        self, network: Network, chunk: PlanChunk, recording: Recording, upstream: Operands, gradients: LayerWeights
    ) -> Array:
        """Update the state's gradient in `upstream`, write `gradients`, and return dx as batch rows."""
        x, dy, dstate = upstream
        state_indices = chunk.get_state_indices(recording.y)
        x = None if x is None else _gather_rows(x, chunk.plan)
        dy = self._xp.zeros_like(recording.y) if dy is None else _gather_rows(dy, chunk.plan)
        dx, d_initial = network.run_backward(recording, Operands(x, dy, gather_state(dstate, state_indices)), gradients)
        scatter_state(dstate, state_indices, d_initial)
        return dx

    def _get_passes(self, plan: SequencePlan) -> Iterator[_Pass]:
        layer, network = self._layer, self._combined_network
        if network and (not layer.bidirectional or plan.max_length <= PlanSplitter(network.shape).max_steps):
            yield _Pass(network, plan.slice_steps(None, layer.cells[0].reverse), slice(None), None)
        else:
            for k, network in enumerate(self._per_direction_networks):
                yield _Pass(network, plan.slice_steps(None, reverse=k == 1), slice(k, k + 1), k)

    @cached_property
    def _per_direction_networks(self) -> list[Network]:
        return [Network([Layer((cell,))], self._device, self._dtype) for cell in self._layer.cells]

    def _get_columns(self, rows: Array | None, direction: int | None) -> Array | None:
        return rows if direction is None else get_direction_columns(rows, self._layer.cells[0].output_size, direction)

    def _allocate_like(self, weights: LayerWeights) -> LayerWeights:
        return [[None if array is None else self._xp.empty_like(array) for array in cell] for cell in weights]


def _get_row_indices(plan: SequencePlan, rows: Array) -> Array | slice:
    """Return the index from batch rows to sequence rows. It is a slice for a dense time-major batch."""
    is_dense = plan.total_steps == plan.row_count
    is_time_major = is_dense and plan.stride == plan.sequence_count and plan.sequence_stride in (0, 1)
    return slice(None) if is_time_major and not plan.reverse else plan.get_table("index", rows)


def _gather_rows(rows: Array, plan: SequencePlan) -> Array:
    batch_rows = rows[_get_row_indices(plan, rows)]
    return batch_rows if is_aligned(batch_rows) else batch_rows.copy()

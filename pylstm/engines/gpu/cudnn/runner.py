"""From a plan to cuDNN's batches: dense where the rows are evenly spaced, and otherwise sorted and packed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.engines.base import State
from pylstm.engines.gpu.cudnn.call import Operands, WorkspaceLimitError
from pylstm.engines.gpu.cudnn.network import Network
from pylstm.engines.gpu.cudnn.splitting import PlanChunk, PlanSplitter, gather_state, scatter_state
from pylstm.engines.gpu.dense import DenseShape
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.library import format_version
from pylstm.engines.runner import LayerRunner, use_contiguous_state
from pylstm.sequence import SequencePlan
from pylstm.support import arrays
from pylstm.support.arrays import Array


class CudnnRunner(LayerRunner):
    def __init__(self, layers: Sequence[Layer], device: GpuDevice, dtype: np.dtype) -> None:
        self._network, self._xp = Network(layers, device, dtype), device.xp
        self._weights, self.splitter = self._network.pack_own_weights(), PlanSplitter(self._network.shape)
        self.name = f"cuDNN {format_version(self._network.library.version)}"
        self.max_steps, self.max_rows = self.splitter.max_steps, self.splitter.max_rows

    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        with use_contiguous_state(state) as parts:
            self.splitter.run_chunks(partial(self._run_chunk, Operands(x, y, parts)), PlanChunk(plan))

    def run_dense(
        self, backend: object, shape: DenseShape, x: Any, state: State | None, output: bool
    ) -> tuple[Any, Sequence[Any]]:
        """As `PersistentRunner.run_dense`. It raises WorkspaceLimitError if the call has to be split."""
        wrap = arrays.get_result_converter(x)
        x, *parts = [arrays.as_array(array, "x and the state") for array in (x, *(state or ()))]
        y = self._xp.empty(shape.y_shape, x.dtype) if output else None
        initial_state = tuple([part if shape.has_batch_axis else part[:, None] for part in parts])
        operands = Operands(shape.view_as_steps(x), shape.view_as_steps(y) if output else None, initial_state)
        final_state = self._network.run_inference(self._weights, operands)
        return wrap(y) if output else None, [wrap(part if shape.has_batch_axis else part[:, 0]) for part in final_state]

    def _run_chunk(self, operands: Operands, chunk: PlanChunk) -> None:
        """Here and below, the state is updated in place."""
        (x, y, state), plan = operands, chunk.plan
        if plan.sequence_stride is None:
            self._run_sorted(operands, chunk)
            return
        indices = slice(None) if chunk.sequences is None else chunk.get_state_indices(x)
        initial_state = state if chunk.sequences is None else gather_state(state, indices)
        views = self._view_as_steps(x, plan), None if y is None else self._view_as_steps(y, plan)
        scatter_state(state, indices, self._network.run_inference(self._weights, Operands(*views, initial_state)))

    def _view_as_steps(self, rows: Array, plan: SequencePlan) -> Array:
        """Return evenly spaced sequences as a (T, B, width) view, in processing order."""
        pitch, itemsize = rows.strides
        shape = plan.max_length, plan.sequence_count, rows.shape[1]
        strides = plan.stride * pitch, plan.sequence_stride * pitch, itemsize
        view = self._xp.lib.stride_tricks.as_strided(rows[int(plan.starts[0]) :], shape, strides)
        return view[::-1] if plan.reverse else view

    def _run_sorted(self, operands: Operands, chunk: PlanChunk) -> None:
        (x, y, state), plan = operands, chunk.plan
        row_indices, state_indices = plan.get_table("index", x), chunk.get_state_indices(x)
        with WorkspaceLimitError.wrap_memory_errors():
            packed_y = None if y is None else self._xp.empty((plan.total_steps, y.shape[1]), x.dtype)
            packed = Operands(x.take(row_indices, axis=0), packed_y, gather_state(state, state_indices))
        scatter_state(state, state_indices, self._network.run_inference(self._weights, packed, chunk.get_lengths()))
        if y is not None:
            y[row_indices] = packed_y

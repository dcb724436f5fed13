"""The GPU engine's ordered implementations. The first that accepts a call runs it, once the batch is known."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pylstm.cell import Layer, get_cells
from pylstm.engines.base import DifferentiableLayer, LayerWeights, State
from pylstm.engines.gpu import persistent_runner
from pylstm.engines.gpu.backends import CupyBackend
from pylstm.engines.gpu.cudnn.algorithms import StackShape, uses_static_algorithm
from pylstm.engines.gpu.cudnn.network import load_checked_library
from pylstm.engines.gpu.cudnn.obstacles import cudnn_obstacle
from pylstm.engines.gpu.cudnn.runner import CudnnRunner
from pylstm.engines.gpu.cudnn.splitting import PlanSplitter
from pylstm.engines.gpu.cudnn.training import CudnnLayer
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.fused import FusedRunner
from pylstm.engines.gpu.persistent import CallShape, CellConfig, PersistentLayer, prepare_layer
from pylstm.engines.gpu.persistent.dispatch import choose_kernels
from pylstm.engines.gpu.persistent_runner import PackedLayer, PersistentDifferentiableLayer, PersistentRunner
from pylstm.engines.portable import PortableEngine, PortableRunner
from pylstm.engines.runner import LayerRunner, get_direction_columns
from pylstm.kind import Kind
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array


class GpuSettings(NamedTuple):
    device: GpuDevice
    dtype: np.dtype
    forced_engine: str | None


def get_common_config(layers: Sequence[Layer], dtype: np.dtype) -> CellConfig | None:
    """Return the configuration that all cells share, or None if no single kernel has their equations."""
    cells = get_cells(layers)
    configs = {CellConfig.from_cell(cell, dtype) for cell in cells}
    is_supported = all(cell.projection is None and cell.reset_after for cell in cells)
    return configs.pop() if is_supported and len(configs) == 1 else None


class _Predicates:
    """What decides among the implementations for some layers."""

    def __init__(self, layers: Sequence[Layer], settings: GpuSettings, trace: bool = False) -> None:
        self._settings, self._config = settings, get_common_config(layers, settings.dtype)
        self._input_size = max(layer.input_size for layer in layers)
        self.stack_shape = StackShape.from_layers(layers)
        self.has_cudnn = not trace and cudnn_obstacle(layers) is None

    def get_call_shape(self, batch: int, is_dense: bool, single_step: bool, training: bool) -> CallShape | None:
        if self._config is None:
            return None
        device, dtype, _ = self._settings
        is_static = is_dense and uses_static_algorithm(self.stack_shape, batch, dtype.name, device.gpu.properties)
        shape = self._config, self._input_size, self.stack_shape.directions, batch, single_step, training
        return CallShape(*shape, allow_tf32=device.tf32, static_cudnn=is_static, has_cudnn=self.has_cudnn)


class DispatchingRunner(LayerRunner):
    """Inference on the persistent kernels, else cuDNN, else the portable engine.

    The weights are packed at once for the implementation that would run one sequence, and for another at its first
    call. Each call records the implementation's name in `names`, under the `reverse` flag of each direction.
    """

    def __init__(self, layers: Sequence[Layer], settings: GpuSettings, trace: bool, names: dict[bool, str]) -> None:
        self._layers, self._settings, self._trace, self._names = layers, settings, trace, names
        self._predicates, self._backend = _Predicates(layers, settings, trace), CupyBackend(settings.device)
        shape = self._predicates.get_call_shape(1, False, False, False)
        if shape and choose_kernels(settings.device.gpu.properties, shape, settings.forced_engine):
            self.name = PersistentRunner.name
            widest = max(shape.input_size, len(self._packed_layers[0][1]))
            self.max_steps = self.max_rows = max(1, persistent_runner.MAX_GATE_COUNT // widest)
        else:
            runner = self._get_library_runner()
            self.name, self.max_steps, self.max_rows = runner.name, runner.max_steps, runner.max_rows
        if self._predicates.has_cudnn:  # any call may go to cuDNN, so its absence and its limits apply from the start
            load_checked_library(settings.device, settings.dtype)
            splitter = PlanSplitter(self._predicates.stack_shape)
            self.max_steps = min(self.max_steps, splitter.max_steps)
            self.max_rows = min(self.max_rows, splitter.max_rows)

    def select_runner(self, batch: int, is_dense: bool, single_step: bool) -> LayerRunner:
        shape = self._predicates.get_call_shape(batch, is_dense, single_step and not self._trace, False)
        kernels = shape and prepare_layer(self._backend, shape, self._settings.forced_engine)
        return PersistentRunner(self._packed_layers, kernels, self._backend) if kernels else self._get_library_runner()

    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        is_dense = plan.total_steps == plan.sequence_count * plan.max_length
        single_step = plan.max_length == 1 and is_dense and plan.is_contiguous
        runner = self.select_runner(plan.sequence_count, is_dense, single_step)
        try:
            runner.run_plan(x, plan, state, y, cell_states)
        except MemoryError:
            if not (isinstance(runner, PersistentRunner) and self._predicates.has_cudnn):
                raise
            runner = self._cudnn_runner  # which splits a call until it fits
            runner.run_plan(x, plan, state, y, cell_states)
        self._names.update((cell.reverse, runner.name) for cell in self._layers[0].cells)

    def _get_library_runner(self) -> LayerRunner:
        return self._cudnn_runner if self._predicates.has_cudnn else self._portable_runner

    @cached_property
    def _packed_layers(self) -> list[PackedLayer]:
        return [persistent_runner.upload_layer(layer, *self._settings[:2]) for layer in self._layers]

    @cached_property
    def _cudnn_runner(self) -> CudnnRunner:
        return CudnnRunner(self._layers, *self._settings[:2])

    @cached_property
    def _portable_runner(self) -> LayerRunner:
        (layer,) = self._layers
        runner_class = FusedRunner if layer.kind == Kind.LSTM else PortableRunner
        runners = [runner_class(cell, *self._settings[:2]) for cell in layer.cells]
        return _BidirectionalRunner(runners) if layer.bidirectional else runners[0]


class _BidirectionalRunner(LayerRunner):
    """Two directions of one width, one after the other."""

    def __init__(self, runners: Sequence[LayerRunner]) -> None:
        self._runners, first = runners, runners[0]
        self.name, self.max_steps, self.max_rows = first.name, first.max_steps, first.max_rows

    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        for k, runner in enumerate(self._runners):
            outputs = [
                None if out is None else get_direction_columns(out, out.shape[1] // 2, k) for out in (y, cell_states)
            ]
            state_slice = tuple(part[k : k + 1] for part in state)
            runner.run_plan(x, plan.slice_steps(None, reverse=k == 1), state_slice, *outputs)


class DispatchingLayer(DifferentiableLayer):
    """Gradients on the same ordered implementations. The tape records which one ran the forward pass."""

    def __init__(self, layer: Layer, settings: GpuSettings) -> None:
        self._layer, self._settings = layer, settings
        self._predicates, self._backend = _Predicates([layer], settings), CupyBackend(settings.device)

    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> Any:
        shape = self._predicates.get_call_shape(plan.sequence_count, False, False, True)
        kernels = shape and prepare_layer(self._backend, shape, self._settings.forced_engine)
        implementation: DifferentiableLayer
        if isinstance(kernels, PersistentLayer):
            implementation = PersistentDifferentiableLayer(kernels, self._backend, self._layer.cells[0].reverse)
        else:
            implementation = self._library_layer
        return implementation, implementation.forward(weights, x, plan, state, y)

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
        implementation, inner_tape = tape
        implementation.backward(weights, x, plan, inner_tape, dy, dstate, dx, gradients)

    @cached_property
    def _library_layer(self) -> DifferentiableLayer:
        device, dtype, _ = self._settings
        if self._predicates.has_cudnn:
            return CudnnLayer(self._layer, device, dtype)
        return PortableEngine(device, dtype).create_differentiable_layer(self._layer)

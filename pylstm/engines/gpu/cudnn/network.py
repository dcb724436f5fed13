"""Layers that run in one cuDNN call: their descriptors, and the fallback from one algorithm to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pylstm import _cudnn
from pylstm._cudnn import Algorithm, CellMode, DataType, Layout, MathType
from pylstm.cell import Layer, get_cells
from pylstm.engines.base import LayerWeights, State
from pylstm.engines.gpu.availability import check_cudnn
from pylstm.engines.gpu.cudnn.algorithms import Phase, StackShape, get_persistent_algorithms
from pylstm.engines.gpu.cudnn.call import CudnnCall, Operands, Recording, WorkspaceLimitError
from pylstm.engines.gpu.cudnn.weight_space import WeightLayout, WeightSpaces
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.library import ObjectPool, borrow_handle, load_library
from pylstm.engines.portable import get_compute_dtype
from pylstm.support.arrays import Array

_MAX_CACHED_REJECTIONS = 4096


class Strategy(NamedTuple):
    """An algorithm, and the layout in which it gets the batch."""

    algorithm: Algorithm
    layout: Layout


_DENSE, _RAGGED = Strategy(Algorithm.standard, Layout.time_major), Strategy(Algorithm.standard, Layout.packed)

type _Action[T] = Callable[[CudnnCall, _cudnn.Handle], T]


def load_checked_library(device: GpuDevice, dtype: np.dtype) -> _cudnn.Library:
    library = load_library()
    check_cudnn(library.version, device.index, dtype)
    return library


class Network:
    """The shapes of forward or bidirectional layers of one width. Each call passes weights. Threads may share it."""

    def __init__(self, layers: Sequence[Layer], device: GpuDevice, dtype: np.dtype) -> None:
        self.library, self.shape = load_checked_library(device, dtype), StackShape.from_layers(layers)
        self._cells, self._device, self._dtype, self._dtype_name = get_cells(layers), device, dtype, dtype.name
        self._call_pools = defaultdict[Strategy, ObjectPool[CudnnCall]](ObjectPool)
        self._rejections: set[tuple[Algorithm, int, Phase]] = set()

    def pack_own_weights(self) -> WeightSpaces:
        """Pack the layers' weights for use on any stream."""
        weights = WeightSpaces.from_cells(self._cells, self._device, self._dtype)
        self._run_strategy(_DENSE, lambda call, handle: weights.get_space(call.weight_layout))
        return weights

    def run_inference(self, weights: WeightSpaces, operands: Operands, lengths: np.ndarray | None = None) -> State:
        """Write y, and return the final state. The state in `operands` is only read.

        x and y are (T, B, width). With `lengths`, which are positive and sorted longest first, they are batch rows.
        """
        lengths = np.full(operands.x.shape[1], len(operands.x), np.int32) if lengths is None else lengths
        with WorkspaceLimitError.wrap_memory_errors():
            return self._try_strategies(
                lambda call, handle: call.run_inference(handle, weights, operands, lengths), lengths, Phase.INFERENCE
            )

    def run_training(
        self, weights: WeightSpaces, x: Array, state: State, lengths: np.ndarray
    ) -> tuple[Recording, State]:
        """As `CudnnCall.run_training`."""
        with WorkspaceLimitError.wrap_memory_errors():
            return self._try_strategies(
                lambda call, handle: call.run_training(handle, weights, x, state, lengths), lengths, Phase.TRAINING
            )

    def run_backward(self, recording: Recording, upstream: Operands, gradients: LayerWeights) -> tuple[Array, State]:
        """As `CudnnCall.run_backward`."""
        return self._try_strategies(
            lambda call, handle: call.run_backward(handle, recording, upstream, gradients),
            recording.lengths,
            Phase.BACKWARD,
        )

    def _try_strategies[T](self, action: _Action[T], lengths: np.ndarray, phase: Phase) -> T:
        """Try each algorithm in order. A call modifies none of its inputs, so the next one can repeat it."""
        steps, batch = int(lengths[0]), len(lengths)
        if lengths[-1] != steps:
            return self._run_strategy(_RAGGED, action)
        gpu = self._device.gpu.properties
        for algorithm in get_persistent_algorithms(self.shape, batch, self._dtype_name, gpu, phase):
            if (algorithm, batch, phase) in self._rejections:
                continue
            try:
                return self._run_strategy(Strategy(algorithm, Layout.time_major), action)
            except _cudnn.CudnnError as error:
                if not error.unsupported:
                    raise
                if len(self._rejections) >= _MAX_CACHED_REJECTIONS:
                    self._rejections.clear()
                self._rejections.add((algorithm, batch, phase))
            except MemoryError:  # splitting the call is faster, but the standard algorithm needs less memory too
                if phase != Phase.BACKWARD and self.shape.can_split(steps, batch):
                    raise
        return self._run_strategy(_DENSE, action)

    def _run_strategy[T](self, strategy: Strategy, action: _Action[T]) -> T:
        with (
            borrow_handle(self.library, self._device.index) as handle,
            self._call_pools[strategy].borrow_object(partial(self._create_call, strategy, handle)) as call,
        ):
            return action(call, handle)

    def _create_call(self, strategy: Strategy, handle: _cudnn.Handle) -> CudnnCall:
        shape = self.shape
        rnn = self.library.create_rnn(
            handle,
            cell=getattr(CellMode, shape.kind.value),
            algorithm=strategy.algorithm,
            data=getattr(DataType, self._dtype_name),
            arithmetic=getattr(DataType, get_compute_dtype(self._dtype).name),
            math=self._get_math_type(),
            input_size=shape.input_size,
            hidden_size=shape.hidden_size,
            output_size=shape.output_size,
            layers=shape.layer_count,
            bidirectional=shape.directions == 2,
            padded=strategy.layout != Layout.packed,
        )
        weight_layout = WeightLayout.query_library(rnn, handle, self._cells, self._device, self._dtype)
        return CudnnCall(rnn, strategy.layout, weight_layout, shape)

    def _get_math_type(self) -> MathType:
        if self._dtype == np.float32 and not self._device.tf32:
            return MathType.fma  # the default would round the inputs of every product to TF32
        return MathType.tensor_op if self._dtype == np.float16 else MathType.default

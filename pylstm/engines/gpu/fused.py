"""The portable engine with an LSTM's gates in one kernel, so that a step is one matrix product and one launch."""

from __future__ import annotations

import struct

import numpy as np

from pylstm.cell import Cell
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.kernels.launch import LaunchConfig, load_kernel
from pylstm.engines.gpu.kernels.source import CellConfig, build_source
from pylstm.engines.portable import PortableRunner
from pylstm.support.arrays import Array

_THREAD_COUNT = 256
_ARGUMENTS = struct.Struct("7P2q")  # of gates.cu


def build_gates_source(cell: Cell, dtype: np.dtype) -> str:
    return build_source(CellConfig.from_cell(cell, dtype)._replace(hidden_size=0), "gates.cu")


class FusedRunner(PortableRunner):
    def __init__(self, cell: Cell, device: GpuDevice, dtype: np.dtype) -> None:
        super().__init__(cell, device, dtype)
        self._kernel = load_kernel(device.gpu, build_gates_source(cell, self._dtype), LaunchConfig(_THREAD_COUNT))

    def _apply_lstm_gates(self, sums: Array, previous_c: Array, h: Array, c: Array) -> None:
        arrays = self._bias, None, self._peepholes, sums, previous_c, h, c
        arguments = _ARGUMENTS.pack(*[0 if array is None else array.data.ptr for array in arrays], c.size, c.shape[1])
        self._kernel.launch((-(-c.size // _THREAD_COUNT), 1), self._device.xp.cuda.get_current_stream().ptr, arguments)

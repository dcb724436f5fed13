"""One layer on pylstm's kernels: the matrix products, the scratch arrays and the launches of each pass."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pylstm.engines.gpu.kernels.launch import Gpu, LaunchConfig, load_kernel
from pylstm.engines.gpu.kernels.source import CellConfig, build_source
from pylstm.engines.gpu.persistent.backend import ArrayBackend
from pylstm.engines.gpu.persistent.operands import CellWeights, RowLayout, StatePair
from pylstm.engines.gpu.persistent.tiling import Exchange, Pass, Tiling
from pylstm.kind import Kind
from pylstm.support.arrays import Array

_STEP_BATCH, _STEP_WARPS = 4, 4  # the sequences per warp and the warps per block of step.cu
_STEP_ARGUMENTS = struct.Struct("11P2i")
R_ALIGNMENT = 16  # bytes

type KernelLayer = PersistentLayer | StepLayer


class Tape(NamedTuple):
    """What forward.cu saves for backward.cu."""

    gates: Array
    previous_h: Array
    saved: Array


class PersistentLayer:
    """Runs any weights of one `CellConfig`. With a backward tiling, `forward` returns a tape. Threads may share it."""

    def __init__(self, gpu: Gpu, forward: Tiling, backward: Tiling | None = None, packed: bool = False) -> None:
        self.config, self._forward = forward.config, _Launcher(gpu, forward, packed)
        self._backward = None if backward is None else _Launcher(gpu, backward, packed)
        self._gate_width = self.config.gate_count * self.config.hidden_size
        self._state_row_bytes = _get_state_row_bytes(self.config)

    def forward(
        self,
        backend: ArrayBackend,
        weights: Sequence[CellWeights],
        x: Array,
        rows: RowLayout,
        state: StatePair,
        y: Array | None,
        cell_states: Array | None = None,
        stacked_W: Array | None = None,
    ) -> Tape | None:
        """Write the final state, and the layout's rows of y and `cell_states`. Every array is contiguous.

        weights:         one entry per direction.
        x:               (row_count, input_size).
        y, cell_states:  row_count rows of directions * hidden_size values, in any shape, or None to skip them.
        stacked_W:       every direction's W as one matrix, which saves a product.
        """
        config, row_count = self.config, x.shape[0]
        gates = backend.allocate_empty((row_count, len(weights) * self._gate_width), config.dtype)
        if stacked_W is not None or len(weights) == 1:
            backend.matmul(x, (weights[0].W if stacked_W is None else stacked_W).T, gates)
        else:
            for direction, cell in enumerate(weights):
                backend.matmul(x, cell.W.T, _get_columns(gates, direction, self._gate_width))
        tape = None
        if self._backward:
            shape = row_count, len(weights) * config.hidden_size
            tape = Tape(gates, backend.allocate_empty(shape, config.dtype), backend.allocate_empty(shape, config.dtype))
        inputs = *weights[0][2:], *weights[-1][2:], gates
        outputs = y, cell_states, *(tape[1:] if tape else (None, None))
        addresses = [
            *map(backend.get_address, inputs),
            *state.get_addresses(backend, rows.batch * self._state_row_bytes),
            *map(backend.get_address, outputs),
        ]
        self._forward.launch(backend, weights, rows, addresses)
        return tape

    def backward(
        self,
        backend: ArrayBackend,
        weights: Sequence[CellWeights],
        x: Array,
        rows: RowLayout,
        tape: Tape,
        dy: Array | None,
        dstate: StatePair,
        dx: Array | None,
        gradients: Sequence[CellWeights],
    ) -> None:
        """Write the initial state's gradient, dx and `gradients`, except those that are None. The tape is only read.

        `rows` must cover every row of x. dy is None for zeros. `dstate.source` is the final state's gradient.
        """
        assert self._backward is not None
        config = self.config
        d_input = d_recurrent = backend.allocate_empty(tape.gates.shape, config.dtype)
        if config.kind == Kind.GRU:
            d_recurrent = backend.allocate_empty(tape.gates.shape, config.dtype)
        addresses = [
            *map(backend.get_address, (*tape, dy)),
            *dstate.get_addresses(backend, rows.batch * self._state_row_bytes),
            *map(backend.get_address, (d_input, d_recurrent)),
        ]
        self._backward.launch(backend, weights, rows, addresses)
        for direction, (cell, cell_gradients) in enumerate(zip(weights, gradients, strict=True)):
            d_sums = [_get_columns(array, direction, self._gate_width) for array in (d_input, d_recurrent)]
            if dx is not None:
                backend.matmul(d_sums[0], cell.W, dx, direction == 1)
            previous_h = _get_columns(tape.previous_h, direction, config.hidden_size)
            self._write_weight_gradients(backend, cell_gradients, x, previous_h, *d_sums)

    def _write_weight_gradients(
        self, backend: ArrayBackend, out: CellWeights, x: Array, previous_h: Array, d_input: Array, d_recurrent: Array
    ) -> None:
        if out.W is not None:
            backend.matmul(d_input.T, x, out.W)
        if out.R is not None:
            backend.matmul(d_recurrent.T, previous_h, out.R)
        if out.bias is not None:
            backend.sum_rows(d_input, out.bias)
        if out.recurrent_bias is not None:
            if out.bias is not None and self.config.kind == Kind.LSTM:
                out.recurrent_bias[...] = out.bias
            else:
                backend.sum_rows(d_recurrent, out.recurrent_bias)


class StepLayer:
    """Runs one step of one direction in one launch, with no scratch array. Threads may share it."""

    def __init__(self, gpu: Gpu, config: CellConfig) -> None:
        self.config, self._state_row_bytes = config, _get_state_row_bytes(config)
        self._kernel = load_kernel(gpu, build_step_source(config), LaunchConfig(32 * _STEP_WARPS))

    def forward(
        self,
        backend: ArrayBackend,
        weights: Sequence[CellWeights],
        x: Array,
        rows: RowLayout,
        state: StatePair,
        y: Array | None,
        cell_states: None = None,
        stacked_W: Array | None = None,
    ) -> None:
        """As `PersistentLayer.forward`, for a `CallShape` with `single_step`."""
        h0, c0, h_last, c_last = state.get_addresses(backend, rows.batch * self._state_row_bytes)
        inputs, y_address = map(backend.get_address, (*weights[0], x)), backend.get_address(y)
        arguments = _STEP_ARGUMENTS.pack(*inputs, h0, c0, y_address, h_last, c_last, rows.batch, x.shape[-1])
        grid = -(-self.config.hidden_size // _STEP_WARPS), -(-rows.batch // _STEP_BATCH)
        self._kernel.launch(grid, backend.get_stream(), arguments)


def build_step_source(config: CellConfig) -> str:
    return build_source(config, "reduce.cuh", "step.cu", kBatch=_STEP_BATCH)


class _Launcher:
    """One persistent kernel, with its grid and its mailboxes."""

    def __init__(self, gpu: Gpu, tiling: Tiling, packed: bool) -> None:
        self._tiling, self._resident_groups = tiling, tiling.count_resident_groups(gpu.properties)
        self._kernel = load_kernel(gpu, tiling.build_source(packed), tiling.launch_config)
        self._arguments = struct.Struct("15P8i" if tiling.kernel_pass == Pass.BACKWARD else "20P8i")

    def launch(
        self, backend: ArrayBackend, weights: Sequence[CellWeights], rows: RowLayout, addresses: list[int]
    ) -> None:
        """`addresses` are the kernel's arguments between R and the mailboxes."""
        tiling, get_address, directions = self._tiling, backend.get_address, len(weights)
        R_addresses = get_address(weights[0].R), get_address(weights[-1].R)
        if (R_addresses[0] | R_addresses[1]) % R_ALIGNMENT:
            raise ValueError(f"R must be aligned to {R_ALIGNMENT} bytes, but its addresses are {R_addresses}.")
        group_count, grid_directions, mailboxes = -(-rows.batch // tiling.batch), directions, None
        if tiling.exchange == Exchange.GLOBAL:  # every block must be resident, so each group loops over the batch
            grid_directions = min(directions, self._resident_groups)
            group_count = min(group_count, self._resident_groups // grid_directions)
        for first_direction in range(0, directions, grid_directions):
            if tiling.exchange == Exchange.GLOBAL:
                mailboxes = backend.allocate_zeros((group_count * grid_directions * tiling.mailbox_words,), "float32")
            arguments = self._arguments.pack(
                *(*R_addresses, *addresses, *map(get_address, (mailboxes, rows.table, rows.step_offsets))),
                *(*rows[:4], directions, first_direction, rows.reverse, 0),
            )
            self._kernel.launch((group_count * tiling.blocks, grid_directions), backend.get_stream(), arguments)


def _get_state_row_bytes(config: CellConfig) -> int:
    return config.hidden_size * np.dtype(config.dtype).itemsize


def _get_columns(rows: Array, direction: int, width: int) -> Array:
    return rows if rows.shape[1] == width else rows[:, direction * width : (direction + 1) * width]

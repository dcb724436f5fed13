"""The forward and backward passes of one layer on the CPU. Every call repacks the weights, so they may change."""

from __future__ import annotations

import ctypes
import math
from functools import cache, partial

import numpy as np

from pylstm import _cpu
from pylstm.cell import Layer
from pylstm.engines.base import DifferentiableLayer, LayerWeights, State
from pylstm.engines.cpu.backward_strategy import select_backward_strategy
from pylstm.engines.cpu.machine import InstructionSet
from pylstm.engines.cpu.native_arguments import to_native_plan, to_native_state
from pylstm.engines.cpu.panels import get_column_order, pack_cell
from pylstm.engines.cpu.strategy import CpuInfo, ParallelStrategy, Schedule, StrategyPlanner, get_workload
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array

_CACHE_LINE_BYTES = 64
_LONG_SECONDS = 1e-3
_MAX_MMAP_THRESHOLD_BYTES = 31 << 20  # just below glibc's limit


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A new array aligned to a cache line. NumPy requests huge pages for a large array, and torch does not."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(
        shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _CACHE_LINE_BYTES
    )


@cache
def _raise_malloc_thresholds() -> None:
    """Keep the memory that one training step frees in the heap, so that the next step has no page faults.

    When a mapped block is freed, glibc raises its mmap threshold to that size and its trim threshold to twice that,
    unless the program has set either. The block is never written, so it uses no memory.
    """
    np.empty(_MAX_MMAP_THRESHOLD_BYTES, np.uint8)


class CpuDifferentiableLayer(DifferentiableLayer):
    def __init__(self, layer: Layer, isa: InstructionSet, dtype: np.dtype, cpu_info: CpuInfo) -> None:
        _raise_malloc_thresholds()
        cells = layer.cells
        descriptions = [pack_cell(cell, isa, dtype.name) for cell in cells]
        column_orders = [get_column_order(len(cell.kind.gates), cell.hidden_size, isa, dtype) for cell in cells]
        self._workload, self._cpu_info, self.dtype = (
            max(get_workload(description) for description in descriptions),
            cpu_info,
            dtype,
        )
        get_candidates = partial(_get_training_candidates, StrategyPlanner((self._workload,), len(cells), cpu_info))
        self._native = _cpu.DifferentiableLayer(
            isa.name, dtype == np.float64, descriptions, column_orders, get_candidates, cpu_info.thread_count
        )

    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> np.ndarray:
        plan_tables = to_native_plan(plan)
        tape = allocate_aligned((self._native.get_tape_size(plan_tables),), self.dtype)
        self._native.forward(weights, x, plan_tables, to_native_state(state), y, tape)
        return tape

    def backward(
        self,
        weights: LayerWeights,
        x: Array,
        plan: SequencePlan,
        tape: np.ndarray,
        dy: Array | None,
        dstate: State,
        dx: Array | None,
        gradients: LayerWeights,
    ) -> None:
        dx_per_direction = [dx] if len(weights) == 1 else [dx, None if dx is None else np.zeros(dx.shape, dx.dtype)]
        strategy = select_backward_strategy(
            self._workload, len(weights), self._cpu_info, plan.nonempty_count, plan.max_length, plan.total_steps
        )
        self._native.backward(
            weights, x, to_native_plan(plan), tape, dy, to_native_state(dstate), dx_per_direction, gradients, strategy
        )
        if dx is not None and len(dx_per_direction) == 2:
            with np.errstate(all="ignore"):
                dx += dx_per_direction[1]


def _get_training_candidates(
    planner: StrategyPlanner, sequence_count: int, max_length: int, row_count: int
) -> list[ParallelStrategy]:
    """The forward strategies to time. For a long pass, fewer threads or a pipeline are never faster, so omit them."""
    first, *others = planner.get_candidates(sequence_count, max_length, row_count)
    if first.serial_seconds > _LONG_SECONDS:
        others = [
            strategy
            for strategy in others
            if strategy.thread_count >= first.thread_count and strategy.schedule != Schedule.PIPELINE
        ]
    return [first, *others]

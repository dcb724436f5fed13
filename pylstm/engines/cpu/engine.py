"""The CPU engine: packs cells for the native kernels, and provides the candidate parallel strategies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pylstm import _cpu
from pylstm.cell import ACTIVATION_FIELDS, CLIP_FIELDS, Cell, Layer
from pylstm.engines.base import DifferentiableLayer, Engine, Group, State
from pylstm.engines.cpu import machine
from pylstm.engines.cpu.gradients import CpuDifferentiableLayer, allocate_aligned
from pylstm.engines.cpu.native_arguments import to_native_plan, to_native_state
from pylstm.engines.cpu.panels import pack_cell
from pylstm.engines.cpu.strategy import CellWorkload, CpuInfo, StrategyPlanner, get_workload
from pylstm.kind import Kind
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import HOST, Array


class CpuEngine(Engine):
    device = HOST
    kinds = frozenset({Kind.LSTM, Kind.GRU, Kind.RNN})
    options = frozenset(
        {
            *ACTIVATION_FIELDS,
            *CLIP_FIELDS,
            "peepholes",
            "projection",
            "forget_bias",
            "coupled",
            "reverse",
            "reset_after",
        }
    )

    def __init__(self, precision: str, threads: int | None) -> None:
        self.dtype = np.dtype(np.float64 if precision == "float64" else np.float32)
        self._precision, self._isa = precision, machine.get_instruction_set()
        thread_count = machine.resolve_thread_count(threads)
        self._cpu_info = CpuInfo(
            thread_count, self._isa.vector_bytes, machine.get_cache_bytes(1), machine.get_cache_bytes(2)
        )
        self._packed_cells: dict[Cell, tuple[_cpu.Cell, CellWorkload]] = {}  # shared by traced and untraced groups

    def can_fuse_layers(self, lower: Layer, upper: Layer) -> bool:
        return True

    def pack_layers(self, layers: Sequence[Layer], trace: bool) -> Group:
        packed = [[self._pack_cell(cell) for cell in layer.cells] for layer in layers]
        workloads = tuple(max(workload for _, workload in layer) for layer in packed)
        planner = StrategyPlanner(workloads, len(layers[0].cells), self._cpu_info)
        return CpuGroup(f"cpu ({self._isa.name})", [cell for layer in packed for cell, _ in layer], planner)

    def allocate_output(self, shape: tuple[int, ...]) -> Array:
        return allocate_aligned(shape, self.dtype)

    def create_differentiable_layer(self, layer: Layer) -> DifferentiableLayer:
        return CpuDifferentiableLayer(layer, self._isa, self.dtype, self._cpu_info)

    def _pack_cell(self, cell: Cell) -> tuple[_cpu.Cell, CellWorkload]:
        if cell not in self._packed_cells:
            packed = pack_cell(cell, self._isa, self._precision)
            native = _cpu.Cell(self._isa.name, self.dtype == np.float64, packed)
            self._packed_cells[cell] = native, get_workload(packed)
        return self._packed_cells[cell]


class CpuGroup(Group):
    def __init__(self, name: str, cells: Sequence[_cpu.Cell], planner: StrategyPlanner) -> None:
        self.name, self.max_steps, self.max_rows = name, planner.max_steps, planner.max_rows
        self.native = _cpu.Group(cells, planner.get_candidates, self.max_steps, self.max_rows)
        self.try_step, self.try_call = self.native.try_step, self.native.try_call  # type: ignore[method-assign, assignment]

    def run_chunk(
        self,
        x: Array,
        plan: SequencePlan,
        steps: range | None,
        state: State,
        y: Array | None,
        cell_states: Array | None,
    ) -> None:
        first_step, end_step = (0, plan.max_length) if steps is None else (steps.start, steps.stop)
        self.native.run_chunk(x, to_native_plan(plan), first_step, end_step, to_native_state(state), y, cell_states)

"""The driver, shared by all engines: groups layers, merges directions, chunks long input and carries the state.

Chunking bounds working memory and the latency of KeyboardInterrupt, and satisfies cuDNN's size limits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pylstm.cell import Layer, get_cells
from pylstm.engines.base import Engine, State
from pylstm.runtime.state import select_sequences
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, is_contiguous_aligned

# Host input of more elements than this is converted or uploaded chunk by chunk, so that no full copy is made.
STAGING_THRESHOLD = 1 << 22
_MIN_STAGED_ROWS, _MAX_STAGED_ROWS = 256, 1 << 16  # per staged chunk
_MAX_GROUP_LAYERS = 32  # with two directions, the maximum cell count of one native call


class Driver:
    """Runs a stack of layers on an engine."""

    def __init__(self, engine: Engine, layers: Sequence[Layer]) -> None:
        engine.validate_layers(layers)
        self._engine, self._layers = engine, layers
        layer_groups: list[list[Layer]] = []
        for layer in layers:
            lower = layer_groups[-1][-1] if layer_groups and len(layer_groups[-1]) < _MAX_GROUP_LAYERS else None
            if lower and _is_direct_input(lower, layer) and engine.can_fuse_layers(lower, layer):
                layer_groups[-1].append(layer)
            else:
                layer_groups.append([layer])
        self._stages = _create_stages(engine, layer_groups, 0)
        self.groups = [stage.group for stage in self._stages]

    def run_layers(self, x: Array, plan: SequencePlan, state: State, output: bool = True) -> Array | None:
        """Update `state` in place. If `output`, return the last layer's (plan.row_count, width) output."""
        last = self._stages[-1]
        for stage in self._stages:
            x = stage.run_stage(x, plan, state, output or stage is not last)[0]
        return x

    def trace_layers(self, x: Array, plan: SequencePlan, state: State) -> list[tuple[Array, Array | None]]:
        """Each layer's output at every step, and its c if it has one."""
        results = []
        for stage in self._trace_stages:
            x, cell_states = stage.run_stage(x, plan, state, True)
            results.append((x, cell_states))
        return results

    @cached_property
    def _trace_stages(self) -> list[_Stage]:
        return _create_stages(self._engine, [[layer] for layer in self._layers], 0, trace=True)


class _Stage:
    """One group, with the input conversion, chunking and direction merge around its calls."""

    def __init__(self, engine: Engine, layers: list[Layer], first_cell: int, trace: bool) -> None:
        self.group = engine.pack_layers(layers, trace)
        self.state_slice = slice(first_cell, first_cell + len(get_cells(layers)))
        self._engine, self._layers, self._last_layer = engine, layers, layers[-1]
        self._input_size = layers[0].input_size
        self._output_width = sum(cell.output_size for cell in self._last_layer.cells)
        traces_c = trace and "c" in self._last_layer.kind.state_names
        self._cell_state_width = sum(cell.hidden_size for cell in self._last_layer.cells) if traces_c else 0

    def run_stage(self, x: Array, plan: SequencePlan, state: State, output: bool) -> tuple[Array | None, Array | None]:
        engine, group, last_layer = self._engine, self.group, self._last_layer
        fits_one_chunk = plan.total_steps <= group.max_rows and plan.max_length <= group.max_steps
        if not fits_one_chunk and last_layer.bidirectional and len(self._layers) > 1:
            stages = self._per_layer_stages  # each layer needs the whole output of both directions of the one below
            for stage in stages:
                x = stage.run_stage(x, plan, state, output or stage is not stages[-1])[0]
            return x, None

        y = allocate_output(engine, plan, self._output_width) if output else None
        cell_states = allocate_output(engine, plan, self._cell_state_width) if self._cell_state_width else None
        state = tuple([part[self.state_slice] for part in state])
        if not plan.total_steps:
            pass
        elif x.size > STAGING_THRESHOLD and not last_layer.bidirectional and self._needs_copy(x):
            self._run_staged(x, plan, state, y, cell_states)
        else:
            x = engine.device.to_device(x, engine.dtype).reshape(plan.row_count, self._input_size)
            if fits_one_chunk:
                group.run_chunk(x, plan, None, state, y, cell_states)
            else:
                for chunk_plan, steps, chunk_state in _split_into_chunks(plan, state, group.max_steps, group.max_rows):
                    group.run_chunk(x, chunk_plan, steps, chunk_state, y, cell_states)
        if last_layer.flip_output and cell_states is not None:
            cell_states = plan.flip(cell_states)
        return None if y is None else compute_layer_output(last_layer, y, plan), cell_states

    def _needs_copy(self, x: Array) -> bool:
        engine = self._engine
        return isinstance(x, np.ndarray) and engine.device.xp is np and not is_contiguous_aligned(x, engine.dtype)

    def _run_staged(
        self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None
    ) -> None:
        """Run host input that the engine cannot read in place, through a small converted copy of each chunk."""
        device, dtype, group = self._engine.device, self._engine.dtype, self.group
        budget_rows = max(_MIN_STAGED_ROWS, STAGING_THRESHOLD // max(self._input_size, self._output_width))
        max_rows = min(group.max_rows, _MAX_STAGED_ROWS, budget_rows)
        for chunk_plan, steps, chunk_state in _split_into_chunks(plan, state, group.max_steps, max_rows):
            window = chunk_plan.slice_steps(steps, self._last_layer.cells[0].reverse)
            rows = window.slice_steps(None, reverse=False).visited_rows
            staged = device.to_device(x[np.unravel_index(rows, x.shape[:-1])], dtype)
            results = [None if out is None else np.empty((len(rows), out.shape[1]), dtype) for out in (y, cell_states)]
            group.run_chunk(staged, SequencePlan.from_lengths(window.lengths), None, chunk_state, *results)
            for out, result in zip((y, cell_states), results, strict=True):
                if out is not None:
                    out[rows] = result

    @cached_property
    def _per_layer_stages(self) -> list[_Stage]:
        return _create_stages(self._engine, [[layer] for layer in self._layers], self.state_slice.start)


def _create_stages(
    engine: Engine, layer_groups: list[list[Layer]], first_cell: int, trace: bool = False
) -> list[_Stage]:
    stages = []
    for layers in layer_groups:
        stages.append(_Stage(engine, layers, first_cell, trace))
        first_cell = stages[-1].state_slice.stop
    return stages


def _is_direct_input(lower: Layer, upper: Layer) -> bool:
    """Whether `upper` reads the engine's output for `lower` unchanged, and has the same directions."""
    same_directions = [cell.reverse for cell in lower.cells] == [cell.reverse for cell in upper.cells]
    return same_directions and lower.merge == "concat" and not lower.flip_output


def _split_into_chunks(
    plan: SequencePlan, state: State, max_steps: int, max_rows: int
) -> Iterator[tuple[SequencePlan, range, State]]:
    """Split a plan into chunks within the limits: by sequence if one step exceeds `max_rows`, and then by time."""
    partition_count = -(-plan.sequence_count // max_rows)
    for partition_index in range(partition_count):
        sequences = slice(
            partition_index * plan.sequence_count // partition_count,
            (partition_index + 1) * plan.sequence_count // partition_count,
        )
        partition = plan.select(sequences) if partition_count > 1 else plan
        start = 0
        while start < partition.max_length:
            active_count = int(np.count_nonzero(partition.lengths > start))
            stop = min(start + max_steps, start + max_rows // active_count, partition.max_length)
            yield partition, range(start, stop), select_sequences(state, sequences)
            start = stop


def allocate_output(engine: Engine, plan: SequencePlan, width: int) -> Array:
    """An output array for an engine. Rows outside the plan are zero, and the others are uninitialized."""
    allocate = engine.device.xp.empty if plan.total_steps == plan.row_count else engine.device.xp.zeros
    return allocate((plan.row_count, width), engine.dtype)


def compute_layer_output(layer: Layer, y: Array, plan: SequencePlan) -> Array:
    """A layer's output, from the engine's y, which has the directions concatenated and the row order of x."""
    if layer.merge == "concat":
        return plan.flip(y) if layer.flip_output else y
    return merge_directions(y, layer.merge)


def merge_directions(y: Array, merge: str) -> Array:
    """The sum, product or mean of the two halves of the last axis."""
    forward, backward = y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]
    with np.errstate(all="ignore"):
        merged = forward * backward if merge == "mul" else forward + backward
        if merge == "ave":
            merged *= merged.dtype.type(0.5)
    return merged

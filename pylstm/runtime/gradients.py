"""`vjp`: the forward pass that keeps a tape of each layer, and the backward pass through the same layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pylstm.cell import Cell, Layer
from pylstm.engines.base import DIFFERENTIABLE_FIELDS, DifferentiableLayer, LayerWeights, State, get_arrays_by_field
from pylstm.errors import InputError
from pylstm.kind import Kind
from pylstm.runtime.driver import allocate_output, compute_layer_output
from pylstm.runtime.executor import Executor
from pylstm.runtime.state import StateLayout
from pylstm.sequence import SequencePlan
from pylstm.sequence.batch import Batch
from pylstm.sequence.segments import Segments
from pylstm.support import arrays
from pylstm.support.arrays import Array

_PRECISIONS = ("float32", "float64")
_OPTIONS = ("kind", "projection", "reverse")  # the keys of `Cell.options` that gradients support


class Gradients(NamedTuple):
    """The gradients of a loss. One that was not requested is None."""

    x: Any  # in the form of x
    state: Any  # in the form of the state
    weights: list[dict[str, Any]] | None  # for each cell, by the field names of `cell.tensors`


class _PreparedLayer(NamedTuple):
    layer: Layer
    kernels: DifferentiableLayer
    weights: LayerWeights  # on the device
    cell_slice: slice  # its cells' entries of the state


class _SavedForward(NamedTuple):
    """What the forward pass saved of one layer."""

    x: Array
    tape: Any
    factors: Array | None  # both directions' y, if the merge multiplies them


class Differentiator:
    """A model's layers, prepared for both passes."""

    def __init__(self, executor: Executor, precision: str) -> None:
        weights, self.executor = executor.weights, executor
        if precision not in _PRECISIONS:
            raise InputError(f"Gradients need precision 'float32' or 'float64', but this model's is {precision!r}.")
        if weights.kind == Kind.RNN:
            raise InputError("Gradients are supported for LSTMs and GRUs, but this model is a plain RNN.")
        for k, cell in enumerate(weights.cells):
            if unsupported := [f"{name}={value}" for name, value in cell.options.items() if name not in _OPTIONS]:
                raise InputError(
                    "Gradients are supported for plain LSTMs, with or without a projection, and for reset_after GRUs, "
                    f"but cell {k} has {', '.join(unsupported)}."
                )
        self.layers: list[_PreparedLayer] = []
        with executor.device.use_context():
            for layer in weights.layers:
                first_cell = self.layers[-1].cell_slice.stop if self.layers else 0
                kernels = executor.engine.create_differentiable_layer(layer)
                uploaded = [_upload_cell_weights(cell, executor) for cell in layer.cells]
                self.layers.append(
                    _PreparedLayer(layer, kernels, uploaded, slice(first_cell, first_cell + len(uploaded)))
                )
        # An omitted gradient is zero, whatever initial state the file stores.
        stateless_cells = [replace(cell, initial_h=None, initial_c=None) for cell in weights.cells]
        self.gradient_layout = StateLayout(stateless_cells, executor.device, executor.dtype)

    def vjp(self, x: Any, state: Any, *layout: Any) -> tuple[Any, Any, Backward]:
        """`layout` holds the remaining arguments of a call."""
        executor = self.executor
        with executor.device.use_context(x):
            batch = executor.parse_input(x, state, *layout)
            (y, records), final_state = executor.run_batch(self._run_forward, batch, state)
            names = executor.state_layout.names
            initial_parts = state if state is not None and len(names) > 1 else [state] * len(names)
            defaulted = [name for name, part in zip(names, initial_parts, strict=True) if part is None]
            return batch.restore_layout(y), final_state, Backward(self, batch, records, defaulted)

    def _run_forward(self, source: Array, plan: SequencePlan, state: State) -> tuple[Array, list[_SavedForward]]:
        engine, records = self.executor.engine, []
        x = engine.device.to_device(source, engine.dtype)
        x = (x.copy() if x is source else x).reshape(plan.row_count, source.shape[-1])  # the caller may reuse its array
        for layer, kernels, weights, cell_slice in self.layers:
            y = allocate_output(engine, plan, sum(cell.output_size for cell in layer.cells))
            layer_state = tuple([part[cell_slice] for part in state])
            tape = kernels.forward(weights, x, plan, layer_state, y) if plan.total_steps else None
            records.append(_SavedForward(x, tape, y if layer.merge == "mul" else None))
            x = compute_layer_output(layer, y, plan)
        return x, records


class Backward:
    """The backward pass of one call of `vjp`. It holds that call's tapes for as long as it lives."""

    def __init__(self, model: Differentiator, batch: Batch, records: list[_SavedForward], defaulted: list[str]) -> None:
        self._model, self._records, self._engine = model, records, model.executor.engine
        self._batch = replace(batch, x=records[0].x.reshape(batch.x.shape))
        self._defaulted = defaulted  # the parts of the state that the caller omitted

    def __call__(self, dy: Any, dstate: Any = None, *, x: bool = True, weights: bool = True) -> Gradients:
        """The gradients of a loss, from those with respect to y and to the last state. None stands for zeros.

        dy has the form of y, and is never read at padding or masked steps. dstate has the form of the state.
        `x=False` and `weights=False` save the time of gradients that are not needed.
        """
        batch, layout = self._batch, self._model.gradient_layout
        with self._engine.device.use_context(dstate if dy is None else dy):
            rows = None if dy is None else self._parse_output_gradient(dy)
            try:
                parts = layout.parse_state(dstate, batch.batch_shape)
            except InputError as error:
                raise InputError(f"dstate must have the form of the state: {error}") from None
            run = partial(self._backpropagate_layers, rows, x, weights)
            with np.errstate(all="ignore"):
                dx, weight_gradients = (
                    run(parts) if batch.segments is None else self._run_on_segments(run, parts, batch.segments)
                )
            return Gradients(
                batch.restore_layout(dx) if x else None,
                layout.format_state(parts, batch.batch_shape, batch.convert_result),
                self._complete_weight_gradients(weight_gradients, parts) if weights else None,
            )

    def _parse_output_gradient(self, dy: Any) -> Array:
        """dy as sequence rows."""
        batch, device, dtype = self._batch, self._engine.device, self._engine.dtype
        width = self._model.executor.weights.output_size

        def convert_to_rows(value: Any, name: str, *leading: int) -> Array:
            array = arrays.as_array(value, name)
            device.check_device(array, name)
            if array.shape != (*leading, width):
                raise InputError(f"{name} must be {(*leading, width)}, like y, but it is {array.shape}.")
            return device.to_device(array, dtype).reshape(-1, width)

        if batch.list_offsets is None:
            return convert_to_rows(dy, "dy", *batch.x.shape[:-1])
        lengths = np.diff(batch.list_offsets).tolist()
        if not isinstance(dy, list | tuple) or len(dy) != len(lengths):
            raise InputError(f"y is a list of {len(lengths)} sequences, so dy must be a list of as many arrays.")
        items = [convert_to_rows(item, f"dy[{k}]", lengths[k]) for k, item in enumerate(dy)]
        return device.xp.concatenate(items) if items else None

    def _run_on_segments[T](self, run: Callable[[State], T], dstate: State, segments: Segments) -> T:
        """For sequences split by resets: the transpose of the gather from segments, `run`, then that of the scatter."""
        segment_gradients = self._model.gradient_layout.parse_state(None, (self._batch.plan.sequence_count,))
        asarray = self._engine.device.xp.asarray
        first, last = asarray(segments.first_indices), asarray(segments.last_indices)
        reset_at_start = asarray(segments.reset_at_start)
        entries = [
            (sequence_entry[k], segment_entry[k], cell.reverse)
            for sequence_entry, segment_entry in zip(dstate, segment_gradients, strict=True)
            for k, cell in enumerate(self._model.executor.weights.cells)
        ]
        for sequence_entry, segment_entry, reverse in entries:
            segment_entry[first if reverse else last] = sequence_entry
        result = run(segment_gradients)
        for sequence_entry, segment_entry, reverse in entries:
            sequence_entry[...] = segment_entry[last if reverse else first]
            if not reverse:
                sequence_entry[reset_at_start] = 0
        return result

    def _backpropagate_layers(
        self, dy: Array | None, needs_dx: bool, needs_weight_gradients: bool, dstate: State
    ) -> tuple[Array | None, list[dict[str, Array]]]:
        plan, weight_gradients = self._batch.plan, list[dict[str, Array]]()
        for prepared, record in zip(self._model.layers[::-1], self._records[::-1], strict=True):
            layer, kernels, weights, cell_slice = prepared
            dx = allocate_output(self._engine, plan, layer.input_size) if needs_dx or cell_slice.start else None
            if plan.total_steps:
                dy = None if dy is None else _backpropagate_merge(layer, dy, plan, record.factors)
                layer_dstate = tuple([part[cell_slice] for part in dstate])
                gradients = [self._allocate_gradients(cell, needs_weight_gradients) for cell in weights]
                kernels.backward(weights, record.x, plan, record.tape, dy, layer_dstate, dx, gradients)
                weight_gradients[:0] = map(get_arrays_by_field, gradients)
            else:
                weight_gradients[:0] = [{} for _ in layer.cells]
            dy = dx
        return dy, weight_gradients

    def _allocate_gradients(self, cell_weights: Sequence[Array | None], is_needed: bool) -> list[Array | None]:
        return [self._engine.allocate_output(w.shape) if is_needed and w is not None else None for w in cell_weights]

    def _complete_weight_gradients(self, gradients: list[dict[str, Array]], dstate: State) -> list[dict[str, Any]]:
        """Complete the engines' gradients with those of stored initial states, and zeros for unused tensors."""
        engine, names, results = self._engine, self._model.gradient_layout.names, []
        for k, (cell, cell_gradients) in enumerate(zip(self._model.executor.weights.cells, gradients, strict=True)):
            for name, part in zip(names, dstate, strict=True):
                stored = getattr(cell, f"initial_{name}")
                if stored is not None and name in self._defaulted:
                    gradient = part[k].copy() if stored.shape == part[k].shape else part[k].sum(axis=0)
                    cell_gradients[f"initial_{name}"] = gradient.reshape(stored.shape)
            for name in cell.tensors.keys() - cell_gradients.keys():
                cell_gradients[name] = engine.device.xp.zeros(cell.tensors[name].shape, engine.dtype)
            results.append({name: self._batch.convert_result(cell_gradients[name]) for name in cell.tensors})
        return results


def _upload_cell_weights(cell: Cell, executor: Executor) -> list[Array | None]:
    tensors = (getattr(cell, name) for name in DIFFERENTIABLE_FIELDS)
    return [None if tensor is None else executor.device.upload_weights(tensor, executor.dtype) for tensor in tensors]


def _backpropagate_merge(layer: Layer, dy: Array, plan: SequencePlan, factors: Array | None) -> Array:
    """The gradient of the engine's y, from that of the layer's merged or flipped output."""
    if layer.merge == "concat":
        return plan.flip(dy) if layer.flip_output else dy
    width = dy.shape[1]
    if factors is not None:
        return arrays.get_namespace(dy).concatenate([dy * factors[:, width:], dy * factors[:, :width]], axis=1)
    return arrays.get_namespace(dy).concatenate([dy * dy.dtype.type(0.5) if layer.merge == "ave" else dy] * 2, axis=1)

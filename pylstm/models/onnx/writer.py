"""A whole model as ONNX: its inputs, outputs and states, and the traversal of its graph."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count

import numpy as np
from onnx import ModelProto

from pylstm.cell import get_cells
from pylstm.errors import FormatError
from pylstm.formats.onnx.builder import GraphBuilder, Symbol
from pylstm.formats.writing import get_target_format
from pylstm.models.graph import Graph, InputSpec
from pylstm.models.onnx.attention import add_attention
from pylstm.models.onnx.operations import add_operation
from pylstm.models.onnx.recurrence import add_recurrence
from pylstm.models.operations.attention import Attention
from pylstm.models.operations.base import Operation, Shape, ShapeMismatchError
from pylstm.models.operations.elementwise import Activation
from pylstm.models.operations.linear import Dense, Embedding
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.time_axis import TimeAxisAnalysis
from pylstm.models.time_distributed import TimeDistributed
from pylstm.support.files import atomic_write


def save_model(graph: Graph, path: str | os.PathLike[str], format: str | None, state: bool, precision: str) -> None:
    if (format := get_target_format(path, format)) != "onnx":
        raise FormatError(f"A whole model can be written only as ONNX, but the target's format is {format}.")
    if graph.dtype == precision == "float64":
        raise FormatError(
            "The model's dtype policy is float64, but ONNX Runtime's recurrent operators compute in float32. "
            "To accept that rounding, save `pylstm.load_model(source, precision='float32')`."
        )
    model = build_model(graph, state)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def build_model(graph: Graph, state: bool) -> ModelProto:
    """Each input is (B, *shape), in the dtype that Keras records for it. Each output is float32.

    A single input is named "x", and a single output "y". Several have their names in Keras.
    `state` then adds the inputs "h0_0", "c0_0", "h0_1" and so on, and the outputs "h_0", "c_0", "h_1": each is
    (1, B, H), and the number counts the cells that carry a state. It also makes the time axes dynamic.
    """
    _check_exportable(graph, state)
    shapes = _free_time_axes(graph) if state else [spec.shape for spec in graph.inputs]
    input_names = [spec.name for spec in graph.inputs] if len(graph.inputs) > 1 else ["x"]
    output_names = [output.name for output in graph.outputs] if len(graph.outputs) > 1 else ["y"]
    writer = _ModelWriter([*input_names, *output_names])
    inputs = list(map(writer.add_input, input_names, graph.inputs, shapes))
    outputs = writer.add_graph(TimeAxisAnalysis(graph).assign_state() if state else graph, inputs, shapes)
    return writer.build_model(zip(output_names, outputs, graph.infer_output_shapes(shapes), strict=True))


def _make_unsupported_error(reason: str) -> FormatError:
    return FormatError(f"ONNX cannot hold this model: {reason}. pylstm.load_model runs it from its source.")


def _check_exportable(graph: Graph, state: bool) -> None:
    if text_inputs := [spec.name for spec in graph.inputs if spec.vectorizer]:
        raise _make_unsupported_error(f"input {text_inputs[0]!r} is text, which a TextVectorization layer tokenizes")
    if state:
        TimeAxisAnalysis(graph).check_supports_state()
    elif graph.stateful_layer:
        raise FormatError(
            f"Layer {graph.stateful_layer!r} is stateful, but an ONNX model keeps no state. "
            "Pass state=True, which adds inputs and outputs for it."
        )


def _free_time_axes(graph: Graph) -> list[Shape]:
    """Return the input shapes, with None for each number of steps that the graph does not depend on.

    Inputs with the same number of steps are freed together, since a layer may require that they match.
    """
    shapes = [spec.shape for spec in graph.inputs]

    def replace_length(old: int, new: int | None) -> list[Shape]:
        inputs = zip(graph.inputs, shapes, strict=True)
        return [(new, *shape[1:]) if spec.has_time and shape[0] == old else shape for spec, shape in inputs]

    for length in {spec.shape[0] for spec in graph.inputs if spec.has_time} - {None}:
        with suppress(ShapeMismatchError):
            graph.infer_shapes(replace_length(length, length + 1))
            graph.infer_shapes(free_shapes := replace_length(length, None))
            shapes = free_shapes
    return shapes


class _ModelWriter:
    def __init__(self, reserved_names: Sequence[str]) -> None:
        self._builder = GraphBuilder(_make_unsupported_error, reserved_names)
        self._names: set[str] = set()  # of the file's inputs and outputs
        self._token_ids: dict[Symbol, Symbol] = {}  # an input as int64, by its float32 form, which may lose digits
        self._merged_steps: dict[Symbol, Symbol] = {}  # a (B, T, ...) value as (B * T, ...), where that exists
        self._state_outputs: list[tuple[str, Symbol, list[int | str]]] = []
        self._cell_indices = count()

    def add_input(self, name: str, spec: InputSpec, shape: Shape) -> Symbol:
        source = self._builder.add_input(self._claim_name(name), ["B", *shape], spec.dtype)
        value = source if spec.dtype in ("float32", "bool") else source.cast(np.float32)
        self._token_ids[value] = source if spec.dtype in ("int32", "int64") else source.cast(np.int64)
        return value

    def add_graph(self, graph: Graph, inputs: Sequence[Symbol], input_shapes: Sequence[Shape]) -> list[Symbol]:
        values, shapes = dict(enumerate(inputs)), graph.infer_shapes(input_shapes)
        for node in graph.nodes:
            arguments = [values[value] for value in node.inputs], [shapes[value] for value in node.inputs]
            values.update(zip(node.outputs, self._add_node(node.operation, *arguments), strict=True))
        return [values[output.value] for output in graph.outputs]

    def build_model(self, outputs: Iterable[tuple[str, Symbol, Shape]]) -> ModelProto:
        declared = [(name, value, ["B", *shape]) for name, value, shape in outputs] + self._state_outputs
        return self._builder.build_model({self._claim_name(name): (value, shape) for name, value, shape in declared})

    def _claim_name(self, name: str) -> str:
        """A model may return an input, or one layer twice, but ONNX requires distinct names."""
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _add_node(self, operation: Operation, inputs: list[Symbol], shapes: list[Shape]) -> list[Symbol]:
        match operation:
            case Attention():
                return add_attention(operation, inputs, shapes)
            case Embedding():
                token_ids = self._token_ids.get(inputs[0]) or inputs[0].cast(np.int64)
                return [self._builder.add_node("Gather", operation.table.astype(np.float32), token_ids)]
            case Recurrence():
                return self._add_recurrence(operation, *inputs)
            case TimeDistributed():
                return [self._add_time_distributed(operation, inputs[0], shapes[0])]
        return [add_operation(operation, inputs, shapes)]

    def _add_recurrence(self, operation: Recurrence, x: Symbol, *state_tensors: Symbol) -> list[Symbol]:
        if operation.is_masked:
            raise _make_unsupported_error(
                f"layer {operation.name!r} skips masked steps, and ONNX's recurrent operators take no mask"
            )
        carried = [] if operation.state_index is None else self._describe_state(operation)
        initial_state = [
            self._builder.add_input(self._claim_name(f"{part}0_{index}"), shape) for part, index, shape in carried
        ]
        y, final_state = add_recurrence(operation, x, [value.unsqueeze(0) for value in state_tensors] or initial_state)
        for (part, index, shape), value in zip(carried, final_state, strict=False):
            self._state_outputs.append((f"{part}_{index}", value, shape))
        return [y, *(value.squeeze(0) for value in final_state if operation.returns_state)]

    def _describe_state(self, operation: Recurrence) -> list[tuple[str, int, list[int | str]]]:
        """Return each state tensor's part ("h" or "c"), cell index and shape."""
        return [
            (part, index, [1, "B", size])
            for cell, index in zip(get_cells(operation.layers), self._cell_indices, strict=False)
            for part, size in zip(cell.kind.state_names, cell.state_sizes, strict=True)
        ]

    def _add_time_distributed(self, operation: TimeDistributed, x: Symbol, shape: Shape) -> Symbol:
        builder, graph, (step_count, *step_shape) = self._builder, operation.graph, shape
        if all(isinstance(node.operation, Dense | Activation) for node in graph.nodes):  # they act on the last axis
            return self.add_graph(graph, [x], [shape])[0]
        step_sizes = x.get_sizes(2, None) if None in step_shape else step_shape
        steps = self._merged_steps.get(x) or builder.add_node("Reshape", x, builder.concatenate([[-1], step_sizes], 0))
        (y,) = self.add_graph(graph, [steps], [tuple(step_shape)])
        output_shape = operation.infer_shape(shape)[1:]
        leading_sizes = [-1, step_count] if step_count else x.get_sizes(0, 2)
        output_sizes = y.get_sizes(1, None) if None in output_shape else output_shape
        sequence = builder.add_node("Reshape", y, builder.concatenate([leading_sizes, output_sizes], 0))
        self._merged_steps[sequence] = y
        return sequence

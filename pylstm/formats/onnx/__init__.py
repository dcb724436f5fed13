"""ONNX reader: each LSTM or GRU node, at any nesting depth, is a layer, and so is a decomposed standard cell.

`graph` resolves a model's values and nodes, and `constants` evaluates those that depend on no input. `operator_layers`
and `decomposed` find the layers, `stacks` joins those that feed each other, and this module turns them into entries.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import TensorProto

from pylstm.cell import Layer
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import Assumption, Entry, ParsedLayers, SourceItems, SourceTensors
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.onnx import operator_layers
from pylstm.formats.onnx.axis_reversal import find_time_reversals
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.decomposed import bidirectional, cells, steps, unsupported
from pylstm.formats.onnx.graph import OnnxGraph, get_attributes
from pylstm.formats.onnx.operator import get_cell_kind
from pylstm.formats.onnx.outside_nodes import find_outside_nodes
from pylstm.formats.onnx.stacks import LayerStack, find_stacks
from pylstm.formats.onnx.storage import OnnxFile

_REVERSED_INPUT_ASSUMPTION = Assumption("the caller reverses x in time, as the graph does before these layers")


def find_entries(path: Path, source_files: SourceFiles) -> SourceItems:
    file = OnnxFile(source_files.open_file(path), path, source_files)
    graph, constants = OnnxGraph(file.model), ConstantEvaluator(file.read_tensor, file.limiter)
    yield SourceTensors(_get_tensors(graph, file))
    decomposed_cells, unparsed_steps = steps.find_cells(graph, constants)
    decomposed_layers = bidirectional.merge_direction_pairs(
        list(cells.find_layers(decomposed_cells, graph, constants)), graph, constants
    )
    graph_layers = [*operator_layers.find_layers(graph, constants), *decomposed_layers]
    calls_by_weights: dict[Hashable, list[LayerStack]] = {}  # the calls of one set of weights are one entry
    for stack in find_stacks(sorted(graph_layers, key=lambda graph_layer: graph_layer.node.order), graph, constants):
        calls_by_weights.setdefault(
            (stack.orientations, *(graph_layer.weights_key or graph_layer for graph_layer in stack.layers)), []
        ).append(stack)
    for calls in calls_by_weights.values():
        nodes, kind = [graph_layer.node for graph_layer in calls[0].layers], calls[0].layers[0].kind
        are_operators = all(get_cell_kind(node.proto) for node in nodes)
        origin = tuple(next(filter(None, node.proto.output), "") for node in nodes if are_operators)
        build, get_outside_nodes = (
            partial(_parse_layers, calls, constants),
            partial(find_outside_nodes, calls, graph, constants),
        )
        yield Entry("+".join(node.name for node in nodes), "onnx", build, origin, kind, get_outside_nodes)
    yield from unsupported.find_unsupported_layers(graph, unparsed_steps)


def _get_tensors(graph: OnnxGraph, file: OnnxFile) -> Tensors:
    """Return the initializers, and the Constant nodes that hold a float matrix or vector."""
    stored = {tensor.name: tensor for tensor in graph.initializers}
    for node in graph.nodes:
        tensor = get_attributes(node.proto).get("value") if node.op_type == "Constant" and node.outputs else None
        if isinstance(tensor, TensorProto) and tensor.dims and tensor.data_type != TensorProto.INT64:
            stored.setdefault(node.outputs[0].name, tensor)
    return {name: Tensor(tuple(tensor.dims), partial(file.read_tensor, tensor)) for name, tensor in stored.items()}


def _parse_layers(calls: Sequence[LayerStack], constants: ConstantEvaluator) -> ParsedLayers:
    first = calls[0]
    layers, assumptions = [], dict[str, Any]()
    for graph_layer, (merge, is_reversed, flip_output) in zip(first.layers, first.orientations, strict=True):
        parsed = graph_layer.parse()
        (layer,) = parsed.layers
        directions = tuple(replace(cell, reverse=not cell.reverse) if is_reversed else cell for cell in layer.cells)
        layers.append(Layer(directions, layer.merge if merge == "concat" else merge, flip_output))
        assumptions |= parsed.assumed
    if any(call.needs_reversed_input for call in calls):
        assumptions["flip"] = _REVERSED_INPUT_ASSUMPTION
    if len(calls) > 1:
        assumptions |= operator_layers.get_repeated_call_assumptions([call.layers for call in calls], constants)
    return ParsedLayers(layers, assumptions, False if _is_batch_major(first, constants) else None)


def _is_batch_major(stack: LayerStack, constants: ConstantEvaluator) -> bool:
    """Whether the stack's input is (B, T, I) before any transposition. A cell that takes single steps counts too."""
    ports = stack.layers[0].ports
    return ports is None or find_time_reversals(ports.x, ports.time_axis, constants).source[1] == 1

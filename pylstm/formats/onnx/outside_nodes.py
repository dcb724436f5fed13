"""Finds the nodes of a graph that affect its outputs but are not part of an entry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import TensorProto

from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, get_attributes
from pylstm.formats.onnx.stacks import LayerStack
from pylstm.formats.onnx.states import trace_data_sources
from pylstm.formats.onnx.time_steps import match_frame

_LAYOUT_OPERATORS = {"Identity", "Dropout", "Transpose", "Squeeze", "Unsqueeze", "Reshape", "If"}
_LOW_PRECISION_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_COLLECTING_OPERATORS = {
    "Concat",
    "Where",
    "SequenceInsert",
    "ConcatFromSequence",
}  # how a graph collects states and steps


def find_outside_nodes(calls: Sequence[LayerStack], graph: OnnxGraph, constants: ConstantEvaluator) -> Iterator[str]:
    graph_layers = [graph_layer for call in calls for graph_layer in call.layers]
    covered_nodes = {node for call in calls for node in call.nodes}
    for graph_layer in graph_layers:
        covered_nodes.update(graph_layer.nodes)
        trace_data_sources(graph_layer.states, constants, covered_nodes)
        for loop in {node.parent for node in graph_layer.nodes}:
            covered_nodes |= _get_loop_control_nodes(loop, constants)
        covered_nodes.update(
            graph_layer.ports.lengths.consumers if graph_layer.ports and graph_layer.ports.lengths else ()
        )
    results = {value for graph_layer in graph_layers for node in graph_layer.nodes for value in node.outputs}
    results -= {graph_layer.ports.y for graph_layer in graph_layers if graph_layer.ports}
    for node in graph.nodes:
        if (node.op_type in _COLLECTING_OPERATORS or _is_layout(node)) and not results.isdisjoint(node.data_inputs):
            results.update(node.outputs)
        elif (
            node in graph.live_nodes
            and node not in covered_nodes
            and not _is_layout(node)
            and any(value.is_data_dependent for value in node.outputs)
        ):
            yield f"{node.name} ({node.op_type})"


def _is_layout(node: Node) -> bool:
    return node.op_type in _LAYOUT_OPERATORS or (
        node.op_type == "Cast" and get_attributes(node.proto).get("to") not in _LOW_PRECISION_TYPES
    )


def _get_loop_control_nodes(loop: Node | None, constants: ConstantEvaluator) -> set[Node]:
    """Return the nodes of a Loop's body that compute its condition and index its frames."""
    if not loop or loop.op_type != "Loop":
        return set()
    nodes: set[Node] = set()
    worklist: list[Value | None] = loop.branches.get("body", [])[:1]  # the condition
    while worklist:
        if (value := worklist.pop()) and value.node and value.node.parent is loop and value.node not in nodes:
            nodes.add(value.node)
            worklist += value.node.inputs
    consumers = (node for variable in loop.arguments for node in variable.consumers if node.outputs)
    return nodes | {
        node for node in consumers if (frame := match_frame(node.outputs[0], constants)) and frame.ascending
    }

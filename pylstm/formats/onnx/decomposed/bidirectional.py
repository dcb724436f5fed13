"""Pairs two loops into one bidirectional layer, which is how tf2onnx writes most Keras `Bidirectional` layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pylstm.cell import Layer
from pylstm.formats.common.entries import ParsedLayers
from pylstm.formats.onnx.axis_reversal import find_time_reversals
from pylstm.formats.onnx.connections import match_connection, trace_source
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, get_attributes
from pylstm.formats.onnx.graph_layer import GraphLayer, LayerPorts

_MERGES = {"Concat": "concat", "Add": "sum", "Mul": "mul"}


def merge_direction_pairs(
    graph_layers: Sequence[GraphLayer], graph: OnnxGraph, constants: ConstantEvaluator
) -> list[GraphLayer]:
    """Return the layers, with each forward and backward pair merged into one."""
    by_output = {graph_layer.ports.y: graph_layer for graph_layer in graph_layers if graph_layer.ports}
    remaining = dict.fromkeys(graph_layers)
    for node in graph.nodes if len(by_output) > 1 else ():
        if node.op_type in _MERGES and len(inputs := node.data_inputs) == 2 and node.outputs:
            directions = [
                graph_layer
                for value in inputs
                if (graph_layer := by_output.get(trace_source(value, by_output)[0])) and graph_layer in remaining
            ]
            if len(set(directions)) == 2 and (pair := _match_pair(node, directions, inputs, constants)):
                del remaining[directions[0]], remaining[directions[1]]
                remaining[pair] = None
    return list(remaining)


def _match_pair(
    merge: Node, directions: list[GraphLayer], inputs: list[Value], constants: ConstantEvaluator
) -> GraphLayer | None:
    """The first must read a sequence unmodified. The second must read it time-reversed, and reverse its output."""
    forward, backward = directions
    assert forward.ports and backward.ports
    forward_reversals, backward_reversals = (
        find_time_reversals(ports.x, ports.time_axis, constants) for ports in (forward.ports, backward.ports)
    )
    if (
        forward.kind != backward.kind
        or forward_reversals.source != backward_reversals.source
        or len(backward_reversals.nodes) != len(forward_reversals.nodes) + 1
    ):
        return None
    if merge.op_type == "Concat" and get_attributes(merge.proto).get("axis") not in (2, -1):
        return None
    for axis, y_axes in enumerate(("TBH", "BTH")):
        first, second = (
            match_connection(ports, y, [axis], constants)
            for ports, y in zip((forward.ports, backward.ports), inputs, strict=True)
        )
        if first and second and (first.reverses_time, second.reverses_time) == (False, True):
            nodes = {merge, *forward.nodes, *backward.nodes, *first.nodes, *second.nodes, *backward_reversals.nodes} - {
                *forward_reversals.nodes
            }
            ports = LayerPorts(forward.ports.x, forward.ports.time_axis, merge.outputs[0], y_axes, (False, True))
            ports = replace(ports, is_sum=merge.op_type == "Add")
            parse = partial(_parse_layer, forward, backward, _MERGES[merge.op_type])
            return GraphLayer(forward.node, forward.kind, parse, nodes, ports, [*forward.states, *backward.states])
    return None


def _parse_layer(forward: GraphLayer, backward: GraphLayer, merge: str) -> ParsedLayers:
    first, second = forward.parse(), backward.parse()
    cells = first.layers[0].cells[0], replace(second.layers[0].cells[0], reverse=True)
    return ParsedLayers([Layer(cells, merge)], {**first.assumed, **second.assumed})

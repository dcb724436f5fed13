"""An LSTM or GRU node as a layer, with the initial state that the graph gives it."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from functools import partial
from itertools import compress, islice, pairwise

from onnx import TensorProto

from pylstm.formats.common import limits
from pylstm.formats.common.entries import Assumption, ParsedLayers
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, get_attributes, skip_identities
from pylstm.formats.onnx.graph_layer import GraphLayer, LayerPorts
from pylstm.formats.onnx.loop_carried_state import resolve_initial_state, strip_reshapes
from pylstm.formats.onnx.operator import (
    DIRECTIONS,
    FIRST_STATE_INPUT,
    LENGTHS_INPUT,
    get_cell_kind,
    get_weight_inputs,
    read_layer,
)
from pylstm.formats.onnx.states import InitialState, merge_initial_states, trace_data_sources
from pylstm.formats.onnx.time_steps import UNKNOWN_DIRECTION, runs_forward
from pylstm.kind import Kind

_DEQUANTIZED_NOTE = "dequantised (ONNX Runtime also quantises the activations, so its numbers differ a little)"


def find_layers(graph: OnnxGraph, constants: ConstantEvaluator) -> Iterator[GraphLayer]:
    numbering = _ValueNumbering()
    for node in graph.nodes:
        if kind := get_cell_kind(node.proto):
            weights = (
                _get_attribute_key(node),
                *((role, numbering.get_number(value)) for role, value in get_weight_inputs(node).items()),
            )
            states = [node.get_input(FIRST_STATE_INPUT + k) for k in range(len(kind.state_names))]
            yield GraphLayer(
                node, kind, partial(_parse_layer, node, kind, constants), {node}, _get_ports(node), states, weights
            )


def _get_state_outputs(node: Node, part: int) -> list[Value]:
    """Return the outputs that hold one part of the final state. For a single step, Y is also the final h."""
    return node.outputs[2:] if part else node.outputs[:2]


def _get_initial_state(
    node: Node, part: int, constants: ConstantEvaluator, continued_states: Container[Value] = ()
) -> InitialState:
    return resolve_initial_state(
        node.get_input(FIRST_STATE_INPUT + part),
        node.get_input(0),
        _get_state_outputs(node, part),
        constants,
        continued_states,
    )


def _get_ports(node: Node) -> LayerPorts | None:
    node_attributes, x = get_attributes(node.proto), node.get_input(0)
    layout, direction, H = (
        node_attributes.get("layout", 0),
        node_attributes.get("direction", b"forward"),
        node_attributes.get("hidden_size"),
    )
    if not x or layout not in (0, 1) or direction not in [*DIRECTIONS] or not isinstance(H, int | None):
        return None  # parsing the layer reports the error
    y = next(iter(node.outputs), None)
    return LayerPorts(
        x, layout, y, "BTDH" if layout else "TDBH", DIRECTIONS[direction], H, node.get_input(LENGTHS_INPUT)
    )


def _parse_layer(node: Node, kind: Kind, constants: ConstantEvaluator) -> ParsedLayers:
    assumptions: dict[str, object] = {"weights": _DEQUANTIZED_NOTE} if node.op_type == "DynamicQuantizeLSTM" else {}
    stored = {}
    for k, part in enumerate(kind.state_names):
        if isinstance(initial := _get_initial_state(node, k, constants), Assumption):
            assumptions["initial_state"] = initial
        else:
            stored[f"initial_{part}"] = initial
    x, h = node.get_input(0), node.get_input(FIRST_STATE_INPUT)
    if x and h and h.is_data_dependent and node.parent and not runs_forward(x, None, {}, constants):
        assumptions["reverse"] = UNKNOWN_DIRECTION
    return ParsedLayers([read_layer(node, constants, stored)], assumptions)


def get_repeated_call_assumptions(
    calls: Sequence[Sequence[GraphLayer]], constants: ConstantEvaluator
) -> dict[str, object]:
    """Return the assumptions that later calls of a stack of nodes add to those of the first call."""
    assumptions: dict[str, object] = {}
    for part in range(len(calls[0][0].kind.state_names)):
        graph_layers = [graph_layer for call in calls for graph_layer in call]
        continued_states = {value for graph_layer in graph_layers for value in graph_layer.node.outputs[1 + part :][:1]}
        state_inputs = {strip_reshapes(state) for graph_layer in graph_layers if (state := graph_layer.states[part])}
        continued_states |= {
            value
            for graph_layer in graph_layers
            for value in _get_state_outputs(graph_layer.node, part)
            if value in state_inputs
        }
        for layer_calls in zip(*calls, strict=True):
            initial_states = [
                _get_initial_state(graph_layer.node, part, constants, continued_states) for graph_layer in layer_calls
            ]
            continues = [
                not continued_states.isdisjoint(trace_data_sources([graph_layer.states[part]], constants))
                for graph_layer in layer_calls
            ]
            distinct_states = [
                initial
                for initial, is_continued in zip(initial_states, continues, strict=True)
                if not is_continued or initial is not None
            ]
            if isinstance(initial := merge_initial_states(distinct_states), Assumption):
                assumptions["initial_state"] = initial
            for earlier, later in islice(
                compress(pairwise(graph_layer.ports for graph_layer in layer_calls), continues[1:]), 1
            ):
                if earlier and later and not runs_forward(earlier.x, later.x, {}, constants):
                    assumptions["reverse"] = UNKNOWN_DIRECTION
    return assumptions


def _get_attribute_key(node: Node) -> Hashable:
    return node.op_type, frozenset(attribute.SerializeToString() for attribute in node.proto.attribute)


class _ValueNumbering:
    """Value numbering: values get the same number if the same expression computes them from the same stored data."""

    def __init__(self) -> None:
        self._by_value: dict[Value, int] = {}
        self._by_expression: dict[Hashable, int] = {}

    def get_number(self, value: Value, depth: int = 0) -> int:
        if (value := skip_identities(value)) not in self._by_value:
            self._by_value[value] = self._by_expression.setdefault(
                self._get_expression(value, depth), len(self._by_expression)
            )
        return self._by_value[value]

    def _get_expression(self, value: Value, depth: int) -> Hashable:
        if value.tensor is not None:  # a large tensor holds only the offset of its data in the file
            unnamed = TensorProto()
            unnamed.CopyFrom(value.tensor)
            unnamed.ClearField("name")
            return unnamed.SerializeToString()
        if (node := value.node) is None or node.branches or value.is_data_dependent or depth > limits.MAX_DEPTH:
            return value
        return (
            _get_attribute_key(node),
            node.outputs.index(value),
            *(v and self.get_number(v, depth + 1) for v in node.inputs),
        )

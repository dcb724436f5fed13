"""Groups layers that feed each other into stacks, and folds the time reversals around them into their directions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pylstm.formats.common import limits
from pylstm.formats.common.entries import find_chains
from pylstm.formats.onnx.axis_reversal import find_time_reversals, get_reversed_axis
from pylstm.formats.onnx.connections import Connection, match_connection, trace_source
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value
from pylstm.formats.onnx.graph_layer import GraphLayer, LayerPorts
from pylstm.formats.onnx.loop_carried_state import depends_on

_EITHER_AXIS = (0, 1)


class LayerOrientation(NamedTuple):
    """How a graph layer is oriented and merged within a stack."""

    merge: str = "concat"
    is_reversed: bool = False  # its direction is the opposite of its node's
    flip_output: bool = False


class LayerStack(NamedTuple):
    layers: Sequence[GraphLayer]
    orientations: Sequence[LayerOrientation]
    nodes: set[Node]  # the nodes around and between the layers that the stack covers
    trailing_nodes: frozenset[Node] = frozenset()  # the subset that follows the last layer
    needs_reversed_input: bool = False  # the graph reverses the input, and no choice of directions is equivalent


# The orientations so far, keyed by whether the stack's output is time-reversed relative to the graph's value.
_Candidates = dict[bool, tuple[LayerOrientation, ...]]


def find_stacks(
    graph_layers: Sequence[GraphLayer], graph: OnnxGraph, constants: ConstantEvaluator
) -> Iterator[LayerStack]:
    """Partition the layers into chains in which each feeds the next and no other."""
    by_output = {
        graph_layer.ports.y: graph_layer for graph_layer in graph_layers if graph_layer.ports and graph_layer.ports.y
    }
    predecessors = {graph_layer: _find_predecessor(graph_layer, by_output, constants) for graph_layer in graph_layers}
    output_connections = _find_output_connections(graph, by_output, constants)
    assigned_nodes = set[Node]()  # a reversal between two stacks belongs to the lower one if possible, never to both
    for chain in find_chains(
        {graph_layer: predecessor[0] if predecessor else None for graph_layer, predecessor in predecessors.items()}
    ):
        if chain[0].ports is None:
            yield LayerStack(chain, (LayerOrientation(),), set())
            continue
        connections = [predecessor[1] for graph_layer in chain[1:] if (predecessor := predecessors[graph_layer])]
        start = 0
        while start < len(chain):
            first, arguments = (
                _get_ports(chain[start]),
                (chain[start:], connections[start:], output_connections, constants),
            )
            reversals = find_time_reversals(first.x, first.time_axis, constants, first.is_ragged, assigned_nodes).nodes
            if not (stack := _build_longest_stack(reversals, *arguments)).orientations:
                stack = _build_longest_stack([], *arguments)._replace(needs_reversed_input=True)
            assigned_nodes |= stack.trailing_nodes
            start += len(stack.layers)
            yield stack


def _get_ports(graph_layer: GraphLayer) -> LayerPorts:
    assert graph_layer.ports
    return graph_layer.ports


def _find_predecessor(
    graph_layer: GraphLayer, by_output: dict[Value, GraphLayer], constants: ConstantEvaluator
) -> tuple[GraphLayer, Connection] | None:
    source = trace_source(graph_layer.ports.x, by_output)[0] if graph_layer.ports else None
    if not source or not (lower := by_output.get(source)) or lower.kind != graph_layer.kind:
        return None
    if _get_ports(lower).is_ragged != _get_ports(graph_layer).is_ragged:  # a stack's lengths hold for all of its layers
        return None
    connection = match_connection(
        _get_ports(lower), _get_ports(graph_layer).x, [_get_ports(graph_layer).time_axis], constants
    )
    return (lower, connection) if connection else None


def _find_output_connections(
    graph: OnnxGraph, by_output: dict[Value, GraphLayer], constants: ConstantEvaluator
) -> dict[GraphLayer, Connection]:
    """A last layer gets a merge only if the model returns the merged value. An unmerged output has priority."""
    connections: dict[GraphLayer, Connection] = {}
    for output in filter(None, graph.outputs):
        graph_layer = by_output.get(source) if (source := trace_source(output, by_output)[0]) else None
        connection = match_connection(_get_ports(graph_layer), output, _EITHER_AXIS, constants) if graph_layer else None
        if (
            graph_layer
            and connection
            and (graph_layer not in connections or connections[graph_layer][:2] != Connection()[:2])
        ):
            connections[graph_layer] = connection
    return connections


def _build_longest_stack(
    reversals: list[Node],
    chain: Sequence[GraphLayer],
    connections: Sequence[Connection],
    output_connections: dict[GraphLayer, Connection],
    constants: ConstantEvaluator,
) -> LayerStack:
    """Return the longest stack at the start of `chain`. It has no orientations if it cannot absorb `reversals`.

    The stack ends before a layer that cannot absorb a reversal, or whose initial state depends on a lower layer.
    """
    candidates: _Candidates = {len(reversals) % 2 == 1: ()}
    nodes, layer_nodes, layer_count = set(reversals), set(chain[0].nodes), 1
    for upper, connection in zip(chain[1 : limits.MAX_CELLS + 1], connections, strict=False):
        extended = _extend_candidates(candidates, _get_ports(chain[layer_count - 1]), connection)
        if False not in _extend_candidates(extended, _get_ports(upper), Connection()) or depends_on(
            upper.states, layer_nodes, constants
        ):
            break
        candidates, layer_count = extended, layer_count + 1
        nodes |= connection.nodes
        layer_nodes.update(upper.nodes)
    last = _get_ports(chain[layer_count - 1])
    preferred = output_connections.get(chain[layer_count - 1]) or _find_output_reversal(last, constants) or Connection()
    for output_connection in (preferred, Connection()):
        if orientations := _extend_candidates(candidates, last, output_connection).get(False):
            return LayerStack(
                chain[:layer_count], orientations, nodes | output_connection.nodes, output_connection.nodes
            )
    return LayerStack(chain[:layer_count], (), nodes)


def _extend_candidates(candidates: _Candidates, ports: LayerPorts, connection: Connection) -> _Candidates:
    """Add a layer. A unidirectional one absorbs a reversed input, and a reverse one may also flip its output."""
    is_unidirectional, result = len(ports.directions) == 1, _Candidates()
    for is_reversed, orientations in sorted(candidates.items()):
        if is_reversed and not is_unidirectional:
            continue
        reverse = is_unidirectional and ports.directions[0] != is_reversed
        for flip in (False, True) if reverse else (False,):
            result.setdefault(
                is_reversed ^ flip ^ connection.reverses_time,
                (*orientations, LayerOrientation(connection.merge, is_reversed, flip)),
            )
    return result


def _find_output_reversal(ports: LayerPorts, constants: ConstantEvaluator) -> Connection | None:
    """Return the time reversal that is the only consumer of the layer's output, if there is one."""
    value = ports.y
    for _ in range(limits.MAX_DEPTH):
        if not value or len(value.consumers) != 1 or len((node := value.consumers[0]).outputs) != 1:
            break
        value = node.outputs[0]
        if get_reversed_axis(node, constants) is not None:
            return match_connection(ports, value, _EITHER_AXIS, constants)
    return None

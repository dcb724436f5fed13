"""Graph transformations that leave the outputs unchanged."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from pylstm.models.graph import Graph, Node
from pylstm.models.operations.attention import Attention, AveragedAttention
from pylstm.models.operations.elementwise import Activation
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.operations.shapes import Reduce
from pylstm.models.operations.windows import Pooling


def remove_unused_nodes(graph: Graph) -> Graph:
    used_values, nodes = {output.value for output in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not used_values.isdisjoint(node.outputs):
            used_values.update(node.inputs)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))


def optimize_graph(graph: Graph) -> Graph:
    """Rewrite each pair of nodes in which the second is the only consumer of the first."""
    use_counts = Counter([output.value for output in graph.outputs])
    use_counts.update(value for node in graph.nodes for value in node.inputs)
    rewrites = _fuse_recurrences, _pool_before_relu, _fuse_attention_mean
    nodes: dict[int, Node] = {}  # by first output
    for node in graph.nodes:
        producer, replacements = nodes.get(node.inputs[0]), None
        if producer and use_counts[node.inputs[0]] == 1:
            replacements = next(filter(None, (rewrite(producer, node) for rewrite in rewrites)), None)
        if replacements:
            del nodes[node.inputs[0]]
        nodes |= {item.outputs[0]: item for item in replacements or [node]}
    return replace(graph, nodes=tuple(nodes.values()))


def _fuse_attention_mean(producer: Node, consumer: Node) -> list[Node] | None:
    attention, mean = producer.operation, consumer.operation
    if not (isinstance(attention, Attention) and isinstance(mean, Reduce)) or attention.returns_weights:
        return None
    if (mean.function, mean.axes, mean.keepdims, len(consumer.inputs)) != ("mean", (1,), False, 1):
        return None
    return [Node(AveragedAttention(attention.name, attention), producer.inputs, consumer.outputs)]


def _pool_before_relu(producer: Node, consumer: Node) -> list[Node] | None:
    """Max pooling commutes with relu, and leaves it fewer elements."""
    activation, pooling = producer.operation, consumer.operation
    if not (isinstance(activation, Activation) and activation.function == "relu"):
        return None
    if not isinstance(pooling, Pooling) or pooling.is_average:
        return None
    return [replace(producer, operation=pooling), replace(consumer, operation=activation)]


def _fuse_recurrences(producer: Node, consumer: Node) -> list[Node] | None:
    """Join consecutive recurrent layers, so that an engine runs them in one call."""
    lower, upper = producer.operation, consumer.operation
    if not (isinstance(lower, Recurrence) and isinstance(upper, Recurrence)):
        return None
    if any(layer.takes_state or layer.returns_state or layer.state_index is not None for layer in (lower, upper)):
        return None
    if lower.layers[0].kind != upper.layers[0].kind or producer.inputs[1:] != consumer.inputs[1:]:
        return None
    if lower.is_masked and lower.layers[-1].flip_output:  # Keras flips the output, but not its mask
        return None
    stack = replace(upper, name=lower.name, layers=lower.layers + upper.layers)
    return [Node(stack, producer.inputs, consumer.outputs)]

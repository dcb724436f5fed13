"""Runs a graph on one batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import Any

from pylstm.models.backend import Backend
from pylstm.models.graph import Graph
from pylstm.models.operations.base import Context, LengthAwareOperation
from pylstm.models.rewrites import optimize_graph
from pylstm.models.time_axis import TimeAxisAnalysis
from pylstm.support.arrays import Array


def bind_graph(
    graph: Graph, backend: Backend, copy_views: bool = True
) -> Callable[[Context, list[Array]], list[Array]]:
    """Upload the weights, and return a thread-safe function from the list of inputs to the list of outputs.

    That function takes ownership of its list, and releases each value after its last use. With `copy_views`, no
    output shares memory with an input or with another output.
    """
    graph = optimize_graph(graph)
    instructions, outputs = _build_instructions(graph, backend), [output.value for output in graph.outputs]
    empty_slots = [None] * (max(graph.shapes) + 1 - len(graph.inputs))
    views = _find_view_outputs(graph) if copy_views else []

    def run_graph(context: Context, values: list[Array]) -> list[Array]:
        values += empty_slots
        for run, source, get_inputs, target, released in instructions:
            values[target] = run(context, *get_inputs(values)) if get_inputs else run(context, values[source])
            for value in released:
                values[value] = None
        results = [values[value] for value in outputs]
        for index in views:
            results[index] = results[index].copy()
        return results

    return run_graph


def _build_instructions(graph: Graph, backend: Backend) -> list[tuple[Any, ...]]:
    """For each node: its kernel, its first input, a getter if it has several, its output slots, and dead values."""
    last_uses = {value: node for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    released = defaultdict(list)
    for value in last_uses.keys() - {output.value for output in graph.outputs}:
        released[last_uses[value]].append(value)
    step_sources, instructions = TimeAxisAnalysis(graph).step_sources, []
    for node in graph.nodes:
        operation, inputs, outputs = node.operation, node.inputs, node.outputs
        if isinstance(operation, LengthAwareOperation):
            operation = replace(operation, step_sources=tuple(step_sources[value] for value in inputs))
        get_inputs = itemgetter(*inputs) if len(inputs) > 1 else None
        target = slice(outputs[0], outputs[-1] + 1) if len(outputs) > 1 else outputs[0]
        instructions.append((operation.bind(backend), inputs[0], get_inputs, target, released[node]))
    return instructions


def _find_view_outputs(graph: Graph) -> list[int]:
    unshared_values = {value for node in graph.nodes if not node.operation.returns_view for value in node.outputs}
    values = [output.value for output in graph.outputs]
    return [index for index, value in enumerate(values) if value not in unshared_values or value in values[:index]]

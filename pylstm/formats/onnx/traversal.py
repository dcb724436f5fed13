"""Traversal of nested graphs, and dead-code elimination, on protobuf messages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

from onnx import GraphProto, NodeProto


def iterate_subgraphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    """Yield the graphs that are nested in `nodes`, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from iterate_subgraphs(attribute.g.node)


def iterate_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes`, and the nodes that are nested in them."""
    for node in nodes:
        yield node
        for graph in iterate_subgraphs([node]):
            yield from graph.node


def remove_unused(graph: GraphProto, removable: Set[str]) -> None:
    """Remove the producers and initializers of the `removable` values, except those that the rest of `graph` needs.

    Values are identified by name, so a name that two subgraphs define is kept in both if either needs it.
    """
    graphs = [graph, *iterate_subgraphs(graph.node)]
    unused = _find_unused(graphs, removable)
    for subgraph in graphs:
        stored = unused.intersection(tensor.name for tensor in subgraph.initializer)
        remove_matching(subgraph.node, lambda node: not unused.isdisjoint(node.output))
        for values in (subgraph.initializer, subgraph.input):  # before IR version 4, an initializer is also an input
            remove_matching(values, lambda value, stored=stored: value.name in stored)  # type: ignore[misc]


def _find_unused(graphs: list[GraphProto], removable: Set[str]) -> set[str]:
    unused, dependencies = set(removable) - {""}, defaultdict[str, list[str]](list)
    worklist = [value.name for graph in graphs for value in graph.output]
    for node in (node for graph in graphs for node in graph.node):
        outputs = list(filter(None, node.output))
        if outputs and unused.issuperset(outputs):
            for name in outputs:
                dependencies[name] += [*node.input, *outputs]
        else:
            worklist += [*node.input, *outputs]
    while worklist:
        if (name := worklist.pop()) in unused:
            unused.remove(name)
            worklist += dependencies[name]
    return unused


def remove_matching(items: Any, predicate: Callable[[Any], bool]) -> None:
    """Remove the matching items from a repeated field of a message."""
    for index in reversed([index for index, item in enumerate(items) if predicate(item)]):
        del items[index]

"""A subgraph that is applied to every step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pylstm.models.executor import bind_graph
from pylstm.models.graph import Graph
from pylstm.models.operations.base import Context, Kernel, Operation, Shape
from pylstm.support.arrays import Array

if TYPE_CHECKING:
    from pylstm.models.backend import Backend


@dataclass(frozen=True, eq=False)
class TimeDistributed(Operation):
    """Runs a graph with one input and one output, with each step as a separate sample."""

    graph: Graph

    returns_view = True

    def bind(self, backend: Backend) -> Kernel:
        run_graph, inner_context = bind_graph(self.graph, backend, copy_views=False), Context()

        def run(context: Context, x: Array) -> Array:
            B, T = x.shape[:2]
            (y,) = run_graph(inner_context, [x.reshape(B * T, *x.shape[2:])])
            return y.reshape(B, T, *y.shape[1:])

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        return shapes[0][0], *self.graph.infer_output_shapes([shapes[0][1:]])[0]

    def count_temporary_elements(self, *shapes: Shape) -> int:
        return shapes[0][0] * self.graph.count_peak_elements([shapes[0][1:]])

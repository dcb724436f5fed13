"""Tracks each input's time axis through a graph, to decide whether batches can be padded and a state carried."""

from __future__ import annotations

from dataclasses import replace

from pylstm.errors import InputError
from pylstm.models.graph import Graph, Node
from pylstm.models.operations.base import LengthAwareOperation, ShapeMismatchError
from pylstm.models.operations.recurrence import Recurrence


class TimeAxisAnalysis:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # For each value, the index of the input whose steps lie along its axis 1, and whose lengths it therefore has.
        self.step_sources = {index: index if spec.has_time else None for index, spec in enumerate(graph.inputs)}
        self.supports_padding = True  # sequences of different lengths can share a batch
        self._summaries: set[int] = set()  # the values without a time axis that depend on a sequence
        self._mixing_layer: str | None = None
        for node in graph.nodes:
            self._visit_node(node)

    def get_output_sources(self) -> list[int | None]:
        """For each output, return the input whose length determines that of its axis 0, or None."""
        graph = self._graph
        free_shapes = [(None, *spec.value_shape[1:]) if spec.has_time else spec.value_shape for spec in graph.inputs]
        try:
            has_steps = [shape[:1] == (None,) for shape in graph.infer_output_shapes(free_shapes)]
        except ShapeMismatchError:  # the graph accepts only one length
            has_steps = [len(shape) > 1 for shape in graph.output_shapes]
        outputs = zip(graph.outputs, has_steps, strict=True)
        return [self.step_sources[output.value] if is_sequence else None for output, is_sequence in outputs]

    def assign_state(self) -> Graph:
        """Return the graph with a `state_index` on each recurrent layer whose state continues across calls.

        If Keras marks some layers as stateful, those continue. Otherwise, those that run over an input's steps do, so
        that a sequence gives the same result in chunks as in one call.
        """
        graph, nodes, state_index = self._graph, list(self._graph.nodes), 0
        for index, node in enumerate(nodes):
            if isinstance(node.operation, Recurrence):
                if self._carries_state(node):
                    nodes[index] = replace(node, operation=replace(node.operation, state_index=state_index))
                state_index += 1
        return replace(graph, nodes=tuple(nodes))

    def check_supports_state(self) -> None:
        """A stateful model always does: as in Keras, its other layers treat each chunk as a whole sequence."""
        if self._graph.stateful_layer:
            return
        if self._mixing_layer:
            raise InputError(
                f"state must be None, because layer {self._mixing_layer!r} depends on other time steps (a reverse "
                "direction, convolution, pooling, attention or an initial_state). Pass whole sequences."
            )
        if not any(map(self._carries_state, self._graph.nodes)):
            raise InputError("state must be None, because no recurrent layer runs over the steps of an input.")

    def _carries_state(self, node: Node) -> bool:
        if not isinstance(operation := node.operation, Recurrence):
            return False
        if self._graph.stateful_layer:
            return operation.is_stateful
        return self.step_sources[node.inputs[0]] is not None and not operation.takes_state

    def _visit_node(self, node: Node) -> None:
        operation, shapes = node.operation, [self._graph.shapes[value] for value in node.inputs]
        sources = [self.step_sources[value] for value in node.inputs]
        distinct_sources = list(dict.fromkeys(source for source in sources if source is not None))
        uses_summary = not self._summaries.isdisjoint(node.inputs)
        output_source = next(iter(distinct_sources), None)
        if distinct_sources:
            is_mixing = operation.mixes_steps(*shapes)
            if isinstance(operation, LengthAwareOperation):
                output_source = sources[0]
                self.supports_padding &= operation.supports_padding
                is_mixing |= isinstance(operation, Recurrence) and operation.takes_state
            else:  # an operand of fixed length makes the result depend on the step index
                is_mixing |= any(
                    source is None and shape[:1] != (1,) for source, shape in zip(sources, shapes, strict=True)
                )
                self.supports_padding &= not is_mixing and len(distinct_sources) == 1
            if is_mixing or uses_summary:
                self._mixing_layer = self._mixing_layer or operation.name
        for output_index, value in enumerate(node.outputs):
            self.step_sources[value] = output_source if operation.keeps_steps(output_index) else None
            if self.step_sources[value] is None and (distinct_sources or uses_summary):
                self._summaries.add(value)

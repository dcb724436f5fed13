"""A recurrent layer as LSTM, GRU or RNN nodes, which are time-major."""

from __future__ import annotations

from collections.abc import Sequence

from pylstm.cell import Layer
from pylstm.formats.onnx.builder import Symbol
from pylstm.formats.onnx.writer import add_layer, merge_directions
from pylstm.models.operations.recurrence import Recurrence


def add_recurrence(operation: Recurrence, x: Symbol, initial_state: Sequence[Symbol]) -> tuple[Symbol, list[Symbol]]:
    """Return y and the final state. A state is (1, B, H) tensors: h and c of each cell in turn. Empty means zeros."""
    graph, y, final_state = x.graph, x.transpose(1, 0, 2), list[Symbol]()
    for layer in operation.layers:
        part_count, cell_count = len(layer.kind.state_names), len(layer.cells)
        tensors = initial_state[len(final_state) :][: part_count * cell_count]
        parts = [graph.concatenate(tensors[part::part_count], 0) for part in range(part_count) if tensors]
        y, parts = add_layer(layer, y, state=parts)
        by_direction = [graph.split(part, [1] * cell_count, 0) for part in parts]
        final_state += [tensor for cell_state in zip(*by_direction, strict=True) for tensor in cell_state]
    return y.transpose(1, 0, 2) if operation.returns_sequences else _merge_last_output(layer, parts[0]), final_state


def _merge_last_output(layer: Layer, h: Symbol) -> Symbol:
    """(D, B, H) -> (B, width)"""
    if layer.bidirectional and layer.merge == "concat":
        return h.transpose(1, 0, 2).reshape(0, layer.output_size)
    return (merge_directions(h, layer.merge, 0) if layer.bidirectional else h).squeeze(0)

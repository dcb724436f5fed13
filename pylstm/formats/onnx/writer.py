"""Layers as an ONNX model with one LSTM or GRU node for each, and dynamic T and B."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from pylstm.activations import IDENTITY, PARAMETER_COUNTS, Activation
from pylstm.cell import Cell, Layer, get_cells, reorder_gates
from pylstm.formats.common import capabilities
from pylstm.formats.onnx.builder import GraphBuilder, Symbol
from pylstm.formats.onnx.operator import ACTIVATIONS, DEFAULT_ACTIVATIONS, DIRECTIONS, GATE_ORDERS, PEEPHOLE_ORDER
from pylstm.kind import STANDALONE_KINDS, Kind

_SUPPORTED_OPTIONS = {"reset_after", "bidirectional", "reverse", "merge", "flip_output", "peepholes", "gate_clip"}
_SUPPORTED_OPTIONS |= {"coupled", "gate_activation", "activation", "output_activation", "initial_h", "initial_c"}


def write_layers(layers: Sequence[Layer], path: Path, lengths: bool = False, state: bool = False) -> None:
    path.write_bytes(build_model(layers, lengths, state).SerializeToString())


def build_model(layers: Sequence[Layer], lengths: bool = False, state: bool = False) -> ModelProto:
    """x (T, B, I) -> y (T, B, width), h and c (L*D, B, H). A GRU has no c.

    `lengths` adds the int32 input "lengths", and `state` then adds "h0" and "c0". Where layers differ in H, each has
    its own states: the inputs "h0_0", "c0_0", "h0_1" and so on, and the outputs "h_0", "c_0", "h_1".
    """
    capabilities.require_features(layers, "onnx", _SUPPORTED_OPTIONS, STANDALONE_KINDS)
    graph, parts = GraphBuilder(partial(capabilities.make_unsupported_error, "onnx")), layers[0].kind.state_names
    x = graph.add_input("x", ["T", "B", layers[0].input_size])
    lengths_input = graph.add_input("lengths", ["B"], np.int32) if lengths else None
    uniform = len({layer.cells[0].hidden_size for layer in layers}) == 1
    groups = {"": layers} if uniform else {f"_{k}": [layer] for k, layer in enumerate(layers)}
    final_states = {}
    for suffix, group in groups.items():
        shape = [len(get_cells(group)), "B", group[0].cells[0].hidden_size]
        cell_counts = [len(layer.cells) for layer in group]
        initial_states = [graph.split(graph.add_input(f"{p}0{suffix}", shape), cell_counts, 0) for p in parts if state]
        layer_states = []
        for layer, *initial_state in zip(group, *initial_states, strict=True):
            x, final_state = add_layer(layer, x, lengths_input, initial_state)
            layer_states.append(final_state)
        for part, part_states in zip(parts, zip(*layer_states, strict=True), strict=True):
            final_states[part + suffix] = graph.concatenate(part_states, 0), shape
    return graph.build_model({"y": (x, ["T", "B", layers[-1].output_size]), **final_states})


def add_layer(
    layer: Layer, x: Symbol, lengths: Symbol | None = None, state: Sequence[Symbol] = ()
) -> tuple[Symbol, list[Symbol]]:
    """Append one layer, and return its output (T, B, width) and each part of its final state (D, B, H).

    x is (T, B, I), and `lengths` is (B,) in int32. Without `state`, the layer starts from its stored state or zeros.
    """
    _check_supported(layer, graph := x.graph)
    initial_state: list[Symbol | None] = [*state] or [
        _add_stored_state(layer, part, x) for part in layer.kind.state_names
    ]
    W, R, B, P = (_add_directions(graph, tensors) for tensors in _get_tensors(layer))
    y, *final_state = graph.add_multi_output_node(
        layer.kind.name, 1 + len(initial_state), x, W, R, B, lengths, *initial_state, P, **_get_attributes(layer)
    )
    if lengths:  # ONNX Runtime zeroes the state of an empty sequence, which should keep it
        is_empty = graph.add_node("Equal", lengths, np.int32(0)).unsqueeze(1)
        final_state = [
            graph.add_node("Where", is_empty, initial, final) if initial else final
            for initial, final in zip(initial_state, final_state, strict=True)
        ]
    return _merge_output(layer, y, lengths), final_state


def merge_directions(directions: Symbol, merge: str, axis: int) -> Symbol:
    """Combine the two entries on `axis` by "sum", "mul" or "ave". The axis remains, with size 1."""
    forward, backward = directions.graph.add_multi_output_node("Split", 2, directions, axis=axis)
    merged = forward * backward if merge == "mul" else forward + backward
    return merged * 0.5 if merge == "ave" else merged


def _check_supported(layer: Layer, graph: GraphBuilder) -> None:
    capabilities.require_features([layer], "onnx", _SUPPORTED_OPTIONS, tuple(GATE_ORDERS))
    for field in ("hidden_size", "gate_clip", "coupled", "reset_after"):  # a node has one for both directions
        if len(set(values := [getattr(cell, field) for cell in layer.cells])) > 1:
            raise graph.make_error(f"the directions of a layer differ in {field}: {values[0]} and {values[1]}")
    for activation in (activation for cell in layer.cells for activation in _get_activations(cell)):
        if activation.name not in ACTIVATIONS:
            raise graph.make_error(f"its {layer.kind.name} operator has no {activation} activation")


def _add_stored_state(layer: Layer, part: str, x: Symbol) -> Symbol | None:
    """Add one part of the stored initial state, expanded to the batch size of x."""
    rows = [cell.tensors.get(f"initial_{part}") for cell in layer.cells]
    stored = _add_directions(x.graph, [row if row is None else np.atleast_2d(row) for row in rows])
    return stored and x.graph.add_node("Expand", stored, x.graph.concatenate([[1], x.get_sizes(1, 2), [1]], 0))


def _get_tensors(layer: Layer) -> list[list[Any]]:
    """Return W, R, B and P, each as a list by direction."""
    cells, ordered = layer.cells, partial(reorder_gates, source=layer.kind.gates, target=GATE_ORDERS[layer.kind])
    biases = [
        capabilities.concatenate_flat([ordered(bias) for bias in capabilities.get_bias_pair(cell)]) for cell in cells
    ]
    return [
        [ordered(cell.W) for cell in cells],
        [ordered(cell.R) for cell in cells],
        biases if any(map(capabilities.has_bias, cells)) else [],
        [None if cell.peepholes is None else cell.peepholes[PEEPHOLE_ORDER].ravel() for cell in cells],
    ]


def _add_directions(graph: GraphBuilder, tensors: Sequence[np.ndarray | None]) -> Symbol | None:
    """Stack each direction's tensor, with zeros for one that is None. Return None if all are."""
    if not (present := [tensor for tensor in tensors if tensor is not None]):
        return None
    dtype = capabilities.get_common_dtype(present)
    filled = [np.zeros_like(present[0], dtype) if t is None else t.astype(dtype, copy=False) for t in tensors]
    return graph.add_weight(np.stack(np.broadcast_arrays(*filled)))


def _get_attributes(layer: Layer) -> dict[str, Any]:
    first = layer.cells[0]
    direction = next(
        name for name, reverse_flags in DIRECTIONS.items() if reverse_flags == [cell.reverse for cell in layer.cells]
    )
    node_attributes = {"hidden_size": first.hidden_size, "direction": direction}
    node_attributes |= {"clip": first.gate_clip} if first.gate_clip else {}
    node_attributes |= {"input_forget": 1} if first.coupled else {}
    node_attributes |= {"linear_before_reset": int(first.reset_after)} if layer.kind == Kind.GRU else {}
    functions = [function for cell in layer.cells for function in _get_activations(cell)]
    names = [ACTIVATIONS[function.name][0] for function in functions]
    if names != [*DEFAULT_ACTIVATIONS[layer.kind].values()] * len(layer.cells):
        node_attributes["activations"] = names
    for parameter_index, parameter in enumerate(("alpha", "beta")):
        if values := [getattr(f, parameter) for f in functions if PARAMETER_COUNTS[f.name] > parameter_index]:
            node_attributes[f"activation_{parameter}"] = values
    return node_attributes


def _get_activations(cell: Cell) -> list[Activation]:
    functions = [getattr(cell, field) for field in DEFAULT_ACTIVATIONS[cell.kind]]
    return [Activation("affine", 1, 0) if function == IDENTITY else function for function in functions]


def _merge_output(layer: Layer, y: Symbol, lengths: Symbol | None) -> Symbol:
    """Convert y from (T, D, B, H) to (T, B, width)."""
    if layer.bidirectional and layer.merge == "concat":
        return y.transpose(0, 2, 1, 3).reshape(0, 0, layer.output_size)
    y = (merge_directions(y, layer.merge, 1) if layer.bidirectional else y).squeeze(1)
    if layer.flip_output and lengths:
        return y.graph.add_node("ReverseSequence", y, lengths.cast(np.int64), batch_axis=1, time_axis=0)
    return y.slice_axis(0, None, None, -1) if layer.flip_output else y

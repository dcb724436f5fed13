"""Converts a recurrent `LayerNode` to `Layer`s."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pylstm.activations import SIGMOID, TANH
from pylstm.cell import Cell, Layer, get_cells
from pylstm.errors import FormatError
from pylstm.formats.common.entries import ParsedLayers, RequiredOption
from pylstm.formats.keras import activations, cells, roles
from pylstm.formats.keras.tree import DIRECTION_ATTRIBUTES, LayerNode
from pylstm.kind import Kind

_PLAIN_RNN_CLASSES = ("SimpleRNN", "SimpleRNNCell")  # only whole models run these
_LAYER_CLASSES = ("LSTM", "GRU", "RNN", "Bidirectional", "StackedRNNCells", *_PLAIN_RNN_CLASSES)
_SUPPORTED_OPTIONS = {"units", "output_dim", "use_bias", "go_backwards", "activation", "recurrent_activation"}
_SUPPORTED_OPTIONS |= {"inner_activation", "return_sequences", "return_state", "time_major", "stateful", "reset_after"}
# These affect training, initialization or speed, and not the output.
_IGNORED_OPTIONS = {"name", "trainable", "dtype", "unroll", "implementation", "consume_less", "seed", "autocast"}
_IGNORED_OPTIONS |= {"use_cudnn"}
_IGNORED_OPTIONS |= {"unit_forget_bias", "zero_output_for_mask", "enable_caching_device", "input_dim", "input_length"}
_IGNORED_OPTION_SUBSTRINGS = ("init", "regularizer", "constraint", "dropout", "shape", "input_dtype")


def is_recurrent(node: LayerNode) -> bool:
    """Also true for layers that `parse_layers` rejects, such as an `LSTM` subclass."""
    known = node.class_name in (*_LAYER_CLASSES, *roles.CELL_CLASSES)
    return (
        known
        or bool({"cell", *DIRECTION_ATTRIBUTES} & node.sublayers.keys())
        or {"units", "recurrent_activation"} <= node.config.keys()
    )


def get_layer_config(node: LayerNode) -> dict[str, Any]:
    """Return the configuration that contains return_sequences, stateful and the other layer-level options."""
    return node.sublayers.get(DIRECTION_ATTRIBUTES[0], node).config


def get_cell_nodes(node: LayerNode) -> list[LayerNode]:
    """Return the cells of a recurrent layer, in the order of its state tensors."""
    children = node.layers or [node.sublayers[key] for key in (*DIRECTION_ATTRIBUTES, "cell") if key in node.sublayers]
    return [cell for child in children for cell in get_cell_nodes(child)] if children else [node]


def get_cell_kind(cell: LayerNode) -> Kind:
    if cell.class_name in _PLAIN_RNN_CLASSES:
        return Kind.RNN
    return Kind.GRU if "GRU" in cell.class_name or "reset_after" in cell.config else Kind.LSTM


def parse_layers(node: LayerNode) -> ParsedLayers:
    """The result has no assumptions unless an activation is unsupported."""
    _require_builtin_classes(node)
    required_options: dict[str, Any] = {}
    if node.class_name != "Bidirectional":
        stack = _parse_direction(node, required_options)
        layers = [Layer((cell,), flip_output=cell.reverse and cell is stack[-1]) for cell in stack]
    elif get_layer_config(node).get("go_backwards"):
        raise FormatError(
            f"Bidirectional {node.name!r} wraps a layer with go_backwards=True, which is equivalent to reversing x in "
            "time. Copy its weights to a Bidirectional without that option, and reverse x before the call."
        )
    else:
        forward, backward = (
            _parse_direction(node.sublayers[direction], required_options) for direction in DIRECTION_ATTRIBUTES
        )
        layers = [build_bidirectional_layer(forward, backward, node.config["merge_mode"] or "concat")]
    return ParsedLayers(layers, required_options, None if get_layer_config(node).get("time_major") else False)


def _require_builtin_classes(node: LayerNode) -> None:
    cell_nodes = get_cell_nodes(node)
    directions = [node.sublayers[key] for key in DIRECTION_ATTRIBUTES if key in node.sublayers]
    if get_cell_kind(cell_nodes[0]) != Kind.RNN and (description := describe_unsupported_cells(cell_nodes)):
        raise FormatError(f"Layer {node.name!r} is {description}, which is not supported.")
    for sublayer in (node, *directions, *cell_nodes):
        if sublayer.class_name not in (*_LAYER_CLASSES, *roles.CELL_CLASSES):
            raise FormatError(
                f"The layer class {sublayer.class_name!r} is not the built-in Keras LSTM or GRU. If its equations are "
                "the standard ones, pylstm.load(pylstm.read_tensors(source)) reads it without the configuration."
            )


def describe_unsupported_cells(cell_nodes: list[LayerNode]) -> str | None:
    """Return None for LSTM and GRU cells, and for their subclasses."""
    if any(cell.class_name.startswith("ConvLSTM") for cell in cell_nodes):
        return "a convolutional LSTM"
    if any(cell.class_name in roles.CELL_CLASSES or "recurrent_activation" in cell.config for cell in cell_nodes):
        return None
    if (class_name := cell_nodes[0].class_name) in _PLAIN_RNN_CLASSES:
        return "a plain RNN, which runs only inside a whole model (load_model)"
    return f"a layer of the class {class_name!r}"


def build_bidirectional_layer(forward: list[Cell], backward: list[Cell], merge: str) -> Layer:
    if len(forward) + len(backward) > 2:
        raise FormatError("Bidirectional wraps stacked cells, which form two independent stacks instead of one.")
    return Layer((*forward, *backward), merge)


def apply_initial_state(layers: list[Layer], state: list[np.ndarray]) -> list[Layer]:
    """Return `layers` with `state`, in Keras's order, as their initial state."""
    expected_count = sum(len(cell.kind.state_names) for cell in get_cells(layers))
    if len(state) != expected_count:
        raise FormatError(f"initial_state must have {expected_count} tensor(s), but got {len(state)}.")
    state_arrays = iter(state)
    return [
        replace(layer, cells=tuple(_apply_cell_state(cell, state_arrays) for cell in layer.cells)) for layer in layers
    ]


def _apply_cell_state(cell: Cell, state_arrays: Any) -> Cell:
    """A state whose rows are all equal is stored as one row, so that it does not fix the batch size."""
    fields = {}
    for name in cell.kind.state_names:
        if (rows := next(state_arrays)).any():
            fields[f"initial_{name}"] = rows[0] if rows.ndim == 2 and (rows == rows[0]).all() else rows
    return replace(cell, **fields)


def _parse_direction(layer: LayerNode, required_options: dict[str, Any]) -> list[Cell]:
    stack = [
        _parse_cell(cell, bool(layer.config.get("go_backwards")), required_options) for cell in get_cell_nodes(layer)
    ]
    if not layer.states:
        return stack
    return get_cells(
        apply_initial_state([Layer((cell,)) for cell in stack], [tensor.load() for tensor in layer.states])
    )


def _parse_cell(node: LayerNode, reverse: bool, required_options: dict[str, Any]) -> Cell:
    config, kind = node.config, get_cell_kind(node)
    for key, value in config.items():
        if (
            value
            and key not in _SUPPORTED_OPTIONS | _IGNORED_OPTIONS
            and not any(substring in key for substring in _IGNORED_OPTION_SUBSTRINGS)
        ):
            raise FormatError(f"Layer {node.name!r} has the unsupported option {key}={value!r}.")
    activation_configs = {
        "gate_activation": config.get("recurrent_activation", config.get("inner_activation", "sigmoid")),
        "activation": config.get("activation", "tanh"),
    }
    gate_activation, activation = functions = [
        activations.resolve_activation(value, node.version) for value in activation_configs.values()
    ]
    for (option, value), function in zip(activation_configs.items(), functions, strict=True):
        if function is None:
            required_options[option] = RequiredOption(
                f"{option} is {activations.describe_activation(value, node.version)}. "
                f"If it equals one of pylstm's activations, pass that as {option}=."
            )
    # Before Keras 2.1.5, only CuDNNGRU used reset_after=True.
    gru_options = {"reset_after": config.get("reset_after", node.class_name == "CuDNNGRU")} if kind == Kind.GRU else {}
    cell = cells.build_cell(
        node.load_arrays(), kind, gate_activation or SIGMOID, activation or TANH, reverse=reverse, **gru_options
    )
    if cell.hidden_size != (units := config.get("units", config.get("output_dim"))):
        raise FormatError(f"Layer {node.name!r} has units={units}, but its weights have {cell.hidden_size} units.")
    return cell

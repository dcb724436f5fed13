"""RTNeural's JSON: a list of layers that run in order, each with its tensors in Keras's layout.

RTNeural runs every LSTM and GRU forward, with sigmoid and tanh. Its GRU has the `reset_after` form.
"""

from __future__ import annotations

from functools import partial
from itertools import groupby
from typing import Any

from pylstm.activations import SIGMOID, TANH
from pylstm.cell import Layer
from pylstm.errors import FormatError
from pylstm.formats.common.entries import Entry, ParsedLayers, RequiredOption, SourceItems, SourceTensors
from pylstm.formats.common.tensor_reader import PrefixIndex, TensorReader
from pylstm.formats.common.tensors import INVALID_WEIGHT
from pylstm.formats.containers import nested_lists
from pylstm.formats.keras import cells, roles
from pylstm.kind import STANDALONE_KINDS, Kind

_OUTSIDE_OPTIONS = ("in_skip", "in_gain", "out_gain")  # AIDA-X applies these around the model


def is_model(document: dict[str, Any]) -> bool:
    return "in_shape" in document and isinstance(document.get("layers"), list)


def find_entries(document: dict[str, Any]) -> SourceItems:
    """Layer 2 of type "gru" has the name gru_2, and its tensors are gru_2/0, gru_2/1 and gru_2/2."""
    layers = {f"{layer['type']}_{index}": layer for index, layer in enumerate(document["layers"])}
    tensors = {
        f"{name}/{position}": nested_lists.to_tensor(values) or INVALID_WEIGHT
        for name, layer in layers.items()
        for position, values in enumerate(layer.get("weights") or ())
    }
    yield SourceTensors(tensors)
    index = PrefixIndex(tensors)
    for layer_type, group in groupby(layers, lambda name: layers[name]["type"]):
        if layer_type in STANDALONE_KINDS:
            stack = {name: layers[name] for name in group}
            list_outside = partial(_list_outside, document, layers, stack)
            build = partial(_build_layers, stack, index)
            yield Entry("+".join(stack), "rtneural", build, tuple(stack), Kind(layer_type), list_outside)


def _list_outside(document: dict[str, Any], layers: dict[str, Any], stack: dict[str, Any]) -> list[str]:
    return [name for name in layers if name not in stack] + [key for key in _OUTSIDE_OPTIONS if document.get(key)]


def _build_layers(stack: dict[str, Any], index: PrefixIndex) -> ParsedLayers:
    required_options = {}
    for name, layer in stack.items():
        if layer.get("activation") not in (None, "", "tanh"):
            required_options["activation"] = RequiredOption(
                f"Layer {name!r} has activation={layer['activation']!r}, but RTNeural always uses tanh. Pass "
                "activation='tanh' for RTNeural's output, or the recorded activation for the original model's."
            )
    return ParsedLayers([_read_layer(name, layer, index) for name, layer in stack.items()], required_options)


def _read_layer(name: str, layer: dict[str, Any], index: PrefixIndex) -> Layer:
    reader, kind = TensorReader(index.get_by_prefix(f"{name}/"), f"{name}/"), Kind(layer["type"])
    arrays = {role: reader.read_tensor(str(position)) for position, role in enumerate(roles.CELL_ROLES)}
    reader.require_all_read()
    units = layer["shape"][-1]
    expected_shape = (2, 3 * units) if kind == Kind.GRU else (4 * units,)
    if (shape := arrays["bias"].shape) != expected_shape:
        raise FormatError(f"Layer {name!r} has {units} units, so its bias must be {expected_shape}, got {shape}.")
    options = {"reset_after": True} if kind == Kind.GRU else {}
    return Layer((cells.build_cell(arrays, kind, SIGMOID, TANH, **options),))

"""The inputs that a Keras model declares."""

from __future__ import annotations

import re

from pylstm.errors import FormatError
from pylstm.formats.keras.calls import LayerOutput
from pylstm.formats.keras.tree import LayerNode
from pylstm.models.graph import InputSpec
from pylstm.models.keras import versions
from pylstm.models.keras.connectivity import Connectivity, flatten_structure

_SUPPORTED_DTYPES = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|bool|string")


def parse_input_specs(model: LayerNode) -> list[InputSpec]:
    """Return the inputs in the order of Keras's `model.inputs`. The keys of a dict of inputs are their names."""
    if model.class_name == "Sequential":  # which checks the number of steps only in Keras 2
        return [_parse_input_spec(_find_first_layer(model), model, None, model.version < versions.KERAS_3)]
    connectivity = Connectivity(model)
    references = flatten_structure(connectivity.input_structure)
    layers = [connectivity.layers[reference.layer_name] for reference in references]
    names = get_structure_names(connectivity.input_structure)
    return [_parse_input_spec(layer, layer, name, True) for layer, name in zip(layers, names, strict=True)]


def get_structure_names(structure: object) -> list[str]:
    """Return a unique name for each input or output: its key in a flat dict, or else its layer's name."""
    if isinstance(structure, dict) and all(isinstance(item, LayerOutput) for item in structure.values()):
        return sorted(structure)
    names: dict[str, None] = {}
    for reference in flatten_structure(structure):
        name, suffix = reference.layer_name, 0
        while name in names:
            name = f"{reference.layer_name}_{(suffix := suffix + 1)}"
        names[name] = None
    return list(names)


def _find_first_layer(model: LayerNode) -> LayerNode:
    """Descend into nested models, until a model or its first layer records an input shape."""
    first = next((layer for layer in model.layers if LayerOutput(layer.name) in model.inputs), None)
    first = first or next(iter(model.layers), model)
    return _find_first_layer(first) if first.layers and not (first.input_shape or model.input_shape) else first


def _parse_input_spec(layer: LayerNode, model: LayerNode, name: str | None, enforces_length: bool) -> InputSpec:
    shape = layer.input_shape or model.input_shape
    if not shape or not all(size is None or (type(size) is int and size > 0) for size in shape[1:]):
        raise FormatError(f"{model.name!r} must record the shape of its input, but has {shape!r}.")
    dtype = layer.config.get("dtype") if layer.class_name == "InputLayer" else None
    dtype = dtype or ("string" if layer.class_name == "TextVectorization" else "float32")
    if not _SUPPORTED_DTYPES.fullmatch(str(dtype)) or layer.config.get("ragged") or layer.config.get("optional"):
        raise FormatError(f"Input {layer.name!r} is ragged, optional or of dtype {dtype!r}, which is not supported.")
    return InputSpec(name or layer.name, tuple(shape[1:]), dtype, enforces_length=enforces_length)

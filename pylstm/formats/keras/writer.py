"""Writes layers as a Keras 3 `Sequential` of `LSTM`, `GRU` and `Bidirectional` layers, without importing Keras."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.activations import Activation, parse_activation
from pylstm.cell import Cell, Layer, get_cells, reorder_gates
from pylstm.errors import FormatError
from pylstm.formats.common import capabilities
from pylstm.formats.containers.archive import write_archive
from pylstm.formats.keras import CONFIG_FILENAME, METADATA_FILENAME, WEIGHTS_FILENAME, activations
from pylstm.formats.keras.cells import GATE_ORDER
from pylstm.formats.keras.roles import CELL_ROLES
from pylstm.kind import Kind

KERAS_VERSION = "3.0.0"
_DIRECTION_SUFFIXES = ("/forward_layer", "/backward_layer")
_CONFIG_CAPABILITIES = {"gate_activation", "activation", "output_activation", "merge", "reverse", "flip_output"}
_WEIGHT_CAPABILITIES = {"bidirectional", "reset_after"}  # the shape of a GRU's bias determines reset_after


def write_file(layers: Sequence[Layer], path: Path) -> None:
    """Write a whole model if `path` ends in .keras or .h5, and otherwise (as for .weights.h5) only its weights."""
    is_whole_model = path.suffix.lower() in (".keras", ".h5", ".hdf5") and not path.name.lower().endswith(".weights.h5")
    if not is_whole_model:
        _require_defaults(layers)
        path.write_bytes(_serialize_weights_file(layers))
    elif path.suffix.lower() != ".keras":
        path.write_bytes(_serialize_legacy_file(layers))
    else:
        members = {
            METADATA_FILENAME: json.dumps({"keras_version": KERAS_VERSION}),
            CONFIG_FILENAME: json.dumps(_build_model_config(layers)),
        }
        write_archive(
            {name: text.encode() for name, text in members.items()}
            | {WEIGHTS_FILENAME: _serialize_weights_file(layers)},
            path,
        )


def export_arrays(layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Return the arrays by name, in the order that `model.set_weights` expects."""
    _require_defaults(layers)
    return {name: array for _, _, arrays in _iter_named_layers(layers) for name, array in arrays.items()}


def _require_defaults(layers: Sequence[Layer]) -> None:
    _build_model_config(layers)
    try:
        layer_capabilities = (
            _WEIGHT_CAPABILITIES
            if all(map(capabilities.has_bias, get_cells(layers)))
            else _WEIGHT_CAPABILITIES - {"reset_after"}
        )
        capabilities.require_features(layers, "Keras weights-only", layer_capabilities, GATE_ORDER)
    except FormatError as error:
        raise FormatError(f"{error} A .keras file supports it.") from None


def _iter_named_layers(layers: Sequence[Layer]) -> Iterator[tuple[str, Layer, dict[str, np.ndarray]]]:
    """Yield each layer with its default Keras name and its tensors."""
    counts = Counter[str]()
    for layer in layers:
        base_name = "bidirectional" if layer.bidirectional else str(layer.kind)
        name = f"{base_name}_{counts[base_name]}" if counts[base_name] else base_name
        counts[base_name] += 1
        suffixes = _DIRECTION_SUFFIXES if layer.bidirectional else ("",)
        tensors = {
            f"{name}{suffix}/{layer.kind}_cell/{role}": tensor
            for suffix, cell in zip(suffixes, layer.cells, strict=True)
            for role, tensor in zip(CELL_ROLES, _get_cell_arrays(cell), strict=True)
            if role != "bias" or capabilities.has_bias(cell)
        }
        yield name, layer, tensors


def _get_cell_arrays(cell: Cell) -> list[np.ndarray]:
    """A GRU with reset_after stores both biases, as two rows. Any other cell stores their sum."""
    biases = (
        [capabilities.get_combined_bias(cell)]
        if cell.compute_inner_bias() is None
        else capabilities.get_bias_pair(cell)
    )
    kernel, recurrent, *rows = (_to_keras_layout(cell.kind, tensor) for tensor in (cell.W, cell.R, *biases))
    return [kernel, recurrent, rows[0] if len(rows) == 1 else np.stack(rows)]


def _to_keras_layout(kind: Kind, tensor: np.ndarray) -> np.ndarray:
    dtype = tensor.dtype if tensor.dtype.name in ("float16", "float64") else np.float32
    return np.array(reorder_gates(tensor, kind.gates, GATE_ORDER[kind]).T, dtype, order="C")


def _create_hdf5_file(buffer: io.BytesIO) -> Any:
    """Files are built in memory, because HDF5 does not recover from a full disk."""
    try:
        import h5py
    except ImportError as error:
        raise FormatError(
            f"Writing a Keras file requires h5py, which cannot be imported ({error}). Install it, or use a Python "
            "version that it supports. Reading Keras files and export('keras') do not require it."
        ) from error
    return h5py.File(buffer, "w")


def _serialize_weights_file(layers: Sequence[Layer]) -> bytes:
    with _create_hdf5_file(buffer := io.BytesIO()) as file:
        file.create_group("vars")
        for layer_name, layer, tensors in _iter_named_layers(layers):
            sublayer_paths = ("/layer", "/layer/cell", *_DIRECTION_SUFFIXES) if layer.bidirectional else ()
            for sublayer_path in ("", *sublayer_paths):  # Keras 2 requires a group even for a sublayer without tensors
                file.create_group(f"layers/{layer_name}{sublayer_path}/vars")
            for name, array in tensors.items():
                path, _, role = name.rsplit("/", 2)
                file[f"layers/{path}/cell/vars/{CELL_ROLES.index(role)}"] = array
    return buffer.getvalue()


def _serialize_legacy_file(layers: Sequence[Layer]) -> bytes:
    config = _build_model_config(layers)
    for entry in (config, *config["config"]["layers"]):  # the legacy format is identified by having no "module" keys
        del entry["module"]
    with _create_hdf5_file(buffer := io.BytesIO()) as file:
        file.attrs.update(keras_version=KERAS_VERSION, model_config=json.dumps(config))
        root = file.create_group("model_weights")
        root.attrs.update(keras_version=KERAS_VERSION, layer_names=[name for name, _, _ in _iter_named_layers(layers)])
        for name, _, tensors in _iter_named_layers(layers):
            group = root.create_group(name)
            group.attrs["weight_names"] = list(tensors)
            group.update(tensors)
    return buffer.getvalue()


def _build_model_config(layers: Sequence[Layer]) -> dict[str, Any]:
    capabilities.require_features(layers, "keras", _WEIGHT_CAPABILITIES | _CONFIG_CAPABILITIES, GATE_ORDER)
    dtype = capabilities.get_widest_dtype(layers).name
    shape = [None, None, layers[0].input_size]
    serialized_layers = [_serialize_layer("InputLayer", name="x", batch_shape=shape, dtype=dtype)]
    for name, layer, _ in _iter_named_layers(layers):
        if layer.bidirectional:
            forward, backward = (_serialize_recurrent_layer(cell, "layer", dtype) for cell in layer.cells)
            options = {"merge_mode": layer.merge, "layer": forward, "backward_layer": backward}
            serialized_layers.append(_serialize_layer("Bidirectional", name=name, dtype=dtype, **options))
        elif layer.cells[0].reverse and not layer.flip_output:
            raise capabilities.make_unsupported_error(
                "keras", "go_backwards reverses the output, but the layer has flip_output=False"
            )
        else:
            serialized_layers.append(_serialize_recurrent_layer(layer.cells[0], name, dtype))
    return _serialize_layer("Sequential", name="model", layers=serialized_layers) | {
        "module": "keras",
        "build_config": {"input_shape": shape},
    }


def _serialize_recurrent_layer(cell: Cell, name: str, dtype: str) -> dict[str, Any]:
    if cell.kind == Kind.LSTM and cell.activation != cell.output_activation:
        raise capabilities.make_unsupported_error(
            "keras", f"activation={cell.activation} and output_activation={cell.output_activation} must be equal"
        )
    functions = {
        "activation": _get_activation_name(cell.activation),
        "recurrent_activation": _get_activation_name(cell.gate_activation),
    }
    options = {"use_bias": capabilities.has_bias(cell), "go_backwards": cell.reverse, "return_sequences": True}
    if cell.kind == Kind.GRU:
        options["reset_after"] = cell.reset_after
    return _serialize_layer(cell.kind.name, name=name, dtype=dtype, units=cell.hidden_size, **functions, **options)


def _get_activation_name(function: Activation) -> str:
    for keras_name, pylstm_name in activations.ACTIVATIONS_BY_KERAS_NAME.items():
        if parse_activation(pylstm_name, "activation") == function:
            return keras_name
    raise capabilities.make_unsupported_error("keras", f"Keras 3 has no name for the activation {function}")


def _serialize_layer(class_name: str, **config: Any) -> dict[str, Any]:
    return {"module": "keras.layers", "class_name": class_name, "config": config}

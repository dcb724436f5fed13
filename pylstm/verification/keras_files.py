"""A Keras file's layers as plain settings and arrays.

This is an independent check, so it deliberately shares no code with `pylstm.formats.keras`. It supports only the
common layouts, and passes the arrays to Keras in their stored order and layout.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pylstm.formats import EntryInfo
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.containers import hdf5
from pylstm.formats.containers.archive import ZipArchive
from pylstm.verification.comparison import RuntimeUnavailableError


class StoredLayer(NamedTuple):
    settings: list[dict[str, Any]]  # the arguments of each direction's `LSTM` or `GRU`
    merge: str | None
    arrays: list[np.ndarray]


def read_layers(path: Path, entry: EntryInfo) -> list[StoredLayer]:
    with SourceFiles() as source_files:
        file, config, version = _open_file(path, source_files)
        if config is None:
            if "gate_activation" not in entry.assumptions:
                raise RuntimeUnavailableError(
                    "the weights have cuDNN's layout, or the configuration is in another file"
                )
            return [_infer_default_layer(_read_arrays(file, name, f"layers/{name}"), entry) for name in entry.origin]
        named = {layer["config"].get("name"): layer for layer in _find_recurrent_configs(config)}
        if not named.keys() >= set(entry.origin):
            raise RuntimeUnavailableError("the layer is not a plain LSTM, GRU or Bidirectional")
        return [
            _parse_layer(named[n], _read_arrays(file, n, _get_weight_group(config, named[n])), version)
            for n in entry.origin
        ]


def _open_file(path: Path, source_files: SourceFiles) -> tuple[hdf5.Hdf5File, Any, str]:
    byte_range = source_files.open_file(path)
    if byte_range.read_prefix(4) == b"\x89HDF":
        file = hdf5.Hdf5File(byte_range, source_files)
        return file, json.loads(file.get_string("", "model_config") or "null"), file.get_string("", "keras_version")
    if byte_range.read_prefix(2) != b"PK" or "config.json" not in (archive := ZipArchive(byte_range)).names:
        raise RuntimeUnavailableError("only a .keras or .h5 file is run in Keras")
    config, metadata = (json.loads(archive.open_member(name).read_bytes()) for name in ("config.json", "metadata.json"))
    return hdf5.Hdf5File(archive.open_member("model.weights.h5"), source_files), config, metadata["keras_version"]


def _find_recurrent_configs(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.get("class_name") in ("LSTM", "GRU", "Bidirectional"):
        yield value
    else:
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from _find_recurrent_configs(item)


def _get_weight_group(config: Any, layer: dict[str, Any]) -> str:
    """The HDF5 group of a layer's weights, in a .keras file that stores no names and has no nested model."""
    members = config["config"].get("layers", []) if isinstance(config["config"], dict) else []
    if layer not in members or any("layers" in member["config"] for member in members):
        return ""
    number = [member for member in members if member["class_name"] == layer["class_name"]].index(layer)
    return f"layers/{layer['class_name'].lower()}" + f"_{number}" * bool(number)


def _read_arrays(file: hdf5.Hdf5File, name: str, unnamed: str) -> list[np.ndarray]:
    root = "model_weights/" * ("model_weights" in file.groups)
    paths = [f"{root}{name}/{weight}" for weight in file.get_strings(root + name, "weight_names")]  # the older .h5
    if not paths:
        owners = [path.removesuffix("/vars") for path in file.groups if file.get_string(path, "name") == name] or [
            unnamed
        ]
        cells = [f"{owners[0]}/{direction}cell/vars" for direction in ("", "forward_layer/", "backward_layer/")]
        paths = [path for cell in cells for k in range(3) if (path := f"{cell}/{k}") in file.tensors and not owners[1:]]
    if not paths:
        raise RuntimeUnavailableError("the layer is nested or shared, or the file has an older layout")
    return [file.tensors[path].load() for path in paths]


def _parse_layer(layer: Mapping[str, Any], arrays: list[np.ndarray], version: str) -> StoredLayer:
    config = layer["config"]
    if layer["class_name"] != "Bidirectional":
        return StoredLayer([_parse_settings(layer, version)], None, arrays)
    forward, backward = config["layer"], config.get("backward_layer") or config["layer"]
    settings = [_parse_settings(forward, version), _parse_settings(backward, version) | {"go_backwards": True}]
    return StoredLayer(settings, config["merge_mode"], arrays)


def _parse_settings(layer: Mapping[str, Any], version: str) -> dict[str, Any]:
    config = layer["config"]
    functions = {key: config[key] for key in ("activation", "recurrent_activation")}
    if not all(isinstance(name, str) and name.isidentifier() for name in functions.values()):
        raise RuntimeUnavailableError("Keras would have to import the activation")
    if not version.startswith("3") and functions["activation"] == "hard_sigmoid":
        raise RuntimeUnavailableError("Keras 3 defines hard_sigmoid differently")
    if not version.startswith("3") and functions["recurrent_activation"] == "hard_sigmoid":
        functions["recurrent_activation"] = "hard_sigmoid_0.2"
    flags = ["use_bias", "go_backwards"] + ["reset_after"] * (layer["class_name"] == "GRU")
    return {"units": int(config["units"]), **functions} | {key: bool(config.get(key)) for key in flags}


def _infer_default_layer(arrays: list[np.ndarray], entry: EntryInfo) -> StoredLayer:
    """Keras's default layer, for a weights-only file."""
    is_bidirectional, has_bias = len(arrays) > 3, len(arrays) % 3 == 0
    settings = {
        "units": len(arrays[1]),
        "recurrent_activation": entry.assumptions["gate_activation"],
        "use_bias": has_bias,
    }
    if arrays[1].shape[1] == 3 * len(arrays[1]):
        settings["reset_after"] = arrays[2].ndim == 2 if has_bias else entry.assumptions["reset_after"]
    return StoredLayer(
        [settings | {"go_backwards": backwards} for backwards in (False, True)[: 1 + is_bidirectional]], None, arrays
    )

"""Reads Keras files: .keras (zipped or a directory), .weights.h5 and legacy .h5."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import SourceItems, SourceTensors
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.containers import hdf5
from pylstm.formats.containers.archive import ZipArchive
from pylstm.formats.keras import (
    CONFIG_FILENAME,
    METADATA_FILENAME,
    WEIGHTS_FILENAME,
    h5_weights,
    keras1,
    stacks,
    tree,
    v3_weights,
    weights_only,
)


class GroupHierarchy(Protocol):
    """An HDF5 file, or an in-memory group hierarchy with the same interface."""

    tensors: Tensors
    groups: dict[str, dict[str, Any]]

    def get_strings(self, group: str, attribute: str) -> list[str]: ...

    def get_string(self, group: str, attribute: str) -> str: ...


def find_in_archive(archive: ZipArchive, source_files: SourceFiles) -> SourceItems:
    config, metadata = (
        json.loads(archive.open_metadata(name).read_bytes()) for name in (CONFIG_FILENAME, METADATA_FILENAME)
    )

    def read_asset(name: str) -> bytes | None:
        return archive.open_member(name).read_bytes() if name in archive.names else None

    file = hdf5.Hdf5File(archive.open_member(WEIGHTS_FILENAME), source_files)
    yield from find_in_groups(file, config, metadata["keras_version"], read_asset)


def find_in_hdf5(path: Path, source_files: SourceFiles) -> SourceItems:
    file = hdf5.Hdf5File(source_files.open_file(path), source_files)
    version, config = file.get_string("", "keras_version"), json.loads(file.get_string("", "model_config") or "null")
    if path.name == WEIGHTS_FILENAME and all(
        source_files.has_file(path.with_name(name)) for name in (CONFIG_FILENAME, METADATA_FILENAME)
    ):
        config, metadata = (
            json.loads(source_files.open_sibling(path, name).read_metadata())
            for name in (CONFIG_FILENAME, METADATA_FILENAME)
        )
        version = metadata["keras_version"]
    config = config or _read_adjacent_config(path, source_files)
    version = (config or {}).get("keras_version") or version or _infer_version(config)

    def read_asset(name: str) -> bytes | None:
        return (
            source_files.open_file(path.parent / name).read_bytes()
            if source_files.has_file(path.parent / name)
            else None
        )

    yield from find_in_groups(file, config, version, read_asset)


def find_in_groups(
    file: GroupHierarchy, config: Any, version_text: str, read_asset: v3_weights.AssetReader = lambda name: None
) -> SourceItems:
    root = "model_weights/" * ("model_weights" in file.groups)
    is_legacy_layout = bool(file.get_strings(root[:-1], "layer_names"))
    is_v3_layout = not is_legacy_layout and any(path.rpartition("/")[2] == "vars" for path in file.groups)
    if not (config or version_text or is_legacy_layout or is_v3_layout):
        yield SourceTensors(file.tensors, search=True)
        return
    tensors, version = keras1.fuse_gate_tensors(_order_tensors(file, root), tree.parse_version(version_text))
    layer_names = {
        path[:-5]: name for path in file.groups if path.endswith("/vars") and (name := file.get_string(path, "name"))
    }

    @cache
    def parse_model() -> tree.LayerNode:
        model = tree.parse_model(config, version)
        if is_v3_layout:
            v3_weights.attach_weights(model, tensors, map(_normalize_path, file.groups), layer_names, read_asset)
        else:
            h5_weights.attach_weights(model, tensors, is_legacy_layout)
        return model

    yield SourceTensors(file.tensors, parse_keras_model=parse_model if config else None)
    if config:
        yield from stacks.find_entries(parse_model(), tensors, layer_names)
    else:
        yield from weights_only.find_entries(tensors, version, layer_names)


def _order_tensors(file: GroupHierarchy, root: str) -> Tensors:
    """Order tensors by the layer_names and weight_names attributes, since HDF5 itself sorts names alphabetically."""
    names = [
        f"{root}{layer}/{weight}"
        for layer in file.get_strings(root[:-1], "layer_names")
        for weight in file.get_strings(root + layer, "weight_names")
    ]
    missing = Tensor.make_unreadable("The tensor is listed in weight_names, but its dataset is missing.")
    ordered = dict.fromkeys(names, missing) | file.tensors
    return {_normalize_path(name).removeprefix(root): tensor for name, tensor in ordered.items()}


def _normalize_path(path: str) -> str:
    """Keras 2.12 and 2.13 used a different group name for a model's layer list."""
    return path.replace("_layer_checkpoint_dependencies", "layers")


def _read_adjacent_config(path: Path, source_files: SourceFiles) -> Any:
    """Read the output of `model.to_json()` from model.json, if that is adjacent to model.h5 or model.weights.h5."""
    name = f"{path.stem.removesuffix('.weights')}.json"
    text = source_files.open_sibling(path, name).read_metadata() if source_files.has_file(path.with_name(name)) else b""
    config = json.loads(text) if b'"class_name"' in text else None
    return config if tree.is_serialized_layer(config) else None


def _infer_version(config: Any) -> str:
    """Keras 1 and Keras 3 may both omit their version."""
    return "" if not config else "3" if "module" in config else "1"

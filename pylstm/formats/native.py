"""The native format: safetensors, with a format version and a JSON description of the layers in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pylstm.cell import TENSOR_FIELDS, Cell, Layer
from pylstm.errors import FormatError, InputError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import Entry, ParsedLayers, SourceItems, SourceTensors
from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.containers import safetensors
from pylstm.kind import Kind

VERSIONS = {Kind.LSTM: "1", Kind.GRU: "2"}  # a file gets the lowest version that supports its contents
_LATEST_VERSION = "3"  # adds pylstm_time_major, which an older reader must not ignore
_AXIS_ORDERS = {False: "false", True: "true", None: "unknown"}  # the values of pylstm_time_major


def scan_file(path: Path, source_files: SourceFiles) -> SourceItems:
    """Scan any safetensors file, native or not."""
    tensors, metadata = safetensors.read_tensors(source_files.open_file(path))
    version = metadata.get("pylstm_format_version")
    yield SourceTensors(tensors, search=version is None)
    if version is not None:
        kind = next((kind for kind in Kind if f'"kind": "{kind}"' in metadata.get("pylstm_layers", "")), Kind.LSTM)
        yield Entry("", "pylstm", lambda: _build_layers(tensors, metadata), kind=kind)


def write_file(layers: Sequence[Layer], path: Path, time_major: bool | None = False) -> None:
    from safetensors.numpy import save

    if layers[0].kind not in VERSIONS:
        raise FormatError("The native format cannot hold a plain RNN. Save the whole model as ONNX instead.")
    if time_major not in _AXIS_ORDERS:
        raise InputError(f"time_major must be True, False or None, got {time_major!r}.")
    tensors = {
        f"layers.{k}.cells.{d}.{name}": tensor
        for k, layer in enumerate(layers)
        for d, cell in enumerate(layer.cells)
        for name, tensor in cell.tensors.items()
    }
    description = [
        {
            "merge": layer.merge,
            "flip_output": layer.flip_output,
            "cells": [_describe_cell(cell) for cell in layer.cells],
        }
        for layer in layers
    ]
    metadata = {"pylstm_format_version": VERSIONS[layers[0].kind], "pylstm_layers": json.dumps(description)}
    if time_major is None or time_major:
        metadata |= {"pylstm_format_version": _LATEST_VERSION, "pylstm_time_major": _AXIS_ORDERS[time_major]}
    path.write_bytes(save(tensors, metadata))


def _describe_cell(cell: Cell) -> dict[str, Any]:
    options = {key: value for key, value in cell.options.items() if key not in TENSOR_FIELDS}
    return {"tensors": list(cell.tensors), **options}


def _build_layers(tensors: Tensors, metadata: Mapping[str, str]) -> ParsedLayers:
    version = metadata["pylstm_format_version"]
    if version not in {*VERSIONS.values(), _LATEST_VERSION}:
        raise FormatError(
            f"The format version is {version}, but this pylstm reads versions 1 to {_LATEST_VERSION}. Upgrade pylstm."
        )
    description, reader, layers = json.loads(metadata["pylstm_layers"]), TensorReader(tensors), []
    limits.check_limit(len(description), limits.MAX_CELLS, "The number of layers")
    for k, layer in enumerate(description):
        cells = []
        for d, options in enumerate(layer.pop("cells")):
            arrays: dict[str, Any] = {
                name: reader.read_tensor(f"layers.{k}.cells.{d}.{name}") for name in options.pop("tensors")
            }
            cells.append(Cell(**arrays, **options))
        layers.append(Layer(tuple(cells), **layer))
    reader.require_all_read()
    time_major = {text: value for value, text in _AXIS_ORDERS.items()}[metadata.get("pylstm_time_major", "false")]
    return ParsedLayers(layers, time_major=time_major)

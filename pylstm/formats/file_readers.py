"""Dispatches each file format to its reader. A reader's third-party library is imported only for that format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats import mxnet, native, paddle, paths, rtneural, signatures, unsupported_formats
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles, resolve_sibling_path
from pylstm.formats.common.entries import ContainerFormat, Entry, SourceItems, SourceTensors, UnsupportedLayer
from pylstm.formats.common.messages import format_names
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.containers import compression, in_memory, numpy, tensorflow, torch
from pylstm.formats.containers.archive import ZipArchive
from pylstm.formats.containers.pickled_objects import PickleContents
from pylstm.formats.keras import saved_model

# By container, the value of `format=` that describes it, independent of the tensor layout.
_CONTAINER_FORMATS = {
    "safetensors": "safetensors",
    "npy": "npz",
    "checkpoint": "tensorflow",
    "saved_model": "tensorflow",
}
_LEGACY_EXPORT_MEMBERS = ("serialized_exported_program.json", "/data/weights/model.pt")
_FROZEN_TORCHSCRIPT = UnsupportedLayer(
    "", "a frozen TorchScript module, whose tensors have no names. Use the module from before torch.jit.freeze"
)


def scan_file(path: Path, source_files: SourceFiles) -> SourceItems:
    limits.check_limit(source_files.get_archive_depth(path), limits.MAX_ARCHIVE_DEPTH, "The number of nested archives")
    container = signatures.detect_container(source_files.open_file(path), path, source_files)
    if container in _CONTAINER_FORMATS:
        yield ContainerFormat(_CONTAINER_FORMATS[container])
    yield from _READERS[container](path, source_files)


def get_tensors(items: SourceItems) -> Tensors:
    """The named tensors among a reader's items."""
    for item in items:
        if isinstance(item, SourceTensors):
            return item.tensors
    raise FormatError("The source has no named tensors.")


def get_keras_model_parser(items: SourceItems) -> Callable[[], Any] | None:
    return next((item.parse_keras_model for item in items if isinstance(item, SourceTensors)), None)


def _scan_zip(path: Path, source_files: SourceFiles) -> SourceItems:
    archive = ZipArchive(source_files.open_file(path))
    if {"config.json", "metadata.json", "model.weights.h5"} <= archive.names.keys():
        from pylstm.formats.keras import files as keras_files

        yield from keras_files.find_in_archive(archive, source_files)
    elif pickles := [name for name in archive.names if name.endswith("/data.pkl") and name.count("/") == 1]:
        yield ContainerFormat("torch")
        pickled = torch.read_archive(archive, pickles[0])
        is_frozen = any(name.endswith("/constants/0") for name in archive.names)
        yield from _scan_pickle(pickled._replace(classes=[]) if is_frozen else pickled, path, source_files)
        if is_frozen:
            yield _FROZEN_TORCHSCRIPT
    elif configs := [name for name in archive.names if name.endswith("/data/weights/model_weights_config.json")]:
        yield SourceTensors(torch.read_exported_program(archive, configs[0]), search=True)
    elif any(name.endswith(_LEGACY_EXPORT_MEMBERS) for name in archive.names):
        raise FormatError(
            "The file has a legacy torch.export.save layout, which is not supported. Open it with torch.export.load "
            "in the torch version that wrote it, and save the program's state_dict with torch.save."
        )
    elif any(name.endswith(".npy") for name in archive.names) and not paths.select_model_file(archive.names):
        yield ContainerFormat("npz")
        yield SourceTensors(numpy.read_npz(archive), search=True)
    else:
        yield from _scan_members(
            {name: partial(archive.open_member, name) for name in archive.names}, path, source_files
        )


def _scan_members(members: Mapping[str, Callable[[], ByteRange]], path: Path, source_files: SourceFiles) -> SourceItems:
    """Scan an archive that contains one model, like a directory."""
    mounted = source_files.mount_members(members, archive_path=path)
    if (name := paths.select_model_file(mounted) or paths.select_single_file(mounted)) is None:
        unsupported_formats.check_file_names(mounted)
        raise FormatError(f"The archive has no model file with a known name. Its members are {format_names(members)}.")
    return scan_file(paths.get_primary_file(mounted[name], source_files.has_file), source_files)


def _scan_compressed(path: Path, source_files: SourceFiles) -> SourceItems:
    data = compression.decompress_stream(source_files.open_file(path))
    return scan_file(source_files.mount_file(data, archive_path=path), source_files)


def _scan_pickled_keras_models(pickled: PickleContents, path: Path, source_files: SourceFiles) -> dict[str, list[Any]]:
    """The items of each Keras model, by its path in the pickle."""
    archives = {name: file for name, file in pickled.files.items() if _is_keras_archive(file)}
    models = {name: scan_file(source_files.mount_file(file, path), source_files) for name, file in archives.items()}
    for name, state in pickled.keras_states.items():
        from pylstm.formats.keras import pickled as keras_pickled

        models[name] = keras_pickled.find_entries(state, source_files.limiter)
    return {name: list(items) for name, items in models.items()}


def _scan_pickle(pickled: PickleContents, path: Path, source_files: SourceFiles) -> SourceItems:
    """A pickle's own tensors, and the Keras models in it."""
    models = _scan_pickled_keras_models(pickled, path, source_files)
    # A single model keeps its tensor names. With several, each model's path in the pickle is a prefix.
    prefixes = {name: f"{name.removesuffix('/0')}/" * (len(models) > 1) for name in models}
    if models:
        model_tensors = {
            prefixes[name] + key: t for name, items in models.items() for key, t in get_tensors(iter(items)).items()
        }
        parse_model = get_keras_model_parser(iter(*models.values())) if len(models) == 1 else None
        yield SourceTensors(pickled.tensors | model_tensors, parse_keras_model=parse_model)
    yield SourceTensors(pickled.tensors, search=True)
    for name, items in models.items():
        for item in items:
            if isinstance(item, Entry | UnsupportedLayer):
                yield item._replace(name=prefixes[name] + item.name)
            elif item.search if isinstance(item, SourceTensors) else len(models) == 1:
                yield item
    if pickled.classes and not (models or pickled.tensors):
        yield UnsupportedLayer("", f"a pickle of {format_names(pickled.classes, 6)}, in which no tensors were found")


def _is_keras_archive(file: ByteRange) -> bool:
    """Whether `file` is a .keras archive or a tar of a SavedModel. Other files embedded in a pickle are ignored."""
    return bool(re.match(rb"PK\x03\x04.{26}(metadata|config)\.json|.{257}ustar", file.read_prefix(512), re.DOTALL))


def _scan_json(path: Path, source_files: SourceFiles) -> SourceItems:
    document = json.loads(source_files.open_file(path).read_metadata())
    unsupported_formats.check_json(document)
    if rtneural.is_model(document):
        yield from rtneural.find_entries(document)
    elif "weight_map" in document:
        yield from _scan_shards(document["weight_map"], path, source_files)
    elif tensors := in_memory.read_mapping(document):
        yield SourceTensors(tensors, search=True)
        yield from unsupported_formats.identify_nam_model(document)
    else:
        raise FormatError("The JSON file has no arrays of unquoted numbers. Pass the path of the weights file.")


def _scan_shards(weight_map: dict[str, str | list[str]], path: Path, source_files: SourceFiles) -> SourceItems:
    """A sharded checkpoint's index maps each tensor to a file (Hugging Face) or each layer to files (Keras)."""
    names = [name for value in weight_map.values() for name in ([value] if isinstance(value, str) else value)]
    shards = [resolve_sibling_path(path, name) for name in dict.fromkeys(names)]
    yield from (ContainerFormat("safetensors") for shard in shards[:1] if shard.suffix == ".safetensors")
    tensors = {name: tensor for shard in shards for name, tensor in _read_shard(shard, source_files).items()}
    yield SourceTensors(tensors, search=True)


def _read_shard(path: Path, source_files: SourceFiles) -> Tensors:
    if signatures.detect_container(source_files.open_file(path), path, source_files) == "json":
        raise FormatError(f"The shard {path.name!r} must be a file of named tensors, not JSON.")
    return get_tensors(scan_file(path, source_files))


def _scan_msgpack(path: Path, source_files: SourceFiles) -> SourceItems:
    from pylstm.formats.containers import flax

    yield SourceTensors(flax.read_tensors(source_files.open_file(path)), search=True)


def _scan_onnx(path: Path, source_files: SourceFiles) -> SourceItems:
    from pylstm.formats import onnx

    return onnx.find_entries(path, source_files)


def _scan_hdf5(path: Path, source_files: SourceFiles) -> SourceItems:
    from pylstm.formats.keras import files as keras_files

    return keras_files.find_in_hdf5(path, source_files)


_READERS: dict[str, Callable[[Path, SourceFiles], SourceItems]] = {
    "zip": _scan_zip,
    "tar": lambda path, source_files: _scan_members(
        compression.list_tar_members(source_files.open_file(path)), path, source_files
    ),
    "compressed": _scan_compressed,
    "pickle": lambda path, source_files: _scan_pickle(
        torch.read_pickle(source_files.open_file(path)), path, source_files
    ),
    "npy": lambda path, source_files: iter([SourceTensors(numpy.read_npy(source_files.open_file(path)), search=True)]),
    "checkpoint": lambda path, source_files: iter(
        [SourceTensors(tensorflow.read_tensors(path, source_files), search=True)]
    ),
    "json": _scan_json,
    "msgpack": _scan_msgpack,
    "safetensors": native.scan_file,
    "onnx": _scan_onnx,
    "hdf5": _scan_hdf5,
    "saved_model": saved_model.find_entries,
    "paddle": paddle.scan_file,
    "mxnet": mxnet.scan_file,
}

"""Dispatches on the type of a source: a path, data in memory, named arrays or a live model."""

from __future__ import annotations

import io
import mmap
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pylstm.errors import FormatError, InputError
from pylstm.formats import file_readers, flat_vectors, paths, signatures
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.entries import Entry, EntryInfo, ParsedLayers, SourceItems, SourceTensors
from pylstm.formats.common.read_options import ReadOptions
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.containers import in_memory
from pylstm.formats.keras import in_memory as live_keras
from pylstm.layers import LayerStack
from pylstm.support.arrays import is_array

FORMATS = [*"pylstm safetensors torch onnx keras paddle tensorflow flax rtneural npz".split(), *flat_vectors.PARSERS]
_BYTES_TYPES = (bytes, bytearray, memoryview, mmap.mmap)


def get_scanner(source: Any, options: ReadOptions) -> Callable[[SourceFiles], SourceItems]:
    """Validate the arguments, and return the function that yields the source's items."""
    format, sizes = options.format, options.sizes
    if format not in (None, *FORMATS):
        raise FormatError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}.")
    _check_readable(source)
    if format in flat_vectors.PARSERS and (sizes or format != "mxnet"):
        arguments = flat_vectors.validate_sizes(format, sizes)
        find_entries = partial(flat_vectors.find_entries, format=format, sizes=arguments)
        return lambda files: iter([SourceTensors(_read_flat_tensors(source, sizes.get("dtype"), files), find_entries)])
    if sizes:
        raise InputError(f"{', '.join(sizes)} can be given only with format='anakin', 'cudnn' or 'mxnet'.")
    return _get_scanner_by_type(source)


def _get_scanner_by_type(source: Any) -> Callable[[SourceFiles], SourceItems]:
    if hasattr(source, "save_to_buffer"):  # a live TorchScript module
        source = source.save_to_buffer()
    if _is_file(source):
        return lambda files: file_readers.scan_file(_resolve_path(source, files), files)
    if isinstance(source, LayerStack):
        return lambda files: iter([Entry("", "pylstm", partial(_to_parsed_layers, source), kind=source.kind)])
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        from pylstm.formats import onnx

        return lambda files: onnx.find_entries(_resolve_path(source.SerializeToString(), files), files)
    if live_keras.is_keras_layer(source):
        return lambda files: live_keras.find_entries(source)
    if isinstance(source, Mapping):
        return lambda files: iter([SourceTensors(in_memory.read_mapping(source), search=True)])
    if hasattr(source, "state_dict"):
        return lambda files: iter([SourceTensors(in_memory.read_module(source), search=True)])
    hint = " For a flat array, pass format='anakin' or 'cudnn', and its sizes." * is_array(source)
    raise InputError(
        "source must be a path, bytes, an open file, a mapping of named arrays, or a model of torch, Keras, Paddle or "
        f"ONNX, got a {type(source).__name__}.{hint}"
    )


def _is_file(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike, *_BYTES_TYPES)) or hasattr(source, "readinto")


def _check_readable(source: Any) -> None:
    if isinstance(source, str) and not source:  # as a path, it would mean the current directory
        raise InputError("source must be a path, got an empty string.")
    if isinstance(source, io.TextIOBase):
        raise InputError("source is a file opened in text mode. Open it with mode 'rb'.")
    if isinstance(source, io.IOBase) and (source.closed or not source.readable()):
        raise InputError("source is a file that is not open for reading.")


def _resolve_path(source: Any, source_files: SourceFiles) -> Path:
    """The path under which `source_files` opens the source. A file object's position is restored afterwards."""
    if isinstance(source, str | os.PathLike):
        return paths.resolve_model_path(Path(os.fsdecode(source)))
    if isinstance(source, _BYTES_TYPES) or not getattr(source, "seekable", lambda: False)():
        data = ByteRange.from_bytes(
            bytes(source) if isinstance(source, _BYTES_TYPES) else source.read(), source_files.limiter
        )
    else:
        start = source.tell()
        source_files.callback(source.seek, start)
        source.seek(0, io.SEEK_END)
        data = ByteRange(source, start, max(source.tell() - start, 0), source_files.limiter)
        if start and not data.size:
            raise FormatError("The file position is at the end of the file. Call seek(0) first.")
    source_files.limiter.add_input_bytes(data.size)
    return source_files.mount_file(data)


def _to_parsed_layers(stack: LayerStack) -> ParsedLayers:
    """A result of `inspect` with unconfirmed assumptions is rejected, like its source."""
    if isinstance(stack, EntryInfo) and (stack.problem or stack.unconfirmed):
        unconfirmed = f"The entry assumes {', '.join(stack.unconfirmed)}. Read its source, with name={stack.name!r}."
        raise FormatError(stack.problem or unconfirmed)
    return ParsedLayers(stack.layers, time_major=stack.time_major)


def _read_flat_tensors(source: Any, dtype: Any, source_files: SourceFiles) -> Tensors:
    if not _is_file(source):
        return in_memory.read_mapping(source if isinstance(source, Mapping) else {"": source})
    file = source_files.open_file(path := _resolve_path(source, source_files))
    return (
        file_readers.get_tensors(file_readers.scan_file(path, source_files))
        if signatures.is_array_file(file)
        else flat_vectors.read_raw_tensor(file, dtype)
    )

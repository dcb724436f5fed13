"""Reads a model's structure, and passes the edited model to ONNX Runtime without holding its tensors twice."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from onnx import ModelProto, StringStringEntryProto, TensorProto

from pylstm.errors import FormatError
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.messages import wrap_parse_errors
from pylstm.formats.containers.protobuf import encode_varint
from pylstm.formats.onnx.storage import OnnxFile
from pylstm.formats.onnx.traversal import iterate_nodes, iterate_subgraphs, remove_matching

_ORT_FORMAT = b"ORTM"  # bytes 4 to 8 of a file in ONNX Runtime's own format
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
# ONNX Runtime holds a model that it is given as bytes until the session is freed, in addition to its tensors.
_MAX_IN_MEMORY_BYTES = 1 << 20
_MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's limit


class ModelSource:
    """`file.model` is the model, with each large tensor as a reference to its data in the source."""

    def __init__(self, source: bytes | Path, source_files: SourceFiles) -> None:
        self._source = source
        self._path = source if isinstance(source, Path) else None
        self._inlines_external_data = self._path is not None  # for bytes, only ONNX Runtime can locate it
        if isinstance(source, Path):
            byte_range = source_files.open_file(source)
        else:
            byte_range = ByteRange.from_bytes(source, source_files.limiter)
            source_files.limiter.add_input_bytes(len(source))
        if byte_range.read_prefix(8)[4:] == _ORT_FORMAT:
            raise FormatError("The file is in ONNX Runtime's own format (.ort).")
        self.file = OnnxFile(byte_range, self._path, source_files)

    def has_external_data(self) -> bool:
        """Whether any tensor is stored in another file in the model's directory."""
        return bool(self._find_external_tensors())

    def link_external_data(self) -> str:
        """Leave external data in its files. Return the directory that the tensors' locations are now relative to."""
        assert self._path
        tensors = self._find_external_tensors()
        self._locate_data(tensors)  # validates each location and range
        locations = [_get_location(tensor) for tensor in tensors]
        paths = [(self._path.parent / location.value).resolve() for location in locations]
        directory = os.path.commonpath([path.parent for path in paths])
        for location, path in zip(locations, paths, strict=True):
            location.value = str(path.relative_to(directory))
        self._inlines_external_data = False
        return directory

    @contextmanager
    def serialize_edited(self) -> Iterator[bytes | str]:
        """Yield the edited model with its tensors, as bytes or as a path, for ONNX Runtime to open."""
        pieces = self._encode_model()
        size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)
        if size > _MAX_MESSAGE_BYTES:
            raise FormatError(f"The edited model has {size:,} bytes, which exceeds protobuf's limit of 2 GiB.")
        if self._path is None or size <= _MAX_IN_MEMORY_BYTES:  # a model in memory may be confidential
            yield b"".join(map(self._read_piece, pieces))
            return
        with TemporaryFile() as file:  # it has no name, so the kernel frees it however the process ends
            for piece in pieces:
                _write_piece(piece, file)
            path = f"/proc/self/fd/{file.fileno()}"
            os.stat(path)  # raises OSError if /proc is not mounted
            yield path

    def _encode_model(self) -> list[bytes | ByteRange]:
        """Return the parts of the serialized model.

        Each large initializer follows the model in a graph of its own, which protobuf merges into the first. Putting
        its data into the message would take two more copies of it.
        """
        model = self.file.model
        for tensor, data in self._locate_data(_get_nested_tensors(model)):
            _clear_reference(tensor)
            tensor.raw_data = data.read_bytes()
        pieces: list[bytes | ByteRange] = []
        names = set()
        for tensor, data in self._locate_data(model.graph.initializer):
            _clear_reference(tensor)
            pieces += [_encode_initializer_header(tensor, data.size), data]
            names.add(tensor.name)
        remove_matching(model.graph.initializer, lambda tensor: tensor.name in names)
        return [model.SerializeToString(), *pieces]

    def _read_piece(self, piece: bytes | ByteRange) -> bytes | memoryview:
        if isinstance(piece, bytes):
            return piece
        if isinstance(self._source, bytes):
            return memoryview(self._source)[piece.start : piece.start + piece.size]
        return piece.read_bytes()

    def _find_external_tensors(self) -> list[TensorProto]:
        tensors = (*self.file.model.graph.initializer, *_get_nested_tensors(self.file.model)) if self._path else ()
        return [tensor for tensor in tensors if _is_reference(tensor) and _get_location(tensor).value]

    def _locate_data(self, tensors: Iterable[TensorProto]) -> list[tuple[TensorProto, ByteRange]]:
        """Return each of the tensors whose data must be put back into the model, with that data."""
        located = []
        for tensor in filter(_is_reference, tensors):
            if self._inlines_external_data or not _get_location(tensor).value:
                with wrap_parse_errors(f"The tensor {tensor.name!r}"):
                    located.append((tensor, self.file.get_external_data(tensor)))
        return located


def _write_piece(piece: bytes | ByteRange, file: IO[bytes]) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
        file.flush()
        return
    offset, end = piece.start, piece.start + piece.size
    while offset < end:
        if not (byte_count := os.sendfile(file.fileno(), piece.file.fileno(), offset, end - offset)):
            raise FormatError(f"The file is truncated: a tensor that ends at byte {end:,} has no data at {offset:,}.")
        offset += byte_count


def _is_reference(tensor: TensorProto) -> bool:
    """Whether the data is at a location. ONNX Runtime reports an external tensor that has none."""
    has_location = any(entry.key == "location" for entry in tensor.external_data)
    return has_location and tensor.data_location == TensorProto.EXTERNAL


def _get_location(tensor: TensorProto) -> StringStringEntryProto:
    """An empty value refers to the model's own file."""
    return {entry.key: entry for entry in tensor.external_data}["location"]


def _clear_reference(tensor: TensorProto) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _encode_initializer_header(tensor: TensorProto, data_size: int) -> bytes:
    """Encode a model whose only content is `tensor`, up to the start of its raw data."""
    header = tensor.SerializeToString() + _encode_field_header(_RAW_DATA, data_size)
    for number in (_INITIALIZER, _GRAPH):
        header = _encode_field_header(number, len(header) + data_size) + header
    return header


def _encode_field_header(number: int, size: int) -> bytes:
    """Encode the tag and the length of a length-delimited field."""
    return encode_varint(number << 3 | 2) + encode_varint(size)


def _get_nested_tensors(model: ModelProto) -> list[TensorProto]:
    """Return all tensors except the main graph's dense initializers."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    subgraphs = list(iterate_subgraphs(nodes))
    sparse_tensors = [tensor for graph in (model.graph, *subgraphs) for tensor in graph.sparse_initializer]
    return [
        *(tensor for graph in subgraphs for tensor in graph.initializer),
        *(part for tensor in sparse_tensors for part in (tensor.values, tensor.indices)),
        *(attribute.t for node in iterate_nodes(nodes) for attribute in node.attribute if attribute.HasField("t")),
    ]

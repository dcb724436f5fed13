"""TensorFlow's checkpoint: an index, which is a sorted table of protobufs, beside files of raw tensors.

Each block of the index and each tensor has a CRC-32C, which is verified when it is read.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.tensors import Tensor, Tensors, parse_shape
from pylstm.formats.containers.protobuf import Message, decode_varint

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")  # at the end of the index
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # after each block: its kind of compression, and its checksum
_CRC_MASK = 0xA282EAD8  # added to a rotated checksum, so that data which contains checksums is still well covered
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8", 14: "bfloat16", 19: "<f2"}
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
# Field numbers, from TensorFlow's tensor_bundle.proto, tensor_shape.proto and trackable_object_graph.proto
_SHARDS, _BIG_ENDIAN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = 1, 2, 3, 4, 5, 6, 7
_DIMENSIONS, _EXTENT = 2, 1
_NODES, _CHILDREN, _ATTRIBUTES = 1, 1, 2
_CHILD_ID, _CHILD_NAME = 1, 2
_FULL_NAME, _KEY = 2, 3
_V1_FORMAT_MESSAGE = (
    "The checkpoint has TensorFlow's V1 format, from before 0.12, which is not supported. Restore it in TensorFlow "
    "and save it again with tf.compat.v1.train.Saver, which writes an .index file and a .data file."
)


class TrackedObject(NamedTuple):
    """A Python object that a TensorFlow 2 checkpoint tracked."""

    children: dict[str, int]  # node indices, by attribute name or position
    tensor: Tensor | None  # for a variable


class _TensorRecord(Message):
    def get_bytes(self, number: int) -> bytes:
        """A field's bytes, or none if it is absent or a varint."""
        return next((item for item in self._fields[number] if isinstance(item, bytes)), b"")


def read_tensors(path: Path, source_files: SourceFiles) -> Tensors:
    return Checkpoint(path, source_files).tensors


class Checkpoint:
    def __init__(self, path: Path, source_files: SourceFiles) -> None:
        self._path, self._source_files = path, source_files
        table = _iterate_table(source_files.open_file(path))
        key, self._header = next(table)
        if key or self._header.get_bytes(_SHARDS):  # in the V1 format, that field lists the tensors
            raise FormatError(_V1_FORMAT_MESSAGE)
        if self._header.get_integer(_BIG_ENDIAN):
            raise FormatError("The checkpoint is big-endian, which is not supported.")
        records = dict(table)
        self.tensors = {key: self._make_tensor(record) for key, record in records.items()}
        self.objects: list[TrackedObject] = []
        if _OBJECT_GRAPH in records:
            nodes = Message(self._read_string(records[_OBJECT_GRAPH])).get_messages(_NODES)
            self.objects = [self._parse_object(node) for node in nodes]
            self.tensors = {
                name: self.tensors[key] for key, name in _get_variable_names(nodes).items() if key in records
            }

    def _parse_object(self, node: Message) -> TrackedObject:
        children = {
            child.get_string(_CHILD_NAME): child.get_integer(_CHILD_ID) for child in node.get_messages(_CHILDREN)
        }
        keys = [
            key for item in node.get_messages(_ATTRIBUTES) if (key := item.get_string(_KEY)).endswith(_VALUE_SUFFIX)
        ]
        return TrackedObject(children, self.tensors.get(keys[0]) if keys else None)

    def _open_data(self, record: _TensorRecord) -> ByteRange:
        name = f"{self._path.stem}.data-{record.get_integer(_SHARD):05}-of-{self._header.get_integer(_SHARDS):05}"
        return self._source_files.open_sibling(self._path, name).get_subrange(
            record.get_integer(_OFFSET), record.get_integer(_SIZE)
        )

    def _make_tensor(self, record: _TensorRecord) -> Tensor:
        shape = parse_shape(
            dimension.get_integer(_EXTENT) for dimension in record.get_message(_SHAPE).get_messages(_DIMENSIONS)
        )
        if _SLICES in record or record.get_integer(_DTYPE) not in _DTYPES:
            return Tensor.make_unreadable("The variable is partitioned, or does not hold real numbers.", shape)
        return Tensor(shape, partial(self._load_tensor, record, shape))

    def _load_tensor(self, record: _TensorRecord, shape: tuple[int, ...]) -> np.ndarray:
        array = self._open_data(record).as_tensor(_DTYPES[record.get_integer(_DTYPE)], shape).load()
        _verify_checksum(
            array.base if isinstance(array.base, bytes) else array.tobytes(), record.get_bytes(_CRC), "the data"
        )
        return array

    def _read_string(self, record: _TensorRecord) -> bytes:
        """A string is stored as its length, that length's checksum, and its bytes."""
        stored = self._open_data(record).read_metadata()
        length, start = decode_varint(stored, 0)
        _verify_checksum(length.to_bytes(4, "little") + stored[start:], record.get_bytes(_CRC), "the object graph")
        return stored[start + 4 :]


def _verify_checksum(data: bytes, stored_checksum: bytes, description: str) -> None:
    import google_crc32c

    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _CRC_MASK) % 2**32 != int.from_bytes(stored_checksum, "little"):
        raise FormatError(f"The checkpoint is corrupt: {description} does not match its checksum.")


def _iterate_table(file: ByteRange) -> Iterator[tuple[str, _TensorRecord]]:
    footer = file.get_subrange(file.size - _FOOTER_BYTES, _FOOTER_BYTES).read_bytes()
    if not footer.endswith(MAGIC):
        raise FormatError("The checkpoint index is truncated or corrupt: it does not end with the magic number.")
    _, position = decode_varint(footer, decode_varint(footer, 0)[1])
    for _, handle in _iterate_block(file, footer[position:]):
        for key, value in _iterate_block(file, handle):
            yield key.decode("utf-8", "replace"), _TensorRecord(value)


def _iterate_block(file: ByteRange, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's entries. Each key is stored as the length of the prefix shared with the previous key, and a suffix."""
    offset, position = decode_varint(handle, 0)
    stored = file.get_subrange(offset, decode_varint(handle, position)[0] + _TRAILER_BYTES).read_metadata()
    _verify_checksum(stored[:-4], stored[-4:], "the index")
    block, is_compressed = stored[:-_TRAILER_BYTES], stored[-_TRAILER_BYTES]
    if is_compressed:  # only the V1 format does that
        raise FormatError(_V1_FORMAT_MESSAGE)
    restarts = int.from_bytes(block[-4:], "little")  # offsets for a binary search, which follow the entries
    end, position, key = len(block) - 4 - 4 * restarts, 0, b""
    while position < end:
        file.limiter.count_steps()
        shared_length, position = decode_varint(block, position)
        suffix_length, position = decode_varint(block, position)
        size, position = decode_varint(block, position)
        key = key[:shared_length] + block[position : position + suffix_length]
        limits.check_limit(len(key), limits.MAX_NAME_LENGTH, "The length of a name")
        position += suffix_length + size
        yield key, block[position - size : position]


def _get_variable_names(nodes: list[Message]) -> dict[str, str]:
    """A name for each key of a TensorFlow 2 checkpoint, leaving out the optimizer's.

    A key is a path through objects, often as uninformative as "variables/3". The variable's name is preferred, and
    the path is used where that name is not unique.
    """
    variable_names = {
        item.get_string(_KEY): item.get_string(_FULL_NAME) for node in nodes for item in node.get_messages(_ATTRIBUTES)
    }
    variable_names = {
        key: name for key, name in variable_names.items() if not re.search(r"(^|/)\.?optimizer", key, re.I)
    }
    counts = Counter(variable_names.values())
    ambiguous_scopes = {name.rpartition("/")[0] for name, count in counts.items() if count > 1} | {""}
    return {
        key: key.removesuffix(_VALUE_SUFFIX) if name.rpartition("/")[0] in ambiguous_scopes else name
        for key, name in variable_names.items()
    }

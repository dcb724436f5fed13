"""Flax's msgpack: nested maps, in which an array is an extension that holds (shape, dtype, bytes)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgpack

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensor, Tensors

_MAP_TAGS = {*range(0x80, 0x90), 0xDE, 0xDF}
_EXTENSION_SIZES = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # by tag, the width in bytes of the size field
_FIXED_EXTENSION = 0xD8  # fixext 16: no array fits a shorter one
_BYTES_SIZES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_ARRAY_EXTENSION_TYPE = 1


def read_tensors(file: ByteRange, prefix: str = "", depth: int = 0) -> Tensors:
    limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
    tensors: Tensors = {}
    for _ in range(_read_item(file, msgpack.Unpacker.read_map_header)):
        name = f"{prefix}{_read_item(file)}"
        limits.check_limit(len(name), limits.MAX_NAME_LENGTH, "The length of a name")
        tag = file.get_subrange(file.position, 1).read_bytes()[0]
        if tag in _MAP_TAGS:
            tensors |= read_tensors(file, f"{name}/", depth + 1)
        elif tag in _EXTENSION_SIZES or tag == _FIXED_EXTENSION:
            size = _read_size(file, _EXTENSION_SIZES)
            extension_type, payload = file.read_struct("b")[0], file.take_range(size)
            tensors |= {name: _parse_array(payload)} if extension_type == _ARRAY_EXTENSION_TYPE else {}
        else:
            _read_item(file, msgpack.Unpacker.skip)
    return tensors


def _read_item(file: ByteRange, read: Callable[[Any], Any] = msgpack.Unpacker.unpack) -> Any:
    """Read one item with msgpack. The item is never an array's data."""
    file.limiter.count_steps()
    stream = file.get_subrange(file.position, file.size - file.position).open_stream().detach()
    reader = msgpack.Unpacker(stream, read_size=64, max_buffer_size=limits.MAX_METADATA_BYTES, max_array_len=32)
    try:
        value = read(reader)
    except msgpack.OutOfData:
        raise FormatError("The file is truncated: a msgpack item is incomplete.") from None
    file.position += reader.tell()
    return value


def _read_size(file: ByteRange, sizes: dict[int, int]) -> int:
    (tag,) = file.read_struct("B")
    return 16 if tag == _FIXED_EXTENSION else int.from_bytes(file.take_range(sizes[tag]).read_bytes(), "big")


def _parse_array(payload: ByteRange) -> Tensor:
    _read_item(payload, msgpack.Unpacker.read_array_header)
    shape, dtype = _read_item(payload), _read_item(payload)
    return payload.take_range(_read_size(payload, _BYTES_SIZES)).as_tensor(dtype, shape)

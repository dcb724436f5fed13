"""The protobuf wire format, for messages without a bundled schema and for scanning a file without reading it."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange


def decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for k, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * k
        if byte < 0x80:
            return value, position + k + 1
    raise FormatError("The file is truncated or corrupt: a varint is unterminated.")


def encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encode_field(number: int, payload: bytes) -> bytes:
    """A string, bytes or message field."""
    return encode_varint(number << 3 | 2) + encode_varint(len(payload)) + payload


def _decode_field_header(data: bytes, position: int) -> tuple[int, int | None, int, int]:
    """A field's number, its value if that is a varint, and where its payload starts and ends."""
    tag, position = decode_varint(data, position)
    number, wire_type = divmod(tag, 8)
    if not number or wire_type not in (0, 1, 2, 5):
        raise FormatError(f"The file is corrupt: a protobuf field has number {number} and wire type {wire_type}.")
    if wire_type in (1, 5):
        return number, None, position, position + (8 if wire_type == 1 else 4)
    value, position = decode_varint(data, position)
    return (number, None, position, position + value) if wire_type else (number, value, position, position)


class Field(NamedTuple):
    number: int
    encoded: ByteRange
    payload: ByteRange


def iterate_fields(message: ByteRange) -> Iterator[Field]:
    """The fields of a message in a file. Only their headers are read."""
    position = count = 0
    while position < message.size:
        limits.check_limit(count := count + 1, limits.MAX_ITEMS, "The number of fields")
        number, _, start, end = _decode_field_header(
            message.get_subrange(position, min(20, message.size - position)).read_bytes(), 0
        )
        yield Field(number, message.get_subrange(position, end), message.get_subrange(position + start, end - start))
        position += end


class Message:
    """A message in memory, whose fields are accessed by number."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        position = count = 0
        while position < len(data):
            limits.check_limit(count := count + 1, limits.MAX_ITEMS, "The number of fields")
            number, value, start, position = _decode_field_header(data, position)
            if position > len(data):
                raise FormatError(f"The file is truncated or corrupt: a field ends at byte {position} of {len(data)}.")
            self._fields[number].append(data[start:position] if value is None else value)

    def __contains__(self, number: int) -> bool:
        return bool(self._fields.get(number))

    def get_integer(self, number: int) -> int:
        return (self.get_integers(number) or [0])[-1]

    def get_integers(self, number: int) -> list[int]:
        """A repeated signed field, packed or not."""
        values = []
        for item in self._fields[number]:
            position = 0
            while isinstance(item, bytes) and position < len(item):
                value, position = decode_varint(item, position)
                values.append(value)
            values += [item] * isinstance(item, int)
        return [value - 2**64 if value >= 2**63 else value for value in values]

    def get_float(self, number: int) -> float:
        return struct.unpack("<f", self._fields[number][-1])[0] if number in self else 0.0

    def get_string(self, number: int) -> str:
        return (self.get_strings(number) or [""])[-1]

    def get_strings(self, number: int) -> list[str]:
        return [item.decode() for item in self._fields[number]]

    def get_message(self, number: int) -> Message:
        return Message(self._fields[number][-1] if number in self else b"")

    def get_messages(self, number: int) -> list[Message]:
        return [Message(item) for item in self._fields[number]]

"""Tar archives and compressed streams."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange

_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
_LZMA_MEMORY = 2**28  # limits the dictionary, whose size the stream specifies
_ZLIB, _BZIP2, _LZMA = rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b", rb"BZh\d", rb"\xfd7zXZ|\x5d\0\0"
COMPRESSED_SIGNATURE = b"|".join((_ZLIB, _BZIP2, _LZMA))


def list_tar_members(file: ByteRange) -> dict[str, Callable[[], ByteRange]]:
    import tarfile

    members: dict[str, Callable[[], ByteRange]] = {}
    with tarfile.open(fileobj=file.open_stream(), mode="r:") as archive:
        for member in archive:
            file.limiter.count_steps()
            if member.isreg() and not member.issparse():
                members[member.name] = partial(file.get_subrange, member.offset_data, member.size)
    return members


def decompress_stream(file: ByteRange) -> ByteRange:
    """Decompress the whole stream into memory. Each of these formats verifies its own checksum at the end."""
    data = file.read_bytes()
    decompressor = _create_decompressor(data)
    max_size = min(file.limiter.remaining_bytes, limits.MAX_TENSOR_BYTES)
    contents = decompressor.decompress(data, max_size + 1)
    file.limiter.reserve_bytes(len(contents), "the decompressed contents")
    if not decompressor.eof:
        raise FormatError("The file is truncated: the compressed stream has no end marker.")
    return ByteRange.from_bytes(contents, file.limiter)


def _create_decompressor(data: bytes) -> Any:
    """Python can be built without bz2 and lzma, so only their own files need them."""
    if re.match(_BZIP2, data):
        import bz2

        return bz2.BZ2Decompressor()
    if re.match(_LZMA, data):
        import lzma

        return lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)
    return zlib.decompressobj(_ZLIB_OR_GZIP)

"""Zip archives. An uncompressed member, as torch and Keras write them, is read in place."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange, Checksum


def write_archive(members: Mapping[str, bytes], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)


class ZipArchive:
    def __init__(self, file: ByteRange) -> None:
        try:
            self._file, self._zip = file, zipfile.ZipFile(file.open_stream())
        except zipfile.BadZipFile as error:
            raise FormatError(f"The zip archive is truncated or corrupt ({error}).") from None
        self.names = dict.fromkeys(self._zip.namelist())
        limits.check_limit(len(self.names), limits.MAX_ITEMS, "The number of members")

    def open_member(self, name: str) -> ByteRange:
        info = self._get_member_info(name)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            self._file.limiter.reserve_bytes(info.file_size, f"the compressed member {name!r}")
            return ByteRange.from_bytes(self._zip.open(info).read(info.file_size), self._file.limiter)
        signature, name_size, extra_size = self._file.get_subrange(info.header_offset, 30).read_struct("4s22xHH")
        if signature != b"PK\3\4":
            raise FormatError(f"The zip archive is corrupt: member {name!r} has no header at its recorded offset.")
        member = self._file.get_subrange(info.header_offset + 30 + name_size + extra_size, info.file_size)
        member.checksum = Checksum(member, info.CRC) if info.CRC else None  # torch can disable checksums
        return member

    def open_metadata(self, name: str) -> ByteRange:
        """Open a member that is parsed item by item, which costs far more per byte than reading a tensor."""
        info = self._get_member_info(name)
        limit = min(
            limits.MAX_METADATA_BYTES, max(2**20, limits.MAX_EXPANSION_RATIO * min(info.compress_size, self._file.size))
        )
        limits.check_limit(info.file_size, limit, f"The size in bytes of the member {name!r}")
        return ByteRange.from_bytes(self.open_member(name).read_bytes(), self._file.limiter)

    def open_member_stream(self, name: str) -> IO[bytes]:
        """A stream that decompresses only what is read from it."""
        return self._zip.open(self._get_member_info(name))

    def _get_member_info(self, name: str) -> zipfile.ZipInfo:
        if name not in self.names:
            raise FormatError(f"The archive's member {name!r} is missing.")
        info = self._zip.getinfo(name)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
            raise FormatError(f"The member {name!r} is encrypted, or compressed by a method other than deflate.")
        return info

"""Bounds-checked byte ranges of open files. All parsers read through these."""

from __future__ import annotations

import io
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, reduce
from pathlib import Path
from typing import IO, Any

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.tensors import Tensor, parse_dtype, parse_shape

_CHECKSUM_BLOCK_BYTES = 2**18  # small enough to stay in the CPU cache


class SourceFiles(ExitStack):
    """The files of one source. They stay open until its tensors have been read."""

    def __init__(self) -> None:
        super().__init__()
        self.limiter = limits.ResourceLimiter()
        self._files: dict[tuple[int, int], IO[bytes]] = {}
        self.paths: list[Path] = []
        self._mounted: dict[Path, Callable[[], ByteRange]] = {}
        self._depths: dict[Path, int] = {}

    def mount_members(
        self, members: Mapping[str, Callable[[], ByteRange]], archive_path: Path | None = None
    ) -> dict[str, Path]:
        """Register virtual files for `open_file`, such as the members of the archive at `archive_path`.

        The returned paths are under the null device, so they have no real sibling files.
        """
        directory = Path(os.devnull, str(len(self._mounted)))
        paths = {name: directory / name.lstrip("/") for name in members if ".." not in Path(name).parts}
        for name, path in paths.items():
            self._mounted[path] = cache(members[name])
            self._depths[path] = 0 if archive_path is None else self.get_archive_depth(archive_path) + 1
        return paths

    def mount_file(self, data: ByteRange, archive_path: Path | None = None) -> Path:
        return self.mount_members({"data": lambda: data}, archive_path)["data"]

    def get_archive_depth(self, path: Path) -> int:
        """The number of archives that enclose `path`."""
        return self._depths.get(path, 0)

    def has_file(self, path: Path) -> bool:
        """Whether `open_file` can open `path`."""
        return path in self._mounted or path.is_file()

    def open_file(self, path: Path) -> ByteRange:
        """A range over the whole file, with an independent position."""
        file = self._mounted[path]() if path in self._mounted else self._open_disk_file(path)
        if file.without_checksum().read_prefix(32).startswith(b"version https://git-lfs"):
            raise FormatError(f"{path.name!r} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
        return file.get_subrange(0, file.size)

    def open_sibling(self, path: Path, name: str) -> ByteRange:
        return self.open_file(resolve_sibling_path(path, name))

    def _open_disk_file(self, path: Path) -> ByteRange:
        if not path.is_file():
            raise FormatError(f"The model references the file {path.name!r}, which is missing.")
        status = path.stat()
        if (identity := (status.st_dev, status.st_ino)) not in self._files:
            self._files[identity] = self.enter_context(open(path, "rb"))
            self.limiter.add_input_bytes(status.st_size)
            self.paths.append(path)
        return ByteRange(self._files[identity], 0, status.st_size, self.limiter)


def resolve_sibling_path(path: Path, name: str) -> Path:
    """Resolve `name`, which the file at `path` references. The result must be inside the directory of `path`.

    A symlink may point outside only if `path` is a symlink into the same directory, as in a Hugging Face cache.
    """
    target = (path.parent / name).resolve()
    is_cache_link = path.is_symlink() and target.parent == path.resolve().parent
    if (
        Path(name).is_absolute()
        or ".." in Path(name).parts
        or not (is_cache_link or target.is_relative_to(path.parent.resolve()))
    ):
        raise FormatError(f"The model references the file {name!r}, which is outside its directory.")
    return path.parent / name


class ByteRange:
    """A byte range of an open file, with a position for sequential reads."""

    def __init__(self, file: IO[bytes], start: int, size: int, limiter: limits.ResourceLimiter) -> None:
        self.file, self.start, self.size, self.limiter = file, start, size, limiter
        self.position = 0
        self.checksum: Checksum | None = None  # of the archive member that contains this range

    @staticmethod
    def from_bytes(data: bytes, limiter: limits.ResourceLimiter) -> ByteRange:
        return ByteRange(io.BytesIO(data), 0, len(data), limiter)

    def get_subrange(self, offset: int, size: int) -> ByteRange:
        if not 0 <= offset <= offset + size <= self.size:
            raise FormatError(
                f"The file is truncated or corrupt: byte range [{offset:,}, {offset + size:,}) exceeds the size of "
                f"{self.size:,} bytes."
            )
        subrange = ByteRange(self.file, self.start + offset, size, self.limiter)
        subrange.checksum = self.checksum
        return subrange

    def without_checksum(self) -> ByteRange:
        """The same range, to be read without verifying its checksum."""
        return ByteRange(self.file, self.start, self.size, self.limiter)

    def take_range(self, size: int) -> ByteRange:
        """The range of the next `size` bytes. Advances the position without reading."""
        subrange = self.get_subrange(self.position, size)
        self.position += size
        return subrange

    def read_struct(self, struct_format: str) -> tuple[Any, ...]:
        """Read the next little-endian values, in `struct` notation."""
        return struct.unpack(f"<{struct_format}", self.take_range(struct.calcsize(f"<{struct_format}")).read_bytes())

    def read_prefix(self, size: int) -> bytes:
        return self.get_subrange(0, min(size, self.size)).read_bytes()

    def read_metadata(self) -> bytes:
        """Read a range that has metadata (names, shapes, a graph), which has a lower size limit than tensors."""
        limits.check_limit(self.size, limits.MAX_METADATA_BYTES, "The size in bytes of the metadata")
        return self.read_bytes()

    def read_bytes(self) -> bytes:
        self.limiter.reserve_bytes(self.size, "a block of data")
        self.file.seek(self.start)
        data = self.file.read(self.size)
        if len(data) != self.size:
            raise FormatError(f"The file is truncated: a block of {self.size:,} bytes ends after {len(data):,}.")
        if self.checksum:
            self.checksum.verify_member(data)
        return data

    def open_stream(self) -> io.BufferedReader:
        """The range as a file object, for libraries."""
        if self.checksum:
            self.checksum.verify_member()
        return io.BufferedReader(_RangeStream(self))

    def as_tensor(self, dtype: str, extents: Iterable[Any]) -> Tensor:
        """The row-major tensor that fills this range."""
        shape = parse_shape(extents)

        def load() -> np.ndarray:
            element_type = parse_dtype(dtype)
            if math.prod(shape) * element_type.itemsize != self.size:
                raise FormatError(f"A {dtype} tensor of shape {shape} does not match its data of {self.size:,} bytes.")
            return np.ndarray(shape, element_type, self.read_bytes())

        return Tensor(shape, load)


class Checksum:
    """The CRC-32 of an archive member. It covers the whole member, so reading any part verifies all of it, once."""

    def __init__(self, member: ByteRange, expected: int) -> None:
        self._member, self._expected = member.without_checksum(), expected
        self._actual: int | None = None

    def verify_member(self, data: bytes = b"") -> None:
        """`data` was just read from the member. If it is the whole member, nothing is read again."""
        if self._actual is None:
            blocks = [data] if len(data) == self._member.size else self._read_blocks()
            self._actual = reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
        if self._actual != self._expected:
            raise FormatError("The file is corrupt: an archive member does not match its checksum.")

    def _read_blocks(self) -> Iterator[bytes]:
        size = self._member.size
        return (
            self._member.get_subrange(start, min(_CHECKSUM_BLOCK_BYTES, size - start)).read_bytes()
            for start in range(0, size, _CHECKSUM_BLOCK_BYTES)
        )


class _RangeStream(io.RawIOBase):
    def __init__(self, byte_range: ByteRange) -> None:
        self._range, self._position = byte_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._range.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._range.file.seek(self._range.start + min(self._position, self._range.size))
        data = self._range.file.read(max(0, min(len(buffer), self._range.size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

""".npy and .npz files as streams of rows, so that no array has to fit in memory."""

from __future__ import annotations

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from pylstm.errors import InputError

_MAX_DEFLATE_RATIO = 1032  # the limit of the algorithm
_MAX_EMPTY_AXIS = 1 << 20  # the file size does not bound the other axes of an array with no elements


class ArrayReader:
    """Sequential reader of the rows of an array in .npy format. `file_size` bounds the shape in its header."""

    def __init__(self, file: IO[bytes], file_size: int, location: str) -> None:
        self.location, self._file = location, file
        with _wrap_read_errors(location):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran_order, self.dtype = read_header(file)
        self.size, self.is_text = math.prod(self.shape), self.dtype.kind in "US"
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._check_shape(file_size - file.tell())
        self._unread_rows: np.ndarray | None = None

    def read_rows(self, row_count: int) -> np.ndarray:
        if not self._fortran_order:
            return self._read_array((row_count, *self.shape[1:]))
        if self._unread_rows is None:  # in Fortran order, a row is strided across the file
            self._unread_rows = self._read_array(self.shape[::-1]).T
        rows, self._unread_rows = self._unread_rows[:row_count], self._unread_rows[row_count:]
        return rows

    def read_all(self) -> np.ndarray:
        return self.read_rows(self.shape[0]) if self.shape else self._read_array(())

    def copy_to(self, file: IO[bytes]) -> None:
        with _wrap_read_errors(self.location):
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)

    def _check_shape(self, available_bytes: int) -> None:
        byte_count = self.size * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or (not byte_count and max(self.shape, default=0) > _MAX_EMPTY_AXIS):
            raise InputError(f"{self.location} is corrupt: its header declares {self.dtype} of shape {self.shape}.")
        if byte_count > available_bytes and not self.dtype.hasobject:  # objects are pickled, and never read
            raise self._create_truncation_error()

    def _create_truncation_error(self) -> InputError:
        return InputError(
            f"{self.location} is truncated: its header declares {self.dtype} of shape {self.shape}, "
            f"but fewer than {self.size * self.dtype.itemsize:,} bytes follow."
        )

    def _read_array(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.kind not in "fiubUS":
            raise InputError(f"{self.location} must contain real numbers or strings, got dtype {self.dtype}.")
        byte_count = math.prod(shape) * self.dtype.itemsize
        with _wrap_read_errors(self.location):
            data = self._file.read(byte_count)
        if len(data) != byte_count:
            raise self._create_truncation_error()
        return np.ndarray(shape, self.dtype, data)


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, ArrayReader]]:
    """The arrays of a .npz file by name, or the array of a .npy file as "x"."""
    file_size = path.stat().st_size
    with ExitStack() as stack:
        if path.suffix.lower() == ".npy":
            yield {"x": ArrayReader(stack.enter_context(path.open("rb")), file_size, str(path))}
            return
        with _wrap_read_errors(str(path)):
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
            files = {name: stack.enter_context(archive.open(info)) for name, info in members.items()}
        yield {
            name: ArrayReader(files[name], _get_member_size(info, file_size), f"{path}, array {name!r}")
            for name, info in members.items()
        }


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Start a .npy file. `write_rows` appends its rows."""
    npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})


def write_rows(file: IO[bytes], rows: Any, dtype: np.dtype) -> None:
    file.write(np.ascontiguousarray(rows, dtype).reshape(-1).view(np.uint8).data)


def _get_member_size(info: zipfile.ZipInfo, archive_size: int) -> int:
    """The declared size of a member, capped by what the archive can contain. NumPy stores or deflates members."""
    ratio = 1 if info.compress_type == zipfile.ZIP_STORED else _MAX_DEFLATE_RATIO
    return min(info.file_size, archive_size * ratio)


@contextmanager
def _wrap_read_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{location} cannot be read in NumPy's format: {error}") from None

"""HDF5, through pyfive, which is pure Python. Only data inside the file is read."""

from __future__ import annotations

import io
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from pyfive.dataobjects import DataObjects
from pyfive.h5d import DatasetID
from pyfive.h5py import Empty
from pyfive.misc_low_level import GlobalHeap, SuperBlock

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.tensors import Tensor, Tensors, parse_dtype, parse_shape

_CONTIGUOUS = 1  # a layout class
_UNDEFINED_ADDRESS = 2**64 - 1
_CHECKSUM_BYTES = 4  # optional, after a chunk's data
_READ_OVERHEAD_BYTES = 1024  # the accounted size of the objects that one small read creates


class Hdf5File:
    """Datasets and group attributes, by path. Old Keras on Windows wrote backslashes in paths."""

    def __init__(self, file: ByteRange, source_files: SourceFiles) -> None:
        self.tensors: Tensors = {}
        self.groups: dict[str, dict[str, Any]] = {}
        self._file, self._limiter = file, source_files.limiter
        self._visited_addresses: set[int] = set()
        with _translate_pyfive_errors():
            stream = _MeteredStream(file)
            self._add_object(stream, SuperBlock(stream, 0).offset_to_dataobjects, "", 0)

    def get_strings(self, group: str, attribute: str) -> list[str]:
        """An attribute's strings. Keras splits a long list into `name0`, `name1` and so on."""
        attributes = self.groups.get(group, {})
        keys = [attribute] if attribute in attributes else []
        while f"{attribute}{len(keys)}" in attributes:
            keys.append(f"{attribute}{len(keys)}")
        return [text for key in keys for text in _decode_strings(attributes[key], key)]

    def get_string(self, group: str, attribute: str) -> str:
        return "".join(self.get_strings(group, attribute))

    def _add_object(self, stream: _MeteredStream, address: int, path: str, depth: int) -> None:
        """Add the object at `address` and its descendants. A group with several links is listed under the first."""
        limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
        limits.check_limit(len(path), limits.MAX_NAME_LENGTH, "The length of a name")
        self._limiter.count_steps()
        header = _ObjectHeader(stream, address)
        if header.is_dataset:
            self.tensors[path] = Tensor(parse_shape(header.shape or ()), partial(self._load_dataset, header))
        elif address not in self._visited_addresses:
            self._visited_addresses.add(address)
            self.groups[path] = header.get_attributes()
            for key, target in sorted(header.get_links().items()):
                name = f"{path}/{key}".replace("\\", "/").lstrip("/")
                if isinstance(target, str):
                    self.tensors[name] = Tensor.make_unreadable(
                        "The dataset is a symbolic link, which is not followed."
                    )
                else:
                    self._add_object(stream, target, name, depth + 1)

    def _load_dataset(self, header: _ObjectHeader) -> np.ndarray:
        with _translate_pyfive_errors():
            dataset, dtype_attribute = (
                DatasetID(header),
                _decode_strings(header.get_attributes().get("dtype", []), "dtype"),
            )
        dtype = "bfloat16" if dataset.dtype.kind == "V" and dtype_attribute == ["bfloat16"] else dataset.dtype.str
        size = math.prod(dataset.shape) * parse_dtype(dtype).itemsize
        if dataset.layout_class == _CONTIGUOUS and size:
            # Read in place. From a stream, pyfive would pad a truncated dataset with zeros.
            if dataset.data_offset == _UNDEFINED_ADDRESS:
                raise FormatError("The dataset was never written, or is stored outside the file.")
            return self._file.get_subrange(dataset.data_offset, size).as_tensor(dtype, dataset.shape).load()
        self._limiter.reserve_bytes(size, f"a dataset of shape {dataset.shape}")
        if dataset.chunks:
            self._check_chunks(dataset, header.compression)
        with _translate_pyfive_errors():
            return np.asarray(dataset.get_data((), 0)).view(parse_dtype(dtype))

    def _check_chunks(self, dataset: DatasetID, compression: str | None) -> None:
        """Every chunk must be present, and must not decompress beyond its size."""
        count = math.prod(
            -(-extent // chunk_extent) for extent, chunk_extent in zip(dataset.shape, dataset.chunks, strict=True)
        )
        size = math.prod(dataset.chunks) * dataset.dtype.itemsize
        self._limiter.reserve_bytes(count * size, f"chunks of shape {dataset.chunks}")
        if len(dataset.index or ()) != count:
            raise FormatError(f"Some of the dataset's {count:,} chunks were never written.")
        if compression not in (None, "gzip"):
            raise FormatError(f"The dataset is compressed with {compression}, and only gzip is supported.")
        for chunk in dataset.index.values() if compression else ():
            decompressor = zlib.decompressobj()
            decompressor.decompress(
                self._file.get_subrange(chunk.byte_offset, chunk.size).read_bytes(), size + _CHECKSUM_BYTES + 1
            )
            if not decompressor.eof:
                raise FormatError(f"The file is corrupt: a chunk decompresses to more than its {size:,} bytes.")


@contextmanager
def _translate_pyfive_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pyfive")  # about attributes of unsupported types
            yield
    except (AssertionError, NotImplementedError) as error:
        raise FormatError("The file is corrupt, or uses an unsupported HDF5 feature such as external links.") from error


class _MeteredStream(io.BufferedReader):
    """Reports each read to the resource limiter, which terminates the parsing of a cyclic structure."""

    def __init__(self, file: ByteRange) -> None:
        super().__init__(file.open_stream().detach())
        self._file = file
        self.heaps: dict[int, dict[int, bytes]] = {}  # the file's strings, by their heap's address and their number

    def read(self, size: int | None = -1) -> bytes:
        size = self._file.size if size is None or size < 0 else min(size, self._file.size)
        self._file.limiter.reserve_bytes(size + _READ_OVERHEAD_BYTES, "the HDF5 structure")
        return super().read(size)


class _ObjectHeader(DataObjects):
    """A group's or a dataset's header."""

    def _attr_value(self, ptype: Any, buf: bytes, count: int, offset: int) -> Any:
        """pyfive allocates an attribute's array before reading it, so one corrupt length could allocate gigabytes."""
        if not 0 <= count <= len(buf):
            raise FormatError(f"The file is corrupt: an attribute claims {count:,} values in {len(buf):,} bytes.")
        return super()._attr_value(ptype, buf, count, offset)

    def _vlen_size_and_data(self, buf: bytes, offset: int) -> tuple[int, bytes]:
        """pyfive caches heaps per object, so each group would parse a shared heap again. Cache them per file."""
        size, address, number = struct.unpack_from("<IQI", buf, offset)
        if address and address not in self.fh.heaps:
            self.fh.heaps[address] = GlobalHeap(self.fh, address).objects
        return size, self.fh.heaps[address][number] if address else b""


def _decode_strings(value: Any, key: str) -> list[str]:
    items = [] if isinstance(value, Empty) else np.ravel(np.asarray(value, object)).tolist()
    if not all(isinstance(item, bytes | str) for item in items):
        raise FormatError(f"The attribute {key!r} must be text.")
    return [item.decode() if isinstance(item, bytes) else item for item in items]

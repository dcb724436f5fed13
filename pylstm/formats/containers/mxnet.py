"""MXNet's .params: a list of arrays, and then the list of their names."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensor, Tensors, parse_dtype, parse_shape

MAGIC = struct.pack("<QQ", 0x112, 0)
_ARRAY_MAGICS = (0xF993FAC9, 0xF993FACA)  # the second is written in NumPy mode, where rank 0 is a scalar
_DTYPES = {0: "<f4", 1: "<f8", 2: "<f2", 3: "u1", 4: "<i4", 5: "i1", 6: "<i8", 7: "bool", 12: "bfloat16"}


def read_tensors(file: ByteRange) -> Tensors:
    file.take_range(len(MAGIC))
    arrays = [_parse_array(file) for _ in range(_read_count(file))]
    names = [file.take_range(*file.read_struct("Q")).read_metadata().decode() for _ in range(_read_count(file))]
    return dict(zip(names or map(str, range(len(arrays))), arrays, strict=True))


def write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    codes = {np.dtype(_DTYPES[code]): code for code in (0, 1, 2)}
    with open(path, "wb") as file:
        file.write(MAGIC + struct.pack("<Q", len(arrays)))
        for array in arrays.values():
            array = array if array.dtype in codes else array.astype(np.float32)
            layout = f"<Iii{array.ndim}qiii"  # dense, on CPU 0
            file.write(struct.pack(layout, _ARRAY_MAGICS[0], 0, array.ndim, *array.shape, 1, 0, codes[array.dtype]))
            file.write(array.tobytes())
        file.write(struct.pack("<Q", len(arrays)))
        file.writelines(struct.pack("<Q", len(name)) + name for name in map(str.encode, arrays))


def _read_count(file: ByteRange) -> int:
    (count,) = file.read_struct("Q")
    limits.check_limit(count, limits.MAX_ITEMS, "The number of tensors")
    return count


def _parse_array(file: ByteRange) -> Tensor:
    magic, storage, rank = file.read_struct("Iii")
    if magic not in _ARRAY_MAGICS or storage != 0 or not 0 <= rank <= limits.MAX_RANK:
        raise FormatError(
            f"Only dense arrays of MXNet 0.12 and later are supported, but one has the magic number {magic:#x}, "
            f"storage type {storage} and rank {rank}."
        )
    if not rank and magic == _ARRAY_MAGICS[0]:
        return Tensor.make_unreadable("The array is empty.")
    *extents, _, _, code = file.read_struct(f"{rank}qiii")
    shape, dtype = parse_shape(extents), _DTYPES[code]
    return file.take_range(math.prod(shape) * parse_dtype(dtype).itemsize).as_tensor(dtype, shape)

"""NumPy's .npy and .npz. An object array is a pickle, and is parsed without running any code."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensor, Tensors, parse_shape
from pylstm.formats.containers import torch
from pylstm.formats.containers.archive import ZipArchive

_HEADER_BYTES = 2**14  # NumPy itself refuses a header of more than 10,000


def read_npz(archive: ZipArchive) -> Tensors:
    tensors: Tensors = {}
    for member in archive.names:
        if member.endswith(".npy"):
            header = archive.open_member_stream(member).read(_HEADER_BYTES)
            tensors |= _parse_npy(member.removesuffix(".npy"), header, partial(archive.open_member, member))
    return tensors


def read_npy(file: ByteRange) -> Tensors:
    return _parse_npy("", file.read_prefix(_HEADER_BYTES), lambda: file)


def _parse_npy(name: str, prefix: bytes, open_file: Callable[[], ByteRange]) -> Tensors:
    stream = io.BytesIO(prefix)
    read_header: Any = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    extents, fortran, dtype = read_header(stream)
    start, shape = stream.tell(), parse_shape(extents)
    if dtype.hasobject:  # np.save of a dictionary: its one element is item 0 of the array's state 4
        file = open_file()
        tensors = torch.read_pickle_tensors(file.get_subrange(start, file.size - start))
        return {f"{name}/{key.removeprefix('4/0/')}".lstrip("/"): tensor for key, tensor in tensors.items()}

    def load_array() -> np.ndarray:
        data = open_file().get_subrange(start, math.prod(shape) * dtype.itemsize).read_bytes()
        return np.ndarray(shape, dtype, data, order="F" if fortran else "C")

    return {name: Tensor(shape, load_array)}

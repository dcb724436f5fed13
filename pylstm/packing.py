"""Copies weights into an engine's layout, from a list of regions that the engine supplies. For NumPy and CuPy."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pylstm.errors import InputError
from pylstm.support.arrays import Array, get_namespace


class StridedLayout(NamedTuple):
    """The offset and strides of a block within a flat array, in elements."""

    offset: int
    strides: tuple[int, ...]


class CopyRegion(NamedTuple):
    """One block of a packed buffer, and the block of a tensor that fills it."""

    source: Array  # a contiguous tensor, on the host or on the buffer's device
    shape: tuple[int, ...]
    source_layout: StridedLayout
    destination_layout: StridedLayout


def make_gate_region(tensor: Array, gate: int, H: int, destination_layout: StridedLayout) -> CopyRegion:
    """The region for one gate's H rows of a matrix or a bias. Swapping the destination strides transposes it."""
    strides = (tensor.shape[1], 1) if tensor.ndim == 2 else (1,)
    return CopyRegion(tensor, (H, *tensor.shape[1:]), StridedLayout(gate * H * strides[0], strides), destination_layout)


def pack_regions(regions: Iterable[CopyRegion], buffer: Array) -> Array:
    """Fill the flat `buffer`: each region from its source, in the buffer's dtype, and all the rest with zeros.

    On a GPU, each source is uploaded once and every copy is queued on the current stream.
    """
    xp = get_namespace(buffer)
    buffer.fill(0)
    staged: dict[int, tuple[Array, Array]] = {}  # holds each source too, so that its id is not reused
    for source, shape, source_layout, destination_layout in regions:
        if id(source) not in staged:
            with np.errstate(all="ignore"):
                staged[id(source)] = source, xp.asarray(source.astype(buffer.dtype, copy=False)).reshape(-1)
        if min(source_layout.offset, destination_layout.offset) < 0:
            raise InputError(
                f"Region offsets must be >= 0, got {source_layout.offset} and {destination_layout.offset}."
            )
        strided_copy(
            staged[id(source)][1][source_layout.offset :],
            source_layout.strides,
            shape,
            destination_layout.strides,
            buffer[destination_layout.offset :],
        )
    return buffer


def strided_copy(
    src: Array, src_strides: Sequence[int], shape: Sequence[int], dst_strides: Sequence[int], dst: Array
) -> None:
    """Copy a block between flat arrays: `dst[i . dst_strides] = src[i . src_strides]` for each index i in `shape`.

    All strides are in elements. Slice an array to start at an offset. A block that is out of bounds for either
    array raises InputError, and nothing is written.
    """
    xp = get_namespace(dst)
    extents = _parse_nonnegative_integers(shape, "shape")
    target, source = (
        _make_strided_view(dst, dst_strides, extents, "dst", xp),
        _make_strided_view(src, src_strides, extents, "src", xp),
    )
    if src.dtype != dst.dtype:
        raise InputError(f"src and dst must have one dtype, but they are {src.dtype} and {dst.dtype}.")
    if xp is np and not dst.flags.writeable:
        raise InputError("dst must be writable, but it is read-only.")
    if target is not None and source is not None:  # an empty block has no views
        target[...] = source.copy() if xp.may_share_memory(src, dst) else source


def _parse_nonnegative_integers(values: Sequence[int], name: str) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values))
        if min(integers, default=0) >= 0:
            return integers
    except TypeError:
        pass
    raise InputError(f"{name} must be a list of non-negative integers, but it is {values!r}.")


def _make_strided_view(
    flat: Array, strides: Sequence[int], shape: tuple[int, ...], name: str, xp: Array
) -> Array | None:
    if not isinstance(flat, xp.ndarray) or flat.ndim != 1:
        received = f"{type(flat).__module__}.{type(flat).__name__} {getattr(flat, 'shape', '')}"
        raise InputError(f"{name} must be a flat {xp.__name__} array, but it is a {received}.")
    element_strides = _parse_nonnegative_integers(strides, f"{name}_strides")
    if len(element_strides) != len(shape):
        raise InputError(
            f"{name}_strides needs one stride for each axis of shape {shape}, but it is {element_strides}."
        )
    if 0 in shape:
        return None
    last_index = sum((extent - 1) * stride for extent, stride in zip(shape, element_strides, strict=True))
    if last_index >= len(flat):
        raise InputError(
            f"Shape {shape} with strides {element_strides} reaches {name}[{last_index}], of {len(flat)} elements."
        )
    byte_strides = [
        stride * flat.strides[0] * (extent > 1) for extent, stride in zip(shape, element_strides, strict=True)
    ]
    # The array interface cannot describe bfloat16, so view it as integers of the same size.
    bits = flat.view(f"u{flat.dtype.itemsize}") if flat.dtype.kind == "V" else flat
    return xp.lib.stride_tricks.as_strided(bits, shape, tuple(byte_strides))

"""cuDNN's weight space. Its layout is undocumented, so the library is queried for the offset of each block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pylstm import _cudnn, packing
from pylstm.cell import Cell
from pylstm.engines.base import DIFFERENTIABLE_FIELDS, LayerWeights
from pylstm.engines.gpu.biases import fold_biases
from pylstm.engines.gpu.device import GpuDevice
from pylstm.errors import DeviceError
from pylstm.packing import CopyRegion, StridedLayout
from pylstm.support.arrays import Array

_MATRICES, _BIASES = ("W", "R", "projection"), ("bias", "recurrent_bias")  # in the order of cuDNN's block indices


def get_buffer(array: Array) -> tuple[int, int]:
    return array.data.ptr, array.nbytes


class _Block(NamedTuple):
    """Consecutive elements of one tensor. The offsets count elements."""

    cell_index: int
    field_index: int  # into DIFFERENTIABLE
    tensor_offset: int
    space_offset: int
    size: int


class WeightLayout(NamedTuple):
    """Where each tensor lies in a weight space, or in its gradient."""

    size: int
    blocks: tuple[_Block, ...]

    @classmethod
    def query_library(
        cls, rnn: _cudnn.Rnn, handle: _cudnn.Handle, cells: Sequence[Cell], device: GpuDevice, dtype: np.dtype
    ) -> WeightLayout:
        size, blocks = -(-rnn.get_weight_bytes(handle) // dtype.itemsize), list[_Block]()
        origin = device.xp.empty(1, dtype)  # cuDNN adds the offsets to its address, and never reads it
        space = origin.data.ptr, size * dtype.itemsize
        reported = [_check_block(cells, dtype, *block) for block in rnn.get_weight_blocks(handle, space)]
        for block in sorted(reported):
            previous = blocks[-1] if blocks else None
            if previous and previous[:2] == block[:2] and previous.space_offset + previous.size == block.space_offset:
                blocks[-1] = previous._replace(size=previous.size + block.size)  # adjacent gates share one copy
            else:
                blocks.append(block)
        return cls(size, tuple(blocks))

    def pack_weights(self, weights: LayerWeights, space: Array) -> Array:
        return packing.pack_regions(self._get_regions(weights), space)

    def unpack_gradients(self, d_space: Array, gradients: LayerWeights) -> None:
        for tensor, (size,), source, target in self._get_regions(gradients):
            tensor.reshape(-1)[source.offset : source.offset + size] = d_space[target.offset : target.offset + size]

    def _get_regions(self, weights: LayerWeights) -> Iterator[CopyRegion]:
        for block in self.blocks:
            if (tensor := weights[block.cell_index][block.field_index]) is not None:
                yield CopyRegion(
                    tensor,
                    (block.size,),
                    StridedLayout(block.tensor_offset, (1,)),
                    StridedLayout(block.space_offset, (1,)),
                )


def _check_block(
    cells: Sequence[Cell], dtype: np.dtype, cell_index: int, index: int, is_bias: bool, byte_offset: int, size: int
) -> _Block:
    cell = cells[cell_index]
    position, gate = divmod(index, len(cell.kind.gates))
    name = (_BIASES if is_bias else _MATRICES)[position]
    shape: tuple[int, ...] = (cell.hidden_size,)
    if not is_bias:
        shape = getattr(cell, name).shape if name == "projection" else (cell.hidden_size, getattr(cell, name).shape[1])
    if size != math.prod(shape) or byte_offset % dtype.itemsize:
        raise DeviceError(
            f"cuDNN reports {size} values at byte {byte_offset} for block {index} of cell {cell_index}, "
            f"but the block's shape is {shape} and its dtype is {dtype.name}."
        )
    return _Block(cell_index, DIFFERENTIABLE_FIELDS.index(name), gate * size, byte_offset // dtype.itemsize, size)


class WeightSpaces:
    """Weights, packed once for each distinct layout. In practice all algorithms share one layout.

    `shared` spaces may be read on any stream. The others come from the current stream's pool, with no synchronization.
    """

    def __init__(self, weights: LayerWeights, device: GpuDevice, dtype: np.dtype, shared: bool) -> None:
        self._weights, self._device, self._dtype, self._shared = weights, device, dtype, shared
        self._spaces: dict[WeightLayout, Array] = {}

    @classmethod
    def from_cells(cls, cells: Sequence[Cell], device: GpuDevice, dtype: np.dtype) -> WeightSpaces:
        return cls([(cell.W, cell.R, *fold_biases(cell), cell.projection) for cell in cells], device, dtype, True)

    def get_space(self, layout: WeightLayout) -> Array:
        if (space := self._spaces.get(layout)) is not None:
            return space
        if self._shared:
            with self._device.allocate_unpooled((layout.size,), self._dtype) as space:
                layout.pack_weights(self._weights, space)
        else:
            space = layout.pack_weights(self._weights, self._device.xp.empty(layout.size, self._dtype))
        return self._spaces.setdefault(layout, space)

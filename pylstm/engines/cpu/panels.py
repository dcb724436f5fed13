"""Packs a cell's weights into the layout that the CPU kernels read (cpp/cpu/kernels.h)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pylstm.activations import PARAMETER_COUNTS, Activation
from pylstm.cell import ACTIVATION_FIELDS, CLIP_FIELDS, Cell
from pylstm.engines.cpu.machine import InstructionSet
from pylstm.engines.cpu.quantization import QuantizedMatrix, quantize_matrix
from pylstm.kind import Kind
from pylstm.packing import CopyRegion, StridedLayout, pack_regions

type PackedActivation = tuple[int, float, float]  # an activation's index in PARAMETER_COUNTS, alpha and beta
_CHUNK_ELEMENTS = 1 << 18
_TILE_VECTORS = 4  # stored columns are padded to a multiple of this many vectors
CELL_VARIANTS = ("lstm", "gru_reset_after", "gru_reset_before", "rnn")  # in the order of the native module


@dataclass(frozen=True)
class LazyPanels:
    """A matrix that is packed chunk by chunk on iteration, so that only the native module holds a full packed copy."""

    tensor: np.ndarray
    gate_count: int
    lane_count: int  # hidden units per block
    panel_width: int  # rows per panel
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return -(-len(self.tensor) // self.lane_count) * self.lane_count * self.tensor.shape[1] * self.dtype.itemsize

    def __iter__(self) -> Iterator[np.ndarray]:
        depth = self.tensor.shape[1]
        by_gate = self.tensor.reshape(self.gate_count, -1, depth)
        tile_width = _TILE_VECTORS * self.lane_count
        units_per_chunk = tile_width * max(1, _CHUNK_ELEMENTS // (self.gate_count * tile_width * depth))
        for first in range(0, by_gate.shape[1], units_per_chunk):
            chunk = by_gate[:, first : first + units_per_chunk].reshape(-1, depth)
            yield _to_panels(_interleave_gates(chunk, self.gate_count, self.lane_count, self.dtype), self.panel_width)


class PackedMatrix(NamedTuple):
    panels: LazyPanels
    bias: np.ndarray | None
    quantized: QuantizedMatrix | None

    @property
    def nbytes(self) -> int:
        """The bytes that one GEMM reads."""
        return (self.quantized or self).panels.nbytes


class PackedCell(NamedTuple):
    variant: int  # index in CELL_VARIANTS
    sizes: tuple[int, int, int]  # I, H, P
    W: PackedMatrix
    R: PackedMatrix
    second: PackedMatrix | None  # the projection, or the candidate's rows of R for a GRU with reset_after=False
    peepholes: np.ndarray | None
    gate_activation: PackedActivation
    activation: PackedActivation
    output_activation: PackedActivation
    proj_activation: PackedActivation
    gate_clip: float
    cell_clip: float
    proj_clip: float
    coupled: bool
    reverse: bool
    has_finite_r: bool  # every element of R is finite


def pack_matrix(
    tensor: np.ndarray, gate_count: int, bias: np.ndarray | None, isa: InstructionSet, precision: str
) -> PackedMatrix:
    """Pack a (gate_count * hidden_size, depth) matrix. If `bias` is None, the GEMM accumulates into its output."""
    dtype = _get_float_dtype(precision)
    lane_count = isa.vector_bytes // dtype.itemsize
    panels, quantized = LazyPanels(tensor, gate_count, lane_count, isa.panel_vectors * lane_count, dtype), None
    if precision.startswith("int"):
        quantized = quantize_matrix(_interleave_gates(tensor, gate_count, lane_count, dtype), precision, isa)
    packed_bias = None if bias is None else _pack_vector(bias, gate_count, isa, dtype)
    if quantized:
        by_vector = np.pad(quantized.probes, ((0, 0), (0, -tensor.shape[1] % lane_count)))
        by_vector = by_vector.reshape(len(by_vector), -1, lane_count).swapaxes(0, 1).reshape(-1)
        quantized = quantized._replace(panels=_to_panels(quantized.panels, panels.panel_width), probes=by_vector)
    return PackedMatrix(panels, packed_bias, quantized)


def pack_cell(cell: Cell, isa: InstructionSet, precision: str) -> PackedCell:
    dtype, H, gate_count = _get_float_dtype(precision), cell.hidden_size, len(cell.kind.gates)
    pack_weights = partial(pack_matrix, isa=isa, precision=precision)
    inner_bias, zero_bias = cell.compute_inner_bias(), np.zeros(cell.output_size)
    if cell.kind == Kind.LSTM:
        variant, R = "lstm", pack_weights(cell.R, gate_count, None)
        second = None if cell.projection is None else pack_weights(cell.projection, 1, zero_bias)
    elif cell.kind == Kind.RNN:
        variant, R, second = "rnn", pack_weights(cell.R, 1, zero_bias), None
    elif inner_bias is not None:
        variant, R, second = "gru_reset_after", pack_weights(cell.R, gate_count, np.pad(inner_bias, (2 * H, 0))), None
    else:
        variant, R = "gru_reset_before", pack_weights(cell.R[: 2 * H], 2, np.zeros(2 * H))
        second = pack_weights(cell.R[2 * H :], 1, zero_bias)

    options: dict[str, Any] = {name: _pack_activation(getattr(cell, name)) for name in ACTIVATION_FIELDS}
    options |= {name: getattr(cell, name) or math.inf for name in CLIP_FIELDS}
    with np.errstate(all="ignore"):
        finite = bool(np.isfinite(np.array([cell.R.min(), cell.R.max()]).astype(dtype)).all())
    return PackedCell(
        variant=CELL_VARIANTS.index(variant),
        sizes=(cell.input_size, H, cell.output_size),
        W=pack_weights(cell.W, gate_count, cell.compute_total_bias()),
        R=R,
        second=second,
        peepholes=None if cell.peepholes is None else _pack_vector(cell.peepholes, 3, isa, dtype),
        coupled=cell.coupled,
        reverse=cell.reverse,
        has_finite_r=finite,
        **options,
    )


def get_column_order(gate_count: int, hidden_size: int, isa: InstructionSet, dtype: np.dtype) -> list[int]:
    """For each packed column, the index of its row in the (gate_count * hidden_size, depth) matrix."""
    rows = np.arange(gate_count * hidden_size).reshape(-1, 1)
    return _interleave_gates(rows, gate_count, isa.vector_bytes // dtype.itemsize, rows.dtype)[: len(rows), 0].tolist()


def _get_float_dtype(precision: str) -> np.dtype:
    return np.dtype(np.float64 if precision == "float64" else np.float32)


def _pack_vector(tensor: np.ndarray, gate_count: int, isa: InstructionSet, dtype: np.dtype) -> np.ndarray:
    return _interleave_gates(tensor.reshape(-1, 1), gate_count, isa.vector_bytes // dtype.itemsize, dtype).reshape(-1)


def _pack_activation(activation: Activation) -> PackedActivation:
    return list(PARAMETER_COUNTS).index(activation.name), activation.alpha, activation.beta


def _interleave_gates(tensor: np.ndarray, gate_count: int, lane_count: int, dtype: np.dtype) -> np.ndarray:
    """Reorder rows from [gate][hidden unit] to [block][gate][lane]. The last block omits its unused lanes.

    The result is padded with zero rows to a multiple of the block size, and then of the tile size.
    """
    hidden_size, depth = len(tensor) // gate_count, tensor.shape[1]
    full_blocks, remainder = divmod(hidden_size, lane_count)
    block_size = lane_count * depth

    def iterate_regions() -> Iterator[CopyRegion]:
        for first, block_count, width in ((0, full_blocks, lane_count), (full_blocks, 1, remainder)):
            source = StridedLayout(first * block_size, (block_size, hidden_size * depth, 1))
            yield CopyRegion(
                tensor,
                (block_count, gate_count, width * depth),
                source,
                StridedLayout(first * gate_count * block_size, (gate_count * block_size, width * depth, 1)),
            )

    vector_count = -(-(full_blocks + bool(remainder)) * gate_count // _TILE_VECTORS) * _TILE_VECTORS
    return pack_regions(iterate_regions(), np.empty(vector_count * block_size, dtype)).reshape(-1, depth)


def _to_panels(rows: np.ndarray, panel_width: int) -> np.ndarray:
    """Reorder [row][depth] to [panel][depth][row in the panel]. Integers are moved in groups of four bytes."""
    lanes = rows.view(np.int32) if rows.itemsize < 4 else rows
    row_count, depth = lanes.shape
    source, destination = (
        StridedLayout(0, (panel_width * depth, 1, depth)),
        StridedLayout(0, (panel_width * depth, panel_width, 1)),
    )
    region = CopyRegion(lanes, (row_count // panel_width, depth, panel_width), source, destination)
    return pack_regions([region], np.empty(lanes.size, lanes.dtype)).view(rows.dtype)

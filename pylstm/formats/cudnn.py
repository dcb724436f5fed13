"""The flat vector of cuDNN and of MXNet's fused RNN: every cell's W, R and projection, then every cell's two biases.

The row blocks are in the order of `Cell`. cuDNN's GRU has the `reset_after` form.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pylstm.cell import Cell, Layer, get_cells
from pylstm.errors import FormatError
from pylstm.formats.common import capabilities, limits
from pylstm.kind import Kind


def parse_vector(
    vector: np.ndarray,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int = 0,
    bias: bool = True,
    kind: Kind = Kind.LSTM,
) -> list[Layer]:
    limits.check_limit(num_layers, limits.MAX_CELLS, "The number of layers")
    shapes = _get_tensor_shapes(input_size, hidden_size, num_layers, bidirectional, proj_size, bias, kind)
    if vector.size != _count_elements(shapes):
        raise FormatError(
            f"kind={kind!r}, input_size={input_size}, hidden_size={hidden_size}, num_layers={num_layers}, "
            f"bidirectional={bidirectional} and proj_size={proj_size} require {_count_elements(shapes):,} values, "
            f"but the vector has {vector.size:,}."
        )
    cells: dict[tuple[int, bool], dict[str, Any]] = defaultdict(dict)
    for (k, reverse, field), tensor in zip(shapes, split_into_tensors(vector, shapes.values()), strict=True):
        cells[k, reverse][field] = tensor
    directions = (False, True)[: 1 + bidirectional]
    return [
        Layer(tuple(Cell(**cells[k, is_reverse], reverse=is_reverse, kind=kind) for is_reverse in directions))
        for k in range(num_layers)
    ]


def infer_input_size(element_count: int, **sizes: Any) -> int:
    """The input size for which the vector has `element_count` values, rounded down."""
    limits.check_limit(sizes["num_layers"], limits.MAX_CELLS, "The number of layers")
    count_at_zero, count_at_one = (
        _count_elements(_get_tensor_shapes(I, **sizes, bias=True, kind=Kind.LSTM)) for I in (0, 1)
    )
    return max(1, (element_count - count_at_zero) // (count_at_one - count_at_zero))


def split_into_tensors(vector: np.ndarray, shapes: Collection[tuple[int, ...]]) -> list[np.ndarray]:
    """Split `vector` into consecutive tensors of the given shapes."""
    slices = np.split(vector.ravel(), np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [values.reshape(shape) for values, shape in zip(slices, shapes, strict=True)]


def export_vector(layers: Sequence[Layer]) -> np.ndarray:
    capabilities.require_features(layers, "cudnn", {"projection", "bidirectional"}, (Kind.LSTM, Kind.GRU))
    capabilities.require_uniform_layers(layers, "cudnn")
    cells = get_cells(layers)
    tensors = [matrix for cell in cells for matrix in (cell.W, cell.R, cell.projection) if matrix is not None]
    tensors += [bias for cell in cells for bias in capabilities.get_bias_pair(cell)]
    return capabilities.concatenate_flat(tensors)


def _get_tensor_shapes(
    input_size: int, hidden_size: int, num_layers: int, bidirectional: bool, proj_size: int, bias: bool, kind: Kind
) -> dict[tuple[int, bool, str], tuple[int, ...]]:
    """Each tensor's shape, by layer, direction and field, in the order of the vector."""
    H, P, directions = hidden_size, proj_size or hidden_size, (False, True)[: 1 + bidirectional]
    row_count = len(kind.gates) * H
    cells = [(k, is_reverse) for k in range(num_layers) for is_reverse in directions]
    shapes: dict[tuple[int, bool, str], tuple[int, ...]] = {}
    for k, is_reverse in cells:
        shapes |= {
            (k, is_reverse, "W"): (row_count, len(directions) * P if k else input_size),
            (k, is_reverse, "R"): (row_count, P),
        }
        shapes |= {(k, is_reverse, "projection"): (P, H)} if proj_size else {}
    return shapes | {(*cell, field): (row_count,) for cell in cells for field in ("bias", "recurrent_bias") if bias}


def _count_elements(shapes: dict[Any, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))

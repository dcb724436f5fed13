"""Anakin's blob: (I, 4H), (P, 4H) and any (H, P), with columns i, f, g, o. Then a bias of 4H, or 7H with peepholes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pylstm.activations import IDENTITY, TANH
from pylstm.cell import Cell, Layer
from pylstm.errors import FormatError
from pylstm.formats.common import capabilities
from pylstm.formats.cudnn import split_into_tensors


def parse_blob(
    blob: np.ndarray, input_size: int, hidden_size: int, proj_size: int = 0, peepholes: bool | None = None
) -> list[Layer]:
    I, H, P = input_size, hidden_size, proj_size or hidden_size
    matrix_element_count = (I + P) * 4 * H + H * proj_size
    bias_sizes = {None: (4 * H, 7 * H, 0), False: (4 * H, 0), True: (7 * H,)}[peepholes]
    if (bias_size := blob.size - matrix_element_count) not in bias_sizes:
        raise FormatError(
            f"input_size={I}, hidden_size={H} and proj_size={proj_size} require {matrix_element_count:,} weights "
            f"and a bias of {4 * H:,}, or of {7 * H:,} with peepholes, but the blob has {blob.size:,} values."
        )
    W, R, projection, bias = split_into_tensors(blob, [(I, 4 * H), (P, 4 * H), (H, proj_size), (bias_size,)])
    cell = Cell(
        W.T,
        R.T,
        bias[: 4 * H] if bias_size else None,
        peepholes=bias[4 * H :].reshape(3, H) if bias_size == 7 * H else None,
        projection=projection.T if proj_size else None,
        proj_activation=TANH if proj_size else IDENTITY,
    )
    return [Layer((cell,))]


def check_shapes(
    shapes: Sequence[tuple[int, ...]], input_size: int, hidden_size: int, proj_size: int = 0, **options: object
) -> None:
    """Reject arrays with the right total size but another layout. `shapes[0]` is the blob's shape."""
    H, row_count = hidden_size, input_size + (proj_size or hidden_size)
    if len(shapes) == 2 and math.prod(shapes[0]) != row_count * 4 * H + H * proj_size:
        raise FormatError(f"Two arrays must be the whole blob and its bias, but these are {shapes[0]} and {shapes[1]}.")
    if len(axes := [size for size in shapes[0] if size != 1]) > 1 and axes[1:] not in ([4 * H], [4, H]):
        raise FormatError(f"A 2-D blob must have shape ({row_count}, {4 * H}), got {shapes[0]}.")


def export_arrays(layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    capabilities.require_features(layers, "anakin", {"peepholes", "projection", "proj_activation"})
    cell = layers[0].cells[0]
    if len(layers) > 1:
        raise capabilities.make_unsupported_error("anakin", f"a blob stores one layer, and the model has {len(layers)}")
    if cell.projection is not None and cell.proj_activation != TANH:
        raise capabilities.make_unsupported_error(
            "anakin", f"its projection is always followed by tanh, not {cell.proj_activation}"
        )
    matrices = [matrix.T for matrix in (cell.W, cell.R, cell.projection) if matrix is not None]
    biases = [capabilities.get_combined_bias(cell), *(() if cell.peepholes is None else cell.peepholes)]
    return {"weight": capabilities.concatenate_flat(matrices), "bias": capabilities.concatenate_flat(biases)}

"""A cell's constants in the two bias vectors that cuDNN and the persistent kernels take."""

from __future__ import annotations

import numpy as np

from pylstm.cell import Cell


def fold_biases(cell: Cell) -> tuple[np.ndarray, np.ndarray | None]:
    """Sum the biases in float64, so that they are rounded once. Only what a GRU's reset gate scales stays separate."""
    inner_bias = cell.compute_inner_bias()
    recurrent_bias = None if inner_bias is None else np.pad(inner_bias, (len(cell.W) - len(inner_bias), 0))
    return cell.compute_total_bias(), recurrent_bias

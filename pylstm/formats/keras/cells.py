"""Converts a Keras cell's tensors to a `Cell`. Keras stores each matrix transposed, one column block per gate."""

from __future__ import annotations

from typing import Any

import numpy as np

from pylstm.activations import Activation
from pylstm.cell import Cell, reorder_gates
from pylstm.errors import FormatError
from pylstm.kind import Kind

GATE_ORDER = {Kind.LSTM: "ifgo", Kind.GRU: "zrn"}  # the order of the column blocks


def has_cudnn_layout(kernel_shape: tuple[int, ...], bias_shape: tuple[int, ...]) -> bool:
    """`CuDNNLSTM` and `CuDNNGRU` weights are identifiable only by having both biases concatenated in one vector."""
    return len(kernel_shape) == 2 and bias_shape == (2 * kernel_shape[1],)


def build_cell(
    arrays: dict[str, np.ndarray], kind: Kind, gate_activation: Activation, activation: Activation, **options: Any
) -> Cell:
    """`arrays` maps weight roles to arrays. `options` are further `Cell` fields."""
    W, R, bias = arrays["kernel"].T, arrays["recurrent_kernel"].T, arrays.get("bias")
    if W.ndim != 2 or R.ndim != 2 or R.shape != (len(W), len(W) / len(kind.gates)):
        G = len(kind.gates)
        raise FormatError(
            f"kernel and recurrent_kernel must have shapes (I, {G}H) and (H, {G}H), but got {W.T.shape} and "
            f"{R.T.shape}."
        )
    biases: list[Any] = [] if bias is None else [bias]
    if bias is not None and has_cudnn_layout(W.T.shape, bias.shape):
        # Each gate's block of columns holds cuDNN's (H, I) matrix, element for element.
        W, R = (
            np.concatenate([block.T.reshape(block.shape) for block in np.split(matrix, len(kind.gates))])
            for matrix in (W, R)
        )
        biases = np.split(bias, 2)
    elif bias is not None and kind == Kind.GRU and options["reset_after"]:
        biases = list(bias) if bias.shape == (2, len(W)) else []
        if not biases:
            raise FormatError(f"With reset_after, bias must have shape (2, 3H) = {2, len(W)}, but got {bias.shape}.")
    options |= {"kind": kind, "activation": activation}
    if kind == Kind.RNN:
        return Cell(W, R, *biases, **options)
    options["gate_activation"] = gate_activation
    if kind == Kind.LSTM:
        options["output_activation"] = activation
    tensors: list[Any] = [reorder_gates(tensor, GATE_ORDER[kind], kind.gates) for tensor in (W, R, *biases)]
    return Cell(*tensors, **options)

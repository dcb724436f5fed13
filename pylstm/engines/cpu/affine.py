"""A dense layer on the CPU engine's GEMM kernel and thread pool, so that no BLAS threads compete for the cores."""

from typing import Any

import numpy as np

from pylstm import _cpu
from pylstm.engines.cpu import machine
from pylstm.engines.cpu.panels import pack_matrix
from pylstm.errors import InputError
from pylstm.support.arrays import HOST


class Affine:
    """`x @ W.T + bias` in float32 or float64, for W of (outputs, inputs). A row's result depends on no other row."""

    def __init__(self, W: np.ndarray, bias: np.ndarray | None, dtype: Any, threads: int | None = None) -> None:
        isa, (output_size, self._input_size) = machine.get_instruction_set(), W.shape
        self._dtype, self._thread_count = np.dtype(dtype), machine.resolve_thread_count(threads)
        bias = np.zeros(output_size) if bias is None else np.ascontiguousarray(bias)
        packed = pack_matrix(np.ascontiguousarray(W), 1, bias, isa, self._dtype.name)
        self._try_apply = _cpu.Matrix(
            isa.name, self._dtype == np.float64, packed, self._input_size, output_size
        ).try_apply

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map `x` of shape (..., inputs) to a new array of shape (..., outputs)."""
        y = self._try_apply(x, self._thread_count)
        if y is not None:
            return y
        if x.shape[-1:] != (self._input_size,):
            raise InputError(f"x must have shape (..., {self._input_size}), but has shape {x.shape}.")
        y = self(HOST.to_device(np.asarray(x), self._dtype).reshape(-1, self._input_size))
        return y.reshape(*x.shape[:-1], y.shape[1])

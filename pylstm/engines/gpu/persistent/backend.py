"""What the persistent kernels' host code needs from an array library."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from pylstm.engines.gpu.kernels.launch import Gpu
from pylstm.support.arrays import Array


class ArrayBackend(Protocol):
    """Every operation is queued on the current stream. Arrays support `shape`, `T` and slice indexing."""

    gpu: Gpu  # the current device, from `get_gpu`

    def get_stream(self) -> int:
        """Return the address of the current stream."""

    def get_address(self, array: Array | None) -> int:
        """Return the address of the first element, or 0 for None."""

    def allocate_empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Allocate a contiguous array. `dtype` is "float32" or "float16"."""

    def allocate_zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        """The same, filled with zeros."""

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> object:
        """Write `a @ b` to `out`, or add it. Each may be a column slice, and a and b may be transposed."""

    def sum_rows(self, matrix: Array, out: Array) -> object:
        """Write the sum over axis 0 to the vector `out`. `matrix` may be a column slice."""

    def upload_array(self, array: np.ndarray) -> Array:
        """Copy a contiguous host array to the GPU."""

    def download_array(self, array: Array) -> np.ndarray:
        """Copy an array to the host, and wait for it."""

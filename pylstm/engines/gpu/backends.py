"""The engine's array backends for the persistent kernels. Both use CuPy's current stream and its cuBLAS handle."""

from __future__ import annotations

import sys

import numpy as np

from pylstm.engines.gpu.device import GpuDevice
from pylstm.support.arrays import Array, is_tensor


class CupyBackend:
    """An `ArrayBackend` for CuPy arrays."""

    def __init__(self, device: GpuDevice) -> None:
        self.gpu, self._device, self._xp = device.gpu, device, device.xp

    def is_resident(self, array: object, dtype: np.dtype) -> bool:
        """Whether `array` is of this backend's library, on its GPU and of `dtype`."""
        return isinstance(array, self._xp.ndarray) and array.dtype == dtype and array.device.id == self._device.index

    def make_contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy()

    def get_stream(self) -> int:
        return self._xp.cuda.get_current_stream().ptr

    def get_address(self, array: Array | None) -> int:
        return 0 if array is None else array.data.ptr

    def allocate_empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._xp.ndarray(shape, dtype)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._xp.zeros(shape, dtype)

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        self._device.matmul(a, b, out, add)

    def sum_rows(self, matrix: Array, out: Array) -> None:
        self.matmul(self._xp.ones((1, len(matrix)), matrix.dtype), matrix, out[None])  # faster than CuPy's `sum`

    def upload_array(self, array: np.ndarray) -> Array:
        return self._xp.asarray(array)

    def download_array(self, array: Array) -> np.ndarray:
        return array.get()


class TensorBackend(CupyBackend):
    """For dense calls on torch tensors: it reads them by address and allocates results in torch, with no DLPack."""

    def is_resident(self, array: Array, dtype: np.dtype) -> bool:
        torch = sys.modules["torch"]
        return (
            type(array) is torch.Tensor
            and array.is_cuda
            and array.get_device() == self._device.index
            and array.dtype == getattr(torch, dtype.type.__name__)
            and array.layout == torch.strided
            and not (array.is_nested or array.is_neg())
        )

    def make_contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def get_address(self, array: Array | None) -> int:
        return 0 if array is None else array.data_ptr() if is_tensor(array) else array.data.ptr

    def allocate_empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device.index)

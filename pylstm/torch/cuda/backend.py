"""torch's stream, allocator and matrix products, for the host code of the persistent kernels."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from pylstm.engines.gpu.kernels.launch import Gpu, get_gpu
from pylstm.errors import DeviceError
from pylstm.torch.private_api import get_raw_stream
from pylstm.torch.tensors import CUDA_PRECISIONS

_DTYPES = {name: dtype for dtype, name in CUDA_PRECISIONS.items()}


class TorchBackend:
    """Implements `ArrayBackend` for one device."""

    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        self.device, self.device_type, self.gpu, self._index = device, device.type, gpu, device.index

    def get_stream(self) -> int:
        return get_raw_stream(self._index)

    def get_address(self, array: Tensor | None) -> int:
        return 0 if array is None else array.data_ptr()

    def allocate_empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(*shape, dtype=_DTYPES[dtype], device=self.device)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros(*shape, dtype=_DTYPES[dtype], device=self.device)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
        """Autocast does not apply to in-place and `out=` operators, so the dtype is that of `out`."""
        return out.addmm_(a, b) if add else torch.mm(a, b, out=out)

    def sum_rows(self, matrix: Tensor, out: Tensor) -> Tensor:
        return torch.sum(matrix, 0, out=out)

    def upload_array(self, array: np.ndarray) -> Tensor:
        # CUDA stages pageable memory before it returns, so the array may be freed at once.
        return torch.from_numpy(array).to(self.device, non_blocking=True, copy=True)

    def download_array(self, array: Tensor) -> np.ndarray:
        return array.numpy(force=True)


@cache
def get_backend(index: int) -> TorchBackend | str:
    """The backend, or the reason why there is none, as on an AMD GPU."""
    try:
        return TorchBackend(torch.device("cuda", index), get_gpu(index))
    except DeviceError as error:
        return str(error)

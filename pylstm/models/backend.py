"""Where a model's operations run: a device, a precision and a thread count."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.engines import create_engine
from pylstm.engines.cpu import Affine, AttentionKernels
from pylstm.engines.portable import get_compute_dtype
from pylstm.lstm import Recurrent
from pylstm.support.arrays import HOST, Array
from pylstm.weights import Weights


class Backend:
    """A narrow `precision` applies to the recurrent layers. The others compute in `dtype`, float32 or float64.

    Weights are packed once, however many nodes share them.
    """

    def __init__(self, device: str, precision: str, threads: int | None) -> None:
        engine = create_engine(device, precision, threads)
        self.settings: dict[str, Any] = {"device": str(device), "precision": precision, "threads": threads}
        self.device, self.xp, self.dtype = engine.device, engine.device.xp, get_compute_dtype(engine.dtype)
        self.cpu_kernels = AttentionKernels(threads) if self.device is HOST else None
        self.batched_matmul = (self.cpu_kernels or self.device).batched_matmul
        self._packed: dict[Hashable, tuple[Any, Any]] = {}

    def upload_weights(self, array: np.ndarray) -> Array:
        return self._pack_once(id(array), array, lambda: self.device.upload_weights(array, self.dtype))

    def pack_recurrent(self, layers: Sequence[Layer]) -> Recurrent:
        key = tuple((layer.merge, layer.flip_output, *map(id, layer.cells)) for layer in layers)
        settings = self.settings | {"device": self.device.name}
        return self._pack_once(key, layers, lambda: Recurrent.from_weights(Weights(tuple(layers)), **settings))

    def pack_affine(self, kernel: np.ndarray, bias: np.ndarray) -> Callable[[Array], Array]:
        """Return `x @ kernel + bias` as a function of x. The leading axes of `kernel` are flattened."""
        matrix = kernel.reshape(-1, len(bias))
        return self._pack_once((id(kernel), id(bias)), (kernel, bias), lambda: self._create_affine(matrix, bias))

    def _pack_once[T](self, key: Hashable, sources: object, pack: Callable[[], T]) -> T:
        """`key` consists of the ids of `sources`, which are retained so that those ids are not reused."""
        if key not in self._packed:
            self._packed[key] = pack(), sources
        return self._packed[key][0]

    def _create_affine(self, kernel: np.ndarray, bias: np.ndarray) -> Callable[[Array], Array]:
        device, dtype = self.device, self.dtype
        if device is HOST:  # on the engine's thread pool, because idle BLAS threads would spin beside it
            return Affine(kernel.T, bias, dtype, self.settings["threads"])
        matrix, shift = device.upload_weights(kernel, dtype), device.upload_weights(bias, dtype)

        def apply_affine(x: Array) -> Array:
            y = device.xp.empty((*x.shape[:-1], len(shift)), dtype)
            if y.size:
                device.matmul(device.to_device(x, dtype).reshape(-1, len(matrix)), matrix, y.reshape(-1, len(shift)))
                y += shift
            return y

        return apply_affine
